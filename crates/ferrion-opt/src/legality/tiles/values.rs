//! What each operation without regions makes of its operands' dependence on a tile.

use super::Walk;
use super::marks::{self, *};
use ferrion_ir::{Access, Axis, BinaryOp, Combine, DType, Inst, Op, Step, Symbol, SymbolDef, UnaryOp, Value};

impl Walk<'_> {
    pub(super) fn result(&self, inst: Inst, tile: Symbol) -> Dependence {
        let (kernel, data) = (self.of.kernel, &self.of.kernel.insts[inst]);
        let Some(&result) = data.results.first() else { return NONE };
        let (get, operand) = (|value| self.get(value, tile), |value| self.operand(value, tile));
        let along = |value: Value, dim: usize| self.is_along(kernel.ty(value).axes[dim], tile);
        let binary_of = |combine| if let Combine::Binary(op) = combine { Some(op) } else { None };
        // A block with the tile's axis twice relates each lane to the others.
        let joined = |input: Dependence, op| match self.has_axis(result, tile) {
            true => input.mixed(Part::No, data.loc),
            false => input.reduced(op, data.loc),
        };
        // Sums and extrema of parts, over other axes, are parts.
        let across = |input: Dependence, op: Option<BinaryOp>| match op {
            Some(op) if input.part.merges_by(op) => input,
            _ => input.merging(Part::No),
        };
        let inputs = |inputs: &[Value]| inputs.iter().fold(NONE, |all, &input| all.or(get(input)));
        match data.op {
            Op::ProgramId(dim) => match kernel.grid[dim].step {
                Step::Tile(axis) if self.is_along(axis, tile) => Dependence::of(BOUND | ID),
                _ => NONE,
            },
            Op::Length(_) => Dependence::of(SIZE),
            Op::Iota => Dependence::of(POSITION),
            Op::Reshape(source) if self.tells_parts_apart(result, tile) => {
                let source = get(source);
                Dependence { origin: source.origin.or(Some(data.loc)), ..source.with(HALVED) }
            }
            Op::View { source, .. } | Op::Reshape(source) | Op::Bitcast(source) => get(source),
            Op::Cast(source) if kernel.dtype(source) == DType::Bool => uncertain(get(source)),
            Op::Cast(source) if kernel.dtype(result) == DType::Bool => uncertain(get(source)),
            Op::Cast(source) => get(source),
            Op::Unary(UnaryOp::Neg | UnaryOp::Not, a) => get(a).merging(get(a).part.negated()),
            Op::Unary(op, a) => match (op, get(a).part) {
                (UnaryOp::Exp | UnaryOp::Exp2, Part::By(BinaryOp::Add)) => {
                    get(a).merging(Part::By(BinaryOp::Mul))
                }
                (UnaryOp::Log | UnaryOp::Log2, Part::By(BinaryOp::Mul)) => {
                    get(a).merging(Part::By(BinaryOp::Add))
                }
                (_, Part::By(BinaryOp::Add)) => get(a).merging(Part::No),
                _ => get(a),
            },
            Op::Binary(BinaryOp::Mul, a, b) if self.unshifted(a, b).is_some() => {
                self.all(self.unshifted(a, b), tile)
            }
            Op::Binary(BinaryOp::Mod | BinaryOp::Rem, a, b) if self.is_column(a, b) => Dependence::of(WALKS),
            Op::Binary(BinaryOp::Add, a, b)
                if [(a, b), (b, a)]
                    .iter()
                    .any(|&(sum, term)| get(sum).has(STATE) && self.is_flag(term, tile)) =>
            {
                get(a).or(get(b)).with(COUNT)
            }
            Op::Binary(op, a, b) => marks::binary(op, operand(a), operand(b), kernel.dtype(a).is_int()),
            Op::Compare(op, a, b) => marks::compare(op, operand(a), operand(b), kernel.ty(a).rank() > 0),
            Op::Select { condition, on_true, on_false } => {
                marks::select(get(condition), operand(on_true), operand(on_false))
            }
            Op::Reduce { inputs: ref list, dim, combine } if along(list[0], dim) => {
                joined(inputs(list), binary_of(combine))
            }
            Op::Scan { inputs: ref list, dim, combine, .. } if along(list[0], dim) => {
                let part = binary_of(combine).map_or(Part::Perhaps, Part::By);
                inputs(list).mixed(if inputs(list).is_joint() { Part::No } else { part }, data.loc)
            }
            Op::Reduce { inputs: ref list, combine, .. } | Op::Scan { inputs: ref list, combine, .. } => {
                across(inputs(list), binary_of(combine))
            }
            Op::Dot { lhs, rhs, acc, .. } => {
                let mut product = marks::binary(BinaryOp::Mul, operand(lhs), operand(rhs), false);
                product = match along(lhs, kernel.ty(lhs).rank() - 1) {
                    true => joined(product, Some(BinaryOp::Add)),
                    false => across(product, Some(BinaryOp::Add)),
                };
                marks::binary(BinaryOp::Add, operand(acc), Operand { on: product, constant: None }, false)
            }
            Op::Gather { source, dim, index } if along(source, dim) => {
                let (source, index) = (get(source), get(index));
                if index.has(LENGTH | SIZE | BOUND) && !index.has(POSITION) {
                    // One lane that the tile's bounds name, such as the last.
                    let picked = source.without(WALKS).with(REDUCED).merging(Part::Perhaps);
                    return Dependence { origin: source.origin.or(Some(data.loc)), ..picked };
                }
                let index = if index.has(LENGTH) { index.without(REDUCED | LENGTH) } else { index };
                let moves = !index.is_joint()
                    && (!source.is_joint() || source.part == Part::Moved)
                    && !source.has(POSITION);
                let part = if moves && self.has_axis(result, tile) { Part::Moved } else { Part::No };
                source.and(index.without(POSITION | EDGE)).mixed(part, data.loc)
            }
            Op::Gather { source, index, .. } if !get(index).has(!RECALLED) => get(source),
            Op::Load(ref access) => {
                let place = self.place(access, tile);
                let is_written = self.of.written.contains(&kernel.tensors[access.tensor].alias_set);
                let recalled = if is_written && !place.has(WALKS) { RECALLED } else { 0 };
                place
                    .merging(place.part.decided())
                    .with(recalled | if place.has(STATE) { TRUSTED } else { 0 })
            }
            Op::Atomic { .. } | Op::Slot(_) | Op::Snippet(_) => Dependence::of(TRUSTED),
            ref op => self.all(op.operands(), tile),
        }
    }

    /// Whether these are the two sides of `arange(t.block_size * width) % width`, which no block size reaches.
    fn is_column(&self, flat: Value, width: Value) -> bool {
        let kernel = self.of.kernel;
        let (Some(Op::Iota), [Axis::Symbol(symbol)]) =
            (kernel.op(self.of.uncast(flat)), &kernel.ty(flat).axes[..])
        else {
            return false;
        };
        let SymbolDef::Product { numerator, denominator: 1, .. } = kernel.symbols[*symbol] else {
            return false;
        };
        kernel.constant(width).is_some_and(|width| numerator.is_multiple_of(width.as_int() as u64))
    }

    /// The `x` of `exp(x - shift) * exp(shift)`, which is the same under any shift.
    fn unshifted(&self, a: Value, b: Value) -> Option<Value> {
        let kernel = self.of.kernel;
        let bare = |value: Value| {
            let inner = |&value: &Value| match *kernel.op(value)? {
                Op::Cast(source) | Op::View { source, .. } => Some(source),
                _ => None,
            };
            std::iter::successors(Some(value), inner).last().unwrap_or(value)
        };
        let exponent = |value| {
            if let &Op::Unary(UnaryOp::Exp, x) = kernel.op(bare(value))? { Some(bare(x)) } else { None }
        };
        let (a, b) = (exponent(a)?, exponent(b)?);
        [(a, b), (b, a)].into_iter().find_map(|(shifted, shift)| match *kernel.op(shifted)? {
            Op::Binary(BinaryOp::Sub, x, own) if bare(own) == shift => Some(x),
            _ => None,
        })
    }

    /// All that says which elements an access names. A mask may pick whole tiles, as an `if` may.
    pub(super) fn place(&self, access: &Access, tile: Symbol) -> Dependence {
        let address =
            access.indices.iter().chain(&access.base).fold(NONE, |all, &at| all.or(self.get(at, tile)));
        let mask = access.mask.map_or(NONE, |mask| self.get(mask, tile));
        let mask = if mask.has(WALKS | POSITION | MIXED) {
            mask.without(BOUND | ID | PLACE | EDGE | SIZE)
        } else {
            NONE
        };
        address.with(if address.has(BOUND) { PLACE } else { 0 }).or(mask)
    }
}

/// A part in another form, of which it is no longer clear what merges it.
fn uncertain(of: Dependence) -> Dependence {
    if matches!(of.part, Part::No | Part::Moved) { of } else { of.merging(Part::Perhaps) }
}
