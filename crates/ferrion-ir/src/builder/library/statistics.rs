//! Functions made of reductions: means, variances, norms and softmax. They count valid lanes only, compute
//! narrow floats in `F32`, and round once.

use crate::builder::rules::promote::widened;
use crate::builder::{Along, Block, Builder, Function as F, Operand, Reduction};
use crate::{DType, Result};

impl Builder {
    /// The block in the dtype that float functions compute in, and the dtype of their result.
    pub(crate) fn as_wide_float(&mut self, block: Block) -> (Block, DType) {
        let dtype = Some(self.dtype(block)).filter(|dtype| dtype.is_float()).unwrap_or(DType::F32);
        (self.to(block, widened(dtype)), dtype)
    }

    fn map<const N: usize>(&mut self, function: F, blocks: [Block; N]) -> Result<Block> {
        self.compute(function, &blocks.map(Operand::Block))
    }

    /// The sum over the number of valid lanes, less `correction`.
    fn average(&mut self, wide: Block, along: Along, correction: Operand) -> Result<Block> {
        let dims = self.reduced_dims(wide, along.dims)?;
        let dtype = self.dtype(wide);
        let sum = self.reduce(Reduction::Sum, wide, Along { keep: false, ..along }, None)?;
        let (count, correction) = (self.count_along(wide, &dims, dtype)?, self.convert(correction, dtype));
        let value = self.formula([sum.value, count, correction], |[sum, count, correction]| {
            sum / if correction.constant() == Some(0.0) { count } else { (count - correction).max(0) }
        });
        Ok(self.reduced(value, wide, &dims, along.keep))
    }

    pub fn mean(&mut self, block: Block, along: Along) -> Result<Block> {
        let (wide, dtype) = self.as_wide_float(block);
        let mean = self.average(wide, along, Operand::Int(0))?;
        Ok(self.to(mean, dtype))
    }

    /// The variance, or the standard deviation if `root`, and the mean.
    pub fn variance(
        &mut self,
        block: Block,
        along: Along,
        correction: Operand,
        root: bool,
    ) -> Result<[Block; 2]> {
        let (wide, dtype) = self.as_wide_float(block);
        let correction = self.item(correction, DType::F64)?;
        let centre = self.mean(wide, Along { keep: true, ..along })?;
        let centred = self.map(F::Sub, [wide, centre])?;
        let squares = self.map(F::Mul, [centred, centred])?;
        let variance = self.average(squares, along, correction)?;
        let spread = if root { self.map(F::Sqrt, [variance])? } else { variance };
        let mean = self.mean(wide, along)?;
        Ok([self.to(spread, dtype), self.to(mean, dtype)])
    }

    /// As `torch.softmax`, or `torch.log_softmax` if `log`.
    pub fn softmax(&mut self, block: Block, dim: i64, log: bool) -> Result<Block> {
        let (wide, dtype) = self.as_wide_float(block);
        let along = Along { dims: &[dim], keep: true };
        let peak = self.reduce(Reduction::Max, wide, along, None)?;
        let shifted = self.map(F::Sub, [wide, peak])?;
        let weights = self.map(F::Exp, [shifted])?;
        let total = self.reduce(Reduction::Sum, weights, along, None)?;
        let result = if log {
            let log_total = self.map(F::Log, [total])?;
            self.map(F::Sub, [shifted, log_total])?
        } else {
            let scale = self.map(F::Reciprocal, [total])?;
            self.map(F::Mul, [weights, scale])?
        };
        Ok(self.to(result, dtype))
    }

    pub fn log_sum_exp(&mut self, block: Block, along: Along) -> Result<Block> {
        let (wide, dtype) = self.as_wide_float(block);
        let [kept, peak] = [true, along.keep].map(|keep| {
            let peak = self.reduce(Reduction::Max, wide, Along { keep, ..along }, None)?;
            let value = self.formula([peak.value], |[peak]| peak.unless(peak.abs().eq(f64::INFINITY), 0));
            Ok(Block { value, ..peak })
        });
        let shifted = self.map(F::Sub, [wide, kept?])?;
        let weights = self.map(F::Exp, [shifted])?;
        let total = self.reduce(Reduction::Sum, weights, along, None)?;
        let log_total = self.map(F::Log, [total])?;
        let result = self.map(F::Add, [log_total, peak?])?;
        Ok(self.to(result, dtype))
    }

    /// As `torch.linalg.vector_norm`.
    pub fn norm(&mut self, block: Block, order: f64, along: Along) -> Result<Block> {
        let (wide, dtype) = self.as_wide_float(block);
        let size = if order == 2.0 { wide } else { self.map(F::Abs, [wide])? };
        let norm = if order.is_infinite() {
            self.reduce(if order > 0.0 { Reduction::Max } else { Reduction::Min }, size, along, None)?
        } else if order == 0.0 {
            let nonzero = self.to(size, DType::Bool);
            self.reduce(Reduction::Sum, nonzero, along, Some(self.dtype(wide)))?
        } else {
            let powers = self.compute(F::Pow, &[size.into(), Operand::Float(order)])?;
            let total = self.reduce(Reduction::Sum, powers, along, None)?;
            self.compute(F::Pow, &[total.into(), Operand::Float(order.recip())])?
        };
        Ok(self.to(norm, dtype))
    }

    /// As `layer_norm` over `dims`, or as `rms_norm` unless `centre`, with an optional weight and bias.
    pub fn normalize(
        &mut self,
        block: Block,
        dims: &[i64],
        centre: bool,
        eps: Operand,
        [weight, bias]: [Option<Block>; 2],
    ) -> Result<Block> {
        let (mut wide, dtype) = self.as_wide_float(block);
        let along = Along { dims, keep: true };
        if centre {
            let mean = self.mean(wide, along)?;
            wide = self.map(F::Sub, [wide, mean])?;
        }
        let squares = self.map(F::Mul, [wide, wide])?;
        let variance = self.mean(squares, along)?;
        let padded = self.compute(F::Add, &[variance.into(), eps])?;
        let scale = self.map(F::Rsqrt, [padded])?;
        for (function, operand) in [(F::Mul, Some(scale)), (F::Mul, weight), (F::Add, bias)] {
            wide = operand.map_or(Ok(wide), |operand| self.map(function, [wide, operand]))?;
        }
        Ok(self.to(wide, dtype))
    }
}
