//! Reductions and scans. Invalid lanes are replaced by the identity, and narrow floats are computed in `F32`.

use super::formulas::log_add_exp;
use crate::builder::core::lane::Lane;
use crate::builder::rules::control::Construct;
use crate::builder::rules::promote::widened;
use crate::builder::{Block, Builder, Operand};
use crate::{BinaryOp, Combine, DType, ErrorKind, Number, Op, Region, Result, Type, Value, named_enum};

named_enum! {
    Reduction {
        Sum = "sum",
        Prod = "prod",
        Max = "amax",
        Min = "amin",
        Any = "any",
        All = "all",
    }
}

impl Reduction {
    pub(crate) fn op(self, dtype: DType) -> BinaryOp {
        match (self, dtype) {
            (Reduction::Any, _) | (Reduction::Sum | Reduction::Max, DType::Bool) => BinaryOp::Or,
            (Reduction::All, _) | (_, DType::Bool) => BinaryOp::And,
            (Reduction::Sum, _) => BinaryOp::Add,
            (Reduction::Prod, _) => BinaryOp::Mul,
            (Reduction::Max, _) => BinaryOp::Max,
            (Reduction::Min, _) => BinaryOp::Min,
        }
    }

    /// What changes no result, in the dtype that the reduction computes in.
    pub(crate) fn identity(self, dtype: DType) -> Number {
        Number::identity(self.op(dtype), widened(dtype)).expect("each reduction has an identity")
    }

    fn dtype(self, input: DType) -> DType {
        match self {
            Reduction::Any | Reduction::All => DType::Bool,
            Reduction::Sum | Reduction::Prod if !input.is_float() => DType::I64,
            _ => input,
        }
    }
}

/// The dimensions of a reduction; all of them if the list is empty.
#[derive(Clone, Copy, Debug)]
pub struct Along<'a> {
    pub dims: &'a [i64],
    pub keep: bool,
}

/// A combine function whose body is being built.
pub struct Combiner {
    inputs: Vec<Block>,
    /// Whether each lane is valid, when that has to be combined with the user's values.
    valid: Option<Value>,
    params: Vec<Value>,
    /// The left operands, one per input.
    pub left: Vec<Block>,
    pub right: Vec<Block>,
}

impl Builder {
    /// The sorted dimensions of a reduction of `block`. A block of rank 0 accepts 0 and -1.
    pub(crate) fn reduced_dims(&self, block: Block, dims: &[i64]) -> Result<Vec<usize>> {
        let rank = self.rank(block);
        let mut dims = if dims.is_empty() { (0..rank).collect() } else { self.dims(dims, rank.max(1))? };
        dims.retain(|&dim| dim < rank);
        dims.sort_unstable();
        Ok(dims)
    }

    /// Reduces the sorted `dims`, counting every lane.
    pub(crate) fn fold_all(&mut self, op: BinaryOp, value: Value, dims: &[usize]) -> Value {
        dims.iter().rev().fold(value, |value, &dim| self.fold(op, value, dim))
    }

    /// `value`, which was reduced from `source` along the sorted `dims`, as a block.
    pub(crate) fn reduced(&mut self, value: Value, source: Block, dims: &[usize], keep: bool) -> Block {
        let masks = self.reduced_padding(source, dims);
        let block = self.padded(value, masks);
        let kept = if keep { dims } else { &[] };
        kept.iter().fold(block, |block, &dim| self.insert_axis(block, dim, crate::Axis::UNIT))
    }

    /// The block in the dtype of the computation, with the identity in its invalid lanes.
    fn neutralize(&mut self, block: Block, op: BinaryOp, dims: &[usize]) -> Result<Value> {
        let masks = self.masks_along(block, dims)?;
        let dtype = widened(self.dtype(block));
        let identity = self.constant(Number::identity(op, dtype).unwrap_or(Number::zero(dtype)));
        let wide = self.cast(block.value, dtype);
        Ok(self.fill_invalid(wide, &masks, identity))
    }

