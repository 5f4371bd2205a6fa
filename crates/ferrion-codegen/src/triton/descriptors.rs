//! The accesses that go through tensor descriptors, and so through TMA: a dot's operands, and what is stored
//! beside them. The host encodes each descriptor at the launch.

use crate::Remark;
use crate::gpu::decide::{BoxDim, Context};
use ferrion_ir::{Inst, Op, Size, Tensor, Value};
use ferrion_opt::analysis::{Affine, size_multiple};
use std::collections::BTreeMap;

/// A smaller box has no swizzle, and is better left to `cp.async`.
const LEAST_ROWS: u64 = 8;
const LEAST_ROW_BYTES: u64 = 32;
/// TMA writes whole pieces of this many bytes, even past the end of a row.
const PIECE_BYTES: u64 = 16;

/// The dimensions are outermost first. The last has a stride of 1, and only the last two have more than one lane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub tensor: Tensor,
    pub element_bytes: u32,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub block: Vec<u64>,
    pub stores: bool,
}

pub struct Copy {
    pub descriptor: usize,
    /// The coordinates of the box's first element.
    pub origin: Vec<Affine>,
    /// Whether the block's rows are the box's columns.
    pub is_transposed: bool,
}

#[derive(Default)]
pub struct Copies {
    pub descriptors: Vec<Descriptor>,
    pub accesses: BTreeMap<Inst, Copy>,
}

impl Copies {
    pub fn of(cx: &Context<'_>, remarks: &mut Vec<Remark>) -> Copies {
        let mut copies = Copies::default();
        for &inst in cx.order.iter().filter(|_| cx.choices.has_tma()) {
            let Op::Load(access) = cx.op(inst) else { continue };
            if feeds_only_dots(cx, cx.result(inst)) {
                let verdict = match cx.is_read_only(access).then(|| copies.add(cx, inst)).flatten() {
                    Some(()) => (true, "it is loaded through a tensor descriptor"),
                    None => {
                        (false, "no tensor descriptor: it is no aligned box of a tensor that is only read")
                    }
                };
                remarks.push(Remark::on(cx.kernel, inst, (verdict.0, verdict.1.into())));
            }
        }
        let may_store =
            cx.choices.store_buffers > 0 && !copies.accesses.is_empty() && cx.kernel.snippet().is_none();
        for &inst in cx.order.iter().filter(|_| may_store) {
            if matches!(cx.op(inst), Op::Store(..)) && cx.is_unordered(inst) && copies.add(cx, inst).is_some()
            {
                remarks.push(Remark::on(
                    cx.kernel,
                    inst,
                    (true, "it is stored through a tensor descriptor".into()),
                ));
            }
        }
        copies
    }

    fn add(&mut self, cx: &Context<'_>, inst: Inst) -> Option<()> {
        let (tensor, ty) = (cx.op(inst).access()?.tensor, cx.kernel.ty(cx.accessed(inst)));
        let (lengths, bytes) = (ty.lengths(), u64::from(ty.dtype.bytes()));
        let inner = cx.contiguity(inst).dim.filter(|_| ty.rank() == 2)?;
        let mut dims = cx.box_dims(inst, inner)?;
        dims.sort_by_key(|dim| (dim.along == Some(inner), dim.along.is_some()));
        let stores = matches!(cx.op(inst), Op::Store(..));
        let ends_well = |dim: &BoxDim| size_multiple(cx.kernel, dim.size) * bytes >= PIECE_BYTES;
        let is_possible = lengths[1 - inner] >= LEAST_ROWS
            && lengths[inner] * bytes >= LEAST_ROW_BYTES
            && dims.iter().all(|dim| !dim.may_be_wide && !dim.may_be_empty)
            && (!stores || dims.last().is_some_and(ends_well));
        is_possible.then_some(())?;
        let descriptor = Descriptor {
            tensor,
            element_bytes: ty.dtype.bytes(),
            sizes: dims.iter().map(|dim| dim.size).collect(),
            strides: dims.iter().map(|dim| dim.stride).collect(),
            block: dims.iter().map(|dim| dim.along.map_or(1, |along| lengths[along])).collect(),
            stores,
        };
        let known = self.descriptors.iter().position(|other| *other == descriptor);
        self.descriptors.extend(known.is_none().then_some(descriptor));
        let copy = Copy {
            descriptor: known.unwrap_or(self.descriptors.len() - 1),
            origin: dims.into_iter().map(|dim| dim.origin).collect(),
            is_transposed: inner == 0,
        };
        self.accesses.insert(inst, copy);
        Some(())
    }
}

fn feeds_only_dots(cx: &Context<'_>, value: Value) -> bool {
    let passes = |&user: &Inst| match *cx.op(user) {
        Op::View { .. } => feeds_only_dots(cx, cx.result(user)),
        Op::Dot { acc, .. } => acc != value,
        _ => false,
    };
    cx.uses.yields(value).is_empty() && cx.uses.users(value).iter().all(passes)
}
