//! Runs instructions one at a time, while their kernel is still being built.
//!
//! Such a kernel has no index checks yet, so they are made here. A lane that is loaded from outside its tensor is
//! a *stray*. It is followed through what is computed from it, and is an error only where nothing can discard it
//! any more. `builder/bounds` decides the same ahead of time.

use super::blocks::{self, Cut};
use super::{Block, MAX_ELEMENTS, Machine, STEP_COST};
use crate::builder::runs;
use crate::{
    Access, BinaryOp, DType, Error, ErrorKind, Host, Inst, Kernel, Memory, Number, Op, Result, SecondaryMap,
    Value,
};

/// An index that is out of range.
struct Stray {
    inst: Inst,
    /// Of the tensor that `inst` accesses. An index into a block has none.
    dim: Option<usize>,
    position: i64,
    size: i64,
}

#[derive(Default)]
pub(crate) struct Stepper {
    pub program: Vec<u64>,
    shapes: SecondaryMap<Value, Vec<usize>>,
    blocks: SecondaryMap<Value, Block>,
    elements: u64,
    /// For each lane, 0 or else one more than the number of its stray. Most values have no entry.
    spoiled: SecondaryMap<Value, Block>,
    strays: Vec<Stray>,
    loaded: SecondaryMap<Value, bool>,
}

impl Stepper {
    /// Makes room for a value, which is kept until the program ends.
    pub fn declare(&mut self, value: Value, shape: Vec<usize>) -> Result<()> {
        let lanes = shape.iter().fold(1u64, |lanes, &length| lanes.saturating_mul(length as u64));
        self.elements = self.elements.saturating_add(lanes).saturating_add(STEP_COST as u64);
        self.shapes[value] = shape;
        if self.elements > MAX_ELEMENTS {
            let cause = format!("in eager mode, one program computes at most {MAX_ELEMENTS} elements");
            return Err(Error::new(ErrorKind::LimitExceeded, cause).remedy("Debug it on smaller tensors."));
        }
        Ok(())
    }

    pub fn set(&mut self, value: Value, number: Number) {
        self.blocks[value] = vec![number.bits()];
    }

    /// A value's lanes and lengths.
    pub fn get(&self, value: Value) -> (&[u64], &[usize]) {
        (&self.blocks[value], &self.shapes[value])
    }

    /// Runs `inst`, whose values have been declared.
    pub fn run(&mut self, kernel: &Kernel, inst: Inst, memory: &Memory, host: &mut dyn Host) -> Result<()> {
        let data = &kernel.insts[inst];
        if matches!(data.op, Op::Asm(_) | Op::Snippet(_) | Op::Network(..)) {
            let error = Error::new(ErrorKind::Unsupported, "the eager mode cannot run PTX or Triton code");
            return Err(error.remedy("Turn `ref_mode` off for this kernel.").at(kernel.location(inst)));
        }
        let mut written = Vec::new();
        let spoiled = match data.op.access() {
            Some(access) => {
                written = self.count_from_the_end(kernel, access);
                self.spoiled_by_access(kernel, inst, access)
            }
            None => self.spoiled_by(kernel, inst),
        };
        let outcome =
            if data.op.has_effect() { self.refuse(kernel, &spoiled) } else { Ok(()) }.and_then(|()| {
                let (shapes, blocks, program) =
                    (&self.shapes, std::mem::take(&mut self.blocks), self.program.clone());
                let mut machine =
                    Machine { kernel, memory, scalars: &[], host, shapes, blocks, program, work: 0 };
                let outcome = machine.step(inst);
                self.blocks = machine.blocks;
                outcome
            });
        written.into_iter().rev().for_each(|(index, block)| self.blocks[index] = block);
        let is_loaded = data.op.access().is_some() || data.op.operands().iter().any(|&it| self.loaded[it]);
        for &result in &data.results {
            self.loaded[result] = is_loaded;
            if spoiled.len() == self.blocks[result].len() && spoiled.iter().any(|&stray| stray != 0) {
                self.spoiled[result].clone_from(&spoiled);
            }
        }
        outcome
    }

