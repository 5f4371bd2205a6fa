//! Checks at run time that stores through loaded indices name no element twice, where results must repeat exactly.
//!
//! Two launches run first, with only the kernel's indices. In one, each lane stores a mark of its own where the kernel
//! will store. In the other, each asserts that it finds that mark. The kernel then overwrites the same elements.

use crate::analysis::{Uses, written_alias_sets};
use crate::passes::{Pass, Rewriter, remove_dead_code};
use ferrion_ir::BinaryOp::{Add, Mul, Or, Shr};
use ferrion_ir::{CompareOp, DType, ErrorKind, Inst, Kernel, Op, Type, UnaryOp, Value};

/// An odd number whose multiples differ in their high bits.
const SCRAMBLE: i128 = 0x9E37_79B9_7F4A_7C15_u64 as i128;

/// Two lanes are told apart by at least so many bits. A narrow element takes several rounds to hold them.
const MARK_BITS: u32 = 30;

struct Marking {
    round: u32,
    checks: bool,
}

/// The launches that must precede `kernel`.
pub fn collision_checks(kernel: &Kernel) -> Vec<Kernel> {
    if kernel.checked_sets.is_disjoint(&written_alias_sets(kernel)) {
        return Vec::new();
    }
    let checked = kernel.tensors.values().filter(|tensor| kernel.checked_sets.contains(&tensor.alias_set));
    let rounds = checked.map(|tensor| MARK_BITS.div_ceil(width(tensor.dtype))).max().unwrap_or(1);
    let launch = |round: u32, (suffix, checks): (&str, bool)| Kernel {
        name: format!("{}_{suffix}", kernel.name),
        ..marked(kernel, Marking { round, checks })
    };
    (0..rounds).flat_map(|round| [("mark", false), ("check", true)].map(|it| launch(round, it))).collect()
}

/// Whether the stores to the alias set `set` can be checked so.
pub fn can_check(kernel: &Kernel, set: u32) -> bool {
    let ops = |kernel: &Kernel| {
        Vec::from_iter(kernel.walk(kernel.body).into_iter().map(|inst| kernel.insts[inst].op.clone()))
    };
    let is_plain = |op: &Op| match op {
        _ if op.access().is_none_or(|access| kernel.tensors[access.tensor].alias_set != set) => true,
        Op::Store(access, value) => access.base.is_none() && kernel.dtype(*value) != DType::Bool,
        _ => false,
    };
    let (written, marking) =
        (written_alias_sets(kernel), Kernel { checked_sets: [set].into(), ..kernel.clone() });
    // The indices must be the same in all three launches.
    let repeats = |op: &Op| match op {
        Op::Load(access) => !written.contains(&kernel.tensors[access.tensor].alias_set),
        _ => matches!(op, Op::Store(..)) || !op.has_effect(),
    };
    let uses = Uses::of(kernel);
    let mut effects =
        kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst]).filter(|it| it.op.has_effect());
    ops(kernel).iter().all(is_plain)
        && effects.all(|data| data.results.iter().all(|&it| uses.count(it) == 0))
        && ops(&marked(&marking, Marking { round: 0, checks: false })).iter().all(repeats)
}

/// The bits of a mark that an element holds. Its two highest are 0, so that it is no NaN.
fn width(dtype: DType) -> u32 {
    dtype.bytes() * 8 - 2
}

fn marked(kernel: &Kernel, mut marking: Marking) -> Kernel {
    Kernel { checked_sets: Default::default(), ..remove_dead_code(Rewriter::run(kernel, &mut marking)) }
}

impl Pass for Marking {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let kernel = rw.old;
        let (access, value) = match rw.op(inst) {
            Op::Store(access, value)
                if kernel.checked_sets.contains(&kernel.tensors[access.tensor].alias_set) =>
            {
                (access, value)
            }
            op if op.has_effect() => return,
            _ => {
                rw.copy(self, inst);
                return;
            }
        };
        let (ty, (bits, mark)) = (rw.ty(value), mark(rw, value, self.round));
        if !self.checks {
            let value = if ty.dtype == bits { mark } else { rw.emit(Op::Bitcast(mark), ty) };
            rw.emit_all(Op::Store(access, value), Vec::new());
            return;
        }
        let found = rw.emit(Op::Load(access.clone()), ty.clone());
        let found = if ty.dtype == bits { found } else { rw.emit(Op::Bitcast(found), ty.with_dtype(bits)) };
        let mut condition = rw.compare(CompareOp::Eq, found, mark);
        if let Some(mask) = access.mask {
            let is_masked = rw.emit(Op::Unary(UnaryOp::Not, mask), rw.ty(mask));
            condition = rw.binary(Or, condition, is_masked);
        }
        let message = format!(
            "results must repeat exactly under `torch.use_deterministic_algorithms`, but two indices name one element of \
             `{}`. Make the indices distinct, or mask all but one with `extra_mask`.",
            kernel.tensors[access.tensor].name
        );
        rw.emit_all(Op::Assert { condition, kind: ErrorKind::NotDeterministic, message }, Vec::new());
    }
}

/// A number for each program and lane of a block like `like`, in an integer dtype of its size. A lane has the same in
/// all turns, which are in order.
fn mark(rw: &mut Rewriter<'_>, like: Value, round: u32) -> (DType, Value) {
    let Type { dtype, axes } = rw.ty(like);
    let programs = (0..rw.old.grid.len()).map(|dim| {
        let program = rw.emit(Op::ProgramId(dim), Type::scalar(DType::I64));
        rw.splat(program, &axes)
    });
    let mut coordinates = Vec::from_iter(programs);
    coordinates.extend((0..axes.len()).map(|dim| rw.coordinate(DType::I32, &axes, dim)));
    let mut hash = rw.full(ferrion_ir::Number::zero(DType::U64), &axes);
    for coordinate in coordinates {
        let (coordinate, factor) = (rw.cast(coordinate, DType::U64), rw.int_like(SCRAMBLE, hash));
        let sum = rw.binary(Add, hash, coordinate);
        hash = rw.binary(Mul, sum, factor);
    }
    let bits = [DType::I8, DType::I16, DType::I32, DType::I64][dtype.bytes().ilog2() as usize];
    let [skipped, spare] =
        [1 << (round * width(dtype) % 64), 64 - i128::from(width(dtype))].map(|it| rw.int_like(it, hash));
    let rest = rw.binary(Mul, hash, skipped);
    let high = rw.binary(Shr, rest, spare);
    (bits, rw.cast(high, bits))
}
