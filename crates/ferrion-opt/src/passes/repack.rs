//! Gives a dot's scattered operand a dense copy in the workspace, made by a launch of its own.
//!
//! A convolution reads `w[filters, channels, dy, dx]` once in each program. No two lanes of that block are
//! neighbours in memory, so each takes a load. In the copy, the summed dimension is the innermost.

use crate::analysis::written_alias_sets;
use crate::passes::{Pass, Rewriter, remove_dead_code};
use crate::{Schedule, Workspace};
use ferrion_ir::{
    Access, Axis, BinaryOp, CompareOp, DType, GridDim, Inst, Kernel, Op, Size, Step, Tensor, Type, Value,
};

/// The option of a schedule that asks for this.
pub const REPACK: &str = "gpu_repack";
/// A larger copy would cost more memory than a user expects of a call.
const MOST_BYTES: u64 = 64 << 20;
const COPY_TILE: u64 = 512;

pub struct Repack {
    tensor: Tensor,
    /// The tensor's dimensions as the copy has them, outermost first, and their sizes.
    order: Vec<usize>,
    sizes: Vec<u64>,
    pub bytes: u64,
}

impl Repack {
    /// For the first such operand, if `schedule` asks for it. A split has its own use for the workspace.
    pub fn wanted(kernel: &Kernel, schedule: &Schedule) -> Option<Repack> {
        let is_wanted = schedule.options.get(REPACK) == Some(&1) && schedule.loop_parts <= Some(1);
        is_wanted.then(|| Repack::of(kernel))?
    }

    pub fn of(kernel: &Kernel) -> Option<Repack> {
        // What a kernel waits for may be written while it runs.
        if kernel.waits() || !kernel.shared.is_empty() || kernel.snippet().is_some() {
            return None;
        }
        kernel.walk(kernel.body).into_iter().find_map(|inst| {
            let Op::Dot { lhs, rhs, .. } = kernel.insts[inst].op else { return None };
            let last = kernel.ty(lhs).rank() - 1;
            Repack::of_operand(kernel, lhs, last).or_else(|| Repack::of_operand(kernel, rhs, last - 1))
        })
    }

    /// A dot sums over the dimension `summed` of `operand`.
    fn of_operand(kernel: &Kernel, operand: Value, summed: usize) -> Option<Repack> {
        let access = match kernel.op(operand)? {
            Op::View { source, dims } => return Repack::of_operand(kernel, *source, dims[summed]?),
            &Op::Cast(source) => return Repack::of_operand(kernel, source, summed),
            Op::Load(access @ Access { base: None, .. }) => access,
            _ => return None,
        };
        let param = &kernel.tensors[access.tensor];
        let sizes =
            Option::<Vec<u64>>::from_iter(param.sizes.iter().map(|size| Some(size.constant()? as u64)))?;
        let walked = |dim: usize| match kernel.op(access.indices[dim]) {
            Some(Op::View { dims, .. }) => {
                Some(Vec::from_iter((0..dims.len()).filter(|&at| dims[at].is_some())))
            }
            _ => None,
        };
        let walked = Option::<Vec<_>>::from_iter((0..sizes.len()).map(walked))?;
        let is_scattered = (0..sizes.len()).all(|dim| {
            walked[dim].is_empty() || param.strides[dim].constant().is_some_and(|stride| stride > 1)
        });
        let mut order = Vec::from_iter(0..sizes.len());
        order.sort_by_key(|&dim| (!walked[dim].is_empty(), walked[dim] == [summed]));
        let bytes = sizes.iter().fold(param.dtype.bytes().into(), |all: u64, &size| all.saturating_mul(size));
        let suits = is_scattered && walked[*order.last()?] == [summed] && (1..=MOST_BYTES).contains(&bytes);
        let sizes = order.iter().map(|&dim| sizes[dim]).collect();
        (suits && !written_alias_sets(kernel).contains(&param.alias_set)).then_some(Repack {
            tensor: access.tensor,
            order,
            sizes,
            bytes,
        })
    }

    /// The launch that copies, and `kernel` reading the copy.
    pub fn launches(&self, kernel: &Kernel, workspace: &mut Workspace) -> [Kernel; 2] {
        let (mut kernel, param) = (kernel.clone(), &kernel.tensors[self.tensor]);
        let copy = workspace.add_buffer(&mut kernel, &[], &param.name, param.dtype, &self.sizes);
        let mut reader = Reader { repack: self, copy };
        [reader.copying(&kernel), remove_dead_code(Rewriter::run(&kernel, &mut reader))]
    }
}

struct Reader<'a> {
    repack: &'a Repack,
    copy: Tensor,
}

impl Reader<'_> {
    /// The same elements in the copy, which is the block of the workspace's one program.
    fn moved(&self, rw: &mut Rewriter<'_>, access: Access) -> Access {
        let first = rw.int_like(0, access.indices[0]);
        let indices = [first].into_iter().chain(self.repack.order.iter().map(|&dim| access.indices[dim]));
        Access { tensor: self.copy, indices: indices.collect(), ..access }
    }

    fn copying(&self, kernel: &Kernel) -> Kernel {
        let (Repack { tensor, order, sizes, .. }, axes) = (self.repack, [Axis::Fixed(COPY_TILE)]);
        let (mut rw, elements) = (Rewriter::new(kernel), sizes.iter().product::<u64>());
        rw.new.name = format!("{}_repack", kernel.name);
        rw.new.grid = vec![GridDim {
            begin: Size::Const(0),
            end: Size::Const(elements as i64),
            step: Step::Tile(axes[0]),
        }];
        let by = |rw: &mut Rewriter<'_>, op: BinaryOp, value: Value, number: u64| {
            let number = rw.int_like(number.into(), value);
            rw.binary(op, value, number)
        };
        let program = rw.emit(Op::ProgramId(0), Type::scalar(DType::I32));
        let begin = by(&mut rw, BinaryOp::Mul, program, COPY_TILE);
        let (begin, lane) = (rw.splat(begin, &axes), rw.coordinate(DType::I32, &axes, 0));
        let mut rest = rw.binary(BinaryOp::Add, begin, lane);
        let end = rw.int_like(elements.into(), rest);
        let (mask, mut indices) = (Some(rw.compare(CompareOp::Lt, rest, end)), vec![rest; sizes.len()]);
        for (&dim, &size) in order.iter().zip(sizes).rev() {
            indices[dim] = by(&mut rw, BinaryOp::Mod, rest, size);
            rest = by(&mut rw, BinaryOp::FloorDiv, rest, size);
        }
        let from = Access { tensor: *tensor, indices, mask, base: None };
        let block = rw.emit(Op::Load(from.clone()), Type::new(kernel.tensors[*tensor].dtype, axes));
        let to = self.moved(&mut rw, from);
        rw.emit_all(Op::Store(to, block), Vec::new());
        remove_dead_code(rw.new)
    }
}

impl Pass for Reader<'_> {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        match rw.op(inst) {
            Op::Load(access @ Access { base: None, .. }) if access.tensor == self.repack.tensor => {
                let access = self.moved(rw, access);
                rw.replace(self, inst, Op::Load(access))
            }
            _ => rw.copy(self, inst),
        };
    }
}
