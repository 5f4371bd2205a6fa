//! Subscripts of host tensors: the axes of the result, an index per dimension, and the masks.
//!
//! The rules are not NumPy's. Tiles, slices and index blocks of rank 1 each add their own axis, in place.
//! Only adjacent index blocks, one of them of higher rank, broadcast together. But two items that walk one tile,
//! as in `p[r, labels[r]]`, name pairs.

use super::masks::Mask;
use super::promote::fits_in;
use crate::builder::{Block, Builder, Operand, Tile};
use crate::{Axis, BinaryOp, DType, Error, ErrorKind, Op, Result, Size, Value};

/// One item of a subscript.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Index {
    /// An integer, or a block of them.
    At(Operand),
    Tile(Tile),
    Slice {
        start: Option<Operand>,
        stop: Option<Operand>,
        step: Option<Operand>,
    },
    /// Python's `None`.
    NewAxis,
    Ellipsis,
}

impl Index {
    /// `:`.
    pub const ALL: Index = Index::Slice { start: None, stop: None, step: None };
}

/// The elements that a subscript names.
#[derive(Default)]
pub(crate) struct Selection {
    pub axes: Vec<Axis>,
    /// For each dimension of the tensor, its index and the dimensions of the result that the index walks.
    pub indices: Vec<(Value, Vec<usize>)>,
    /// The masks that the axes do not imply.
    pub padding: Vec<Mask>,
    /// The dimensions that a tile makes, and which its own loop therefore masks.
    pub tiles: Vec<(usize, Tile)>,
    /// The axes along which no items are paired.
    pub apart: Vec<Axis>,
}

impl Builder {
    /// The subscript with one item for each of `rank` dimensions, beside its new axes.
    pub(crate) fn complete(&self, subscript: &[Index], rank: usize) -> Result<Vec<Index>> {
        let used =
            subscript.iter().filter(|index| !matches!(index, Index::NewAxis | Index::Ellipsis)).count();
        let Some(missing) = rank.checked_sub(used) else {
            let cause = format!("{used} indices are too many for {rank} dimensions");
            return Err(self.error(ErrorKind::RankMismatch, cause, "Give at most one index per dimension."));
        };
        let mut parts = subscript.split(|index| *index == Index::Ellipsis);
        let (before, after) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        if parts.next().is_some() {
            return Err(self.error(
                ErrorKind::InvalidIndexingType,
                "a subscript can have only one `...`",
                "",
            ));
        }
        Ok([before, &vec![Index::ALL; missing], after].concat())
    }

    /// Appends what `subscript` selects from a tensor of these sizes.
    pub(crate) fn select_from(
        &mut self,
        sizes: &[Size],
        subscript: &[Index],
        into: &mut Selection,
    ) -> Result<()> {
        let mut subscript = self.complete(subscript, sizes.len())?;
        let together = self.broadcast_index_blocks(&mut subscript)?;
        let mut shared: Option<Vec<usize>> = None;
        let mut walked: Vec<(usize, Index)> = Vec::new();
        let mut dims = sizes.iter();
        for index in subscript {
            let Some(&size) = (index != Index::NewAxis).then(|| dims.next()).flatten() else {
                into.axes.push(Axis::UNIT);
                continue;
            };
            let length = self.size_operand(size);
            let block = match index {
                Index::Tile(tile) => self.tiles[tile].index.into(),
                Index::Slice { start, stop, step } => self.slice(length, start, stop, step)?,
                Index::At(operand) => self.index_block(operand, length)?,
                Index::NewAxis | Index::Ellipsis => {
                    return Err(Error::internal("the subscript is incomplete"));
                }
            };
            let axes = self.axes_of(block.value);
            let joins = together && matches!(index, Index::At(_)) && !axes.is_empty();
            let places = shared.clone().filter(|_| joins).unwrap_or_else(|| {
                let place = |(dim, &axis): (usize, &Axis)| {
                    let is_partner = |&&(at, other): &&(usize, Index)| {
                        into.axes[at] == axis
                            && !axes[..dim].contains(&axis)
                            && !into.apart.contains(&axis)
                            && self.are_paired(axis, [other, index])
                    };
                    walked.iter().find(is_partner).map(|&(at, _)| at).unwrap_or_else(|| {
                        into.axes.push(axis);
                        into.axes.len() - 1
                    })
                };
                axes.iter().enumerate().map(place).collect()
            });
            into.padding.extend(self.padding(block).iter().map(|mask| mask.moved(|dim| places[dim])));
            walked.extend(places.iter().map(|&place| (place, index)));
            if joins {
                shared = Some(places.clone());
            }
            if let Index::Tile(tile) = index {
                into.tiles.push((places[0], tile));
            }
            into.indices.push(match size {
                Size::Const(1) => (self.int(self.options.index_dtype, 0), Vec::new()),
                _ => (block.value, places),
            });
        }
        Ok(())
    }

