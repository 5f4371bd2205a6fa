//! The eager mode: what the builder makes is run at once, so the front end can show real values.
//!
//! Each program has a builder of its own. The front end decides branches itself, and opens a loop anew for each
//! turn. So every rule of the language is the builder's as always, and only the joins are left out.

use super::rules::control::Construct;
use super::{Block, Builder, Operand};
use crate::interpret::Stepper;
use crate::{
    Axis, DType, Error, GridDim, Host, Inst, Memory, Number, Op, PrimaryMap, Region, Result, SecondaryMap,
    Site, Step, Symbol, Tensor, TensorParam, Value,
};
use std::collections::BTreeMap;

/// The values of a block.
pub struct Lanes {
    /// As a contiguous tensor holds them.
    pub bytes: Vec<u8>,
    pub shape: Vec<usize>,
    /// The lengths without the invalid lanes at the end of each dimension.
    pub valid: Vec<usize>,
}

/// The state of one program.
#[derive(Default)]
pub struct Eager {
    pub block_sizes: BTreeMap<Site, u64>,
    /// Which turn the next loop that is opened makes.
    pub turn: i64,
    /// Whether the loop that was opened last has that many.
    pub has_turn: bool,
    stepper: Stepper,
    lengths: PrimaryMap<Symbol, u64>,
    /// How many instructions of each region have run.
    done: SecondaryMap<Region, Option<usize>>,
}

impl Builder {
    /// Values then outlive the turn that made them, and a program may be of any length.
    pub fn make_eager(&mut self) {
        self.is_eager = true;
    }

    pub fn tensors(&self) -> &PrimaryMap<Tensor, TensorParam> {
        &self.kernel.tensors
    }
}

impl Eager {
    /// `program` is its position along each dimension of the grid.
    pub fn new(block_sizes: BTreeMap<Site, u64>, program: Vec<u64>) -> Self {
        let mut eager = Eager { block_sizes, ..Eager::default() };
        eager.stepper.program = program;
        eager
    }

    /// How many programs each dimension of the grid has.
    pub fn programs(&mut self, b: &Builder) -> Result<Vec<u64>> {
        self.measure(b)?;
        let fixed = |step| {
            if let Step::Tile(axis) = step { Step::Tile(Axis::Fixed(self.length(b, axis))) } else { step }
        };
        Ok(b.kernel.grid.iter().map(|&dim| GridDim { step: fixed(dim.step), ..dim }.count(&[])).collect())
    }

    fn measure(&mut self, b: &Builder) -> Result<()> {
        if self.lengths.len() < b.kernel.symbols.len() {
            self.lengths = b.kernel.symbol_lengths(&|site| self.block_sizes.get(&site).copied())?;
        }
        Ok(())
    }

    fn length(&self, b: &Builder, axis: Axis) -> u64 {
        match b.canonical(axis) {
            Axis::Fixed(length) => length,
            Axis::Symbol(symbol) => self.lengths[symbol],
        }
    }

    /// Runs what has been built since the last call. Gives false inside a combine function, which has no values.
    pub fn catch_up(&mut self, b: &Builder, memory: &Memory, host: &mut dyn Host) -> Result<bool> {
        b.check()?;
        self.measure(b)?;
        for scope in &b.scopes {
            let region = &b.kernel.regions[scope.region];
            match scope.construct {
                Construct::For { range, .. } if self.done[scope.region].is_none() => {
                    self.begin_turn(b, region.params[0], range)?;
                }
                Construct::For { .. } | Construct::Body => {}
                _ => return Ok(false),
            }
            for &inst in &region.insts[*self.done[scope.region].get_or_insert(0)..] {
                self.done[scope.region] = self.done[scope.region].map(|count| count + 1);
                self.run(b, inst, memory, host)?;
            }
        }
        Ok(true)
    }

    fn begin_turn(&mut self, b: &Builder, index: Value, range: [Value; 3]) -> Result<()> {
        range.iter().try_for_each(|&bound| self.stepper.check_sound(&b.kernel, bound))?;
        let [begin, end, step] = range.map(|bound| i128::from(self.stepper.get(bound).0[0] as i64));
        let position = begin + i128::from(self.turn) * step;
        self.has_turn = step > 0 && position < end || step < 0 && position > end;
        self.stepper.set(index, Number::from_int(b.dtype_of(index), position));
        Ok(())
    }