    /// Notes the valid lanes of `index`, an index into a block, that are not below `length`.
    pub fn check_position(&mut self, inst: Inst, [index, length]: [Value; 2], valid: Option<Value>) {
        let (mut spoiled, size) = (self.spoiled_lanes(index), self.blocks[length][0] as i64);
        for (lane, &position) in self.blocks[index].iter().enumerate() {
            if position >= size as u64 && valid.is_none_or(|valid| self.blocks[valid][lane] != 0) {
                self.strays.push(Stray { inst, dim: None, position: position as i64, size });
                spoiled[lane] = self.strays.len() as u64;
            }
        }
        if spoiled.iter().any(|&stray| stray != 0) {
            self.spoiled[index] = spoiled;
        }
    }

    /// Refuses a value that decides what runs, if it comes from a stray.
    pub fn check_sound(&self, kernel: &Kernel, value: Value) -> Result<()> {
        self.refuse(kernel, &self.spoiled[value])
    }

    fn refuse(&self, kernel: &Kernel, spoiled: &[u64]) -> Result<()> {
        let Some(&number) = spoiled.iter().find(|&&stray| stray != 0) else { return Ok(()) };
        let Stray { inst, dim, position, size } = self.strays[number as usize - 1];
        let name = match dim.zip(kernel.insts[inst].op.access()) {
            Some((dim, access)) => format!("dimension {dim} of `{}`", kernel.tensors[access.tensor].name),
            None => "a dimension of a block".into(),
        };
        let cause = format!("the index reaches {position} in {name}, of size {size}");
        let remedy = "Keep the index in range, or discard those lanes with `torch.where` or an `extra_mask`.";
        Err(Error::new(ErrorKind::IndexOutOfRange, cause).remedy(remedy).at(kernel.location(inst)))
    }

    fn spoiled_lanes(&self, value: Value) -> Block {
        let mut lanes = self.spoiled[value].clone();
        lanes.resize(self.blocks[value].len(), 0);
        lanes
    }

    fn stray_at(&self, value: Value, lane: usize) -> u64 {
        self.spoiled[value].get(lane).copied().unwrap_or(0)
    }

    /// Lets the negative indices that come from memory count from the end. Gives them as they were.
    fn count_from_the_end(&mut self, kernel: &Kernel, access: &Access) -> Vec<(Value, Block)> {
        let mut written = Vec::new();
        for (&index, size) in access.indices.iter().zip(&kernel.tensors[access.tensor].sizes) {
            if self.loaded[index] && !runs(kernel, index) {
                let size = size.at_launch(&[]);
                let wrap = |&at: &u64| {
                    if (-size..0).contains(&(at as i64)) { (at as i64 + size) as u64 } else { at }
                };
                let wrapped = self.blocks[index].iter().map(wrap).collect();
                written.push((index, std::mem::replace(&mut self.blocks[index], wrapped)));
            }
        }
        written
    }

    fn spoiled_by_access(&mut self, kernel: &Kernel, inst: Inst, access: &Access) -> Block {
        let (op, mut spoiled) = (&kernel.insts[inst].op, Block::new());
        let operands = op.operands();
        // A store may run past its tensor with the zeros that a `where` has left.
        let chosen = if let Op::Store(_, value) = *op { Some(value) } else { None };
        let chosen = chosen.filter(|&value| is_chosen(kernel, value));
        for lane in 0..operands.first().map_or(1, |&operand| self.blocks[operand].len()) {
            if let Some(mask) = access.mask.filter(|&mask| self.blocks[mask][lane] == 0) {
                spoiled.push(self.stray_at(mask, lane));
                continue;
            }
            let mut stray = operands.iter().map(|&operand| self.stray_at(operand, lane)).max().unwrap_or(0);
            let is_idle = chosen.is_some_and(|value| self.blocks[value][lane] == 0);
            for (dim, (&index, size)) in
                access.indices.iter().zip(&kernel.tensors[access.tensor].sizes).enumerate()
            {
                let (position, size) = (self.blocks[index][lane] as i64, size.at_launch(&[]));
                if stray == 0 && !is_idle && !(0..size).contains(&position) {
                    self.strays.push(Stray { inst, dim: Some(dim), position, size });
                    stray = self.strays.len() as u64;
                }
            }
            spoiled.push(stray);
        }
        spoiled
    }

