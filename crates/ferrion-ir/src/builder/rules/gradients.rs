//! A helper's own derivative.

use super::control::Construct;
use crate::builder::{Block, Builder, Operand};
use crate::{ErrorKind, Number, Op, Result};

impl Builder {
    /// Opens the backward function of a helper that has given `outputs`, and gives their gradients in it.
    pub fn begin_rule(&mut self, outputs: &[Block]) -> Result<Vec<Block>> {
        let types = outputs.iter().map(|output| self.type_of(output.value)).collect();
        let params = self.open(Construct::Combine, types)?;
        Ok(params.into_iter().zip(outputs).map(|(value, &output)| Block { value, ..output }).collect())
    }

    /// Closes it, given a gradient for each of `inputs`. Gives `outputs` with that derivative.
    pub fn end_rule(
        &mut self,
        inputs: &[Block],
        gradients: &[Operand],
        outputs: &[Block],
    ) -> Result<Vec<Block>> {
        let mut yields = Vec::new();
        for (&input, &gradient) in inputs.iter().zip(gradients) {
            let ty = self.type_of(input.value);
            let gradient = self.to(gradient, ty.dtype);
            let gradient =
                self.fit(gradient, &ty.axes, "a gradient must have its input's shape: cannot fit")?;
            // The user's formula may make a NaN of what an invalid lane holds.
            let zero = self.constant(Number::zero(ty.dtype));
            let valid = self.valid_lanes(input);
            yields.push(valid.map_or(gradient.value, |valid| self.choose(valid, gradient.value, zero)));
        }
        let scope = self.close(yields)?;
        let accesses = |&inst: &crate::Inst| self.kernel.insts[inst].op.access().is_some();
        if let Some(inst) = self.kernel.walk(scope.region).into_iter().find(accesses) {
            self.loc = self.kernel.insts[inst].loc;
            let (cause, remedy) =
                ("a helper's `backward` cannot index a tensor", "Load the block in `forward`, and save it.");
            return Err(self.error(ErrorKind::NotAllowedOnDevice, cause, remedy));
        }
        self.loc = scope.loc;
        let values = |blocks: &[Block]| blocks.iter().map(|block| block.value).collect();
        let types = outputs.iter().map(|output| self.type_of(output.value)).collect();
        let rule = Op::Rule { inputs: values(inputs), outputs: values(outputs), backward: scope.region };
        let results = self.append(rule, types);
        Ok(results.into_iter().zip(outputs).map(|(value, &output)| Block { value, ..output }).collect())
    }
}
