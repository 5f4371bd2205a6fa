//! The last step: assumptions are applied, and what nothing uses is dropped.

use crate::builder::Builder;
use crate::{Axis, Error, Kernel, Op, Result, SymbolDef, Value};

impl Builder {
    /// The kernel, [expanded](Kernel::expanded) for the passes and back ends.
    pub fn finish(&self) -> Result<Kernel> {
        self.finish_whole().map(Kernel::expanded)
    }

    /// The verified kernel, with its composites. Whoever launches it must also guard [`Builder::pinned`] and
    /// [`Builder::equated`].
    pub fn finish_whole(&self) -> Result<Kernel> {
        self.check()?;
        if self.scopes.len() > 1 {
            return Err(Error::internal("a loop or a branch was left open"));
        }
        let mut kernel = self.kernel.clone();
        self.apply_assumptions(&mut kernel);
        self.replace_unchanged(&mut kernel);
        self.check_indices(&mut kernel)?;
        self.gather_composites(&mut kernel);
        // Again, for the composites' arguments.
        self.replace_unchanged(&mut kernel);
        kernel.sweep();
        crate::verify(&kernel)
            .map_err(|error| Error { location: error.location, ..Error::internal(error.cause) })?;
        Ok(kernel)
    }

    fn apply_assumptions(&self, kernel: &mut Kernel) {
        for axis in kernel.values.values_mut().flat_map(|value| &mut value.ty.axes) {
            *axis = self.canonical(*axis);
        }
        for (symbol, definition) in kernel.symbols.iter_mut() {
            if let Some(length) = self.static_lanes(Axis::Symbol(symbol)) {
                *definition = SymbolDef::Given(length);
            }
        }
        for inst in kernel.insts.values_mut() {
            match inst.op {
                Op::Param(scalar) if self.pinned.contains(&scalar) => {
                    inst.op = Op::Const(self.scalar_examples[scalar]);
                }
                _ => {}
            }
        }
    }

    fn replace_unchanged(&self, kernel: &mut Kernel) {
        let mut resolve = |value: &mut Value| {
            while let Some(&initial) = self.replaced.get(value) {
                *value = initial;
            }
        };
        kernel.insts.values_mut().for_each(|inst| inst.op.for_each_operand_mut(&mut resolve));
        kernel.regions.values_mut().flat_map(|region| &mut region.yields).for_each(resolve);
    }
}
