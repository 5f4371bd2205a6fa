//! Reads the text form.

use super::lex::Cursor;
use crate::verify::MAX_DEPTH;
use crate::{
    Access, Asm, AtomicOp, Axis, BinaryOp, Combine, CompareOp, Condition, DType, Definition, EntityRef,
    GridDim, InstData, Kernel, Loc, Location, MemoryOrder, Number, Op, Precision, PrimaryMap, PrintPart,
    Region, Result, ScalarParam, SecondaryMap, Size, Step, SymbolDef, TensorParam, Type, UnaryOp, Value,
    ValueData, verify,
};

/// Parses and verifies a kernel. Any text gives a kernel or an error, never a panic.
pub fn parse(text: &str) -> Result<Kernel> {
    let (text, kernel) = (Cursor::new(text), Kernel::new(""));
    let mut parser = Parser { text, kernel, defined: SecondaryMap::new(), has_sources: false };
    parser.header()?;
    parser.region(parser.kernel.body, 0)?;
    parser.text.end_line()?;
    if !parser.text.at_line_end() {
        return Err(parser.text.expected("the end of the text"));
    }
    verify(&parser.kernel)?;
    Ok(parser.kernel)
}

pub(super) fn number(dtype: DType, token: &str) -> Option<Number> {
    if let Some(digits) = token.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok().map(|bits| Number::from_bits(dtype, bits));
    }
    match dtype.int_range() {
        _ if dtype == DType::Bool => token.parse().ok().map(Number::from_bool),
        Some((least, most)) => {
            token.parse().ok().filter(|n| (least..=most).contains(n)).map(|n| Number::from_int(dtype, n))
        }
        None => token.parse().ok().map(|value| Number::from_float(dtype, value)),
    }
}

fn value(text: &mut Cursor) -> Result<Value> {
    text.entity("v")
}

fn next_value(text: &mut Cursor) -> Result<Value> {
    value(text.expect(",")?)
}

fn dtype(text: &mut Cursor) -> Result<DType> {
    text.read("a dtype", DType::from_name)
}

fn axis(text: &mut Cursor) -> Result<Axis> {
    text.try_entity("b").map_or_else(|| text.integer().map(Axis::Fixed), |symbol| Ok(Axis::Symbol(symbol)))
}

fn size(text: &mut Cursor) -> Result<Size> {
    text.try_entity("s").map_or_else(|| text.integer().map(Size::Const), |scalar| Ok(Size::Param(scalar)))
}

/// `v0 "name": f32[b0, 4]`.
fn definition(text: &mut Cursor) -> Result<(Value, Option<String>, Type)> {
    let value = value(text)?;
    let name = (text.peek() == "\"").then(|| text.string()).transpose()?;
    let dtype = dtype(text.expect(":")?)?;
    let axes = if text.peek() == "[" { text.bracketed(axis)? } else { Vec::new() };
    Ok((value, name, Type::new(dtype, axes)))
}

fn access(text: &mut Cursor) -> Result<Access> {
    Ok(Access {
        tensor: text.entity("t")?,
        indices: text.bracketed(value)?,
        mask: text.clause("mask", value)?,
        base: text.clause("base", value)?,
    })
}

fn carried(text: &mut Cursor) -> Result<Vec<Value>> {
    Ok(text.clause("carry", |text| text.several(value))?.unwrap_or_default())
}

fn tensor(text: &mut Cursor) -> Result<TensorParam> {
    Ok(TensorParam {
        name: text.string()?,
        dtype: dtype(text.expect(":")?)?,
        sizes: text.bracketed(size)?,
        strides: text.expect("strides")?.bracketed(size)?,
        alignment: text.expect("align")?.integer()?,
        alias_set: text.expect("alias")?.integer()?,
        wide: text.eat("wide"),
    })
}

fn scalar(text: &mut Cursor) -> Result<ScalarParam> {
    Ok(ScalarParam {
        name: text.string()?,
        dtype: dtype(text.expect(":")?)?,
        multiple_of: text.clause("multiple", Cursor::integer)?.unwrap_or(1),
    })
}