    /// With a dtype, the block is converted to it first, as in PyTorch.
    pub fn reduce(
        &mut self,
        kind: Reduction,
        block: Block,
        along: Along,
        dtype: Option<DType>,
    ) -> Result<Block> {
        let dims = self.reduced_dims(block, along.dims)?;
        let dtype = dtype.unwrap_or(kind.dtype(self.dtype(block)));
        let block = self.to(block, dtype);
        let value = self.neutralize(block, kind.op(dtype), &dims)?;
        let value = self.fold_all(kind.op(dtype), value, &dims);
        let value = self.cast(value, dtype);
        Ok(self.reduced(value, block, &dims, along.keep))
    }

    /// Fails the launch unless `condition` holds in all its valid lanes.
    pub fn assert(&mut self, condition: Operand, message: String) -> Result<()> {
        let block = self.to(condition, DType::Bool);
        let condition = self.neutralize(block, BinaryOp::And, &Vec::from_iter(0..self.rank(block)))?;
        self.append(Op::Assert { condition, kind: ErrorKind::AssertionFailed, message }, Vec::new());
        Ok(())
    }

    /// The block in the dtype that float functions compute in, and the dtype of their result.
    pub(crate) fn as_wide_float(&mut self, block: Block) -> (Block, DType) {
        let dtype =
            Some(self.dtype(block)).filter(|dtype| dtype.is_float()).unwrap_or_else(|| self.default_float());
        (self.to(block, widened(dtype)), dtype)
    }

    /// The sum of a wide float over the number of valid lanes, less `correction`.
    pub(crate) fn average(&mut self, wide: Block, along: Along, correction: Operand) -> Result<Block> {
        let dims = self.reduced_dims(wide, along.dims)?;
        let dtype = self.dtype(wide);
        let sum = self.reduce(Reduction::Sum, wide, Along { keep: false, ..along }, None)?;
        let (count, correction) = (self.count_along(wide, &dims, dtype)?, self.convert(correction, dtype));
        let value = self.formula([sum.value, count, correction], |[sum, count, correction]| {
            sum / if correction.constant() == Some(0.0) { count } else { (count - correction).max(0) }
        });
        Ok(self.reduced(value, wide, &dims, along.keep))
    }

    /// The greatest or least value along `dim`, and its first position. NaN beats every number.
    pub(crate) fn extreme(
        &mut self,
        kind: Reduction,
        block: Block,
        dim: i64,
        keep: bool,
    ) -> Result<[Block; 2]> {
        let dims = self.reduced_dims(block, &[dim])?;
        let &[dim] = &dims[..] else { return Ok([block, self.to(Operand::Int(0), DType::I64)]) };
        let (dtype, axes) = (self.dtype(block), self.axes_of(block.value));
        let numbers = self.to(block, if dtype == DType::Bool { DType::I32 } else { dtype });
        let op = kind.op(self.dtype(numbers));
        let values = self.neutralize(numbers, op, &dims)?;
        let best = self.fold(op, values, dim);
        let repeated = self.insert_axis(best.into(), dim, axes[dim]).value;
        let masks = self.masks_along(block, &dims)?;
        let (positions, none) =
            (self.positions(DType::I32, &axes, dim), self.int(DType::I32, i32::MAX.into()));
        let found = self.formula([values, repeated, positions, none], |[x, best, position, none]| {
            if x.is_float() { x.eq(best) | x.is_nan() } else { x.eq(best) }.then(position, none)
        });
        let found = self.fill_invalid(found, &masks, none);
        let first = self.fold(BinaryOp::Min, found, dim);
        // A row with no valid lane still gets a position that is safe to index with.
        let first = self.formula([first, none], |[first, none]| first.unless(first.eq(none), 0));
        let results = [self.cast(best, dtype), self.cast(first, DType::I64)];
        Ok(results.map(|value| self.reduced(value, block, &dims, keep)))
    }

    /// The dimension of a scan, and the masks that it must apply. Going forward, the spare lanes at the end
    /// of an axis reach no valid one.
    fn scan_masks(
        &mut self,
        block: Block,
        dim: usize,
        reverse: bool,
    ) -> Result<Vec<crate::builder::rules::masks::Mask>> {
        let mut masks = if reverse { self.masks_along(block, &[dim])? } else { self.padding(block) };
        masks.retain(|mask| mask.touches(&[dim]));
        Ok(masks)
    }

