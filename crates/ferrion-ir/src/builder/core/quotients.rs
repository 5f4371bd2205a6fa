//! The option `wide_quotients`. Triton divides 16-bit floats in `F32` and does not round the result, and some
//! kernels that were written for it count on those digits. Such a quotient keeps its dtype here, but whatever widens
//! it again gets the value from before the rounding. The same goes for elementwise results of one.

use crate::builder::{Builder, Function};
use crate::{DType, Op, Value};

impl Builder {
    /// `wide`, which `function` has computed from `operands`, in the dtype of its result.
    pub(crate) fn rounded_result(
        &mut self,
        function: Function,
        operands: &[Value],
        wide: Value,
        dtype: DType,
    ) -> Value {
        let rounded = self.cast(wide, dtype);
        if self.options.wide_quotients && matches!(dtype, DType::F16 | DType::BF16) {
            let is_quotient = |&operand: &Value| {
                let source = if let Some(&Op::View { source, .. }) = self.kernel.op(operand) {
                    source
                } else {
                    operand
                };
                self.unrounded.values().any(|&wide| wide == source)
            };
            if function == Function::Div || operands.iter().any(is_quotient) {
                self.unrounded.insert(rounded, wide);
            }
        }
        rounded
    }

    /// `value` before its rounding, if it is such a quotient or a view of one.
    pub(super) fn unrounded(&mut self, value: Value) -> Option<Value> {
        let Some(Op::View { source, dims }) = self.kernel.op(value) else {
            return self.unrounded.get(&value).copied();
        };
        let (wide, dims) = (*self.unrounded.get(source)?, dims.clone());
        Some(self.view(wide, dims, &self.axes_of(value)))
    }
}
