//! How a value depends on the size of one tile, and what each operation makes of that.
//!
//! `t.begin` is a [`BOUND`] and `arange(t.block_size)` a [`POSITION`]. Their sum is `t.index`, which only
//! [`WALKS`] the range and means the same under every block size. `x[t].sum()` is [`REDUCED`], and a part
//! that additions merge. Divided by the tile's length it is still reduced, but no longer such a part.

use ferrion_ir::{BinaryOp, CompareOp, Loc};

pub type Marks = u32;

/// It varies with the position in the tiled range. That is harmless.
pub const WALKS: Marks = 1;
/// It counts from the start of the tile.
pub const POSITION: Marks = 1 << 1;
/// It says where the tile begins or ends.
pub const BOUND: Marks = 1 << 2;
/// A bound that counts tiles.
pub const ID: Marks = 1 << 3;
/// It was read from memory at a bound.
pub const PLACE: Marks = 1 << 4;
/// It picks out some tiles, or the lane at an end of each.
pub const EDGE: Marks = 1 << 5;
/// The number of lanes.
pub const SIZE: Marks = 1 << 6;
/// The number of valid lanes.
pub const LENGTH: Marks = 1 << 7;
/// The number of tiles.
pub const COUNT: Marks = 1 << 8;
/// The tile's lanes were joined.
pub const REDUCED: Marks = 1 << 9;
/// Each lane has seen others, as in a scan, a sort or a shift.
pub const MIXED: Marks = 1 << 10;
/// What the tile's loop has carried so far.
pub const STATE: Marks = 1 << 11;
/// It was read from memory that the kernel writes, which can carry too. That is harmless.
pub const RECALLED: Marks = 1 << 12;
/// Each lane holds what a finished loop gathered there from all tiles.
pub const LANES: Marks = 1 << 13;
/// A finished loop took each tile for a full one.
pub const UNEVEN: Marks = 1 << 14;
/// The kernel merges the tiles by means that cannot be checked, and has the benefit of the doubt.
pub const TRUSTED: Marks = 1 << 15;

/// A loop ran up to the tile's bound for all its lanes alike.
pub const UNMASKED: Marks = 1 << 16;
/// Lanes were treated by which part of the tile they are in.
pub const HALVED: Marks = 1 << 17;
/// A test of the whole tile's data decided what became of each lane.
pub const SWAYED: Marks = 1 << 18;
/// Whole tiles were taken up to a limit that may lie inside one.
pub const OVERRUN: Marks = 1 << 19;
/// All lanes went through a loop or a branch as the longest lane of their tile asked, or the first.
pub const UNSTOPPED: Marks = 1 << 20;

pub const HARMLESS: Marks = WALKS | RECALLED;

/// Whether the values of all tiles merge into something that no block size reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    No,
    By(BinaryOp),
    Perhaps,
    /// Its lanes have only changed places, which no reduction minds.
    Moved,
    /// The position of a tile's extremum, which merges only by comparing the extrema.
    Payload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dependence {
    pub marks: Marks,
    pub part: Part,
    /// A bound says the same of all lanes of a tile whose size divides this, as `t.begin // 128` does.
    pub grain: u64,
    /// The line that first joined or mixed the lanes.
    pub origin: Option<Loc>,
}

pub const NONE: Dependence = Dependence { marks: 0, part: Part::No, grain: 1, origin: None };

impl Part {
    pub fn merges_by(self, op: BinaryOp) -> bool {
        self == Part::By(op) || self == Part::Perhaps
    }

    /// Once the data has had a say in whether it counts.
    pub fn decided(self) -> Part {
        if self == Part::Payload { Part::Perhaps } else { self }
    }

    pub fn negated(self) -> Part {
        use BinaryOp::{And, Max, Min, Or};
        let opposites = [(Max, Min), (Min, Max), (And, Or), (Or, And)];
        opposites.iter().find(|(op, _)| self == Part::By(*op)).map_or(self, |&(_, op)| Part::By(op))
    }
}

impl Dependence {
    pub fn of(marks: Marks) -> Dependence {
        Dependence { marks, ..NONE }
    }

    pub fn has(self, marks: Marks) -> bool {
        self.marks & marks != 0
    }

    /// Whether it has some of `marks`, and no others.
    pub fn is_only(self, marks: Marks) -> bool {
        self.has(marks) && !self.has(!marks)
    }

    pub fn with(self, marks: Marks) -> Dependence {
        Dependence { marks: self.marks | marks, ..self }
    }

    pub fn without(self, marks: Marks) -> Dependence {
        Dependence { marks: self.marks & !marks, ..self }
    }

    pub fn merging(self, part: Part) -> Dependence {
        Dependence { part, ..self }
    }

    /// Whether it is made from several lanes, or tiles.
    pub fn is_joint(self) -> bool {
        self.has(REDUCED | MIXED | STATE | LANES)
    }