    fn run(&mut self, b: &Builder, inst: Inst, memory: &Memory, host: &mut dyn Host) -> Result<()> {
        let (kernel, data) = (&b.kernel, &b.kernel.insts[inst]);
        for part in data.op.regions().into_iter().flat_map(|region| kernel.walk(region)).chain([inst]) {
            let params =
                kernel.insts[part].op.regions().into_iter().flat_map(|it| &kernel.regions[it].params);
            for &value in kernel.insts[part].results.iter().chain(params) {
                let shape = kernel.ty(value).axes.iter().map(|&axis| self.length(b, axis) as usize).collect();
                self.stepper.declare(value, shape).map_err(|error| error.at(kernel.location(inst)))?;
            }
        }
        if let Op::Length(axis) = data.op {
            let length = Number::from_int(b.dtype_of(data.results[0]), self.length(b, axis).into());
            self.stepper.set(data.results[0], length);
            return Ok(());
        }
        self.stepper.run(kernel, inst, memory, host)?;
        // Only a cast to its own dtype can be an index into a block.
        if matches!(data.op, Op::Cast(index) if b.dtype_of(index) == b.dtype_of(data.results[0]))
            && let Some(position) = b.positions.iter().rfind(|position| position.value == data.results[0])
        {
            self.stepper.check_position(inst, [position.value, position.length], position.valid);
        }
        Ok(())
    }

    /// Ends a turn of the innermost loop. Takes each block that has changed with what it was, and gives what the
    /// loop carries on.
    pub fn end_turn(
        &mut self,
        b: &mut Builder,
        changes: &[[Block; 2]],
        memory: &Memory,
        host: &mut dyn Host,
    ) -> Result<Vec<Block>> {
        let keep_invalid = |&[old, next]: &[Block; 2]| {
            let is_carried = b.type_of(old.value) == b.type_of(next.value);
            is_carried.then(|| b.where_valid(next, old.value))
        };
        let values: Vec<Option<Value>> = changes.iter().map(keep_invalid).collect();
        let outcome = self.catch_up(b, memory, host);
        b.close(Vec::new())?;
        outcome?;
        let carry = |(&[old, next], value): (&[Block; 2], Option<Value>)| {
            value.map_or(next, |it| b.carried_out(it, old, next))
        };
        Ok(changes.iter().zip(values).map(carry).collect())
    }

    /// The values of `operand`, if it has any.
    pub fn read(
        &mut self,
        b: &mut Builder,
        operand: Operand,
        memory: &Memory,
        host: &mut dyn Host,
    ) -> Result<Option<Lanes>> {
        let value = operand.value().ok_or_else(|| Error::internal("a constant has no lanes"))?;
        if !self.catch_up(b, memory, host)? {
            return Ok(None);
        }
        let mask = operand.block().and_then(|block| b.valid_lanes(block));
        self.catch_up(b, memory, host)?;
        let (lanes, shape) = self.stepper.get(value);
        let width = b.dtype_of(value).bytes() as usize;
        let mut bytes = Vec::with_capacity(lanes.len() * width);
        lanes.iter().for_each(|lane| bytes.extend_from_slice(&lane.to_le_bytes()[..width]));
        let valid = mask.map_or_else(|| shape.to_vec(), |mask| reach(self.stepper.get(mask).0, shape));
        Ok(Some(Lanes { bytes, shape: shape.to_vec(), valid }))
    }

    /// Python's `bool(operand)`, for a branch.
    pub fn decide(
        &mut self,
        b: &mut Builder,
        operand: Operand,
        memory: &Memory,
        host: &mut dyn Host,
    ) -> Result<bool> {
        let truth = b.truth(operand)?;
        let truth = b.convert(truth, DType::Bool);
        if !self.catch_up(b, memory, host)? {
            return Err(b
                .misuse("a combine function cannot branch on its arguments")
                .remedy("Use `torch.where`."));
        }
        self.stepper.check_sound(&b.kernel, truth)?;
        Ok(self.stepper.get(truth).0[0] != 0)
    }
}

/// How far the true lanes of a mask reach along each dimension.
fn reach(mask: &[u64], shape: &[usize]) -> Vec<usize> {
    if !mask.contains(&0) {
        return shape.to_vec();
    }
    let mut reach = vec![0; shape.len()];
    for (mut lane, _) in mask.iter().enumerate().filter(|&(_, &on)| on != 0) {
        for (most, length) in reach.iter_mut().zip(shape).rev() {
            (*most, lane) = ((lane % length + 1).max(*most), lane / length);
        }
    }
    reach
}
