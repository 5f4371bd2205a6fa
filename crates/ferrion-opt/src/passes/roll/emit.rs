//! Writes the kernel that an outline describes.

use super::outline::{Outline, Step};
use crate::passes::masking::{Verbatim, below, counting_dtype, fill, identity, restrict, skip_invalid};
use crate::passes::{Pass, Rewriter};
use ferrion_ir::{
    Axis, BinaryOp, Combine, CompareOp, DType, Inst, Kernel, Number, Op, Region, SymbolDef, Type, Value,
};
use std::collections::{HashMap, VecDeque};

pub(super) fn emit(outline: &Outline, length: u64, chunk: u64) -> Kernel {
    let mut rw = Rewriter::new(outline.kernel);
    let chunk_axis = Axis::Symbol(rw.new.symbols.push(SymbolDef::Given(chunk)));
    Cut { outline, length, chunk, chunk_axis }.region(&mut rw, outline.kernel.body, &[]);
    rw.new
}

#[derive(Clone, Copy)]
struct Cut<'a> {
    outline: &'a Outline<'a>,
    length: u64,
    chunk: u64,
    chunk_axis: Axis,
}

impl Cut<'_> {
    fn retype(&self, ty: &Type) -> Type {
        let cut = |&axis: &Axis| if axis == self.outline.axis { self.chunk_axis } else { axis };
        Type::new(ty.dtype, Vec::from_iter(ty.axes.iter().map(cut)))
    }

    fn region(self, rw: &mut Rewriter<'_>, region: Region, arguments: &[Value]) -> Vec<Value> {
        let old = rw.old;
        rw.bind_all(&old.regions[region].params, arguments);
        for step in &self.outline.steps[region] {
            match *step {
                Step::Loop { ref insts, backwards } => self.chunk_loop(rw, insts, backwards),
                Step::Once(inst) => {
                    let mut op = rw.op(inst);
                    for inner in op.regions_mut() {
                        let types = old.regions[*inner].params.iter().map(|&param| old.ty(param).clone());
                        *inner =
                            rw.build_region(types.collect(), |rw, params| self.region(rw, *inner, params));
                    }
                    rw.loc = old.insts[inst].loc;
                    rw.replace(&Verbatim, inst, op);
                }
            }
        }
        rw.get_all(&old.regions[region].yields)
    }

    fn int(&self, rw: &mut Rewriter<'_>, value: u64) -> Value {
        rw.full(Number::from_int(counting_dtype(self.length), value.into()), &[])
    }

    /// Past the true length of a covering axis every lane is masked, so those chunks are left out.
    fn end(&self, rw: &mut Rewriter<'_>) -> Value {
        let Axis::Symbol(symbol) = self.outline.axis else { return self.int(rw, self.length) };
        let SymbolDef::Covering { length, .. } = rw.old.symbols[symbol] else {
            return self.int(rw, self.length);
        };
        let length = rw.emit(Op::Param(length), Type::scalar(rw.old.scalars[length].dtype));
        let (length, one) = (rw.cast(length, counting_dtype(self.length)), self.int(rw, 1));
        rw.binary(BinaryOp::Max, length, one)
    }

    /// What an operation along the axis carries into its first chunk.
    fn starts(&self, rw: &mut Rewriter<'_>, op: &Op) -> Vec<Value> {
        if let Op::Dot { acc, .. } = op {
            return vec![rw.get(*acc)];
        }
        let (Op::Reduce { inputs, dim, combine } | Op::Scan { inputs, dim, combine, .. }) = op else {
            unreachable!("only these cross chunks")
        };
        let start = |&input: &Value| {
            let Type { dtype, mut axes } = self.retype(rw.old.ty(input));
            if matches!(op, Op::Scan { .. }) {
                axes[*dim] = Axis::UNIT;
            }
            rw.full(
                if let Combine::Binary(op) = combine { identity(*op, dtype) } else { Number::zero(dtype) },
                &axes,
            )
        };
        inputs.iter().map(start).collect()
    }

    fn chunk_loop(self, rw: &mut Rewriter<'_>, insts: &[Inst], backwards: bool) {
        let old = rw.old;
        let loop_loc = old.insts[insts[insts.len() - 1]].loc;
        rw.loc = loop_loc;
        let crossing =
            Vec::from_iter(insts.iter().filter(|&&inst| self.outline.crosses_chunks(&old.insts[inst].op)));
        let inits = Vec::from_iter(crossing.iter().flat_map(|&&inst| self.starts(rw, &old.insts[inst].op)));
        let types = Vec::from_iter(inits.iter().map(|&init| rw.ty(init)));
        let (begin, end, step) = (self.int(rw, 0), self.end(rw), self.int(rw, self.chunk));
        let body = rw.build_region([&[rw.ty(begin)], &types[..]].concat(), |rw, params| {
            let start = if backwards { mirrored(rw, params[0], end, step) } else { params[0] };
            let is_first = rw.compare(CompareOp::Eq, params[0], begin);
            let mut chunk =
                Chunk { cut: self, start, is_first, carried: params[1..].iter().copied().collect() };
            for &inst in insts {
                rw.loc = old.insts[inst].loc;
                chunk.inst(rw, inst);
            }
            chunk.carried.into()
        });
        rw.loc = loop_loc;
        let mut finals = rw.emit_all(Op::For { begin, end, step, inits, body }, types).into_iter();
        for &inst in crossing {
            let data = &old.insts[inst];
            let inputs: Vec<Value> = finals.by_ref().take(data.results.len()).collect();
            match data.op {
                Op::Reduce { dim, combine, .. } => {
                    rw.loc = data.loc;
                    let combine = copy_combiner(rw, combine);
                    rw.replace(&Verbatim, inst, Op::Reduce { inputs, dim, combine });
                }
                Op::Dot { .. } => rw.bind_all(&data.results, &inputs),
                _ => {}
            }
        }
    }
}