    /// Whether two items that both have `axis` name pairs. Along a tile they do if one is loaded. If neither
    /// is, a block size that the kernel states makes them a window, and so does a position within the tile.
    fn are_paired(&self, axis: Axis, items: [Index; 2]) -> bool {
        let Some(tile) = self.running_tile(axis).map(|tile| &self.tiles[tile]) else { return false };
        let blocks: Vec<Value> = items
            .iter()
            .filter_map(|item| if let Index::At(at) = item { at.value() } else { None })
            .collect();
        let reads = |block: Value, is_source: &dyn Fn(Value) -> bool| {
            self.depends_on(block, &|value| match value {
                _ if is_source(value) => Some(true),
                _ => (value == tile.index || self.depth(value) < Some(tile.scope.0)).then_some(false),
            })
        };
        let walks = |value: Value| self.axes_of(value).contains(&axis);
        let is_data = |value| {
            // Only the eager mode reads a value from a loop's body, where a trace has the loop's result.
            let is_opaque = |op: &Op| op.access().is_some() || !op.regions().is_empty();
            walks(value) && (self.depth(value).is_none() || self.kernel.op(value).is_none_or(is_opaque))
        };
        let is_local = |value: Value| {
            let is_lanes = |op: &Op| *op == Op::Length(axis) || *op == Op::Iota && walks(value);
            Some(value) == tile.begin.value() || self.kernel.op(value).is_some_and(is_lanes)
        };
        let is_tuned = self.static_lanes(axis).is_none();
        blocks.iter().any(|&block| reads(block, &is_data))
            || is_tuned && !blocks.is_empty() && !blocks.iter().any(|&block| reads(block, &is_local))
    }

    /// Broadcasts the index blocks together, if the rules say so. Those that stay apart lose the
    /// dimensions of length 1 that they had only to broadcast.
    fn broadcast_index_blocks(&mut self, subscript: &mut [Index]) -> Result<bool> {
        let ranked = |(at, index): (usize, &Index)| match *index {
            Index::At(Operand::Block(block)) if self.rank(block) > 0 => Some((at, block)),
            _ => None,
        };
        let (positions, mut blocks): (Vec<usize>, Vec<Block>) =
            subscript.iter().enumerate().filter_map(ranked).unzip();
        if blocks.iter().all(|&block| self.rank(block) == 1) {
            return Ok(false);
        }
        let adjacent = positions.windows(2).all(|pair| pair[1] == pair[0] + 1);
        if adjacent {
            blocks = self.broadcast(&blocks)?;
        } else {
            for block in &mut blocks {
                let axes = self.axes_of(block.value);
                let mut units: Vec<usize> = (0..axes.len()).filter(|&dim| axes[dim] == Axis::UNIT).collect();
                units.truncate(axes.len() - 1);
                *block = self.drop_dims(*block, &units);
            }
        }
        positions.into_iter().zip(blocks).for_each(|(at, block)| subscript[at] = Index::At(block.into()));
        Ok(adjacent)
    }

