//! Operations that carry the user's own text: `print` and inline PTX.

use super::Lowering;
use super::registers::{Registers, packing};
use super::shared::Buffer;
use crate::gpu::decide::Context;
use crate::gpu::layout::SharedLayout;
use crate::gpu::thread::{Expr, Node, Space, Stmt};
use ferrion_ir::{Asm, DType, Error, ErrorKind, Inst, Op, PrintPart, Result, Value};

/// CUDA's `printf` takes 32 arguments, and a float needs two.
const VALUES_PER_PRINT: usize = 16;
const MOST_PRINTED: u32 = 1024;

/// How many elements of `dtype` each operand of an instance holds.
fn per_operand(asm: &Asm, dtype: DType) -> u32 {
    packing(dtype).min(asm.pack)
}

fn letters(asm: &Asm) -> Vec<char> {
    let constraints =
        asm.constraints.split(',').map(str::trim).filter(|text| !text.is_empty() && !text.starts_with('~'));
    constraints.filter_map(|text| text.chars().last()).collect()
}

fn register_type(letter: char) -> Option<DType> {
    match letter {
        'h' | 'c' => Some(DType::U16),
        'r' => Some(DType::U32),
        'l' => Some(DType::U64),
        'f' => Some(DType::F32),
        'd' => Some(DType::F64),
        _ => None,
    }
}

/// The bits of `value` in `dtype`, cut or extended with zeros.
fn resized(value: Expr, dtype: DType) -> Expr {
    let unsigned = |of: DType| [DType::U8, DType::U16, DType::U32, DType::U64][of.bytes().ilog2() as usize];
    let bits = if value.dtype == DType::Bool {
        value.cast(DType::U8)
    } else {
        value.clone().bitcast(unsigned(value.dtype))
    };
    if dtype == DType::Bool { bits.cast(dtype) } else { bits.cast(unsigned(dtype)).bitcast(dtype) }
}

/// Refuses inline PTX whose constraints do not match its operands.
pub fn check(cx: &Context<'_>, inst: Inst) -> Result<()> {
    let Op::Asm(asm) = cx.op(inst) else { return Ok(()) };
    let values = cx.kernel.insts[inst].results.iter().chain(&asm.arguments);
    let operands: u32 = values.map(|&value| asm.pack / per_operand(asm, cx.kernel.dtype(value))).sum();
    let letters = letters(asm);
    if asm.pack.is_power_of_two()
        && letters.len() == operands as usize
        && letters.iter().all(|&x| register_type(x).is_some())
    {
        return Ok(());
    }
    let cause = format!(
        "the constraints {:?} do not describe this inline PTX's {operands} registers",
        asm.constraints
    );
    let remedy =
        "Give one of h, r, l, f and d for each output and then each input, and a power of two for `pack`.";
    Err(Error::new(ErrorKind::Unsupported, cause).remedy(remedy).at(cx.kernel.location(inst)))
}

impl Lowering<'_> {
    pub(super) fn asm(&mut self, asm: &Asm, results: &[Value]) {
        let layout = self.layout_of(results[0]);
        let sources: Vec<Registers> =
            asm.arguments.iter().map(|&argument| self.in_threads(argument, &layout)).collect();
        let declare =
            |&result: &Value| self.declare(&self.name(result), self.cx.kernel.dtype(result), &layout, false);
        let targets: Vec<Registers> = results.iter().map(declare).collect();
        let (count, letters) = (layout.register_count(), letters(asm));
        // Where each operand starts among the instance's elements, and how many it has.
        let operands = |of: &[Registers]| -> Vec<(Registers, u32, u32)> {
            let split = |x: &Registers| {
                let (x, parts) = (x.clone(), per_operand(asm, x.dtype));
                (0..asm.pack / parts).map(move |operand| (x.clone(), operand * parts, parts))
            };
            of.iter().flat_map(split).collect()
        };
        self.unroll(count.div_ceil(asm.pack), |this, instance| {
            let register = |element: u32| instance.clone() * asm.pack + element % count;
            let mut types = letters.iter().filter_map(|&letter| register_type(letter));
            let declare = |(_, dtype)| this.code.declare("out", dtype, None);
            let outputs: Vec<_> = operands(&targets).iter().zip(types.by_ref()).map(declare).collect();
            let input = |((source, first, parts), dtype): ((Registers, u32, u32), DType)| {
                let part = |part: u32| this.read(&source, &layout, register(first + part));
                resized(
                    if parts == 1 {
                        part(0)
                    } else {
                        Expr::new(DType::U32, Node::Pack((0..parts).map(part).collect()))
                    },
                    dtype,
                )
            };
            let inputs = operands(&sources).into_iter().zip(types).map(input).collect();
            this.code.push(Stmt::Asm {
                text: asm.text.clone(),
                letters: letters.clone(),
                outputs: outputs.clone(),
                inputs,
                pure: asm.pure,
            });
            for ((target, first, parts), output) in operands(&targets).into_iter().zip(outputs) {
                for part in (0..parts).filter(|part| first + part < count) {
                    let word = this.code.read(output);
                    let value = match parts {
                        1 => resized(word, target.dtype),
                        _ => {
                            Expr::new(target.dtype, Node::Unpack(resized(word, DType::U32), Expr::int(part)))
                        }
                    };
                    this.code.set_element(target.var, register(first + part), value);
                }
            }
        });
        results.iter().zip(targets).for_each(|(&result, registers)| self.bind(result, registers));
    }

    pub(super) fn print(&mut self, parts: &[PrintPart]) {
        let (mut pieces, mut buffers) = (Vec::new(), Vec::new());
        for part in parts {
            match *part {
                PrintPart::Text(ref text) => pieces.push((text.clone(), None)),
                PrintPart::Value(value) if self.cx.kernel.ty(value).rank() == 0 => {
                    pieces.push((String::new(), Some(self.scalar(value))))
                }
                PrintPart::Value(value) => pieces.extend(self.printed_block(value, &mut buffers)),
            }
        }
        pieces.push(("\n".into(), None));
        self.before_reading(&buffers);
        self.when(self.thread.clone().equals(0), |this| {
            pieces.chunks(VALUES_PER_PRINT).for_each(|chunk| this.code.push(Stmt::Print(chunk.to_vec())));
        });
    }

    fn printed_block(&mut self, value: Value, buffers: &mut Vec<Buffer>) -> Vec<(String, Option<Expr>)> {
        let (shape, dtype) = (self.cx.shape(value), self.cx.kernel.dtype(value));
        let buffer = self.stage(value, &SharedLayout::new(&shape, dtype.bytes(), shape.rank() - 1, None));
        buffers.push(buffer.clone());
        let (offsets, count) = (buffer.layout.offsets(), 1 << shape.bits());
        let piece = |position: u32| {
            let rows_begun =
                (0..shape.rank()).rev().take_while(|&dim| position & shape.mask(dim) == 0).count();
            let before = if position == 0 { String::new() } else { "]".repeat(rows_begun) + ", " };
            let address = buffer.address.clone() + offsets.apply(position);
            (
                before + &"[".repeat(rows_begun),
                Some(Expr::new(dtype, Node::Load { space: Space::Shared, address, predicate: None })),
            )
        };
        let end = if count > MOST_PRINTED { ", ..." } else { "" }.to_string() + &"]".repeat(shape.rank());
        (0..count.min(MOST_PRINTED)).map(piece).chain([(end, None)]).collect()
    }
}
