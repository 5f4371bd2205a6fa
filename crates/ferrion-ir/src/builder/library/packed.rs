//! Inline PTX, and the formats that pack or scale their numbers. These are decoded with ordinary
//! instructions, so they work on every target.

use crate::builder::core::lane::Lane;
use crate::builder::{Block, Builder, Index, Operand};
use crate::{Asm, Axis, BinaryOp, DType, Error, ErrorKind, Op, Result, Snippet, Tensor, Type, named_enum};

/// How many numbers a group load gives.
const GROUP: u64 = 16;

named_enum! {
    /// The formats of the operands of [`Builder::dot_scaled`].
    ScaledFormat {
        /// Two to a byte along the contracted dimension, the low half first.
        E2M1 = "e2m1",
        E4M3 = "e4m3",
        E5M2 = "e5m2",
        Bf16 = "bf16",
        Fp16 = "fp16",
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Scaled {
    pub data: Block,
    /// One row for each row or column of the result. Bytes are biased exponents, and floats plain factors.
    pub scale: Block,
    pub format: ScaledFormat,
}

/// The number in the low four bits of an `I32`: a sign, two bits of exponent and one of mantissa.
fn e2m1(bits: Lane<'_>) -> Lane<'_> {
    let magnitude = bits & 7;
    let normal = (magnitude << 22) + (126 << 23);
    let unsigned = normal.unless(magnitude.lt(2), magnitude * i64::from(0.5f32.to_bits()));
    (unsigned | ((bits & 8) << 28)).bitcast(DType::F32)
}

/// `2^(byte - 127)`; 255 is NaN.
fn e8m0(byte: Lane<'_>) -> Lane<'_> {
    let byte = byte.to(DType::I32) & 255;
    (byte << 23).unless(byte.eq(0), 1 << 22).bitcast(DType::F32).unless(byte.eq(255), f64::NAN)
}

impl Builder {
    fn bad_call(&self, cause: impl Into<String>) -> Error {
        self.error(ErrorKind::InvalidApiUsage, cause, "")
    }

    /// Applies `asm` to `arguments`, which broadcast, and gives one block for each of `results`.
    pub fn inline_asm(&mut self, mut asm: Asm, arguments: &[Block], results: &[DType]) -> Result<Vec<Block>> {
        let registers =
            |dtype: DType| (asm.pack as usize * dtype.bytes() as usize).div_ceil(4).min(asm.pack as usize);
        let outputs: usize = results.iter().copied().map(registers).sum();
        let inputs: usize = arguments.iter().map(|&argument| registers(self.dtype(argument))).sum();
        let constraints = asm.constraints.split(',').filter(|each| !each.trim().starts_with('~'));
        let written = constraints.clone().filter(|each| each.trim().starts_with('=')).count();
        if outputs == 0 || (written, constraints.count()) != (outputs, outputs + inputs) {
            let cause = format!(
                "with a pack of {}, the assembly needs {outputs} output and {inputs} input constraints, not {:?}",
                asm.pack, asm.constraints
            );
            return Err(self.bad_call(cause));
        }
        let arguments = if arguments.is_empty() { Vec::new() } else { self.broadcast(arguments)? };
        let axes = arguments.first().map_or(vec![Axis::UNIT], |first| self.axes_of(first.value));
        asm.arguments = arguments.iter().map(|argument| argument.value).collect();
        let types = results.iter().map(|&dtype| Type::new(dtype, axes.clone())).collect();
        let values = self.append(Op::Asm(asm), types);
        Ok(values.into_iter().map(|value| self.derived(value, &arguments)).collect())
    }

    /// Calls `snippet` on `arguments`. Each result has the dtype, the axes and the valid lanes of one of `like`.
    pub fn snippet(&mut self, mut snippet: Snippet, arguments: &[Block], like: &[Block]) -> Vec<Block> {
        snippet.arguments = arguments.iter().map(|argument| argument.value).collect();
        let types = like.iter().map(|block| self.type_of(block.value)).collect();
        self.fence();
        let values = self.append(Op::Snippet(snippet), types);
        self.fence();
        values.into_iter().zip(like).map(|(value, &block)| Block { value, ..block }).collect()
    }

    /// `block`, through which no gradient passes.
    pub fn detach(&mut self, block: Block) -> Block {
        if !self.dtype(block).is_float() {
            return block;
        }
        Block { value: self.emit(Op::Detach(block.value), self.type_of(block.value)), ..block }
    }

    /// The two `F32` numbers in each byte, the low half first.
    pub fn unpack_fp4(&mut self, bytes: Block) -> [Block; 2] {
        [0, 4].map(|shift| Block {
            value: self.formula([bytes.value], |[byte]| e2m1(byte.to(DType::I32) >> shift)),
            ..bytes
        })
    }

    /// Reads `tensor` in row-major order as groups of 16 numbers, which are `BF16` or else pairs of fp4 in
    /// bytes. Gives 16 `F16` blocks with the axes of `groups`, which says which groups to read.
    pub fn load_groups(
        &mut self,
        tensor: Tensor,
        groups: Block,
        mask: Option<Operand>,
    ) -> Result<Vec<Block>> {
        let is_packed = self.kernel.tensors[tensor].dtype != DType::BF16;
        if !self.dtype(groups).is_int() {
            return Err(self.bad_call("the offsets of the groups must be integers"));
        }
        let count = if is_packed { GROUP / 2 } else { GROUP };
        let elements =
            self.kernel.tensors[tensor].sizes.clone().into_iter().fold(Operand::Int(1), |all, size| {
                let size = self.size_operand(size);
                self.integer(BinaryOp::Mul, all, size)
            });
        // The check comes first, since a position computed from a far group would wrap.
        let limit = self.integer(BinaryOp::FloorDiv, elements, Operand::Int(count as i128));
        let groups = self.checked_position(groups, limit, "a packed load")?;
        let groups = self.to(groups, self.options.index_dtype);
        let mut numbers = Vec::new();
        for at in 0..count {
            let position = self.formula([groups.value], |[group]| group * count as i64 + at as i64);
            let element = self.load_flat(tensor, Block { value: position, ..groups }, mask)?;
            numbers.extend(if is_packed { self.unpack_fp4(element).into() } else { vec![element] });
        }
        Ok(numbers.into_iter().map(|number| self.to(number, DType::F16)).collect())
    }

    /// The elements at these row-major positions.
    fn load_flat(&mut self, tensor: Tensor, positions: Block, mask: Option<Operand>) -> Result<Block> {
        // Index blocks of rank 1 would each add an axis of their own.
        let added = usize::from(self.rank(positions) == 1);
        let positions = if added == 1 { self.unsqueeze(positions, 0)? } else { positions };
        let (sizes, mut rest) = (self.kernel.tensors[tensor].sizes.clone(), positions.value);
        let mut subscript = Vec::new();
        for &size in sizes.iter().skip(1).rev() {
            let size = self.size_operand(size);
            let size = self.convert(size, self.dtype_of(rest));
            subscript.push(self.binary(BinaryOp::Rem, rest, size));
            rest = self.binary(BinaryOp::Div, rest, size);
        }
        subscript.push(rest);
        let subscript: Vec<_> =
            subscript.into_iter().rev().map(|value| Index::At(Block { value, ..positions }.into())).collect();
        let loaded = self.load(tensor.into(), &subscript, mask)?;
        Ok(self.drop_dims(loaded, &[0][..added]))
    }

    /// `acc + lhs @ rhs`, after each run of the contracted dimension is multiplied by its scale.
    pub fn dot_scaled(
        &mut self,
        lhs: Scaled,
        rhs: Scaled,
        acc: Option<Block>,
        dtype: Option<DType>,
    ) -> Result<Block> {
        if [lhs.data, lhs.scale, rhs.data, rhs.scale].iter().any(|&block| self.rank(block) != 2) {
            return Err(self.error(ErrorKind::RankMismatch, "a scaled product takes blocks of rank 2", ""));
        }
        // `BF16` holds every scaled fp4, fp8 or `BF16` number exactly, and TF32 every scaled `F16` number.
        let wide =
            if [lhs.format, rhs.format].contains(&ScaledFormat::Fp16) { DType::F32 } else { DType::BF16 };
        let columns = Scaled { data: self.transpose(rhs.data, 0, 1)?, ..rhs };
        let (rows, columns) = (self.dequantise(lhs, wide)?, self.dequantise(columns, wide)?);
        let columns = self.transpose(columns, 0, 1)?;
        self.dot(rows, columns, acc, dtype)
    }

    /// The numbers of an operand whose last dimension is the contracted one.
    fn dequantise(&mut self, Scaled { data, scale, format }: Scaled, dtype: DType) -> Result<Block> {
        let stored = match format {
            ScaledFormat::E2M1 => DType::U8,
            ScaledFormat::E4M3 => DType::F8E4M3,
            ScaledFormat::E5M2 => DType::F8E5M2,
            ScaledFormat::Bf16 => DType::BF16,
            ScaledFormat::Fp16 => DType::F16,
        };
        let own = self.dtype(data);
        if own != stored && !(own.is_int() && own.bytes() == stored.bytes()) {
            return Err(self.bad_call(format!("a block of {own} does not hold the format {format}")));
        }
        let mut numbers = Block { value: self.bitcast(data.value, stored), ..data };
        if format == ScaledFormat::E2M1 {
            let halves = self.unpack_fp4(numbers);
            let pairs = self.stack(&halves, 2)?;
            numbers = self.flatten(pairs, 1, 2)?;
        }
        let numbers = self.to(numbers, DType::F32);
        let factors = self.scale_factors(scale, self.axes_of(numbers.value)[1])?;
        let both = self.broadcast(&[numbers, factors])?;
        let product = self.binary(BinaryOp::Mul, both[0].value, both[1].value);
        let product = self.derived(product, &both[..1]);
        Ok(self.to(product, dtype))
    }

    /// The factor of each number, with `contracted` for its last axis.
    fn scale_factors(&mut self, scale: Block, contracted: Axis) -> Result<Block> {
        let factors = match self.dtype(scale).is_float() {
            true => self.to(scale, DType::F32),
            false => Block { value: self.formula([scale.value], |[byte]| e8m0(byte)), ..scale },
        };
        let [rows, runs] = [0, 1].map(|dim| self.axes_of(scale.value)[dim]);
        let (contracted, runs) = (self.settle(contracted), self.settle(runs));
        let lanes = [contracted, runs].map(|axis| self.resolved(&self.monomial(axis)));
        let run = lanes[0].over(&lanes[1]).ok_or_else(|| {
            self.mismatch("the scales must divide the contracted dimension evenly", &[runs], &[contracted])
        })?;
        let run = self.axis_of_lanes(&run)?;
        let repeated = self.insert_axis(factors, 2, run);
        self.reshape_to(repeated, &[rows, contracted])
    }
}