    /// One of the two.
    pub fn or(self, other: Dependence) -> Dependence {
        let part = match (self.part, other.part) {
            (_, part) if !self.is_joint() => part,
            (part, _) if !other.is_joint() => part,
            (Part::Perhaps, part) | (part, Part::Perhaps) => part,
            (a, b) if a == b => a,
            _ => Part::No,
        };
        let grain = [self, other].iter().filter(|it| it.has(BOUND)).map(|it| it.grain).min().unwrap_or(1);
        Dependence { marks: self.marks | other.marks, part, grain, origin: self.origin.or(other.origin) }
    }

    /// Some function of the two.
    pub fn and(self, other: Dependence) -> Dependence {
        self.or(other).merging(Part::No)
    }

    /// Joins the lanes by `op`, or by a function of the user's.
    pub fn reduced(self, op: Option<BinaryOp>, at: Loc) -> Dependence {
        let fits = op.is_none_or(|op| self.part.merges_by(op));
        if self.has(LANES) && fits {
            return self.without(LANES);
        }
        if self.part == Part::Moved {
            return self.without(MIXED | POSITION | SIZE).merging(Part::No).reduced(op, at);
        }
        let part = match op {
            _ if !self.is_joint() => op.map_or(Part::Perhaps, Part::By),
            // The greatest of running sums is their last, and so is the one lane that an edge has picked.
            Some(BinaryOp::Max) if self.has(MIXED) => self.part,
            _ if self.has(EDGE) || fits && !self.has(MIXED) => self.part,
            _ => Part::No,
        };
        Dependence { part, origin: self.origin.or(Some(at)), ..self.without(WALKS | LANES).with(REDUCED) }
    }

    pub fn mixed(self, part: Part, at: Loc) -> Dependence {
        Dependence { part, origin: self.origin.or(Some(at)), ..self.with(MIXED) }
    }
}

/// An operand of arithmetic.
#[derive(Clone, Copy)]
pub struct Operand {
    pub on: Dependence,
    /// Its number, if it is a constant. A loop's accumulator counts as the 0 that it starts from.
    pub constant: Option<f64>,
}

/// The rules by which bounds, positions and sizes cancel, as in `t.begin + argmax` or `t.id * t.block_size`.
fn of_bounds(op: BinaryOp, a: Operand, b: Operand, is_int: bool) -> Option<Dependence> {
    use BinaryOp::*;
    let (number, a, b, both) = (b.constant, a.on, b.on, a.on.and(b.on));
    let pair = |one: Marks, other: Marks| a.has(one) && b.has(other) || a.has(other) && b.has(one);
    let is_index = a.is_only(HARMLESS) && a.has(WALKS);
    Some(match op {
        Add | Sub if pair(POSITION, BOUND) && both.has(REDUCED) => {
            let is_payload =
                [a, b].iter().any(|it| it.has(POSITION) && it.has(REDUCED) && it.part == Part::No);
            both.without(POSITION | BOUND | ID | SIZE).merging(if is_payload {
                Part::Payload
            } else {
                Part::Perhaps
            })
        }
        Add | Sub if pair(POSITION, BOUND) && both.has(PLACE) => both.without(POSITION | SIZE).with(WALKS),
        Add | Sub if pair(POSITION, BOUND) => both.without(POSITION | BOUND | ID | SIZE).with(WALKS),
        Add | Sub if is_int && pair(POSITION, STATE) => both.with(TRUSTED),
        Sub if a.has(BOUND) && b.has(BOUND) && !both.is_joint() && !both.has(WALKS) => {
            Dependence::of(REDUCED | LENGTH).merging(Part::By(Add))
        }
        Sub if is_index && b.is_only(BOUND) => Dependence::of(POSITION),
        Mod | Rem | And if is_index && b.is_only(SIZE) => Dependence::of(POSITION),
        FloorDiv | Div if is_int && b.is_only(SIZE) && a.has(BOUND | WALKS) => Dependence::of(BOUND | ID),
        FloorDiv | Div if is_int && b.is_only(SIZE) && !a.has(!SIZE) => Dependence::of(COUNT),
        FloorDiv | Div | Mod | Rem | Shr if is_int && a.is_only(BOUND) && number >= Some(1.0) => {
            let number = number? as u64;
            let bits = if op == Shr { number.min(32) as u32 } else { number.trailing_zeros() };
            Dependence { grain: a.grain.saturating_mul(1 << bits), ..a }
        }
        Mul if pair(ID, SIZE) => both.without(ID | SIZE),
        _ if pair(BOUND, SIZE | COUNT) && !both.is_joint() => both.without(SIZE | COUNT),
        _ => return None,
    })
}

