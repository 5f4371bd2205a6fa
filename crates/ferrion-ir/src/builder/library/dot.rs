//! Matrix products. Operands of any rank become a [`Op::Dot`] of rank 2 or 3, zeroed where invalid.

use crate::builder::rules::promote::{category, promote, widened};
use crate::builder::{Block, Builder};
use crate::{Axis, BinaryOp, DType, ErrorKind, Op, Result, Type, Value};

fn is_fp8(dtype: DType) -> bool {
    matches!(dtype, DType::F8E4M3 | DType::F8E5M2)
}

impl Builder {
    /// As `torch.matmul`: the result has the operands' dtype unless one is given.
    pub fn matmul(&mut self, lhs: Block, rhs: Block, dtype: Option<DType>) -> Result<Block> {
        self.dot(lhs, rhs, None, Some(dtype.unwrap_or(promote(self.dtype(lhs), self.dtype(rhs)))))
    }

    /// `acc + lhs @ rhs`, with `torch.matmul`'s rules for ranks. The result has the dtype given, else that
    /// of `acc`, else the one that the products are summed in.
    pub fn dot(&mut self, lhs: Block, rhs: Block, acc: Option<Block>, dtype: Option<DType>) -> Result<Block> {
        let (lhs, rhs, sum_dtype) = self.dot_dtypes(lhs, rhs)?;
        if acc.is_some_and(|acc| category(self.dtype(acc)) < category(sum_dtype)) {
            let cause = format!("a product of {} blocks needs a float accumulator", self.dtype(lhs));
            return Err(self.misuse(cause).remedy("Make it with `dtype=torch.float32`."));
        }
        let dtype = dtype.or(acc.map(|acc| self.dtype(acc))).unwrap_or(sum_dtype);
        let (lhs_rank, rhs_rank) = (self.rank(lhs), self.rank(rhs));
        if lhs_rank == 0 || rhs_rank == 0 {
            let cause = "a matrix product needs operands with at least one dimension";
            return Err(self.error(ErrorKind::RankMismatch, cause, "Multiply by a number with `*`."));
        }
        let lhs = if lhs_rank == 1 { self.insert_axis(lhs, 0, Axis::UNIT) } else { lhs };
        let rhs = if rhs_rank == 1 { self.insert_axis(rhs, 1, Axis::UNIT) } else { rhs };
        let (lhs, rhs, axes) = self.align_matrices(lhs, rhs)?;
        let vectors = [(lhs_rank, axes.len() - 2), (rhs_rank, axes.len() - 1)];
        let vector_dims: Vec<usize> =
            vectors.iter().filter(|(rank, _)| *rank == 1).map(|(_, dim)| *dim).collect();

        // The accumulator starts the sum, unless that would narrow it.
        let starts = |acc: &Block| widened(self.dtype(*acc)) == sum_dtype && vector_dims.is_empty();
        let start = match acc.filter(starts) {
            Some(acc) => self.to(acc, sum_dtype),
            None => self.to(crate::builder::Operand::Int(0), sum_dtype),
        };
        let added = acc.filter(|&acc| widened(self.dtype(acc)) != sum_dtype || !vector_dims.is_empty());
        let start = self.fit(start, &axes, "the accumulator does not fit the product")?;
        let product = self.contract(lhs, rhs, start)?;
        let mut product = self.drop_dims(product, &vector_dims);
        if let Some(acc) = added {
            product = self.compute(crate::builder::Function::Add, &[acc.into(), product.into()])?;
        }
        Ok(self.to(product, dtype))
    }

    /// The operands in the dtype that they are multiplied in, and the dtype of the sum.
    fn dot_dtypes(&mut self, lhs: Block, rhs: Block) -> Result<(Block, Block, DType)> {
        let (left, right) = (self.dtype(lhs), self.dtype(rhs));
        if is_fp8(left) && is_fp8(right) {
            return Ok((lhs, rhs, DType::F32));
        }
        let (common, sum) = match promote(left, right) {
            DType::Bool => return Err(self.misuse("a matrix product does not take bool blocks")),
            DType::I8 => (DType::I8, DType::I32),
            dtype if dtype.is_int() => (promote(dtype, DType::I32), promote(dtype, DType::I32)),
            // An integer would not survive the conversion to fp8.
            dtype if is_fp8(dtype) => (DType::F16, DType::F32),
            dtype => (dtype, widened(dtype)),
        };
        Ok((self.to(lhs, common), self.to(rhs, common), sum))
    }

