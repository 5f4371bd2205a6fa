//! The arguments of a composite operation: `softmax(input v3 valid v2 [0], dim -1, dtype none)`.

use super::lex::Cursor;
use super::parse::number;
use super::print::list;
use crate::verify::MAX_DEPTH;
use crate::{Argument, Composite, DType, Input, Result};
use std::fmt::{self, Display, Formatter};

impl Display for Composite {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let arguments = self.arguments.iter().map(|(name, argument)| format!("{name} {argument}"));
        write!(f, "composite {}({})", self.name, list(arguments))
    }
}

impl Display for Argument<Input> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Argument::None => f.write_str("none"),
            Argument::Text(text) => write!(f, "{text:?}"),
            Argument::List(items) => write!(f, "[{}]", list(items)),
            Argument::One(Input::Constant(number)) => write!(f, "{number}"),
            Argument::One(Input::Operand { value, masks }) => {
                write!(f, "{value}")?;
                masks.iter().try_for_each(|(mask, dims)| write!(f, " valid {mask} [{}]", list(dims)))
            }
        }
    }
}

pub(super) fn name(text: &mut Cursor) -> Result<String> {
    text.read("a name", |word| {
        word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_').then(|| word.into())
    })
}

pub(super) fn arguments(text: &mut Cursor) -> Result<Vec<(String, Argument<Input>)>> {
    let arguments = text.expect("(")?.several(|text| Ok((name(text)?, argument(text, 0)?)))?;
    text.expect(")").map(|_| arguments)
}

fn argument(text: &mut Cursor, depth: usize) -> Result<Argument<Input>> {
    if let Some(value) = text.try_entity("v") {
        let mut masks = Vec::new();
        while text.eat("valid") {
            masks.push((text.entity("v")?, text.bracketed(Cursor::integer)?));
        }
        return Ok(Argument::One(Input::Operand { value, masks }));
    }
    let dtypes = [DType::Bool, DType::I64, DType::U64, DType::F64];
    let constant = |token| dtypes.into_iter().find_map(|dtype| number(dtype, token)).map(Input::Constant);
    Ok(match text.peek() {
        "[" if depth < MAX_DEPTH => Argument::List(text.bracketed(|text| argument(text, depth + 1))?),
        "\"" => Argument::Text(text.string()?),
        _ if text.eat("none") => Argument::None,
        _ => Argument::One(text.read("an argument", constant)?),
    })
}