    /// An index into a dimension of that length, as `I32` or `I64`. Only a constant counts from the end.
    pub(crate) fn index_block(&mut self, index: Operand, length: Operand) -> Result<Block> {
        let dtype = self.dtype(index);
        if dtype == DType::Bool && self.rank(index) > 0 {
            let cause = "indexing with a bool block would give a shape that depends on data";
            let remedy = "Use `torch.where`, or `extra_mask=` of `hl.load` and `hl.store`.";
            return Err(self.error(ErrorKind::DataDependentOutputShape, cause, remedy));
        }
        if !dtype.is_int() {
            let cause = format!("an index must be an integer, not {dtype}");
            return Err(self.error(
                ErrorKind::InvalidIndexingType,
                cause,
                "Convert it with `.to(torch.int32)`.",
            ));
        }
        let index = match index {
            Operand::Int(..0) => self.integer(BinaryOp::Add, index, length),
            _ => index,
        };
        let dtype = match index {
            Operand::Int(_) => self.position_dtype(&[index]),
            _ if fits_in(self.dtype(index), DType::I32) => DType::I32,
            _ => DType::I64,
        };
        Ok(self.to(index, dtype))
    }

    /// The positions that a slice names in a dimension of that length.
    pub(crate) fn slice(
        &mut self,
        length: Operand,
        start: Option<Operand>,
        stop: Option<Operand>,
        step: Option<Operand>,
    ) -> Result<Block> {
        for bound in [start, stop, step].into_iter().flatten() {
            if bound.block().is_some() {
                let remedy = "Index with `start + hl.arange(length)`.";
                return Err(self.error(
                    ErrorKind::TensorSliceBound,
                    "a slice's bound cannot be a block",
                    remedy,
                ));
            }
            if !self.dtype(bound).is_int() {
                return Err(self.error(
                    ErrorKind::InvalidIndexingType,
                    "a slice's bounds must be integers",
                    "",
                ));
            }
        }
        let step = step.map_or(Some(1), |step| self.specialize_int(step)).filter(|&step| step > 0);
        let step = step.ok_or_else(|| {
            let remedy = "Index with a block, such as `n - 1 - hl.arange(n)`.";
            self.error(ErrorKind::InvalidSliceStep, "a slice's step must be a positive constant", remedy)
        })?;
        let from_end = |bound: Operand| matches!(bound, Operand::Int(..0));
        let window = match (start, stop) {
            (Some(a), Some(b)) if !(from_end(a) || from_end(b) || self.is_clamped(a, b, length)) => {
                self.window(a, b, step)?
            }
            (None, Some(stop)) if self.is_block_length(stop) => self.window(Operand::Int(0), stop, step)?,
            _ => return self.clamped_slice(length, start, stop, step),
        };
        window.ok_or_else(|| {
            self.error(
                ErrorKind::InvalidIndexingType,
                "the length of this slice does not simplify to a constant or a product of block sizes",
                "Write it as `start : start + length`, or loop with `hl.tile(start, stop)`.",
            )
        })
    }

    /// Whether `start:stop` has Python's meaning. It does when the host decides its length, unless that is a
    /// size which fits the dimension: such a length can stay open.
    fn is_clamped(&self, start: Operand, stop: Operand, length: Operand) -> bool {
        let [Some(first), Some(end), most] = [start, stop, length].map(|bound| self.example_int(bound))
        else {
            return false;
        };
        let is_literal = start.value().or(stop.value()).is_none();
        let fits = 0 <= first && first <= end && most.is_none_or(|most| end <= most);
        let is_size = self.weak_int_dtype(&[start, stop]) == self.options.index_dtype;
        let span = self.polynomial(stop).zip(self.polynomial(start)).map(|(b, a)| b.plus(-1, &a));
        let is_lanes = |&atom: &Value| matches!(self.kernel.op(atom), Some(Op::Length(_)));
        let is_window = span.is_some_and(|span| {
            span.constant().is_some() || span.terms().any(|(atoms, _)| atoms.iter().any(is_lanes))
        });
        is_literal || !(is_window || most.is_none() || fits && is_size)
    }

    /// Whether `length` is made of block sizes alone, one of them the config's.
    fn is_block_length(&mut self, length: Operand) -> bool {
        self.example(length).is_none()
            && matches!(self.try_axis(length), Ok(Some(axis)) if self.bound(axis).is_none())
    }

