//! Reads the graph that `ferrion.graphs._statements` has written.

use crate::program::{Place as Line, View, dtype, expr, exprs, known, location, views};
use crate::{IrKernel, raise};
use ferrion_ir::program::{Buffer, VariableData};
use ferrion_ir::{AtomicOp, BinaryOp, EntityRef, Number};
use ferrion_opt::fuse::{Action, Element, Formula, Graph, Launch, Pick, Place, Statement, Storage, Write};
use pyo3::prelude::*;

type Value<'py> = Bound<'py, PyAny>;

#[derive(FromPyObject)]
pub struct Description<'py> {
    /// Each has its example.
    variables: Vec<Value<'py>>,
    conditions: Vec<Value<'py>>,
    /// A dtype, the elements, a given one's alignment, and whether it is written in pieces.
    buffers: Vec<(String, Value<'py>, Option<u32>, bool)>,
    formulas: Vec<(Bound<'py, IrKernel>, Vec<Value<'py>>)>,
    statements: Vec<(String, Line, Value<'py>)>,
    parameters: Vec<View<'py>>,
    results: Vec<View<'py>>,
}

pub fn number(value: &Value<'_>) -> PyResult<Number> {
    expr(value)?.evaluate(&[]).map_err(raise)
}

impl Description<'_> {
    pub fn graph(self) -> PyResult<Graph> {
        let mut graph = Graph {
            examples: self.variables.iter().map(number).collect::<PyResult<_>>()?,
            conditions: exprs(&self.conditions)?,
            parameters: views(self.parameters)?,
            results: views(self.results)?,
            ..Graph::default()
        };
        graph.variables =
            graph.examples.iter().map(|it| VariableData { name: String::new(), dtype: it.dtype() }).collect();
        for (kind, elements, given, is_pieced) in self.buffers {
            graph.buffers.push(Storage {
                dtype: dtype(&kind)?,
                elements: expr(&elements)?,
                given,
                is_pieced,
            });
        }
        for (kernel, scalars) in self.formulas {
            let scalars = scalars.iter().map(number).collect::<PyResult<_>>()?;
            graph.formulas.push(Formula::new(kernel.get().0.clone(), scalars).map_err(raise)?);
        }
        for (name, line, given) in self.statements {
            graph.statements.push(Statement { name, location: location(line), action: action(&given)? });
        }
        Ok(graph)
    }
}

fn action(given: &Value<'_>) -> PyResult<Action> {
    if given.get_item(0)?.is_instance_of::<IrKernel>() {
        let (kernel, tensors, scalars, config): (Bound<'_, IrKernel>, _, Vec<_>, _) = given.extract()?;
        let (kernel, tensors, scalars) = (kernel.get().0.clone(), views(tensors)?, exprs(&scalars)?);
        return Ok(Action::Launch(Launch { kernel, tensors, scalars, config }));
    }
    type Given<'py> = (Vec<Value<'py>>, Value<'py>, Value<'py>, Option<(String, usize)>, Option<String>);
    let (sizes, target, value, reduction, combine): Given<'_> = given.extract()?;
    let reduction =
        reduction.map(|(op, dims)| known(BinaryOp::from_name(&op), "reduction").map(|op| (op, dims)));
    Ok(Action::Write(Write {
        sizes: exprs(&sizes)?,
        target: place(&target)?,
        value: element(&value)?,
        reduction: reduction.transpose()?,
        combine: combine.map(|op| known(AtomicOp::from_name(&op), "atomic")).transpose()?,
    }))
}

fn place(given: &Value<'_>) -> PyResult<Place> {
    type Given<'py> = (usize, Value<'py>, Vec<Value<'py>>, Vec<(Value<'py>, Value<'py>, Value<'py>, bool)>);
    let (buffer, offset, strides, picks): Given<'_> = given.extract()?;
    let pick = |(index, bound, stride, wraps)| {
        Ok(Pick { index: element(&index)?, bound: expr(&bound)?, stride: expr(&stride)?, wraps })
    };
    let picks = picks.into_iter().map(pick).collect::<PyResult<_>>()?;
    Ok(Place { buffer: Buffer::new(buffer), offset: expr(&offset)?, strides: exprs(&strides)?, picks })
}

fn element(given: &Value<'_>) -> PyResult<Element> {
    let (kind, first) = (given.get_item(0)?.extract::<String>()?, given.get_item(1)?);
    let second_dtype = || dtype(&given.get_item(2)?.extract::<String>()?);
    Ok(match kind.as_str() {
        "load" => Element::Load(place(&first)?),
        "number" => Element::Number(expr(&first)?, second_dtype()?),
        "position" => Element::Position(exprs(&first.extract::<Vec<_>>()?)?),
        "convert" => Element::Convert(Box::new(element(&first)?), second_dtype()?),
        _ => {
            let operands = given.get_item(2)?.try_iter()?.map(|operand| element(&operand?));
            Element::Apply(first.extract()?, operands.collect::<PyResult<_>>()?)
        }
    })
}
