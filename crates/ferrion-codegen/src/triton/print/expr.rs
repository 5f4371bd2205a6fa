//! Python expressions with the shapes that Triton gives them.

use ferrion_ir::{DType, Number};
use std::fmt;

/// How tightly an expression binds, loosest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    Comparison,
    /// Python's four levels for bits count as one, so that their order is never left to the reader.
    Bits,
    Sum,
    Product,
    Sign,
    Atom,
}

/// A block is broadcast only where an operation needs all of its lanes.
#[derive(Clone, Debug)]
pub struct Expr {
    text: String,
    binding: Binding,
    /// Empty for a scalar. Otherwise it has the rank of its block, with 1 where the lanes only repeat.
    pub lengths: Vec<u64>,
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// A string literal in ASCII.
pub fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".into(),
        ' '..='~' => c.into(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

/// In `triton.language`, and in a signature.
pub fn dtype_names(dtype: DType) -> (&'static str, &'static str) {
    match dtype {
        DType::Bool => ("tl.int1", "i1"),
        DType::I8 => ("tl.int8", "i8"),
        DType::I16 => ("tl.int16", "i16"),
        DType::I32 => ("tl.int32", "i32"),
        DType::I64 => ("tl.int64", "i64"),
        DType::U8 => ("tl.uint8", "u8"),
        DType::U16 => ("tl.uint16", "u16"),
        DType::U32 => ("tl.uint32", "u32"),
        DType::U64 => ("tl.uint64", "u64"),
        DType::F8E4M3 => ("tl.float8e4nv", "fp8e4nv"),
        DType::F8E5M2 => ("tl.float8e5", "fp8e5"),
        DType::F16 => ("tl.float16", "fp16"),
        DType::BF16 => ("tl.bfloat16", "bf16"),
        DType::F32 => ("tl.float32", "fp32"),
        DType::F64 => ("tl.float64", "fp64"),
    }
}

pub fn dtype_name(dtype: DType) -> &'static str {
    dtype_names(dtype).0
}

pub fn bits_of(dtype: DType) -> DType {
    [DType::U8, DType::U16, DType::U32, DType::U64][dtype.bytes().ilog2() as usize]
}

fn literal(number: Number) -> String {
    let (dtype, float) = (number.dtype(), number.as_float());
    let short = format!("{:?}", float as f32);
    match dtype {
        DType::Bool => if number.as_bool() { "True" } else { "False" }.into(),
        _ if dtype.is_int() => number.as_int().to_string(),
        _ if !float.is_finite() => format!("float(\"{}\")", short.to_lowercase()),
        // Python reads it as a double, which is then rounded again.
        DType::F32 if short.parse::<f64>().is_ok_and(|read| f64::from(read as f32) == float) => short,
        _ => format!("{float:?}"),
    }
}

/// The lengths of an elementwise result.
pub fn joined<'a>(operands: impl IntoIterator<Item = &'a Expr>) -> Vec<u64> {
    let blocks = operands.into_iter().map(|operand| operand.lengths.clone()).filter(|it| !it.is_empty());
    blocks.reduce(|a, b| a.iter().zip(b).map(|(&a, b)| a.max(b)).collect()).unwrap_or_default()
}

impl Expr {
    pub fn atom(text: impl Into<String>, lengths: &[u64]) -> Expr {
        Expr { text: text.into(), binding: Binding::Atom, lengths: lengths.into() }
    }

    /// A Python number. Beside a block, Triton gives it the block's dtype.
    pub fn number(text: impl ToString) -> Expr {
        let text = text.to_string();
        let binding = if text.starts_with('-') { Binding::Sign } else { Binding::Atom };
        Expr { text, binding, lengths: Vec::new() }
    }

    /// `number` as a Python number, if every operation takes that for just this one beside a block of its dtype.
    pub fn bare(number: Number) -> Option<Expr> {
        let size = number.as_float().abs();
        let is_plain = match number.dtype() {
            DType::I32 | DType::I64 => true,
            DType::F32 => number.bits() == 0 || size.is_infinite() || (1e-37..1e38).contains(&size),
            _ => false,
        };
        is_plain.then(|| Expr::number(literal(number)))
    }