    /// `start:stop` as it is written, without clamping; `None` unless its length simplifies.
    pub(crate) fn window(&mut self, start: Operand, stop: Operand, step: i128) -> Result<Option<Block>> {
        let span = self.integer(BinaryOp::Sub, stop, start);
        let mut lanes = self.polynomial(span).unwrap_or_default();
        // A tile's end is its beginning plus the block size, less the lanes that are then masked.
        let mut shortened = false;
        for tile in self.running_tiles().collect::<Vec<_>>() {
            let (axis, begin, end) = (self.tiles[tile].axis, self.tiles[tile].begin, self.tiles[tile].end);
            let factor = end.value().map_or(0, |end| lanes.coefficient(end));
            if factor > 0 {
                let size = self.length(axis);
                let full = self.integer(BinaryOp::Add, begin, size);
                let spare = self.integer(BinaryOp::Sub, full, end);
                lanes = lanes.plus(factor, &self.polynomial(spare).unwrap_or_default());
                shortened = true;
            }
        }
        let lanes = self.materialize(&lanes);
        let count = self.step_count(lanes, step);
        let Some(axis) = self.try_axis(count)? else { return Ok(None) };
        let positions = self.progression(start, step, axis);
        let mask = (shortened && self.running_tile(axis).is_none()).then(|| {
            let count = self.step_count(span, step);
            Mask { value: self.prefix_mask(axis, count), dims: vec![0] }
        });
        Ok(Some(self.padded(positions, mask)))
    }

    /// How many steps fit in `span`.
    fn step_count(&mut self, span: Operand, step: i128) -> Operand {
        if let Operand::Int(span) = span {
            return Operand::Int((span + step - step.signum()).checked_div(step).unwrap_or(0).max(0));
        }
        // A product of block sizes is made to divide; anything else rounds up.
        let exact = step == 1 || self.is_block_length(span);
        let spare = if exact { 0 } else { step - step.signum() };
        let padded = self.integer(BinaryOp::Add, span, Operand::Int(spare));
        self.integer(BinaryOp::FloorDiv, padded, Operand::Int(step))
    }

    /// A slice that is cut to its dimension, as in Python.
    fn clamped_slice(
        &mut self,
        length: Operand,
        start: Option<Operand>,
        stop: Option<Operand>,
        step: i128,
    ) -> Result<Block> {
        let stop = stop.filter(|&stop| self.constant_difference(stop, length) != Some(0));
        if matches!((start, stop, step), (None | Some(Operand::Int(0)), None, 1)) {
            let axis = self.axis(length)?;
            return Ok(self.progression(Operand::Int(0), 1, axis).into());
        }
        let capacity = self.require_int(length, "the length of a sliced dimension")?;
        let length = Operand::Int(capacity);
        let mut clamp = |bound: Operand| {
            let bound = match self.specialize(bound).unwrap_or(bound) {
                Operand::Int(bound) if bound < 0 => Operand::Int(bound.max(-capacity) + capacity),
                Operand::Int(bound) => Operand::Int(bound.min(capacity)),
                bound => bound,
            };
            let bound = self.integer(BinaryOp::Max, bound, Operand::Int(0));
            self.integer(BinaryOp::Min, bound, length)
        };
        let (start, stop) = (start.map_or(Operand::Int(0), &mut clamp), stop.map_or(length, &mut clamp));
        let span = self.integer(BinaryOp::Sub, stop, start);
        let span = self.integer(BinaryOp::Max, span, Operand::Int(0));
        let axis = match self.step_count(span, step) {
            count @ Operand::Int(_) => self.axis(count)?,
            count => self.bounded_axis(count, (capacity as u64).div_ceil(step as u64).max(1)),
        };
        Ok(self.progression(start, step, axis).into())
    }

    /// `start + step * iota`.
    pub(crate) fn progression(&mut self, start: Operand, step: i128, axis: Axis) -> Value {
        let reach = step.saturating_mul(self.static_lanes(axis).unwrap_or(1).into());
        let dtype = self.position_dtype(&[start, Operand::Int(reach)]);
        let values = [self.convert(start, dtype), self.int(dtype, step), self.iota(dtype, axis)];
        self.formula(values, |[start, step, iota]| start + iota * step)
    }
}
