//! What is left of a value's dependence on a tile once all tiles have stored or merged theirs.

use super::Walk;
use super::marks::*;
use ferrion_ir::{Access, AtomicOp, Axis, BinaryOp, Inst, MemoryOrder, Number, Op, Symbol, Value};

impl Walk<'_> {
    /// `of_mask` is what the mask of `inst` depends on, beyond its place.
    pub(super) fn judge(&mut self, inst: Inst, tile: Symbol, of_mask: Option<Dependence>) {
        let (kernel, data) = (self.of.kernel, &self.of.kernel.insts[inst]);
        let Some(access) = data.op.access() else { return };
        let place = self.place(access, tile);
        if place.has(PLACE) {
            self.findings.by_bounds.insert(tile);
        }
        let set = kernel.tensors[access.tensor].alias_set;
        if place.has(PLACE) && matches!(data.op, Op::Load(_)) {
            self.continued.insert((set, tile));
        }
        let is_steered = self.steering.contains(&tile)
            || access.mask.is_some_and(|mask| self.get(mask, tile).has(EDGE | REDUCED));
        let is_swayed = self.pickings.iter().any(|&(own, on)| own == tile && on.has(SWAYED));
        let update = |op: BinaryOp, value: Value| {
            let Operand { on, constant } = self.operand(value, tile);
            let on = if is_steered { on.with(EDGE).merging(on.part.decided()) } else { on };
            let repeats =
                matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Xor) && constant != Some(0.0);
            let is_tally =
                is_swayed && constant.is_some() || op == BinaryOp::Add && self.is_flag(value, tile);
            match on.or(place) {
                all if !all.has(!RECALLED) && repeats && self.running.contains(&tile) => all.with(COUNT),
                _ if repeats && is_tally && !place.has(WALKS) => Dependence::of(COUNT),
                // The runs of a segmented scan end at the tile's edge, where an atomic joins them.
                all if all.has(MIXED) && all.has(EDGE) => NONE,
                _ if place.has(WALKS) => unmerged(on.merging(Part::No), op).or(stored(place, place)),
                _ => unmerged(on, op).or(stored(place, place)),
            }
        };
        let found = match data.op {
            Op::Store(_, value) => match self.updated(access, value) {
                Some((op, term)) if !place.has(WALKS) => update(op, term),
                _ => {
                    let verdicts = self.all(self.verdicts.iter().copied().filter(|_| place.has(WALKS)), tile);
                    // `out[t, t]` names only the blocks on the diagonal.
                    let along = kernel.ty(value).axes.iter().filter(|&&axis| axis == Axis::Symbol(tile));
                    let blocks = if along.count() > 1 { MIXED } else { 0 };
                    stored(self.get(value, tile).or(place).or(verdicts).with(blocks), place)
                }
            },
            Op::Atomic { op, value, order, .. } => {
                let signals = order != MemoryOrder::Relaxed || kernel.shared.contains(&access.tensor);
                match folding(op) {
                    _ if signals && !kernel.dtype(value).is_float() => NONE,
                    _ if self.of.uses.count(data.results[0]) > 0 => NONE,
                    Some(op) => update(op, value),
                    None => stored(self.get(value, tile), place),
                }
            }
            _ => return,
        };
        // One element is written for each tile, whatever loops have made it.
        let is_sparse = place.is_only(BOUND | PLACE)
            && !self.of.has_lanes(tile)
            && !self.all(data.op.operands(), tile).has(STATE | RECALLED);
        let found = of_mask.into_iter().chain(is_sparse.then_some(place)).fold(found, Dependence::or);
        // Under a branch that picks tiles, only those write their shares.
        let picks = self.pickings.iter().filter(|(own, _)| *own == tile && self.writes_its_share(inst, tile));
        let found = picks.fold(found, |found, &(_, picking)| found.or(picking));
        // An earlier round over a loop may have known less.
        self.findings.writes.remove(&(inst, tile));
        if found.has(!HARMLESS) {
            let origin = found.origin.or(Some(data.loc));
            self.findings.writes.insert((inst, tile), Dependence { origin, ..found });
        }
    }

    /// Whether `inst` writes the tile's lanes, or adds the tile's part to a total.
    pub(super) fn writes_its_share(&self, inst: Inst, tile: Symbol) -> bool {
        let (access, value, adds) = match self.of.kernel.insts[inst].op {
            Op::Store(ref access, value) => (access, value, false),
            Op::Atomic { ref access, value, op, .. } => (access, value, op == AtomicOp::Add),
            _ => return false,
        };
        let written = self.get(value, tile);
        self.place(access, tile).has(WALKS) && !written.has(!HARMLESS) || adds && written.is_only(REDUCED)
    }

    /// The operation and the term of `x[i] += term`.
    fn updated(&self, access: &Access, value: Value) -> Option<(BinaryOp, Value)> {
        let kernel = self.of.kernel;
        let is_old = |value: Value| match kernel.op(self.of.uncast(value)) {
            Some(Op::Load(own)) => own.tensor == access.tensor && own.indices == access.indices,
            _ => false,
        };
        match *kernel.op(self.of.uncast(value))? {
            Op::Binary(BinaryOp::Sub, a, b) if is_old(a) => Some((BinaryOp::Add, b)),
            Op::Binary(op, a, b) if is_old(a) != is_old(b) => {
                Number::identity(op, kernel.dtype(a)).map(|_| (op, if is_old(a) { b } else { a }))
            }
            _ => None,
        }
    }
}

fn folding(op: AtomicOp) -> Option<BinaryOp> {
    BinaryOp::from_name(op.name())
}

/// What is left of `value` when `op` joins its values over all tiles.
pub(super) fn unmerged(value: Dependence, op: BinaryOp) -> Dependence {
    let mut kept =
        POSITION | BOUND | ID | PLACE | COUNT | UNEVEN | LANES | UNMASKED | HALVED | SWAYED | OVERRUN;
    if !value.part.merges_by(op) || value.has(MIXED) && !value.has(REDUCED) {
        kept |= REDUCED | MIXED;
    }
    match value {
        _ if value.has(TRUSTED) => NONE,
        _ if value.has(EDGE) => value.without(!(kept & (REDUCED | MIXED | UNEVEN))),
        _ => value.without(!kept).with(if value.has(SIZE) { UNEVEN } else { 0 }),
    }
    .merging(Part::No)
}

/// What of `value` is in memory after all tiles have stored it at `place`.
fn stored(value: Dependence, place: Dependence) -> Dependence {
    let is_local = value.has(MIXED | POSITION);
    let is_merged = value.has(TRUSTED)
        // A scan of the tile goes on from what earlier tiles have carried, or from what stands at its bounds.
        || is_local && value.has(STATE | RECALLED | PLACE | EDGE)
        || value.has(STATE) && value.has(BOUND | EDGE | SIZE)
        // Each turn overwrites the one before.
        || value.has(STATE | RECALLED) && !place.has(WALKS | PLACE);
    if is_merged { NONE } else { value }
}
