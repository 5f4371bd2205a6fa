//! Writes the text form. It takes broken kernels too, since that is when a dump is needed.

use crate::verify::MAX_DEPTH;
use crate::{
    Access, Axis, Combine, Condition, DType, Inst, Kernel, Loc, Number, Op, PrintPart, Region, Size, Step,
    SymbolDef, Type, Value,
};
use std::fmt::{self, Display, Formatter};

pub(crate) fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// ` word value`, or nothing.
fn clause(word: &str, value: Option<impl Display>) -> String {
    value.map_or(String::new(), |value| format!(" {word} {value}"))
}

fn flag(word: &str, set: bool) -> String {
    if set { format!(" {word}") } else { String::new() }
}

impl Display for Axis {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Axis::Fixed(length) => write!(f, "{length}"),
            Axis::Symbol(symbol) => write!(f, "{symbol}"),
        }
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Size::Const(value) => write!(f, "{value}"),
            Size::Param(scalar) => write!(f, "{scalar}"),
        }
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.rank() {
            0 => write!(f, "{}", self.dtype),
            _ => write!(f, "{}[{}]", self.dtype, list(&self.axes)),
        }
    }
}

impl Display for Number {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.dtype() {
            DType::Bool => write!(f, "{}", self.as_bool()),
            dtype if dtype.is_int() => write!(f, "{}", self.as_int()),
            _ if self.as_float().is_nan() => f.write_str("nan"),
            DType::F64 => write!(f, "{:?}", self.as_float()),
            _ => write!(f, "{:?}", self.as_float() as f32),
        }
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (mask, base) = (clause("mask", self.mask), clause("base", self.base));
        write!(f, "{}[{}]{mask}{base}", self.tensor, list(&self.indices))
    }
}

/// A constant as digits where they give it back exactly, and else as its bits.
fn literal(number: Number) -> String {
    let digits = number.to_string();
    let exact = super::parse::number(number.dtype(), &digits) == Some(number);
    if exact { digits } else { format!("{:#x}", number.bits()) }
}

fn combiner(combine: &Combine) -> String {
    match combine {
        Combine::Binary(op) => format!(" {op}"),
        Combine::Region(_) => String::new(),
    }
}

fn carried(inits: &[Value]) -> String {
    clause("carry", (!inits.is_empty()).then(|| list(inits)))
}

/// An operation without its regions.
impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Op::Const(number) => write!(f, "const {}", literal(*number)),
            Op::Param(scalar) => write!(f, "param {scalar}"),
            Op::ProgramId(dim) => write!(f, "program_id {dim}"),
            Op::Length(axis) => write!(f, "length {axis}"),
            Op::Iota => write!(f, "iota"),
            Op::Assert { condition, kind, message } => write!(f, "assert {condition} {kind} {message:?}"),
            Op::Fence => write!(f, "fence"),
            Op::Pause(nanoseconds) => write!(f, "pause {nanoseconds}"),
            Op::Network(call, arguments) => write!(f, "network {call} [{}]", list(arguments)),
            Op::Slot(program) => write!(f, "slot {program}"),
            Op::View { source, dims } => {
                let dims = dims.iter().map(|dim| dim.map_or("_".into(), |dim| dim.to_string()));
                write!(f, "view {source} [{}]", list(dims))
            }
            Op::Reshape(source) => write!(f, "reshape {source}"),
            Op::Gather { source, dim, index } => write!(f, "gather {source}, {index} dim {dim}"),
            Op::Unary(op, a) => write!(f, "{op} {a}"),
            Op::Binary(op, a, b) => write!(f, "{op} {a}, {b}"),
            Op::Compare(op, a, b) => write!(f, "{op} {a}, {b}"),
            Op::Select { condition, on_true, on_false } => {
                write!(f, "select {condition}, {on_true}, {on_false}")
            }
            Op::Cast(a) => write!(f, "cast {a}"),
            Op::Bitcast(a) => write!(f, "bitcast {a}"),
            Op::Detach(a) => write!(f, "detach {a}"),
            Op::Rule { inputs, outputs, .. } => {
                write!(f, "rule [{}] gives [{}]", list(inputs), list(outputs))
            }
            Op::Snippet(crate::Snippet { source, function, tensors, arguments }) => {
                write!(f, "snippet {source:?} {function:?} [{}] [{}]", list(tensors), list(arguments))
            }
            Op::Asm(asm) => {
                let (arguments, pure) = (list(&asm.arguments), flag("pure", asm.pure));
                write!(f, "asm {:?} {:?} [{arguments}] pack {}{pure}", asm.text, asm.constraints, asm.pack)
            }
            Op::Reduce { inputs, dim, combine } => {
                write!(f, "reduce {} dim {dim}{}", list(inputs), combiner(combine))
            }
            Op::Scan { inputs, dim, reverse, combine } => {
                write!(f, "scan {} dim {dim}{}{}", list(inputs), flag("reverse", *reverse), combiner(combine))
            }
            Op::Dot { lhs, rhs, acc, precision } => write!(f, "dot {lhs}, {rhs}, {acc} {precision}"),
            Op::Composite(composite) => composite.fmt(f),
            Op::Load(access) => write!(f, "load {access}"),
            Op::Store(access, value) => write!(f, "store {access} value {value}"),
            Op::Atomic { op, access, value, expected, order } => {
                write!(f, "atomic {op} {access} value {value}{} {order}", clause("expected", *expected))
            }
            Op::Print(parts) => {
                let parts = parts.iter().map(|part| match part {
                    PrintPart::Text(text) => format!("{text:?}"),
                    PrintPart::Value(value) => value.to_string(),
                });
                write!(f, "print [{}]", list(parts))
            }
            Op::For { begin, end, step, inits, .. } => {
                write!(f, "for {begin} to {end} step {step}{}", carried(inits))
            }
            Op::While { inits, .. } => write!(f, "while{}", carried(inits)),
            Op::If { condition, .. } => write!(f, "if {condition}"),
        }
    }
}

