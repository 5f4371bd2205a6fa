//! The reference meaning of a kernel: it runs the programs one after another, a whole block per operation.

mod access;
mod blocks;
mod stepper;

use crate::{
    Combine, DType, EntityRef, Error, ErrorKind, Host, Inst, Kernel, Memory, Number, Op, PrintPart, Region,
    Result, SecondaryMap, Value, lanes,
};
use blocks::Cut;
pub(crate) use stepper::Stepper;

/// The most elements that all of a kernel's blocks may have together. Each takes eight bytes.
const MAX_ELEMENTS: u64 = 1 << 28;
/// About how many element operations run between two calls of [`Host::poll`].
const POLL_INTERVAL: usize = 1 << 20;
/// The fixed cost of an operation or a loop turn, counted as element operations.
const STEP_COST: usize = 32;

/// Runs a specialised kernel that verifies. `scalars` holds each scalar parameter as [`Number::bits`].
pub fn interpret(kernel: &Kernel, memory: &Memory, scalars: &[u64], host: &mut dyn Host) -> Result<()> {
    if !kernel.symbols.is_empty()
        || memory.tensors() != kernel.tensors.len()
        || scalars.len() != kernel.scalars.len()
    {
        return Err(Error::internal("the interpreter needs a specialised kernel and all of its arguments"));
    }
    let counts: Vec<u64> = kernel.grid.iter().map(|dim| dim.count(scalars)).collect();
    let shapes = shapes(kernel)?;
    let mut machine = Machine {
        kernel,
        memory,
        scalars,
        host,
        shapes: &shapes,
        blocks: SecondaryMap::new(),
        program: vec![0; counts.len()],
        work: 0,
    };
    for linear in 0..counts.iter().copied().fold(1, u64::saturating_mul) {
        let mut rest = linear;
        for (position, count) in machine.program.iter_mut().zip(&counts).rev() {
            (*position, rest) = (rest % count, rest / count);
        }
        machine.run(kernel.body)?;
    }
    Ok(())
}

/// The lengths of each live value. It refuses what cannot be run, before anything is written.
fn shapes(kernel: &Kernel) -> Result<SecondaryMap<Value, Vec<usize>>> {
    kernel.require_one_node()?;
    kernel.require_no_snippet()?;
    let mut shapes = SecondaryMap::new();
    let mut elements = 0u64;
    for inst in kernel.walk(kernel.body) {
        let data = &kernel.insts[inst];
        if matches!(data.op, Op::Asm(_)) {
            let error = Error::new(ErrorKind::Unsupported, "the interpreter cannot run inline PTX");
            return Err(error.remedy("Run this kernel on CUDA tensors.").at(kernel.location(inst)));
        }
        let params = data.op.regions().into_iter().flat_map(|region| &kernel.regions[region].params);
        for &value in data.results.iter().chain(params) {
            elements = elements.saturating_add(kernel.ty(value).elements());
            shapes[value] = kernel.ty(value).lengths().into_iter().map(|length| length as usize).collect();
        }
        if elements > MAX_ELEMENTS {
            let cause = format!("the interpreter holds at most {MAX_ELEMENTS} elements of blocks at a time");
            let error = Error::new(ErrorKind::LimitExceeded, cause).remedy("Choose smaller block sizes.");
            return Err(error.at(kernel.location(inst)));
        }
    }
    Ok(shapes)
}

/// A block's elements in row-major order, as [`Number::bits`].
type Block = Vec<u64>;

struct Machine<'a> {
    kernel: &'a Kernel,
    memory: &'a Memory<'a>,
    scalars: &'a [u64],
    host: &'a mut dyn Host,
    shapes: &'a SecondaryMap<Value, Vec<usize>>,
    /// Each value keeps its buffer from one program to the next.
    blocks: SecondaryMap<Value, Block>,
    program: Vec<u64>,
    work: usize,
}