/// The start of the chunk that is as far from the last as `start` is from the first.
fn mirrored(rw: &mut Rewriter<'_>, start: Value, end: Value, step: Value) -> Value {
    let one = rw.int_like(1, end);
    let steps = [(BinaryOp::Sub, one), (BinaryOp::Div, step), (BinaryOp::Mul, step), (BinaryOp::Sub, start)];
    steps.into_iter().fold(end, |value, (op, operand)| rw.binary(op, value, operand))
}

fn copy_combiner(rw: &mut Rewriter<'_>, old: Combine) -> Combine {
    match old {
        Combine::Binary(_) => old,
        Combine::Region(region) => Combine::Region(rw.copy_region(&mut Verbatim, region)),
    }
}

/// The body of one loop.
struct Chunk<'a> {
    cut: Cut<'a>,
    start: Value,
    is_first: Value,
    /// Each operation along the axis takes its own from the front and puts their successors at the back.
    carried: VecDeque<Value>,
}

impl Pass for Chunk<'_> {
    fn retype(&self, ty: &Type) -> Type {
        self.cut.retype(ty)
    }

    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (outline, data) = (self.cut.outline, &rw.old.insts[inst]);
        match rw.op(inst) {
            Op::Iota if outline.dim(data.results[0]).is_some() => {
                let coordinates = self.coordinates(rw, rw.old.dtype(data.results[0]));
                rw.bind(data.results[0], coordinates);
            }
            Op::Reduce { inputs, combine, .. } if outline.crosses_chunks(&data.op) => {
                self.reduce(rw, &inputs, combine)
            }
            Op::Scan { inputs, dim, reverse, combine } if outline.crosses_chunks(&data.op) => {
                let results = self.scan(rw, inputs, dim, reverse, combine);
                rw.bind_all(&data.results, &results);
            }
            Op::Dot { lhs, rhs, precision, .. } if outline.crosses_chunks(&data.op) => {
                let [lhs, rhs] = [lhs, rhs].map(|operand| self.filled(rw, operand, BinaryOp::Add));
                let acc = self.carried.pop_front().expect("`starts` gave it one");
                self.carried.push_back(rw.emit(Op::Dot { lhs, rhs, acc, precision }, rw.ty(acc)));
            }
            Op::Assert { condition, kind, message } => {
                let condition = self.filled(rw, condition, BinaryOp::And);
                rw.replace(self, inst, Op::Assert { condition, kind, message });
            }
            mut op @ (Op::Load(_) | Op::Store(..) | Op::Atomic { .. }) => {
                let block = data.results.first().or(data.op.operands().last()).map(|&block| rw.old.ty(block));
                let valid = block.and_then(|block| self.valid(rw, &self.retype(block).axes));
                if let (Op::Load(access) | Op::Store(access, _) | Op::Atomic { access, .. }, Some(valid)) =
                    (&mut op, valid)
                {
                    restrict(rw, access, valid);
                }
                rw.replace(self, inst, op);
            }
            _ => _ = rw.copy(self, inst),
        }
    }
}