    /// Whether a lane holds `bits` for a reason other than a stray.
    fn is_surely(&self, value: Value, lane: usize, bits: u64) -> bool {
        self.blocks[value][lane] == bits && self.stray_at(value, lane) == 0
    }

    /// The strays of each lane that `inst` gives, or else of its operands.
    fn spoiled_by(&self, kernel: &Kernel, inst: Inst) -> Block {
        let data = &kernel.insts[inst];
        let inner = data.op.regions().into_iter().flat_map(|region| kernel.walk(region));
        let mut sources: Vec<Value> =
            inner.chain([inst]).flat_map(|it| kernel.insts[it].op.operands()).collect();
        sources.retain(|&source| !self.spoiled[source].is_empty());
        let (Some(&first), Some(&result)) = (sources.first(), data.results.first()) else {
            return sources.iter().flat_map(|&source| &self.spoiled[source]).copied().collect();
        };
        let mut out = vec![0; self.shapes[result].iter().product()];
        let any = |lane: usize| sources.iter().map(|&source| self.stray_at(source, lane)).max().unwrap_or(0);
        let each = |lane: &dyn Fn(usize) -> u64| (0..out.len()).map(lane).collect();
        let unless = |a, b, bits| {
            each(&|at| if self.is_surely(a, at, bits) || self.is_surely(b, at, bits) { 0 } else { any(at) })
        };
        match data.op {
            Op::View { source, ref dims } => {
                blocks::view(
                    &self.spoiled[source],
                    &self.shapes[source],
                    dims,
                    &self.shapes[result],
                    &mut out,
                );
            }
            Op::Gather { source, dim, index } => {
                let cuts = [source, index].map(|value| Cut::new(&self.shapes[value], dim));
                blocks::gather(&self.spoiled_lanes(source), &self.blocks[index], cuts, &mut out);
                out.iter_mut().zip(&self.spoiled[index]).for_each(|(out, &stray)| *out = stray.max(*out));
            }
            Op::Select { condition, on_true, on_false } => {
                let chosen = |at: usize| if self.blocks[condition][at] != 0 { on_true } else { on_false };
                out = each(&|at| self.stray_at(condition, at).max(self.stray_at(chosen(at), at)));
            }
            Op::Binary(BinaryOp::Mul | BinaryOp::And, a, b) => out = unless(a, b, 0),
            Op::Binary(BinaryOp::Or, a, b) if kernel.dtype(a) == DType::Bool => out = unless(a, b, 1),
            Op::Reduce { dim, .. } => {
                let all: Block = (0..self.blocks[first].len()).map(any).collect();
                out = blocks::fold(BinaryOp::Max, DType::U64, &all, Cut::new(&self.shapes[first], dim));
            }
            Op::Scan { dim, reverse, .. } => {
                let cut = Cut::new(&self.shapes[result], dim);
                for line in cut.lines() {
                    let lanes =
                        (0..cut.length).map(|turn| if reverse { cut.length - 1 - turn } else { turn });
                    lanes.map(|lane| cut.position(line, lane)).fold(0, |before, at| {
                        out[at] = any(at).max(before);
                        out[at]
                    });
                }
            }
            Op::Dot { lhs, rhs, acc, .. } => {
                let &[.., rows, depth] = &self.shapes[lhs][..] else { return out };
                let columns = self.shapes[rhs][self.shapes[rhs].len() - 1];
                let term = |at: usize, k: usize| {
                    let (a, b) = (
                        at / columns * depth + k,
                        (at / columns / rows * depth + k) * columns + at % columns,
                    );
                    let is_zero = self.is_surely(lhs, a, 0) || self.is_surely(rhs, b, 0);
                    if is_zero { 0 } else { self.stray_at(lhs, a).max(self.stray_at(rhs, b)) }
                };
                out = each(&|at| (0..depth).map(|k| term(at, k)).fold(self.stray_at(acc, at), u64::max));
            }
            // Elementwise, as the loops of the library's formulas are too.
            _ => out = each(&any),
        }
        out
    }
}

fn is_chosen(kernel: &Kernel, value: Value) -> bool {
    match kernel.op(value) {
        Some(&(Op::Cast(source) | Op::View { source, .. })) => is_chosen(kernel, source),
        op => matches!(op, Some(Op::Select { .. })),
    }
}
