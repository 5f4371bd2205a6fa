//! Checks that expressions have the right dtypes, that each buffer is given or made once before it is used,
//! and that launches match their kernels. What depends on the variables is left to [`Program::work_at`].

use super::{Buffer, Expr, Parameter, Program, View, Work};
use crate::{DType, Error, ErrorKind, Result};
use std::collections::BTreeSet;

impl Program {
    pub fn verify(&self) -> Result<()> {
        self.kernels.iter().try_for_each(|kernel| crate::verify(kernel))?;
        let given = self.buffers.iter().filter(|(_, data)| data.is_given).map(|(buffer, _)| buffer);
        let mut verifier = Verifier { program: self, live: given.collect() };
        self.variables.keys().try_for_each(|variable| verifier.number(&Expr::Variable(variable)))?;
        self.buffers.values().try_for_each(|data| verifier.typed(&data.bytes, DType::I64))?;
        for (_, parameter) in &self.parameters {
            match parameter {
                Parameter::Tensor(view) => verifier.view(view)?,
                Parameter::Number(variable) => verifier.number(&Expr::Variable(*variable))?,
            }
        }
        for condition in &self.conditions {
            verifier.typed(&condition.holds, DType::Bool).map_err(|error| error.at(&condition.location))?;
        }
        for step in &self.steps {
            verifier.work(&step.work).map_err(|error| error.at(&step.location))?;
        }
        self.results.iter().try_for_each(|view| verifier.view(view))
    }
}

struct Verifier<'a> {
    program: &'a Program,
    live: BTreeSet<Buffer>,
}

fn require(holds: bool, cause: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::InvalidIr, cause())) }
}

impl Verifier<'_> {
    fn work(&mut self, work: &Work) -> Result<()> {
        match work {
            Work::Allocate { buffer, bytes } => {
                self.make(*buffer)?;
                require(*bytes == self.program.buffers[*buffer].bytes, || {
                    format!("{buffer} has another size")
                })
            }
            Work::Fill { view, value } => self.view(view).and(self.number(value)),
            Work::Launch { kernel, tensors, scalars } => {
                tensors.iter().try_for_each(|view| self.view(view))?;
                scalars.iter().try_for_each(|scalar| self.number(scalar))?;
                let takes_them = self.program.kernels.get(*kernel).is_some_and(|kernel| {
                    let stated = kernel.tensors.values().map(|it| (it.dtype, it.sizes.len()));
                    stated.eq(tensors.iter().map(|it| (it.dtype, it.sizes.len())))
                        && scalars.len() == kernel.scalars.len()
                });
                require(takes_them, || format!("there is no kernel {kernel} that takes these arguments"))
            }
            Work::Opaque { operands, written, results, .. } => {
                operands.iter().try_for_each(|view| self.view(view))?;
                require(written.iter().all(|&at| at < operands.len()), || {
                    "it writes no such operand".into()
                })?;
                let made: BTreeSet<_> = results.iter().map(|view| view.buffer).collect();
                made.into_iter().try_for_each(|buffer| self.make(buffer))?;
                results.iter().try_for_each(|view| self.view(view))
            }
        }
    }

    fn make(&mut self, buffer: Buffer) -> Result<()> {
        require(self.program.buffers.is_valid(buffer), || format!("{buffer} is not declared"))?;
        require(self.live.insert(buffer), || format!("{buffer} exists already"))
    }

    fn view(&self, view: &View) -> Result<()> {
        require(self.live.contains(&view.buffer), || format!("{} is used before it is made", view.buffer))?;
        require(view.sizes.len() == view.strides.len(), || format!("`{view}` needs a stride for each size"))?;
        let mut numbers = view.sizes.iter().chain(&view.strides).chain([&view.offset]);
        numbers.try_for_each(|number| self.typed(number, DType::I64))
    }

    fn number(&self, expr: &Expr) -> Result<()> {
        require(self.program.dtype(expr).is_some(), || format!("`{expr}` is not a bool, an i64 or an f64"))
    }

    fn typed(&self, expr: &Expr, dtype: DType) -> Result<()> {
        require(self.program.dtype(expr) == Some(dtype), || format!("`{expr}` is not of dtype {dtype}"))
    }
}
