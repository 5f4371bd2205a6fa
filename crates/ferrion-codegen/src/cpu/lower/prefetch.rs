//! Software prefetch. A tile that is read in several passes comes from memory in the first, and the bus
//! would idle during the others. So the second pass asks for the tile that the next iteration will read.
//! Likewise a dot asks for the next few rows of its broadcast operand while it multiplies these.

use super::evaluate::Lanes;
use super::{Home, Lowering};
use crate::cpu::loops::{Callee, Expr, Stmt};
use ferrion_ir::{BinaryOp, DType, Op, Value};

impl Lowering<'_> {
    /// How many elements further on the load `block` reads in the next turn of the loop around it.
    fn distance_to_next(&mut self, block: Value) -> Option<Expr> {
        let (kernel, facts) = (self.kernel, self.facts);
        let access = kernel.op(block)?.access().filter(|access| access.base.is_none())?;
        let tensor = &kernel.tensors[access.tensor];
        let cache = u64::from(facts.target.l2_bytes) / u64::from(tensor.dtype.bytes());
        if facts.fits_cache(access.tensor) || kernel.ty(block).elements() > cache / 4 {
            return None;
        }
        let (advances, step): (Box<dyn Fn(Value) -> bool>, _) = match facts
            .uses
            .owner(facts.uses.home(kernel, block))
        {
            Some(owner) => {
                let Op::For { step, body, .. } = kernel.insts[owner].op else { return None };
                (Box::new(move |term| term == kernel.regions[body].params[0]), self.scalar(step))
            }
            None => {
                let fastest = kernel.grid.iter().rposition(|dim| dim.static_count() != Some(1))?;
                (Box::new(move |term| kernel.op(term) == Some(&Op::ProgramId(fastest))), self.code.index(1))
            }
        };
        let mut distance = self.code.index(0);
        for (&index, &stride) in access.indices.iter().zip(&tensor.strides) {
            let terms = &facts.indices[index].affine.as_ref()?.terms;
            let (rate, stride) =
                (terms.iter().find(|term| advances(*term.0)).map_or(0, |term| *term.1), self.size(stride));
            distance = self.code.add_scaled(distance, stride, rate);
        }
        let step = self.code.convert(step, DType::I64);
        let distance = self.code.binary(BinaryOp::Mul, distance, step);
        (self.code.as_int(distance) != Some(0)).then_some(distance)
    }

    /// Where the element `at` of `value` comes from, if [`crate::cpu::Analysis::streamed_load`] has a load for
    /// it. The address need not be valid.
    pub(super) fn origin_address(&mut self, value: Value, at: &[Lanes]) -> Option<Expr> {
        match self.kernel.op(value).filter(|_| matches!(self.homes[value], Home::Fused))? {
            Op::View { source, dims } => {
                let inner = self.viewed_coordinates(*source, dims, at);
                self.origin_address(*source, &inner)
            }
            &Op::Cast(source) | &Op::Select { on_true: source, .. } => self.origin_address(source, at),
            Op::Load(access) => {
                self.body = Default::default();
                let place = self.access_place(access, at);
                let address = self.code.offset(place.pointer, place.index);
                Some(self.code.point_to(address, DType::U8))
            }
            _ => None,
        }
    }

    /// Called for each whole vector that is loaded for `block`, from `index` on.
    pub(super) fn prefetch_in_second_pass(&mut self, block: Value, pointer: Expr, index: Expr) {
        let passes = self.passes.entry(block).or_default();
        if passes.last() != Some(&self.sweeps) {
            passes.push(self.sweeps);
        }
        if passes.len() == 2
            && let Some(distance) = self.distance_to_next(block)
        {
            let index = self.code.binary(BinaryOp::Add, index, distance);
            let address = self.code.offset(pointer, index);
            self.code.push(Stmt::Call(Callee::Prefetch, vec![address]));
        }
    }
}
