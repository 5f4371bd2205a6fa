//! Loads, stores and atomics. A lane that is masked or out of range touches nothing.

use super::Machine;
use crate::{Access, AtomicOp, Number, Span, Value, lanes};

/// The offset of a lane that touches nothing. No span holds it.
const NOWHERE: u64 = u64::MAX;

impl Machine<'_> {
    /// Calls `visit` with each lane that is on, its span and its offset in bytes.
    #[inline(always)]
    fn for_each_lane(&self, access: &Access, lanes: usize, mut visit: impl FnMut(usize, Span, u64)) {
        let tensor = &self.kernel.tensors[access.tensor];
        let mut offsets = match access.mask {
            Some(mask) => self.blocks[mask].iter().map(|&on| if on != 0 { 0 } else { NOWHERE }).collect(),
            None => vec![0; lanes],
        };
        for ((index, size), stride) in access.indices.iter().zip(&tensor.sizes).zip(&tensor.strides) {
            let size = size.at_launch(self.scalars).max(0) as u64;
            let stride = (stride.at_launch(self.scalars) as u64).wrapping_mul(tensor.dtype.bytes().into());
            for (offset, &index) in offsets.iter_mut().zip(&self.blocks[*index]) {
                *offset =
                    if index < size { offset.saturating_add(index.wrapping_mul(stride)) } else { NOWHERE };
            }
        }
        let own = self.memory.span(access.tensor);
        let bytes = tensor.span_bytes(self.scalars);
        for (lane, &offset) in offsets.iter().enumerate().filter(|&(_, &offset)| offset != NOWHERE) {
            let span =
                access.base.map_or(Some(own), |base| self.memory.span_at(self.blocks[base][lane], bytes));
            if let Some(span) = span {
                visit(lane, span, offset);
            }
        }
    }

    pub(super) fn load(&self, access: &Access, out: &mut [u64]) {
        let dtype = self.kernel.tensors[access.tensor].dtype;
        let bytes = dtype.bytes();
        out.fill(0);
        self.for_each_lane(access, out.len(), |lane, span, at| out[lane] = span.read(at, bytes).unwrap_or(0));
        lanes::extend(dtype, out);
    }

    pub(super) fn store(&self, access: &Access, value: Value) {
        let bytes = self.kernel.dtype(value).bytes();
        let block = &self.blocks[value];
        self.for_each_lane(access, block.len(), |lane, span, at| _ = span.write(at, bytes, block[lane]));
    }

    pub(super) fn atomic(
        &self,
        op: AtomicOp,
        access: &Access,
        value: Value,
        expected: Option<Value>,
        out: &mut [u64],
    ) {
        let dtype = self.kernel.dtype(value);
        out.fill(0);
        self.for_each_lane(access, out.len(), |lane, span, at| {
            let number = |value: Value| Number::from_bits(dtype, self.blocks[value][lane]);
            let old =
                span.update(at, dtype, |old| lanes::atomic(op, old, number(value), expected.map(number)));
            out[lane] = old.map_or(0, Number::bits);
        });
    }
}