/// `require 1 [s0], -2 [s1, s2], 7 []` is `s0 - 2 * s1 * s2 + 7 >= 0`.
fn condition(text: &mut Cursor) -> Result<Condition> {
    Ok(Condition {
        terms: text.several(|text| Ok((text.integer()?, text.bracketed(|text| text.entity("s"))?)))?,
        multiple_of: text.clause("multiple", Cursor::integer)?,
    })
}

fn symbol(text: &mut Cursor) -> Result<SymbolDef> {
    Ok(if text.expect("=")?.eat("tuned") {
        SymbolDef::Tuned {
            site: text.expect("site")?.integer()?,
            min: text.expect("min")?.integer()?,
            max: text.expect("max")?.integer()?,
            extent: text.clause("extent", Cursor::integer)?,
        }
    } else if text.eat("given") {
        SymbolDef::Given(text.integer()?)
    } else if text.eat("covering") {
        SymbolDef::Covering { length: text.entity("s")?, capacity: text.expect("capacity")?.integer()? }
    } else if text.eat("product") {
        SymbolDef::Product {
            factors: text.bracketed(|text| text.entity("b"))?,
            numerator: text.expect("times")?.integer()?,
            denominator: text.expect("over")?.integer()?,
        }
    } else {
        return Err(text.expected("`tuned`, `given`, `covering` or `product`"));
    })
}

fn grid_dim(text: &mut Cursor) -> Result<GridDim> {
    let (begin, end) = (size(text)?, size(text.expect("to")?)?);
    let step =
        if text.eat("tile") { Step::Tile(axis(text)?) } else { Step::Index(size(text.expect("step")?)?) };
    Ok(GridDim { begin, end, step })
}

fn source(text: &mut Cursor) -> Result<Location> {
    let (file, line, column) = (text.string()?, text.integer()?, text.expect(":")?.integer()?);
    Ok(Location { file, line, column, text: text.string()? })
}

/// Reads the next entry of `table`: its name, and then what `entry` reads.
fn declare<E: EntityRef, T>(
    text: &mut Cursor,
    prefix: &str,
    table: &mut PrimaryMap<E, T>,
    entry: fn(&mut Cursor) -> Result<T>,
) -> Result<()> {
    table.push(entry(text.expect(&format!("{prefix}{}", table.len()))?)?);
    Ok(())
}

/// An operation that has no regions, after its name.
fn plain_op(text: &mut Cursor, name: &str, result: Option<DType>) -> Result<Op> {
    Ok(match name {
        "const" => Op::Const(text.read("a number of the result's dtype", |token| number(result?, token))?),
        "param" => Op::Param(text.entity("s")?),
        "program_id" => Op::ProgramId(text.integer()?),
        "length" => Op::Length(axis(text)?),
        "iota" => Op::Iota,
        "assert" => Op::Assert {
            condition: value(text)?,
            kind: text.read("an error's name", crate::ErrorKind::from_name)?,
            message: text.string()?,
        },
        "fence" => Op::Fence,
        "pause" => Op::Pause(value(text)?),
        "network" => Op::Network(text.read("a call", crate::NetworkCall::from_name)?, text.bracketed(value)?),
        "slot" => Op::Slot(value(text)?),
        "view" => Op::View {
            source: value(text)?,
            dims: text.bracketed(|text| (!text.eat("_")).then(|| text.integer()).transpose())?,
        },
        "reshape" => Op::Reshape(value(text)?),
        "gather" => {
            Op::Gather { source: value(text)?, index: next_value(text)?, dim: text.expect("dim")?.integer()? }
        }
        "select" => {
            Op::Select { condition: value(text)?, on_true: next_value(text)?, on_false: next_value(text)? }
        }
        "cast" => Op::Cast(value(text)?),
        "bitcast" => Op::Bitcast(value(text)?),
        "detach" => Op::Detach(value(text)?),
        "snippet" => Op::Snippet(crate::Snippet {
            source: text.string()?,
            function: text.string()?,
            tensors: text.bracketed(|text| text.entity("t"))?,
            arguments: text.bracketed(value)?,
        }),
        "asm" => Op::Asm(Asm {
            text: text.string()?,
            constraints: text.string()?,
            arguments: text.bracketed(value)?,
            pack: text.expect("pack")?.integer()?,
            pure: text.eat("pure"),
        }),
        "dot" => Op::Dot {
            lhs: value(text)?,
            rhs: next_value(text)?,
            acc: next_value(text)?,
            precision: text.read("a precision", Precision::from_name)?,
        },
        "load" => Op::Load(access(text)?),
        "store" => Op::Store(access(text)?, value(text.expect("value")?)?),
        "atomic" => Op::Atomic {
            op: text.read("an atomic operation", AtomicOp::from_name)?,
            access: access(text)?,
            value: value(text.expect("value")?)?,
            expected: text.clause("expected", value)?,
            order: text.read("a memory order", MemoryOrder::from_name)?,
        },
        "print" => Op::Print(text.bracketed(|text| match text.try_entity("v") {
            Some(value) => Ok(PrintPart::Value(value)),
            None => text.string().map(PrintPart::Text),
        })?),
        _ => match (UnaryOp::from_name(name), BinaryOp::from_name(name), CompareOp::from_name(name)) {
            (Some(op), ..) => Op::Unary(op, value(text)?),
            (_, Some(op), _) => Op::Binary(op, value(text)?, next_value(text)?),
            (.., Some(op)) => Op::Compare(op, value(text)?, next_value(text)?),
            _ => return Err(text.error(format!("there is no operation `{name}`"))),
        },
    })
}

