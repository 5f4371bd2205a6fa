//! Accesses that are legal and almost surely wrong: an index that leaves its tensor in the traced call, and a
//! store that several programs make to one element. Only what is certain is reported, so most go unseen.

use super::control::Construct;
use crate::builder::{Builder, Operand};
use crate::{Access, BinaryOp, Error, ErrorKind, Op, Size, Step, SymbolDef, Tensor, Value};

/// What a value may depend on: bit `d` for the program's place along dimension `d` of the grid.
pub(crate) type Sources = u64;

/// How many additions of constants an index is followed through.
const OFFSET_DEPTH: u32 = 8;

impl Builder {
    /// In the order of the source, at most one of a kind for each line.
    pub fn warnings(&self) -> &[Error] {
        &self.warnings
    }

    fn warn(&mut self, kind: ErrorKind, cause: String) {
        let warning = self.error(kind, cause, "");
        let line = |error: &Error| error.location.as_ref().map(|at| at.line);
        if !self.warnings.iter().any(|seen| seen.kind == kind && line(seen) == line(&warning)) {
            self.warnings.push(warning);
        }
    }

    pub(crate) fn sources_of(&self, values: impl IntoIterator<Item = Value>) -> Sources {
        values.into_iter().fold(0, |all, value| all | self.sources[value])
    }

    pub(crate) fn sources_of_op(&self, op: &Op) -> Sources {
        let own = match *op {
            Op::ProgramId(dim) => 1 << dim.min(62),
            Op::Atomic { .. } | Op::Slot(_) | Op::Asm(_) => Sources::MAX,
            _ => 0,
        };
        let yields = op.regions().into_iter().flat_map(|region| self.kernel.regions[region].yields.clone());
        own | self.sources_of(op.operands().into_iter().chain(yields))
    }

    pub(crate) fn example_int(&self, operand: Operand) -> Option<i128> {
        match self.example(operand)? {
            Operand::Int(value) => Some(value),
            _ => None,
        }
    }

    /// Notes that `index` runs over Python's `range`, if the host knows its bounds.
    pub(crate) fn note_range(&mut self, index: Value, bounds: [Operand; 3]) {
        if let [Some(begin), Some(end), Some(step)] = bounds.map(|bound| self.example_int(bound))
            && (end - begin).signum() * step.signum() > 0
        {
            let last = begin + (end - begin - step.signum()) / step * step;
            self.ranges.insert(index, (begin.min(last), begin.max(last)));
        }
    }

    /// The least and the greatest value that `index` really takes, in its valid lanes.
    fn extremes(&self, index: Value, depth: u32) -> Option<(i128, i128)> {
        let known = self.examples.get(&index).map(|number| (number.as_int(), number.as_int()));
        known.or_else(|| self.ranges.get(&index).copied()).or_else(|| {
            let depth = depth.checked_sub(1)?;
            match *self.kernel.op(index)? {
                Op::View { source, .. } => self.extremes(source, depth),
                Op::Cast(source) if self.dtype_of(source).is_int() => self.extremes(source, depth),
                Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub), a, b) => {
                    let (a, b) = (self.extremes(a, depth)?, self.extremes(b, depth)?);
                    let b = if op == BinaryOp::Sub { (-b.1, -b.0) } else { b };
                    (a.0 == a.1 || b.0 == b.1).then_some((a.0 + b.0, a.1 + b.1))
                }
                _ => None,
            }
        })
    }

    /// Whether every program of the traced call gets to the current place.
    fn is_always_reached(&self) -> bool {
        self.scopes.iter().all(|scope| match scope.construct {
            Construct::Body => true,
            Construct::For { range: [begin, end, _], .. } => {
                let [begin, end] = [begin, end].map(|bound| self.example_int(Operand::Scalar(bound)));
                begin.zip(end).is_some_and(|(begin, end)| begin != end)
            }
            _ => false,
        })
    }

    fn example_size(&self, size: Size) -> i128 {
        match size {
            Size::Const(value) => value.into(),
            Size::Param(scalar) => self.scalar_examples[scalar].as_int(),
        }
    }

    /// For an access that has no mask but those of its axes.
    pub(crate) fn check_bounds(&mut self, access: &Access) {
        let tensor = &self.kernel.tensors[access.tensor];
        let sizes: Vec<i128> = tensor.sizes.iter().map(|&size| self.example_size(size)).collect();
        let has_programs =
            self.kernel.grid.iter().all(|dim| self.example_size(dim.begin) != self.example_size(dim.end));
        if !has_programs || !self.is_always_reached() || sizes.contains(&0) {
            return;
        }
        let name = tensor.name.clone();
        for (dim, (&index, size)) in access.indices.iter().zip(sizes).enumerate() {
            let stray = self.extremes(index, OFFSET_DEPTH).and_then(|(least, greatest)| {
                [least, greatest].into_iter().find(|position| !(0..size).contains(position))
            });
            if let Some(position) = stray {
                let cause =
                    format!("the index reaches {position} in dimension {dim} of `{name}`, of size {size}");
                self.warn(ErrorKind::IndexOutOfRange, cause);
            }
        }
    }

    /// Whether dimension `dim` of the grid has several programs under some config.
    fn has_several_programs(&self, dim: usize) -> bool {
        let dim = self.kernel.grid[dim];
        let least_step = match dim.step {
            Step::Index(step) => Some(self.example_size(step).abs()),
            Step::Tile(crate::Axis::Symbol(symbol)) => match self.kernel.symbols[symbol] {
                SymbolDef::Tuned { min, .. } | SymbolDef::Given(min) => Some(min.into()),
                _ => None,
            },
            Step::Tile(_) => None,
        };
        least_step
            .is_some_and(|step| step < (self.example_size(dim.end) - self.example_size(dim.begin)).abs())
    }

    /// For a store of `value`. `place` is all that says which elements it writes.
    pub(crate) fn check_race(&mut self, place: impl Iterator<Item = Value>, tensor: Tensor, value: Value) {
        let control = self.scopes.iter().fold(0, |all, scope| {
            all | match scope.construct {
                Construct::Body => 0,
                Construct::For { range, .. } => self.sources_of(range),
                Construct::Then { condition } | Construct::Else { condition, .. } => self.sources[condition],
                _ => Sources::MAX,
            }
        });
        // A value that an atomic gave says nothing of which programs differ.
        let varying = Some(self.sources[value]).filter(|&sources| sources != Sources::MAX).unwrap_or(0);
        let racing = varying & !(control | self.sources_of(place));
        let dims = 0..self.kernel.grid.len().min(62);
        if let Some(dim) =
            dims.into_iter().find(|&dim| racing >> dim & 1 == 1 && self.has_several_programs(dim))
        {
            let name = &self.kernel.tensors[tensor].name;
            let cause = format!(
                "the programs along dimension {dim} of the root loop run in parallel, and store different \
                 values to the same elements of `{name}`"
            );
            self.warn(ErrorKind::RacingStores, cause);
        }
    }
}