    /// The operands with one batch shape and one inner axis, and the axes of their product.
    fn align_matrices(&mut self, lhs: Block, rhs: Block) -> Result<(Block, Block, Vec<Axis>)> {
        let (left, right) = (self.axes_of(lhs.value), self.axes_of(rhs.value));
        let (left_batch, left_matrix) = left.split_at(left.len() - 2);
        let (right_batch, right_matrix) = right.split_at(right.len() - 2);
        let shapes = format!("{} by {}", self.describe(&left), self.describe(&right));
        let (batch, places) =
            self.common_axes(&[left_batch.to_vec(), right_batch.to_vec()]).map_err(|_| {
                let cause = format!("cannot multiply {shapes}: the batch dimensions differ");
                self.error(
                    ErrorKind::DotBatchDimensionMismatch,
                    cause,
                    "Index both operands with the same tile.",
                )
            })?;
        let both_unit = self.is_unit(left_matrix[1]) && self.is_unit(right_matrix[0]);
        let inner = self.unify(left_matrix[1], right_matrix[0]).or(both_unit.then_some(Axis::UNIT));
        let inner = inner.ok_or_else(|| {
            let cause = format!("cannot multiply {shapes}: the inner axes differ");
            self.error(ErrorKind::ShapeMismatch, cause, "Index both with the same tile, or transpose one.")
        })?;
        let mut place = |block: Block, places: &[usize], matrix: [Axis; 2]| {
            let places = [places, &[batch.len(), batch.len() + 1]].concat();
            self.spread_block(block, &places, &[&batch[..], &matrix].concat())
        };
        let lhs = place(lhs, &places[0], [left_matrix[0], inner]);
        let rhs = place(rhs, &places[1], [inner, right_matrix[1]]);
        Ok((lhs, rhs, [&batch[..], &[left_matrix[0], right_matrix[1]]].concat()))
    }

    fn contract(&mut self, lhs: Block, rhs: Block, start: Block) -> Result<Block> {
        let rank = self.rank(start);
        let (row, column) = (rank - 2, rank - 1);
        let mut left_masks = self.masks_along(lhs, &[column])?;
        let mut right_masks = self.masks_along(rhs, &[row])?;
        // Padding of the inner axis on one side must silence the other side too: `0 * inf` is not 0.
        let only = |masks: &[crate::builder::rules::masks::Mask], from: usize, to: usize| -> Vec<_> {
            masks.iter().filter(|mask| mask.dims == [from]).map(|mask| mask.moved(|_| to)).collect()
        };
        let (to_right, to_left) = (only(&left_masks, column, row), only(&right_masks, row, column));
        left_masks = crate::builder::rules::masks::distinct(left_masks.into_iter().chain(to_left));
        right_masks = crate::builder::rules::masks::distinct(right_masks.into_iter().chain(to_right));
        let [left, right] = [(lhs, left_masks), (rhs, right_masks)].map(|(block, masks)| {
            let zero = self.int(self.dtype(block), 0);
            self.fill_invalid(block.value, &masks, zero)
        });

        let value = match self.dtype(lhs) {
            dtype if dtype.is_float() || dtype == DType::I8 => self.batched_dot(left, right, start.value)?,
            _ => self.sum_of_products(left, right, start.value),
        };
        let mut masks = self.padding(start);
        masks.extend(self.reduced_padding(lhs, &[column]));
        let from_right = self.reduced_padding(rhs, &[row]);
        masks.extend(from_right.iter().map(|mask| mask.moved(|dim| if dim == row { column } else { dim })));
        Ok(self.padded(value, masks))
    }

    /// One instruction, with the batch dimensions merged, or dropped if they have one lane.
    fn batched_dot(&mut self, lhs: Value, rhs: Value, acc: Value) -> Result<Value> {
        let axes = self.axes_of(acc);
        let batch = &axes[..axes.len() - 2];
        let units: Vec<usize> =
            (0..batch.len()).filter(|&dim| self.static_lanes(batch[dim]) == Some(1)).collect();
        let places: Vec<usize> = (0..axes.len()).filter(|dim| !units.contains(dim)).collect();
        let kept: Vec<Axis> = places.iter().map(|&dim| axes[dim]).collect();
        let merged = (kept.len() > 3).then(|| self.axis_of_lanes(&self.product(batch))).transpose()?;
        let [lhs, rhs, acc] = [lhs, rhs, acc].map(|value| {
            let value = self.drop_dims(value.into(), &units).value;
            let own = self.axes_of(value);
            merged.map_or(value, |batch| self.relayout(value, &[&[batch], &own[own.len() - 2..]].concat()))
        });
        let ty: Type = self.type_of(acc);
        let product = self.emit(Op::Dot { lhs, rhs, acc, precision: self.options.dot_precision }, ty);
        let product = self.relayout(product, &kept);
        Ok(self.spread(product, &places, &axes))
    }

    /// For the integers that no target multiplies as matrices.
    fn sum_of_products(&mut self, lhs: Value, rhs: Value, acc: Value) -> Value {
        let (left, right) = (self.axes_of(lhs), self.axes_of(rhs));
        let inner = left.len() - 1;
        let lhs = self.insert_axis(lhs.into(), inner + 1, right[inner]).value;
        let rhs = self.insert_axis(rhs.into(), inner - 1, left[inner - 1]).value;
        let products = self.binary(BinaryOp::Mul, lhs, rhs);
        let sum = self.fold(BinaryOp::Add, products, inner);
        self.binary(BinaryOp::Add, acc, sum)
    }
}