struct Parser<'a> {
    text: Cursor<'a>,
    kernel: Kernel,
    defined: SecondaryMap<Value, bool>,
    has_sources: bool,
}

impl Parser<'_> {
    fn header(&mut self) -> Result<()> {
        let (text, kernel) = (&mut self.text, &mut self.kernel);
        let own_line = text.location();
        kernel.name = text.expect("kernel")?.string()?;
        kernel.fast_math = text.eat("fast_math");
        for (name, tensors) in [("shared", &mut kernel.shared), ("multicast", &mut kernel.multicast)] {
            if text.eat(name) {
                tensors.extend(text.bracketed(|text| text.entity::<crate::Tensor>("t"))?);
            }
        }
        if text.eat("checked") {
            kernel.checked_sets.extend(text.bracketed(|text| text.integer::<u32>())?);
        }
        let loc = text.clause("@", |text| text.entity("loc"))?;
        loop {
            text.end_line()?;
            match text.try_read(|word| (word != "{").then_some(word)) {
                None => break,
                Some("tensor") => declare(text, "t", &mut kernel.tensors, tensor)?,
                Some("scalar") => declare(text, "s", &mut kernel.scalars, scalar)?,
                Some("require") => kernel.conditions.push(condition(text)?),
                Some("symbol") => declare(text, "b", &mut kernel.symbols, symbol)?,
                Some("source") => declare(text, "loc", &mut kernel.locations, source)?,
                Some("grid") => kernel.grid.push(grid_dim(text)?),
                Some(_) => return Err(text.error("expected a declaration, or the `{` of the body")),
            }
        }
        self.has_sources = kernel.locations.len() > 1;
        self.kernel.loc = self.loc(loc, own_line)?;
        Ok(())
    }

    fn loc(&mut self, stated: Option<Loc>, own_line: Location) -> Result<Loc> {
        match stated {
            Some(loc) if self.has_sources && self.kernel.locations.is_valid(loc) => Ok(loc),
            Some(loc) => Err(self.text.error(format!("{loc} is not declared")).at(&own_line)),
            None if self.has_sources => Ok(Loc::UNKNOWN),
            None => Ok(self.kernel.locations.push(own_line)),
        }
    }

    /// Reads definitions, and enters them under the numbers that they have in the text.
    fn define(&mut self) -> Result<Vec<Value>> {
        let unused = Definition::Param(self.kernel.body, usize::MAX);
        let mut values = Vec::new();
        for (value, name, ty) in self.text.several(definition)? {
            if std::mem::replace(&mut self.defined[value], true) {
                return Err(self.text.error(format!("{value} is defined twice")));
            }
            while !self.kernel.values.is_valid(value) {
                self.kernel.values.push(ValueData {
                    ty: Type::scalar(DType::Bool),
                    definition: unused,
                    name: None,
                });
            }
            self.kernel.values[value] = ValueData { ty, definition: unused, name };
            values.push(value);
        }
        Ok(values)
    }

    fn region(&mut self, region: Region, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(self.text.error(format!("regions nest more than {MAX_DEPTH} deep")));
        }
        if self.text.eat("(") {
            self.kernel.regions[region].params = self.define()?;
            for (index, &param) in self.kernel.regions[region].params.iter().enumerate() {
                self.kernel.values[param].definition = Definition::Param(region, index);
            }
            self.text.expect(")")?;
        }
        self.text.expect("{")?.end_line()?;
        while !matches!(self.text.peek(), "}" | "yield" | "") {
            self.inst(region, depth)?;
        }
        if self.text.eat("yield") {
            self.kernel.regions[region].yields = self.text.several(value)?;
            self.text.end_line()?;
        }
        self.text.expect("}").map(|_| ())
    }

    fn inner_region(&mut self, depth: usize) -> Result<Region> {
        let region = self.kernel.add_region([]);
        self.region(region, depth + 1).map(|()| region)
    }

    fn inst(&mut self, region: Region, depth: usize) -> Result<()> {
        let own_line = self.text.location();
        let mut results = Vec::new();
        if self
            .text
            .peek()
            .strip_prefix('v')
            .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        {
            results = self.define()?;
            self.text.expect("=")?;
        }
        let op = self.op(results.first().map(|&result| self.kernel.dtype(result)), depth)?;
        let stated = self.text.clause("@", |text| text.entity("loc"))?;
        let loc = self.loc(stated, own_line)?;
        let inst = self.kernel.insts.next_key();
        for (index, &result) in results.iter().enumerate() {
            self.kernel.values[result].definition = Definition::Result(inst, index);
        }
        self.kernel.insts.push(InstData { op, results, loc });
        self.kernel.regions[region].insts.push(inst);
        self.text.end_line()
    }

    fn op(&mut self, result: Option<DType>, depth: usize) -> Result<Op> {
        let text = &mut self.text;
        Ok(match text.read("an operation", |name| Some(name).filter(|name| !name.is_empty()))? {
            "reduce" => Op::Reduce {
                inputs: text.several(value)?,
                dim: text.expect("dim")?.integer()?,
                combine: self.combine(depth)?,
            },
            "scan" => Op::Scan {
                inputs: text.several(value)?,
                dim: text.expect("dim")?.integer()?,
                reverse: text.eat("reverse"),
                combine: self.combine(depth)?,
            },
            "composite" => Op::Composite(crate::Composite {
                name: super::composite::name(text)?,
                arguments: super::composite::arguments(text)?,
                body: self.inner_region(depth)?,
            }),
            "rule" => Op::Rule {
                inputs: text.bracketed(value)?,
                outputs: text.expect("gives")?.bracketed(value)?,
                backward: self.inner_region(depth)?,
            },
            "for" => Op::For {
                begin: value(text)?,
                end: value(text.expect("to")?)?,
                step: value(text.expect("step")?)?,
                inits: carried(text)?,
                body: self.inner_region(depth)?,
            },
            "while" => Op::While {
                inits: carried(text)?,
                condition: self.inner_region(depth)?,
                body: self.second_region("do", depth)?,
            },
            "if" => Op::If {
                condition: value(text)?,
                then: self.inner_region(depth)?,
                otherwise: self.second_region("else", depth)?,
            },
            name => plain_op(text, name, result)?,
        })
    }

    fn second_region(&mut self, word: &str, depth: usize) -> Result<Region> {
        self.text.expect(word)?;
        self.inner_region(depth)
    }

    fn combine(&mut self, depth: usize) -> Result<Combine> {
        match self.text.try_read(BinaryOp::from_name) {
            Some(op) => Ok(Combine::Binary(op)),
            None => self.inner_region(depth).map(Combine::Region),
        }
    }
}