    /// As `torch.cumsum` and `torch.cumprod`, and the values of `cummax` and `cummin`.
    pub fn scan(
        &mut self,
        kind: Reduction,
        block: Block,
        dim: i64,
        reverse: bool,
        dtype: Option<DType>,
    ) -> Result<Block> {
        let dtype = dtype.unwrap_or(kind.dtype(self.dtype(block)));
        let block = self.to(block, dtype);
        let &[dim] = &self.reduced_dims(block, &[dim])?[..] else { return Ok(block) };
        let (op, wide) = (kind.op(dtype), widened(dtype));
        let masks = self.scan_masks(block, dim, reverse)?;
        let identity = self.constant(Number::identity(op, wide).unwrap_or(Number::zero(wide)));
        let input = self.cast(block.value, wide);
        let input = self.fill_invalid(input, &masks, identity);
        let scan = Op::Scan { inputs: vec![input], dim, reverse, combine: Combine::Binary(op) };
        let value = self.emit(scan, self.type_of(input));
        Ok(Block { value: self.cast(value, dtype), ..block })
    }

    /// As `torch.cummax` or `torch.cummin`: the values, and the last position of each.
    pub(crate) fn running_extreme(&mut self, kind: Reduction, block: Block, dim: i64) -> Result<[Block; 2]> {
        let best = self.scan(kind, block, dim, false, None)?;
        let &[own] = &self.reduced_dims(block, &[dim])?[..] else {
            return Ok([best, self.to(Operand::Int(0), DType::I64)]);
        };
        let dtype = if self.dtype(block) == DType::Bool { DType::I32 } else { widened(self.dtype(block)) };
        let positions = self.positions(DType::I32, &self.axes_of(block.value), own);
        let values = [self.cast(block.value, dtype), self.cast(best.value, dtype), positions];
        let value = self.formula(values, |[x, best, position]| (x.eq(best) | x.is_nan()).then(position, 0));
        let last = self.scan(Reduction::Max, Block { value, ..block }, dim, false, None)?;
        Ok([best, self.to(last, DType::I64)])
    }

    /// As `torch.logcumsumexp`.
    pub(crate) fn log_cumsum_exp(&mut self, block: Block, dim: i64) -> Result<Block> {
        let (wide, dtype) = self.as_wide_float(block);
        if self.rank(block) == 0 {
            return Ok(self.to(wide, dtype));
        }
        let combiner = self.begin_scan(&[wide], dim, false)?;
        let values = [combiner.left[0].value, combiner.right[0].value];
        let sum = self.formula(values, |[a, b]| log_add_exp(a, b, 1.0));
        let scanned = self.end_scan(combiner, &[Block::from(sum).into()], dim, false)?;
        Ok(self.to(scanned[0], dtype))
    }

    fn begin_combine(&mut self, inputs: Vec<Block>, valid: Option<Value>) -> Result<Combiner> {
        let side = inputs.iter().map(|input| input.value).chain(valid);
        let side: Vec<Type> = side.map(|value| Type::scalar(self.dtype_of(value))).collect();
        let params = self.open(Construct::Combine, [&side[..], &side].concat())?;
        let blocks =
            |start: usize| params[start..start + inputs.len()].iter().map(|&param| param.into()).collect();
        Ok(Combiner { left: blocks(0), right: blocks(side.len()), inputs, valid, params })
    }

    /// Closes the combine function. Gives its region, and the inputs of its instruction.
    fn end_combine(&mut self, combiner: &Combiner, results: &[Operand]) -> Result<(Region, Vec<Value>)> {
        let count = combiner.inputs.len();
        if results.len() != count || results.iter().any(|&result| self.rank(result) > 0) {
            let cause = format!("the combine function must give one element for each of its {count} inputs");
            return Err(self.error(ErrorKind::InvalidApiUsage, cause, ""));
        }
        let convert = |(&result, &input): (&Operand, &Block)| self.convert(result, self.dtype(input));
        let mut yields: Vec<Value> = results.iter().zip(&combiner.inputs).map(convert).collect();
        if combiner.valid.is_some() {
            let (left, right) = combiner.params.split_at(count + 1);
            for (at, result) in yields.iter_mut().enumerate() {
                let values = [*result, left[at], right[at], left[count], right[count]];
                *result = self.formula(values, skip_invalid);
            }
            yields.push(self.binary(BinaryOp::Or, left[count], right[count]));
        }
        let scope = self.close(yields)?;
        let is_scalar = |&inst: &crate::Inst| self.kernel.insts[inst].op.is_elementwise();
        if let Some(&inst) = self.kernel.regions[scope.region].insts.iter().find(|inst| !is_scalar(inst)) {
            self.loc = self.kernel.insts[inst].loc;
            let cause = "a combine function can only do elementwise arithmetic on its arguments";
            return Err(self.error(ErrorKind::NotAllowedOnDevice, cause, "Choose with `torch.where`."));
        }
        self.loc = scope.loc;
        Ok((scope.region, combiner.inputs.iter().map(|input| input.value).chain(combiner.valid).collect()))
    }

