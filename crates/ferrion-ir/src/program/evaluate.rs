//! A program at one call, where every expression has a value.

use super::{Expr, Program, View, Work};
use crate::{Error, ErrorKind, Number, Result};
use std::ops::Range;

impl Program {
    /// The steps of a program that verifies, given a number for each variable. It checks the conditions, that
    /// each view lies in its buffer, and that launches are given the sizes that their scalars say.
    pub fn work_at(&self, values: &[Number]) -> Result<Vec<Work<i64, Number>>> {
        if !self.variables.values().map(|it| it.dtype).eq(values.iter().map(|it| it.dtype())) {
            return Err(refusal("the numbers do not match the program's variables".into()));
        }
        for condition in &self.conditions {
            if !condition.holds.evaluate(values)?.as_bool() {
                let cause = format!("the program holds only where `{}`", condition.holds);
                return Err(refusal(cause).at(&condition.location));
            }
        }
        let steps = self.steps.iter();
        steps.map(|step| self.one_at(&step.work, values).map_err(|error| error.at(&step.location))).collect()
    }

    pub fn view_at(&self, view: &View, values: &[Number]) -> Result<View<i64>> {
        let sizes = |all: &[Expr]| all.iter().map(|it| size(it, values)).collect::<Result<_>>();
        let found = View {
            buffer: view.buffer,
            dtype: view.dtype,
            offset: size(&view.offset, values)?,
            sizes: sizes(&view.sizes)?,
            strides: sizes(&view.strides)?,
        };
        if found.bytes().end > size(&self.buffers[view.buffer].bytes, values)? as u64 {
            return Err(refusal(format!("`{view}` leaves its buffer")));
        }
        Ok(found)
    }

    fn one_at(&self, work: &Work, values: &[Number]) -> Result<Work<i64, Number>> {
        let views = |all: &[View]| all.iter().map(|it| self.view_at(it, values)).collect::<Result<Vec<_>>>();
        Ok(match work {
            Work::Allocate { buffer, bytes } => {
                Work::Allocate { buffer: *buffer, bytes: size(bytes, values)? }
            }
            Work::Fill { view, value } => Work::Fill {
                view: self.view_at(view, values)?,
                value: value.evaluate(values)?.cast(view.dtype),
            },
            Work::Launch { kernel, tensors, scalars } => {
                let (signature, tensors) = (&self.kernels[*kernel], views(tensors)?);
                let scalars = (scalars.iter().zip(signature.scalars.values()))
                    .map(|(scalar, stated)| Ok(scalar.evaluate(values)?.cast(stated.dtype)))
                    .collect::<Result<Vec<_>>>()?;
                let bits: Vec<_> = scalars.iter().map(|scalar| scalar.bits()).collect();
                for (view, stated) in tensors.iter().zip(signature.tensors.values()) {
                    let layout = stated.sizes.iter().chain(&stated.strides).map(|it| it.at_launch(&bits));
                    if !layout.eq(view.sizes.iter().chain(&view.strides).copied()) {
                        return Err(refusal(format!(
                            "`{}` is not laid out as the kernel states",
                            stated.name
                        )));
                    }
                }
                Work::Launch { kernel: *kernel, tensors, scalars }
            }
            Work::Opaque { name, operands, written, results } => Work::Opaque {
                name: name.clone(),
                operands: views(operands)?,
                written: written.clone(),
                results: views(results)?,
            },
        })
    }
}

impl View<i64> {
    /// Its part of the buffer, from its first element to the end of its last. An empty view has none.
    pub fn bytes(&self) -> Range<u64> {
        if self.sizes.contains(&0) {
            return 0..0;
        }
        let reach = |(&size, &stride): (&i64, &i64)| (size as u64 - 1).saturating_mul(stride as u64);
        let last =
            self.sizes.iter().zip(&self.strides).map(reach).fold(self.offset as u64, u64::saturating_add);
        let bytes = |elements: u64| elements.saturating_mul(self.dtype.bytes().into());
        bytes(self.offset as u64)..bytes(last.saturating_add(1))
    }
}

fn size(expr: &Expr, values: &[Number]) -> Result<i64> {
    let value = expr.evaluate(values)?.as_int() as i64;
    if value < 0 { Err(refusal(format!("the size `{expr}` is {value}"))) } else { Ok(value) }
}

fn refusal(cause: String) -> Error {
    Error::new(ErrorKind::InvalidApiUsage, cause)
}