impl Chunk<'_> {
    fn coordinates(&self, rw: &mut Rewriter<'_>, dtype: DType) -> Value {
        let axes = [self.cut.chunk_axis];
        let start = rw.cast(self.start, dtype);
        let (start, lanes) = (rw.splat(start, &axes), rw.emit(Op::Iota, Type::new(dtype, axes)));
        rw.binary(BinaryOp::Add, start, lanes)
    }

    /// Which lanes of a block with these new axes lie within the old axis; `None` if all always do.
    fn valid(&self, rw: &mut Rewriter<'_>, axes: &[Axis]) -> Option<Value> {
        let Cut { length, chunk, chunk_axis, .. } = self.cut;
        let dim =
            axes.iter().position(|&axis| axis == chunk_axis).filter(|_| !length.is_multiple_of(chunk))?;
        let coordinates = self.coordinates(rw, counting_dtype(length));
        Some(below(rw, coordinates, length, axes, dim))
    }

    /// `value`, with the identity of `op` in the lanes past the old axis. A masked load has its zeros already.
    fn filled(&self, rw: &mut Rewriter<'_>, value: Value, op: BinaryOp) -> Value {
        let Type { dtype, axes } = rw.ty(value);
        let is_filled = op == BinaryOp::Add && matches!(rw.new.op(value), Some(Op::Load(_)));
        let valid = if is_filled { None } else { self.valid(rw, &axes) };
        valid.map_or(value, |valid| fill(rw, value, valid, identity(op, dtype)))
    }

    /// Joins what came before with this chunk's `parts`, lane by lane.
    fn join(&self, rw: &mut Rewriter<'_>, combine: Combine, before: &[Value], parts: &[Value]) -> Vec<Value> {
        match combine {
            Combine::Binary(op) => vec![rw.binary(op, before[0], parts[0])],
            Combine::Region(region) => {
                let axes = rw.ty(parts[0]).axes;
                let joined = lane_by_lane(rw, region, &[before, parts].concat(), &axes);
                let is_first = rw.splat(self.is_first, &axes);
                parts.iter().zip(joined).map(|(&part, joined)| rw.select(is_first, part, joined)).collect()
            }
        }
    }

    fn reduce(&mut self, rw: &mut Rewriter<'_>, inputs: &[Value], combine: Combine) {
        let before = Vec::from_iter(self.carried.drain(..inputs.len()));
        let partials = if let Combine::Binary(op) = combine {
            let input = self.filled(rw, inputs[0], op);
            self.join(rw, combine, &before, &[input])
        } else {
            let joined = self.join(rw, combine, &before, inputs);
            match self.valid(rw, &rw.ty(inputs[0]).axes) {
                Some(valid) => {
                    joined.into_iter().zip(before).map(|(new, old)| rw.select(valid, new, old)).collect()
                }
                None => joined,
            }
        };
        self.carried.extend(partials);
    }

    fn scan(
        &mut self,
        rw: &mut Rewriter<'_>,
        inputs: Vec<Value>,
        dim: usize,
        reverse: bool,
        old: Combine,
    ) -> Vec<Value> {
        let (count, axes) = (inputs.len(), rw.ty(inputs[0]).axes);
        let (inputs, combine) = match reverse.then(|| self.valid(rw, &axes)).flatten() {
            Some(valid) => skip_invalid(rw, inputs, valid, old),
            None => (inputs, copy_combiner(rw, old)),
        };
        let types = inputs.iter().map(|&input| rw.ty(input)).collect();
        let scanned = rw.emit_all(Op::Scan { inputs, dim, reverse, combine }, types);
        let dims = Vec::from_iter((0..axes.len()).map(|d| (d != dim).then_some(d)));
        let before =
            Vec::from_iter(self.carried.drain(..count).map(|carry| rw.view(carry, dims.clone(), &axes)));
        let results = self.join(rw, old, &before, &scanned[..count]);
        let mut edge = axes;
        edge[dim] = Axis::UNIT;
        let last = if reverse { 0 } else { self.cut.chunk - 1 };
        let index = rw.full(Number::from_int(DType::I32, last.into()), &edge);
        for &source in &results {
            let ty = Type::new(rw.new.dtype(source), &edge[..]);
            self.carried.push_back(rw.emit(Op::Gather { source, dim, index }, ty));
        }
        results
    }
}

/// Applies the old scalar `combiner` to blocks with these axes.
fn lane_by_lane(rw: &mut Rewriter<'_>, combiner: Region, arguments: &[Value], axes: &[Axis]) -> Vec<Value> {
    let (old, region) = (rw.old, &rw.old.regions[combiner]);
    let mut blocks: HashMap<Value, Value> =
        region.params.iter().copied().zip(arguments.iter().copied()).collect();
    let block = |rw: &mut Rewriter<'_>, blocks: &HashMap<Value, Value>, value: Value| {
        blocks.get(&value).copied().unwrap_or_else(|| rw.splat(rw.get(value), axes))
    };
    for data in region.insts.iter().map(|&inst| &old.insts[inst]) {
        let mut op = data.op.clone();
        op.for_each_operand_mut(&mut |operand| *operand = block(rw, &blocks, *operand));
        let results = match op {
            Op::View { source, .. } | Op::Reshape(source) => vec![source],
            _ if op.operands().is_empty() => {
                let scalars =
                    rw.emit_all(op, data.results.iter().map(|&result| old.ty(result).clone()).collect());
                scalars.into_iter().map(|scalar| rw.splat(scalar, axes)).collect()
            }
            _ => rw.emit_all(
                op,
                data.results.iter().map(|&result| Type::new(old.dtype(result), axes)).collect(),
            ),
        };
        blocks.extend(data.results.iter().copied().zip(results));
    }
    region.yields.iter().map(|&value| block(rw, &blocks, value)).collect()
}