    pub fn constant(number: Number, lengths: &[u64]) -> Expr {
        let dtype = number.dtype();
        // Triton loses the sign of a zero, and makes no narrow float but 0 from a number.
        let needs_bits = dtype.is_float() && (number.as_float() == 0.0 || dtype.bytes() == 1);
        match dtype {
            _ if needs_bits && number.bits() != 0 => {
                Expr::constant(Number::from_bits(bits_of(dtype), number.bits()), lengths).bitcast(dtype)
            }
            DType::F16 | DType::BF16 if number.bits() != 0 => {
                Expr::constant(number.cast(DType::F32), lengths).cast(dtype)
            }
            _ => Expr::atom(
                format!("tl.full({lengths:?}, {}, {})", literal(number), dtype_name(dtype)),
                lengths,
            ),
        }
    }

    /// An elementwise function.
    pub fn call(function: &str, arguments: &[Expr]) -> Expr {
        Expr::atom(format!("{function}({})", list(arguments)), &joined(arguments))
    }

    pub fn width(&self) -> usize {
        self.text.len()
    }

    pub fn is_name(&self) -> bool {
        self.text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    }

    fn binding_as(&self, is_tight: bool) -> String {
        if is_tight { self.text.clone() } else { format!("({})", self.text) }
    }

    pub fn infix(&self, operator: &str, other: &Expr) -> Expr {
        let binding = match operator {
            "*" | "/" | "//" | "%" => Binding::Product,
            "+" | "-" => Binding::Sum,
            "&" | "|" | "^" | "<<" | ">>" => Binding::Bits,
            _ => Binding::Comparison,
        };
        let least = binding.max(Binding::Sum);
        let (left, right) = match binding {
            Binding::Sum | Binding::Product => (self.binding >= binding, other.binding > binding),
            _ => (self.binding >= least, other.binding >= least),
        };
        let text = format!("{} {operator} {}", self.binding_as(left), other.binding_as(right));
        Expr { text, binding, lengths: joined([self, other]) }
    }

    pub fn prefix(&self, operator: &str) -> Expr {
        let text = format!("{operator}{}", self.binding_as(self.binding == Binding::Atom));
        Expr { text, binding: Binding::Sign, lengths: self.lengths.clone() }
    }

    /// With a method call or a subscript after it.
    pub fn then(&self, suffix: &str, lengths: &[u64]) -> Expr {
        Expr::atom(self.binding_as(self.binding == Binding::Atom) + suffix, lengths)
    }

    pub fn cast(&self, dtype: DType) -> Expr {
        self.then(&format!(".to({})", dtype_name(dtype)), &self.lengths)
    }

    pub fn bitcast(&self, dtype: DType) -> Expr {
        self.then(&format!(".to({}, bitcast=True)", dtype_name(dtype)), &self.lengths)
    }

    pub fn broadcast(self, lengths: &[u64]) -> Expr {
        if self.lengths == lengths {
            self
        } else {
            Expr::atom(format!("tl.broadcast_to({self}, {lengths:?})"), lengths)
        }
    }

    pub fn reshape(self, lengths: &[u64]) -> Expr {
        if self.lengths == lengths {
            self
        } else {
            Expr::atom(format!("tl.reshape({self}, {lengths:?})"), lengths)
        }
    }

    pub fn permute(self, order: &[usize]) -> Expr {
        let lengths = Vec::from_iter(order.iter().map(|&dim| self.lengths[dim]));
        match order {
            _ if order.is_sorted() => self,
            [_, _] => Expr::atom(format!("tl.trans({self})"), &lengths),
            _ => Expr::atom(format!("tl.permute({self}, {order:?})"), &lengths),
        }
    }

    /// As [`ferrion_ir::Op::View`], but for its broadcast.
    pub fn view(self, dims: &[Option<usize>]) -> Expr {
        if self.lengths.is_empty() {
            return self;
        }
        let lengths = Vec::from_iter(dims.iter().map(|dim| dim.map_or(1, |dim| self.lengths[dim])));
        let mut order = Vec::from_iter(dims.iter().flatten().copied());
        let dropped = Vec::from_iter((0..self.lengths.len()).filter(|dim| !order.contains(dim)));
        if !dropped.is_empty() {
            let is_in_order = order.is_sorted();
            order.extend(dropped);
            return if is_in_order { self } else { self.permute(&order) }.reshape(&lengths);
        }
        let items = list(dims.iter().map(|dim| dim.map_or("None", |_| ":")));
        let ordered = self.permute(&order);
        if dims.contains(&None) { ordered.then(&format!("[{items}]"), &lengths) } else { ordered }
    }
}