/// What is left of a part after `op`.
fn part_after(op: BinaryOp, a: Operand, b: Operand) -> Part {
    use BinaryOp::*;
    let (op, b) = match op {
        Sub => (Add, Operand { on: b.on.merging(b.on.part.negated()), ..b }),
        _ => (op, b),
    };
    if a.on.is_joint() && b.on.is_joint() {
        let (a, b) = (a.on, b.on);
        // A kernel may weigh a tile's result by another, as in `mean * length`, or undo a scale of its own.
        let reweighs = matches!(op, Mul | Div) && !a.and(b).has(WALKS) && a.part != b.part;
        return match (a.part, b.part) {
            _ if a.part.merges_by(op) && b.part.merges_by(op) => Part::By(op),
            _ if a.has(STATE) || b.has(STATE) => Part::No,
            // A position may be packed with its value.
            (Part::Payload, _) | (_, Part::Payload) => Part::Perhaps,
            (Part::No, _) | (_, Part::No) if reweighs => Part::Perhaps,
            (Part::No, Part::No) if op == Mul && !a.and(b).has(WALKS) => Part::Perhaps,
            (Part::Perhaps, _) | (_, Part::Perhaps) => Part::Perhaps,
            _ => Part::No,
        };
    }
    let (joint, other, is_left) = if a.on.is_joint() { (a.on, b, true) } else { (b.on, a, false) };
    match joint.part {
        _ if other.on.has(WALKS) && !other.on.has(EDGE) && !joint.has(STATE) => Part::No,
        part if joint.has(STATE) => {
            if part.merges_by(op) {
                part
            } else {
                Part::No
            }
        }
        Part::No if op == Mul && other.on.has(SIZE) => Part::Perhaps,
        Part::By(Add) => match op {
            Mul => joint.part,
            Div if is_left && !other.on.has(SIZE) => joint.part,
            Add if other.constant == Some(0.0) || other.on.has(EDGE | COUNT | BOUND) => joint.part,
            _ => Part::No,
        },
        part if op == Mul && other.constant.is_some_and(|factor| factor < 0.0) => part.negated(),
        part => part,
    }
}

pub fn binary(op: BinaryOp, a: Operand, b: Operand, is_int: bool) -> Dependence {
    of_bounds(op, a, b, is_int).unwrap_or_else(|| {
        let joined = a.on.or(b.on).merging(part_after(op, a, b));
        // A sum that gains the same at every turn counts the turns.
        let is_constant = |it: Operand| !it.on.has(!RECALLED) && it.constant != Some(0.0);
        let counts = matches!(op, BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Xor)
            && (a.on.has(STATE) && is_constant(b) || b.on.has(STATE) && is_constant(a));
        if counts { joined.with(COUNT) } else { joined }
    })
}

pub fn compare(op: CompareOp, a: Operand, b: Operand, is_block: bool) -> Dependence {
    let (both, is_equality) = (a.on.or(b.on), matches!(op, CompareOp::Eq | CompareOp::Ne));
    let in_order = |a: Operand, b: Operand| {
        let (is_index, is_position) =
            (a.on.is_only(HARMLESS) && a.on.has(WALKS), a.on.is_only(POSITION | SIZE | WALKS));
        let (is_bound, is_length) =
            (b.on.is_only(BOUND | WALKS), b.on.is_only(REDUCED | LENGTH) && b.on.has(LENGTH));
        let is_position = is_position && a.on.has(POSITION);
        match is_equality {
            // `label - t.begin` names a position.
            _ if is_position && is_bound && b.on.has(BOUND) => Some(WALKS),
            // The masks of valid lanes.
            false if is_index && is_bound || is_position && is_length => Some(WALKS),
            false if is_position && b.on.is_only(SIZE) => Some(POSITION),
            true if is_position && is_block && (is_length || b.on.is_only(SIZE) || b.constant.is_some()) => {
                Some(EDGE | WALKS)
            }
            _ => None,
        }
    };
    match in_order(a, b).or(in_order(b, a)) {
        Some(marks) => Dependence::of(marks),
        None if both.has(BOUND) && !both.has(PLACE) => both.without(BOUND | ID | SIZE | COUNT).with(EDGE),
        None => both.merging(if both.part == Part::No || both.has(WALKS) { Part::No } else { Part::Perhaps }),
    }
}

pub fn select(condition: Dependence, a: Operand, b: Operand) -> Dependence {
    let chosen = a.on.or(b.on);
    let fills = a.constant.is_some() || b.constant.is_some();
    let keeps_part = condition.has(EDGE)
        || chosen.part == Part::Moved && (fills || a.on.part == b.on.part)
        || !condition.is_joint() && (fills || chosen.has(STATE) || !condition.has(WALKS))
        || condition.is_joint() && condition.part != Part::No && !chosen.has(WALKS);
    let part = if chosen.is_joint() { chosen.part } else { condition.part };
    let part = if condition.is_joint() { part.decided() } else { part };
    // What a carried block gains in its valid lanes alone, it gains once for each position.
    let counted = if condition.has(WALKS) && a.on.has(STATE) && b.on.has(STATE) { COUNT } else { 0 };
    chosen.without(counted).and(condition).merging(if keeps_part { part } else { Part::No })
}