    fn combine_inputs(&mut self, inputs: &[Block]) -> Result<Vec<Block>> {
        if inputs.is_empty() {
            return Err(self.error(ErrorKind::InvalidApiUsage, "there is nothing to combine", ""));
        }
        let inputs = self.broadcast(inputs)?;
        Ok(inputs.iter().map(|input| self.derived(input.value, &inputs)).collect())
    }

    /// Opens the combine function of a reduction along `dim`, or along all dimensions. Invalid lanes are
    /// replaced by `others`, one for each input.
    pub fn begin_reduce(
        &mut self,
        inputs: &[Block],
        dim: Option<i64>,
        others: &[Operand],
    ) -> Result<Combiner> {
        let mut inputs = self.combine_inputs(inputs)?;
        if others.len() != inputs.len() {
            return Err(self.error(ErrorKind::InvalidApiUsage, "`other` needs one value per input", ""));
        }
        for (input, &other) in inputs.iter_mut().zip(others) {
            *input = if dim.is_none() { self.flatten(*input, 0, -1)? } else { *input };
            let masks = self.masks_along(*input, &[self.dim(dim.unwrap_or(0), self.rank(*input))?])?;
            let other = self.item(other, self.dtype(other))?;
            let other = self.convert(other, self.dtype(*input));
            input.value = self.fill_invalid(input.value, &masks, other);
        }
        self.begin_combine(inputs, None)
    }

    /// Closes it, given the same `dim`.
    pub fn end_reduce(
        &mut self,
        combiner: Combiner,
        results: &[Operand],
        dim: Option<i64>,
    ) -> Result<Vec<Block>> {
        let (region, inputs) = self.end_combine(&combiner, results)?;
        let mut axes = self.axes_of(inputs[0]);
        let dim = self.dim(dim.unwrap_or(0), axes.len())?;
        axes.remove(dim);
        let types = inputs.iter().map(|&input| Type::new(self.dtype_of(input), axes.clone())).collect();
        let values = self.append(Op::Reduce { inputs, dim, combine: Combine::Region(region) }, types);
        Ok(values.into_iter().map(|value| self.reduced(value, combiner.inputs[0], &[dim], false)).collect())
    }

    /// Opens the combine function of an inclusive scan, which skips invalid lanes.
    pub fn begin_scan(&mut self, inputs: &[Block], dim: i64, reverse: bool) -> Result<Combiner> {
        let inputs = self.combine_inputs(inputs)?;
        let masks = self.scan_masks(inputs[0], self.dim(dim, self.rank(inputs[0]))?, reverse)?;
        let valid = self.conjunction(&masks, &self.axes_of(inputs[0].value));
        self.begin_combine(inputs, valid)
    }

    /// Closes it, given the same `dim` and `reverse`.
    pub fn end_scan(
        &mut self,
        combiner: Combiner,
        results: &[Operand],
        dim: i64,
        reverse: bool,
    ) -> Result<Vec<Block>> {
        let (region, inputs) = self.end_combine(&combiner, results)?;
        let dim = self.dim(dim, self.rank(combiner.inputs[0]))?;
        let types = inputs.iter().map(|&input| self.type_of(input)).collect();
        let values = self.append(Op::Scan { inputs, dim, reverse, combine: Combine::Region(region) }, types);
        Ok(values.into_iter().zip(combiner.inputs).map(|(value, input)| Block { value, ..input }).collect())
    }
}

fn skip_invalid([combined, left, right, left_valid, right_valid]: [Lane; 5]) -> Lane {
    left_valid.then(right_valid.then(combined, left), right)
}