impl Machine<'_> {
    fn spend(&mut self, work: usize) -> Result<()> {
        self.work += STEP_COST + work;
        if self.work >= POLL_INTERVAL {
            self.work = 0;
            self.host.poll()?;
        }
        Ok(())
    }

    fn run(&mut self, region: Region) -> Result<()> {
        let kernel = self.kernel;
        for &inst in &kernel.regions[region].insts {
            self.step(inst)?;
        }
        self.spend(0)
    }

    /// Runs a region on `arguments` and gives what it yields.
    fn call(&mut self, region: Region, arguments: impl IntoIterator<Item = Block>) -> Result<Vec<Block>> {
        let data = &self.kernel.regions[region];
        self.bind(&data.params, arguments);
        self.run(region)?;
        Ok(self.copies(&data.yields))
    }

    fn bind(&mut self, values: &[Value], blocks: impl IntoIterator<Item = Block>) {
        for (&value, block) in values.iter().zip(blocks) {
            self.blocks[value] = block;
        }
    }

    fn copies(&self, values: &[Value]) -> Vec<Block> {
        values.iter().map(|&value| self.blocks[value].clone()).collect()
    }

    fn scalar(&self, value: Value) -> i64 {
        self.blocks[value][0] as i64
    }

    fn step(&mut self, inst: Inst) -> Result<()> {
        let data = &self.kernel.insts[inst];
        let results = match &data.op {
            Op::For { begin, end, step, inits, body } => {
                self.run_for([*begin, *end, *step].map(|bound| self.scalar(bound)), inits, *body)?
            }
            Op::While { inits, condition, body } => {
                let mut carried = self.copies(inits);
                while self.call(*condition, carried.clone())?[0][0] != 0 {
                    carried = self.call(*body, carried)?;
                }
                carried
            }
            Op::If { condition, then, otherwise } => {
                self.call(if self.scalar(*condition) != 0 { *then } else { *otherwise }, [])?
            }
            Op::Composite(composite) => self.call(composite.body, [])?,
            Op::Rule { outputs, .. } => self.copies(outputs),
            Op::Reduce { inputs, dim, combine } => self.reduce(inputs, *dim, *combine)?,
            Op::Scan { inputs, dim, reverse, combine } => self.scan(inputs, *dim, *reverse, *combine)?,
            Op::Store(access, value) => {
                self.store(access, *value);
                Vec::new()
            }
            Op::Assert { condition, kind, message } => {
                if self.blocks[*condition].contains(&0) {
                    return Err(Error::new(*kind, message).at(self.kernel.location(inst)));
                }
                Vec::new()
            }
            Op::Fence => {
                std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
                Vec::new()
            }
            Op::Pause(nanoseconds) => {
                self.host.poll()?;
                vec![vec![crate::pause(self.scalar(*nanoseconds))]]
            }
            Op::Print(parts) => {
                let line: String = parts.iter().map(|part| self.render(part)).collect();
                self.host.print(&line);
                Vec::new()
            }
            op => {
                let result = data.results[0];
                let mut out = std::mem::take(&mut self.blocks[result]);
                out.resize(self.shapes[result].iter().product(), 0);
                self.compute(op, result, &mut out);
                let depth = if let Op::Dot { lhs, .. } = op { self.shapes[*lhs].last() } else { None };
                let work = out.len() * depth.unwrap_or(&1);
                self.blocks[result] = out;
                return self.spend(work);
            }
        };
        self.bind(&data.results, results);
        Ok(())
    }

    /// Evaluates an operation that has one result and no regions.
    fn compute(&self, op: &Op, result: Value, out: &mut [u64]) {
        let dtype = self.kernel.dtype(result);
        let dtype_of = |value: &Value| self.kernel.dtype(*value);
        let block = |value: &Value| &self.blocks[*value][..];
        let shape = |value: &Value| &self.shapes[*value][..];
        let int = |value: u64| Number::from_int(dtype, value.into()).bits();
        match op {
            Op::Const(number) => out[0] = number.bits(),
            Op::Param(scalar) => out[0] = Number::from_bits(dtype, self.scalars[scalar.index()]).bits(),
            Op::ProgramId(dim) => out[0] = int(self.program[*dim]),
            Op::Length(axis) => out[0] = int(axis.fixed().expect("the kernel is specialised")),
            Op::Iota => out.iter_mut().zip(0..).for_each(|(out, lane)| *out = int(lane)),
            Op::View { source, dims } => {
                blocks::view(block(source), shape(source), dims, shape(&result), out)
            }
            Op::Reshape(source) | Op::Slot(source) | Op::Detach(source) => out.copy_from_slice(block(source)),
            Op::Gather { source, dim, index } => {
                let cuts = [source, index].map(|value| Cut::new(shape(value), *dim));
                blocks::gather(block(source), block(index), cuts, out);
            }
            Op::Unary(op, a) => lanes::unary(*op, dtype, block(a), out),
            Op::Binary(op, a, b) => lanes::binary(*op, dtype, block(a), block(b), out),
            Op::Compare(op, a, b) => lanes::compare(*op, dtype_of(a), block(a), block(b), out),
            Op::Select { condition, on_true, on_false } => {
                lanes::select(block(condition), block(on_true), block(on_false), out);
            }
            Op::Cast(a) => lanes::cast(dtype_of(a), dtype, block(a), out),
            Op::Bitcast(a) => lanes::bitcast(dtype, block(a), out),
            Op::Dot { lhs, rhs, acc, .. } => {
                blocks::dot([lhs, rhs, acc].map(|value| (dtype_of(value), block(value))), shape(rhs), out);
            }
            Op::Load(access) => self.load(access, out),
            Op::Atomic { op, access, value, expected, .. } => {
                self.atomic(*op, access, *value, *expected, out)
            }
            Op::Asm(_)
            | Op::Snippet(_)
            | Op::Store(..)
            | Op::Assert { .. }
            | Op::Print(_)
            | Op::Fence
            | Op::Pause(_)
            | Op::Network(..) => {
                unreachable!("refused or run by the caller")
            }
            Op::Composite(_)
            | Op::Rule { .. }
            | Op::Reduce { .. }
            | Op::Scan { .. }
            | Op::For { .. }
            | Op::While { .. }
            | Op::If { .. } => {
                unreachable!("run by the caller")
            }
        }
    }

    fn run_for(&mut self, [begin, end, step]: [i64; 3], inits: &[Value], body: Region) -> Result<Vec<Block>> {
        let mut carried = self.copies(inits);
        let mut next = Some(begin);
        while let Some(index) = next.filter(|&index| step > 0 && index < end || step < 0 && index > end) {
            carried = self.call(body, std::iter::once(vec![index as u64]).chain(carried))?;
            next = index.checked_add(step);
        }
        Ok(carried)
    }

    fn reduce(&mut self, inputs: &[Value], dim: usize, combine: Combine) -> Result<Vec<Block>> {
        let cut = Cut::new(&self.shapes[inputs[0]], dim);
        if let Combine::Binary(op) = combine {
            return Ok(vec![blocks::fold(op, self.kernel.dtype(inputs[0]), &self.blocks[inputs[0]], cut)]);
        }
        let scanned = self.scan(inputs, dim, false, combine)?;
        let last = |block: Block| cut.lines().map(|line| block[cut.position(line, cut.length - 1)]).collect();
        Ok(scanned.into_iter().map(last).collect())
    }

    fn scan(&mut self, inputs: &[Value], dim: usize, reverse: bool, combine: Combine) -> Result<Vec<Block>> {
        let cut = Cut::new(&self.shapes[inputs[0]], dim);
        let dtype = self.kernel.dtype(inputs[0]);
        let mut parts = self.copies(inputs);
        for line in cut.lines() {
            let position =
                |turn: usize| cut.position(line, if reverse { cut.length - 1 - turn } else { turn });
            for turn in 1..cut.length {
                self.join(combine, dtype, &mut parts, position(turn - 1), position(turn))?;
            }
        }
        Ok(parts)
    }

    /// Combines the elements at `left` and `right` of `parts`, into `right`.
    fn join(
        &mut self,
        with: Combine,
        dtype: DType,
        parts: &mut [Block],
        left: usize,
        right: usize,
    ) -> Result<()> {
        match with {
            Combine::Binary(op) => {
                let [a, b] = [left, right].map(|at| Number::from_bits(dtype, parts[0][at]));
                parts[0][right] = a.binary(op, b).bits();
            }
            Combine::Region(region) => {
                let data = &self.kernel.regions[region];
                let arguments =
                    [left, right].into_iter().flat_map(|at| parts.iter().map(move |part| part[at]));
                for (&param, argument) in data.params.iter().zip(arguments) {
                    self.blocks[param].clear();
                    self.blocks[param].push(argument);
                }
                self.run(region)?;
                for (part, &value) in parts.iter_mut().zip(&data.yields) {
                    part[right] = self.blocks[value][0];
                }
            }
        }
        Ok(())
    }

    fn render(&self, part: &PrintPart) -> String {
        match part {
            PrintPart::Text(text) => text.clone(),
            PrintPart::Value(v) => blocks::render(self.kernel.dtype(*v), &self.blocks[*v], &self.shapes[*v]),
        }
    }
}
