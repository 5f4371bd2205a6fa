//! The last step: assumptions are applied, and what nothing uses is dropped.

use crate::builder::Builder;
use crate::{Axis, Definition, Error, Inst, Kernel, Op, Region, Result, SecondaryMap, SymbolDef, Value};

impl Builder {
    /// The verified kernel. Whoever launches it must also guard [`Builder::pinned`] and
    /// [`Builder::equated`].
    pub fn finish(&self) -> Result<Kernel> {
        self.check()?;
        if self.scopes.len() > 1 {
            return Err(Error::internal("a loop or a branch was left open"));
        }
        let mut kernel = self.kernel.clone();
        self.apply_assumptions(&mut kernel);
        self.replace_unchanged(&mut kernel);
        sweep(&mut kernel);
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

/// Drops unused instructions, such as masks that no access asked for.
fn sweep(kernel: &mut Kernel) {
    let mut live = SecondaryMap::<Inst, bool>::new();
    sweep_region(kernel, kernel.body, &mut live);
}

fn sweep_region(kernel: &mut Kernel, region: Region, live: &mut SecondaryMap<Inst, bool>) {
    let keep = |kernel: &Kernel, live: &mut SecondaryMap<Inst, bool>, values: &[Value]| {
        for &value in values {
            if let Definition::Result(inst, _) = kernel.values[value].definition {
                live[inst] = true;
            }
        }
    };
    keep(kernel, live, &kernel.regions[region].yields);
    for inst in kernel.regions[region].insts.clone().into_iter().rev() {
        let op = &kernel.insts[inst].op;
        let regions = op.regions();
        live[inst] |= op.has_effect() || !regions.is_empty();
        if live[inst] {
            keep(kernel, live, &op.operands());
            regions.into_iter().for_each(|inner| sweep_region(kernel, inner, live));
        }
    }
    kernel.regions[region].insts.retain(|&inst| live[inst]);
}