fn definitions(kernel: &Kernel, values: &[Value]) -> String {
    list(values.iter().map(|&value| match kernel.values.get(value) {
        Some(data) => {
            let name = data.name.as_ref().map_or(String::new(), |name| format!(" {name:?}"));
            format!("{value}{name}: {}", data.ty)
        }
        None => format!("{value}: ?"),
    }))
}

/// An instruction's first line.
pub(crate) fn summary(kernel: &Kernel, inst: Inst) -> String {
    match kernel.insts.get(inst) {
        Some(data) if data.results.is_empty() => data.op.to_string(),
        Some(data) => format!("{} = {}", definitions(kernel, &data.results), data.op),
        None => format!("{inst}?"),
    }
}

fn write_loc(f: &mut Formatter<'_>, loc: Loc) -> fmt::Result {
    if f.alternate() && loc != Loc::UNKNOWN { write!(f, " @{loc}") } else { Ok(()) }
}

fn write_region(f: &mut Formatter<'_>, kernel: &Kernel, region: Region, depth: usize) -> fmt::Result {
    let Some(data) = kernel.regions.get(region).filter(|_| depth <= MAX_DEPTH) else {
        return write!(f, "{region}?");
    };
    if !data.params.is_empty() {
        write!(f, "({}) ", definitions(kernel, &data.params))?;
    }
    let indent = "  ".repeat(depth);
    writeln!(f, "{{")?;
    for &inst in &data.insts {
        write!(f, "{indent}  {}", summary(kernel, inst))?;
        if let Some(data) = kernel.insts.get(inst) {
            for (position, inner) in data.op.regions().into_iter().enumerate() {
                f.write_str(match (position, &data.op) {
                    (0, _) => " ",
                    (_, Op::If { .. }) => " else ",
                    _ => " do ",
                })?;
                write_region(f, kernel, inner, depth + 1)?;
            }
            write_loc(f, data.loc)?;
        }
        writeln!(f)?;
    }
    if !data.yields.is_empty() {
        writeln!(f, "{indent}  yield {}", list(&data.yields))?;
    }
    write!(f, "{indent}}}")
}

impl Display for SymbolDef {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            SymbolDef::Tuned { site, min, max, extent } => {
                write!(f, "tuned site {site} min {min} max {max}{}", clause("extent", *extent))
            }
            SymbolDef::Given(length) => write!(f, "given {length}"),
            SymbolDef::Covering { length, capacity } => write!(f, "covering {length} capacity {capacity}"),
            SymbolDef::Product { numerator, denominator, factors } => {
                write!(f, "product [{}] times {numerator} over {denominator}", list(factors))
            }
        }
    }
}

impl Display for Condition {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let terms = self.terms.iter().map(|(factor, scalars)| format!("{factor} [{}]", list(scalars)));
        write!(f, "require {}{}", list(terms), clause("multiple", self.multiple_of))
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "kernel {:?}{}", self.name, flag("fast_math", self.fast_math))?;
        for (name, tensors) in [("shared", &self.shared), ("multicast", &self.multicast)] {
            if !tensors.is_empty() {
                write!(f, " {name} [{}]", list(tensors))?;
            }
        }
        if !self.checked_sets.is_empty() {
            write!(f, " checked [{}]", list(&self.checked_sets))?;
        }
        write_loc(f, self.loc)?;
        writeln!(f)?;
        for (id, tensor) in &self.tensors {
            let (sizes, strides) = (list(&tensor.sizes), list(&tensor.strides));
            write!(f, "tensor {id} {:?}: {}[{sizes}] strides [{strides}]", tensor.name, tensor.dtype)?;
            writeln!(
                f,
                " align {} alias {}{}",
                tensor.alignment,
                tensor.alias_set,
                flag("wide", tensor.wide)
            )?;
        }
        for (id, scalar) in &self.scalars {
            let multiple = clause("multiple", Some(scalar.multiple_of).filter(|&factor| factor != 1));
            writeln!(f, "scalar {id} {:?}: {}{multiple}", scalar.name, scalar.dtype)?;
        }
        self.conditions.iter().try_for_each(|condition| writeln!(f, "{condition}"))?;
        for (id, definition) in &self.symbols {
            writeln!(f, "symbol {id} = {definition}")?;
        }
        for dim in &self.grid {
            match dim.step {
                Step::Tile(axis) => writeln!(f, "grid {} to {} tile {axis}", dim.begin, dim.end)?,
                Step::Index(step) => writeln!(f, "grid {} to {} step {step}", dim.begin, dim.end)?,
            }
        }
        if f.alternate() {
            for (id, at) in self.locations.iter().skip(1) {
                writeln!(f, "source {id} {:?} {}:{} {:?}", at.file, at.line, at.column, at.text)?;
            }
        }
        write_region(f, self, self.body, 0)?;
        writeln!(f)
    }
}
