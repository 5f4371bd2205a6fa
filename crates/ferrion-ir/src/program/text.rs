//! The text form: one line for each entry of the program's tables, and then its kernels in their own.

use super::{BufferData, Condition, Expr, Function, Parameter, Program, Step, VariableData, View, Work};
use crate::text::{lex::Cursor, list};
use crate::{DType, Number, Result};
use std::fmt::{self, Display, Formatter};
use std::sync::Arc;

/// How far expressions may nest in a text, which is read by recursion.
const MAX_DEPTH: usize = 200;

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Expr::Number(number) => write!(f, "{number}"),
            Expr::Variable(variable) => write!(f, "{variable}"),
            Expr::Apply(function, operands) => write!(f, "{function}({})", list(operands)),
        }
    }
}

impl<S: Display> Display for View<S> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let View { buffer, dtype, offset, sizes, strides } = self;
        write!(f, "{buffer}: {dtype}[{}] strides [{}] offset {offset}", list(sizes), list(strides))
    }
}

impl<S: Display, V: Display> Display for Work<S, V> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Work::Allocate { buffer, .. } => write!(f, "allocate {buffer}"),
            Work::Fill { view, value } => write!(f, "fill {view} with {value}"),
            Work::Launch { kernel, tensors, scalars } => {
                write!(f, "launch {kernel} [{}] scalars [{}]", list(tensors), list(scalars))
            }
            Work::Opaque { name, operands, written, results } => {
                write!(
                    f,
                    "opaque {name:?} [{}] writes [{}] makes [{}]",
                    list(operands),
                    list(written),
                    list(results)
                )
            }
        }
    }
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "program {:?}", self.name)?;
        for (variable, VariableData { name, dtype }) in &self.variables {
            writeln!(f, "variable {variable} {name:?}: {dtype}")?;
        }
        for (buffer, BufferData { name, bytes, is_given }) in &self.buffers {
            writeln!(f, "buffer {buffer} {name:?}{} bytes {bytes}", if *is_given { " given" } else { "" })?;
        }
        for (name, parameter) in &self.parameters {
            match parameter {
                Parameter::Tensor(view) => writeln!(f, "parameter {name:?} {view}")?,
                Parameter::Number(variable) => writeln!(f, "parameter {name:?} {variable}")?,
            }
        }
        self.conditions.iter().try_for_each(|condition| writeln!(f, "require {}", condition.holds))?;
        self.steps.iter().try_for_each(|step| writeln!(f, "{}", step.work))?;
        self.results.iter().try_for_each(|view| writeln!(f, "result {view}"))?;
        self.kernels.iter().try_for_each(|kernel| writeln!(f).and_then(|()| kernel.fmt(f)))
    }
}

/// Parses and verifies a program. The location of each step and condition is its own line.
pub fn parse(text: &str) -> Result<Program> {
    let mut parts = vec![String::new()];
    for (number, line) in text.lines().enumerate() {
        // Each kernel keeps the numbers of its lines.
        parts.extend(line.trim_start().starts_with("kernel ").then(|| "\n".repeat(number)));
        parts.last_mut().expect("there is a first part").extend([line, "\n"]);
    }
    let mut text = Cursor::new(&parts[0]);
    let mut program = Program { name: text.expect("program")?.string()?, ..Program::default() };
    text.end_line()?;
    while !text.at_line_end() {
        line(&mut text, &mut program)?;
        text.end_line()?;
    }
    program.kernels =
        parts[1..].iter().map(|part| crate::parse(part).map(Arc::new)).collect::<Result<_>>()?;
    program.verify().map(|()| program)
}

fn line(text: &mut Cursor, program: &mut Program) -> Result<()> {
    let location = text.location();
    if text.eat("variable") {
        let name = text.expect(&program.variables.next_key().to_string())?.string()?;
        program.variables.push(VariableData { name, dtype: dtype(text)? });
    } else if text.eat("buffer") {
        let name = text.expect(&program.buffers.next_key().to_string())?.string()?;
        program.buffers.push(BufferData {
            name,
            is_given: text.eat("given"),
            bytes: expr(text.expect("bytes")?)?,
        });
    } else if text.eat("parameter") {
        let (name, number) = (text.string()?, text.try_entity("n").map(Parameter::Number));
        program.parameters.push((name, number.map_or_else(|| view(text).map(Parameter::Tensor), Ok)?));
    } else if text.eat("require") {
        program.conditions.push(Condition { holds: expr(text)?, location });
    } else if text.eat("result") {
        program.results.push(view(text)?);
    } else {
        program.steps.push(Step { work: work(text, program)?, location });
    }
    Ok(())
}

fn work(text: &mut Cursor, program: &Program) -> Result<Work> {
    Ok(if text.eat("allocate") {
        let buffer = text.entity("m")?;
        let data =
            program.buffers.get(buffer).ok_or_else(|| text.error(format!("{buffer} is not declared")))?;
        Work::Allocate { buffer, bytes: data.bytes.clone() }
    } else if text.eat("fill") {
        Work::Fill { view: view(text)?, value: expr(text.expect("with")?)? }
    } else if text.eat("launch") {
        Work::Launch {
            kernel: text.integer()?,
            tensors: text.bracketed(view)?,
            scalars: text.expect("scalars")?.bracketed(expr)?,
        }
    } else if text.eat("opaque") {
        Work::Opaque {
            name: text.string()?,
            operands: text.bracketed(view)?,
            written: text.expect("writes")?.bracketed(Cursor::integer)?,
            results: text.expect("makes")?.bracketed(view)?,
        }
    } else {
        return Err(text.expected("a declaration or a step"));
    })
}

fn dtype(text: &mut Cursor) -> Result<DType> {
    text.expect(":")?.read("a dtype", DType::from_name)
}

fn view(text: &mut Cursor) -> Result<View> {
    Ok(View {
        buffer: text.entity("m")?,
        dtype: dtype(text)?,
        sizes: text.bracketed(expr)?,
        strides: text.expect("strides")?.bracketed(expr)?,
        offset: expr(text.expect("offset")?)?,
    })
}

fn expr(text: &mut Cursor) -> Result<Expr> {
    nested(text, 0)
}

fn nested(text: &mut Cursor, depth: usize) -> Result<Expr> {
    if depth > MAX_DEPTH {
        return Err(text.error("the expression is nested too deeply"));
    }
    if let Some(function) = text.try_read(Function::from_name) {
        let operands = text.expect("(")?.several(|text| nested(text, depth + 1))?;
        return text.expect(")").map(|_| Expr::Apply(function, operands));
    }
    let number = |token: &str| {
        let float = || token.parse().ok().map(|value| Number::from_float(DType::F64, value));
        let int = || token.parse::<i64>().ok().map(|value| Number::from_int(DType::I64, value.into()));
        token.parse().ok().map(Number::from_bool).or_else(int).or_else(float).map(Expr::Number)
    };
    text.try_entity("n").map_or_else(|| text.read("an expression", number), |it| Ok(Expr::Variable(it)))
}
