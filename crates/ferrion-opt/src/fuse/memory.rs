//! Assembles the program, and plans its memory.
//!
//! Temporaries take turns in the slots of one arena, so a call allocates once for all of them. On a GPU a
//! large one is allocated by itself, just before its first use: PyTorch's allocator can then give it the
//! memory of a saved activation that was freed a moment ago, which no plan could.

use super::Context;
use super::count::Count;
use super::emit::Emitted;
use super::group::Group;
use ferrion_ir::program::{Buffer, BufferData, Condition, Parameter, Program, Step, Work};
use ferrion_ir::{Location, Op, SecondaryMap};
use std::collections::HashMap;
use std::sync::Arc;

/// What slots are aligned to.
const LINE_BYTES: i64 = 256;

struct Slot {
    start: Count,
    bytes: Count,
    last_use: usize,
}

pub fn program(context: &Context<'_>, groups: &[Group<'_>], launches: Vec<Emitted>) -> Program {
    let Context { graph, sizes, buffers, machine } = context;
    let mut program =
        Program { variables: graph.variables.clone(), results: graph.results.clone(), ..Program::default() };
    let bytes =
        |buffer: Buffer| buffers[buffer].elements.times(&i64::from(buffers[buffer].dtype.bytes()).into());
    for (buffer, memory) in buffers.iter() {
        let bytes = sizes.expr(&bytes(buffer));
        program.buffers.push(BufferData { name: String::new(), bytes, is_given: memory.is_given });
    }
    let mut last_uses: SecondaryMap<Buffer, usize> = SecondaryMap::new();
    for (position, launch) in launches.iter().enumerate() {
        launch.tensors.iter().for_each(|view| last_uses[view.buffer] = position);
    }
    let arena = program.buffers.next_key();
    let (mut slots, mut end) = (Vec::<Slot>::new(), Count::default());
    let mut starts: SecondaryMap<Buffer, Option<Count>> = SecondaryMap::new();
    let mut is_made: SecondaryMap<Buffer, bool> = SecondaryMap::new();
    let mut allocate = |program: &mut Program, buffer: Buffer| {
        if !buffers[buffer].is_given && !std::mem::replace(&mut is_made[buffer], true) {
            let work = Work::Allocate { buffer, bytes: program.buffers[buffer].bytes.clone() };
            program.steps.push(Step { work, location: Location::default() });
        }
    };
    let mut known = HashMap::new();
    for (position, (Emitted { kernel, mut tensors, scalars }, group)) in
        launches.into_iter().zip(groups).enumerate()
    {
        for view in &mut tensors {
            let (buffer, needed) = (view.buffer, bytes(view.buffer));
            if buffers[buffer].is_kept || sizes.example(&needed) > machine.largest_in_arena {
                allocate(&mut program, buffer);
                continue;
            }
            let start = starts[buffer].get_or_insert_with(|| {
                let free =
                    slots.iter_mut().filter(|it| it.last_use < position && needed.never_exceeds(&it.bytes));
                // Of equal slots, the one used last is the warmest.
                if let Some(slot) = free.min_by_key(|it| (sizes.example(&it.bytes), position - it.last_use)) {
                    slot.last_use = last_uses[buffer];
                    return slot.start.clone();
                }
                let start = end.clone();
                end = end.plus(&sizes.parts(&needed, &LINE_BYTES.into()).times(&LINE_BYTES.into()));
                slots.push(Slot { start: start.clone(), bytes: needed.clone(), last_use: last_uses[buffer] });
                start
            });
            let before = sizes.parts(start, &i64::from(view.dtype.bytes()).into());
            (view.buffer, view.offset) = (arena, sizes.expr(&before.plus(&sizes.count(&view.offset))));
        }
        // Repeated layers share a kernel, unless a failed check would then name another's line.
        let checks = kernel
            .walk(kernel.body)
            .into_iter()
            .filter(|&it| matches!(kernel.insts[it].op, Op::Assert { .. }));
        let key = (
            kernel.to_string(),
            Vec::from_iter(checks.map(|it| kernel.location(it).clone())),
            group.config(),
        );
        let number = *known.entry(key).or_insert_with(|| {
            program.kernels.push(Arc::new(kernel));
            program.kernels.len() - 1
        });
        let location = group.origins().last().map(|&last| graph.statements[last].location.clone());
        let work = Work::Launch { kernel: number, tensors, scalars };
        program.steps.push(Step { work, location: location.unwrap_or_default() });
    }
    graph.results.iter().for_each(|view| allocate(&mut program, view.buffer));
    if !slots.is_empty() {
        let bytes = sizes.expr(&end);
        program.buffers.push(BufferData { name: "arena".into(), bytes: bytes.clone(), is_given: false });
        program
            .steps
            .insert(0, Step { work: Work::Allocate { buffer: arena, bytes }, location: Location::default() });
    }
    let condition = |holds| Condition { holds, location: Location::default() };
    program.conditions = graph.conditions.iter().cloned().chain(sizes.conditions()).map(condition).collect();
    program.parameters =
        graph.parameters.iter().map(|view| (String::new(), Parameter::Tensor(view.clone()))).collect();
    program
}
