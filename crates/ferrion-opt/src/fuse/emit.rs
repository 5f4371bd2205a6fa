//! Writes a body's terms and stores as tile IR, at a place where each of its variables is a block.
//!
//! A value has only the dimensions that it changes along, and is repeated when it meets one with more. So a
//! bias is loaded once for each column, and a row's scale is computed once for each row.

use super::Context;
use super::body::{Body, Store, Term};
use super::count::Count;
use super::index::{Digit, Index, Source};
use crate::passes::{Rewriter, remove_dead_code};
use ferrion_ir::program::{Buffer, Expr, View, tensor_uses};
use ferrion_ir::{
    Access, Axis, BinaryOp, Combine, CompareOp, DType, EntityRef, ErrorKind, Kernel, MemoryOrder, Number, Op,
    Scalar, ScalarParam, Size, Tensor, TensorParam, Type, Value,
};

/// The most that 32-bit indices serve, with room for the lanes that run past a range's end.
const NARROW_END: i64 = i32::MAX as i64 - (1 << 24);
/// No access gains from a greater divisor of a size or an address.
const MOST_MULTIPLE: u32 = 16;

/// A kernel with its arguments.
pub struct Emitted {
    pub kernel: Kernel,
    pub tensors: Vec<View>,
    pub scalars: Vec<Expr>,
}

/// The arguments of a kernel that is being written.
pub struct Arguments<'a> {
    pub context: &'a Context<'a>,
    pub tensors: Vec<View>,
    pub scalars: Vec<Expr>,
    pub index_dtype: DType,
}

impl<'a> Arguments<'a> {
    pub fn new<'b>(context: &'a Context<'a>, bodies: impl Iterator<Item = &'b Body>) -> Self {
        let counts = bodies.flat_map(|body| {
            let buffers = body.accesses().map(|access| context.buffers[access.0].elements.clone());
            let positions = body.terms.iter().filter_map(|term| match &term.0 {
                Term::Position(index) => Some(index.end()),
                Term::Checked { bound, .. } => Some(bound.clone()),
                _ => None,
            });
            Vec::from_iter(buffers.chain(positions).chain([Count::product(&body.extents)]))
        });
        let is_narrow = { counts }.all(|count| context.sizes.at_most(&count, &NARROW_END.into()));
        let index_dtype = if is_narrow { DType::I32 } else { DType::I64 };
        Arguments { context, tensors: Vec::new(), scalars: Vec::new(), index_dtype }
    }

    fn scalar(&mut self, kernel: &mut Kernel, expr: Expr, dtype: DType, multiple_of: u32) -> Scalar {
        let stated = ScalarParam { name: "number".into(), dtype, multiple_of };
        let is_it =
            |scalar: &Scalar| self.scalars[scalar.index()] == expr && kernel.scalars[*scalar] == stated;
        kernel.scalars.keys().find(is_it).unwrap_or_else(|| {
            self.scalars.push(expr);
            kernel.scalars.push(stated)
        })
    }

    pub fn size(&mut self, kernel: &mut Kernel, count: &Count) -> Size {
        count.constant().map(Size::Const).unwrap_or_else(|| {
            let expr = self.context.sizes.expr(count);
            Size::Param(self.scalar(kernel, expr, self.index_dtype, count.multiple(MOST_MULTIPLE)))
        })
    }

    /// In each lane of a block with these axes.
    pub fn count(&mut self, rw: &mut Rewriter<'_>, count: &Count, axes: &[Axis]) -> Value {
        let op = match self.size(&mut rw.new, count) {
            Size::Const(count) => Op::Const(Number::from_int(self.index_dtype, count.into())),
            Size::Param(scalar) => Op::Param(scalar),
        };
        let scalar = rw.emit(op, Type::scalar(self.index_dtype));
        rw.splat(scalar, axes)
    }

    /// What a signature may state of a view's address, and whether its offsets need 64 bits.
    pub fn placement(&self, view: &View) -> (u32, bool) {
        let (sizes, memory, bytes) =
            (&self.context.sizes, &self.context.buffers[view.buffer], view.dtype.bytes());
        let divisor = memory.alignment.min(sizes.count(&view.offset).multiple(MOST_MULTIPLE) * bytes);
        let alignment = if divisor >= MOST_MULTIPLE { MOST_MULTIPLE } else { divisor.min(bytes) };
        (alignment, !sizes.at_most(&memory.elements, &NARROW_END.into()))
    }

    /// The tensor that has a dimension of each extent and stride.
    fn tensor(
        &mut self,
        kernel: &mut Kernel,
        buffer: Buffer,
        offset: &Count,
        dims: &[(Count, Count)],
    ) -> Tensor {
        let (sizes, dtype) = (&self.context.sizes, self.context.buffers[buffer].dtype);
        let (extents, strides) = dims.iter().map(|dim| (sizes.expr(&dim.0), sizes.expr(&dim.1))).unzip();
        let view = View { buffer, dtype, offset: sizes.expr(offset), sizes: extents, strides };
        if let Some(known) = self.tensors.iter().position(|known| *known == view) {
            return Tensor::new(known);
        }
        let (alignment, wide) = self.placement(&view);
        let (sizes, strides) =
            dims.iter().map(|dim| (self.size(kernel, &dim.0), self.size(kernel, &dim.1))).unzip();
        self.tensors.push(view);
        kernel.tensors.push(TensorParam {
            name: "x".into(),
            dtype,
            sizes,
            strides,
            alignment,
            wide,
            alias_set: 0,
        })
    }

    pub fn finish(self, kernel: Kernel) -> Emitted {
        let mut kernel = remove_dead_code(kernel);
        let uses = tensor_uses(&kernel);
        for (at, tensor) in kernel.tensors.values_mut().enumerate() {
            let sharing =
                || (0..uses.len()).filter(|&other| self.tensors[other].buffer == self.tensors[at].buffer);
            let is_written = sharing().any(|other| uses[other].writes);
            tensor.alias_set = sharing().next().filter(|_| is_written).unwrap_or(at) as u32;
        }
        Emitted { kernel, tensors: self.tensors, scalars: self.scalars }
    }
}

/// A block that has some of a site's dimensions, in order.
#[derive(Clone)]
pub struct Lanes {
    pub value: Value,
    pub dims: Vec<usize>,
}

/// A place in a kernel, at which a body is written.
#[derive(Clone)]
pub struct Site<'a> {
    body: &'a Body,
    pub axes: Vec<Axis>,
    pub variables: Vec<Option<Lanes>>,
    /// A lane is valid where these hold.
    pub bounds: Vec<Lanes>,
    /// Takes their place in an access that has all dimensions.
    pub whole_mask: Option<Option<Value>>,
    /// The dimensions that a reduction removes.
    pub columns: Vec<usize>,
    pub values: Vec<Option<Lanes>>,
    digits: Vec<(Digit, Lanes)>,
}

fn union<'a>(all: impl IntoIterator<Item = &'a Lanes>, more: &[usize]) -> Vec<usize> {
    let mut dims = Vec::from_iter(all.into_iter().flat_map(|lanes| &lanes.dims).chain(more).copied());
    dims.sort_unstable();
    dims.dedup();
    dims
}

impl<'a> Site<'a> {
    pub fn new(body: &'a Body, axes: Vec<Axis>) -> Self {
        let (variables, values) = (vec![None; body.extents.len()], vec![None; body.terms.len()]);
        let (bounds, whole_mask, columns, digits) = Default::default();
        Site { body, axes, variables, bounds, whole_mask, columns, values, digits }
    }

    pub fn axes_at(&self, dims: &[usize]) -> Vec<Axis> {
        dims.iter().map(|&dim| self.axes[dim]).collect()
    }

    pub fn spread(&self, rw: &mut Rewriter<'_>, lanes: &Lanes, dims: &[usize]) -> Value {
        if lanes.dims == dims {
            return lanes.value;
        }
        let walked = dims.iter().map(|dim| lanes.dims.iter().position(|own| own == dim));
        rw.view(lanes.value, walked.collect(), &self.axes_at(dims))
    }

    /// Where the lanes of a block with `dims` are valid, as far as that depends on `along`.
    fn mask(&self, rw: &mut Rewriter<'_>, dims: &[usize], along: &[usize]) -> Option<Value> {
        if let Some(mask) = self.whole_mask.filter(|_| along.len() == self.axes.len()) {
            return mask;
        }
        let own = self.bounds.iter().filter(|bound| bound.dims.iter().all(|dim| along.contains(dim)));
        let own = Vec::from_iter(own.map(|bound| self.spread(rw, bound, dims)));
        own.into_iter().reduce(|a, b| rw.binary(BinaryOp::And, a, b))
    }

    fn digit(&mut self, rw: &mut Rewriter<'_>, arguments: &mut Arguments<'_>, digit: &Digit) -> Lanes {
        if let Some((_, lanes)) = self.digits.iter().find(|known| known.0 == *digit) {
            return lanes.clone();
        }
        let Lanes { value, dims } = match &digit.source {
            Source::Variable(variable) => self.variables[*variable].clone().expect("its loop is running"),
            Source::Term(term) => self.term(rw, arguments, *term),
            Source::Sum(sum) => self.index(rw, arguments, sum),
        };
        let (mut value, axes) = (rw.cast(value, arguments.index_dtype), self.axes_at(&dims));
        let steps =
            [(BinaryOp::Div, &digit.unit, digit.unit.is(1)), (BinaryOp::Rem, &digit.extent, digit.is_top)];
        for (op, by, _) in steps.into_iter().filter(|step| !step.2) {
            let by = arguments.count(rw, by, &axes);
            value = rw.binary(op, value, by);
        }
        self.digits.push((digit.clone(), Lanes { value, dims: dims.clone() }));
        Lanes { value, dims }
    }

    fn index(&mut self, rw: &mut Rewriter<'_>, arguments: &mut Arguments<'_>, index: &Index) -> Lanes {
        let mut sum = Lanes { value: arguments.count(rw, &index.offset, &[]), dims: Vec::new() };
        for (digit, stride) in &index.parts {
            let mut part = self.digit(rw, arguments, digit);
            let stride = arguments.count(rw, stride, &self.axes_at(&part.dims));
            part.value = rw.binary(BinaryOp::Mul, part.value, stride);
            let dims = union([&sum, &part], &[]);
            let [a, b] = [&sum, &part].map(|lanes| self.spread(rw, lanes, &dims));
            sum = Lanes { value: rw.binary(BinaryOp::Add, a, b), dims };
        }
        sum
    }

    /// An access that has at least the dimensions `least`, and all that it has.
    fn access(
        &mut self,
        rw: &mut Rewriter<'_>,
        arguments: &mut Arguments<'_>,
        (buffer, address): (Buffer, &Index),
        least: &[usize],
    ) -> (Access, Vec<usize>) {
        let (sizes, elements) = (&arguments.context.sizes, &arguments.context.buffers[buffer].elements);
        let mut parts = address.parts.clone();
        parts.sort_by_key(|(_, stride)| std::cmp::Reverse(sizes.example(stride)));
        // Digits that never reach their ends together would make a view that leaves its buffer.
        let (indices, offset, layout) = if !parts.is_empty() && sizes.at_most(&address.end(), elements) {
            let indices = parts.iter().map(|(digit, _)| self.digit(rw, arguments, digit)).collect();
            (indices, address.offset.clone(), parts.into_iter().map(|it| (it.0.extent, it.1)).collect())
        } else if parts.is_empty() {
            let index = self.index(rw, arguments, &Index::default());
            (vec![index], address.offset.clone(), vec![(1.into(), 1.into())])
        } else {
            (vec![self.index(rw, arguments, address)], 0.into(), vec![(elements.clone(), 1.into())])
        };
        let (dims, tensor) =
            (union(&indices, least), arguments.tensor(&mut rw.new, buffer, &offset, &layout));
        let indices = indices.iter().map(|index| self.spread(rw, index, &dims)).collect();
        (Access { tensor, indices, mask: self.mask(rw, &dims, &dims), base: None }, dims)
    }

    pub fn term(&mut self, rw: &mut Rewriter<'_>, arguments: &mut Arguments<'_>, number: usize) -> Lanes {
        if let Some(lanes) = &self.values[number] {
            return lanes.clone();
        }
        let (context, (term, dtype)) = (arguments.context, &self.body.terms[number]);
        let mut lanes = match term {
            Term::Load(buffer, address) => {
                let (access, dims) = self.access(rw, arguments, (*buffer, address), &[]);
                Lanes { value: rw.emit(Op::Load(access), Type::new(*dtype, self.axes_at(&dims))), dims }
            }
            Term::Number(Expr::Number(number)) => {
                Lanes { value: rw.full(number.cast(*dtype), &[]), dims: vec![] }
            }
            Term::Number(expr) => {
                let own = context.sizes.value(expr).dtype();
                let scalar = arguments.scalar(&mut rw.new, expr.clone(), own, 1);
                Lanes { value: rw.emit(Op::Param(scalar), Type::scalar(own)), dims: Vec::new() }
            }
            Term::Position(index) => self.index(rw, arguments, index),
            Term::Apply(formula, operands) => {
                let operands = Vec::from_iter(operands.iter().map(|&it| self.term(rw, arguments, it)));
                let dims = union(&operands, &[]);
                let operands = Vec::from_iter(operands.iter().map(|it| self.spread(rw, it, &dims)));
                Lanes {
                    value: context.graph.formulas[*formula].emit(rw, &operands, &self.axes_at(&dims)),
                    dims,
                }
            }
            Term::Convert(operand) | Term::Narrow(operand) => self.term(rw, arguments, *operand),
            Term::Checked { index, bound, wraps, statement } => {
                let index = self.term(rw, arguments, *index);
                self.checked(rw, arguments, index, (bound, *wraps), *statement)
            }
            Term::Reduce(op, operand) => {
                let operand = self.term(rw, arguments, *operand);
                self.reduce(rw, *op, &operand, &self.columns)
            }
            Term::Stored => unreachable!("the site has it"),
        };
        lanes.value = rw.cast(lanes.value, *dtype);
        self.values[number] = Some(lanes.clone());
        lanes
    }

    /// `index`, with 0 in place of what lies outside, which fails the launch.
    fn checked(
        &self,
        rw: &mut Rewriter<'_>,
        arguments: &mut Arguments<'_>,
        Lanes { value, dims }: Lanes,
        (bound, wraps): (&Count, bool),
        statement: usize,
    ) -> Lanes {
        let statement = &arguments.context.graph.statements[statement];
        let (mut index, bound) =
            (rw.cast(value, DType::I64), arguments.count(rw, bound, &self.axes_at(&dims)));
        let (bound, zero) = (rw.cast(bound, DType::I64), rw.int_like(0, index));
        if wraps {
            let (is_negative, wrapped) =
                (rw.compare(CompareOp::Lt, index, zero), rw.binary(BinaryOp::Add, index, bound));
            index = rw.select(is_negative, wrapped, index);
        }
        let (above, below) =
            (rw.compare(CompareOp::Ge, index, zero), rw.compare(CompareOp::Lt, index, bound));
        let (is_inside, truth) = (rw.binary(BinaryOp::And, above, below), rw.int_like(1, above));
        let condition =
            self.mask(rw, &dims, &dims).map_or(is_inside, |valid| rw.select(valid, is_inside, truth));
        let message = format!("an index of `{}` is out of range.", statement.name);
        let loc = rw.new.locations.push(statement.location.clone());
        rw.new.append(
            rw.region,
            Op::Assert { condition, kind: ErrorKind::IndexOutOfRange, message },
            [],
            loc,
        );
        Lanes { value: rw.select(is_inside, index, zero), dims }
    }

    /// Joins the valid lanes along `along`.
    pub fn reduce(&self, rw: &mut Rewriter<'_>, op: BinaryOp, operand: &Lanes, along: &[usize]) -> Lanes {
        let mut dims = union([operand], along);
        let mut value = self.spread(rw, operand, &dims);
        if let Some(valid) = self.mask(rw, &dims, along) {
            let identity = identity(rw, op, &rw.ty(value));
            value = rw.select(valid, value, identity);
        }
        while let Some(dim) = dims.iter().position(|dim| along.contains(dim)) {
            dims.remove(dim);
            let ty = Type::new(rw.new.dtype(value), self.axes_at(&dims));
            value = rw.emit(Op::Reduce { inputs: vec![value], dim, combine: Combine::Binary(op) }, ty);
        }
        Lanes { value, dims }
    }

    /// Stores `value` once for each position of `dims`.
    pub fn store(
        &mut self,
        rw: &mut Rewriter<'_>,
        arguments: &mut Arguments<'_>,
        store: &Store,
        value: &Lanes,
        dims: &[usize],
    ) {
        let (access, dims) =
            self.access(rw, arguments, (store.buffer, &store.address), &union([value], dims));
        let (value, order) = (self.spread(rw, value, &dims), MemoryOrder::Relaxed);
        match store.combine {
            Some(op) => {
                rw.emit_all(Op::Atomic { op, access, value, expected: None, order }, vec![rw.ty(value)])
            }
            None => rw.emit_all(Op::Store(access, value), Vec::new()),
        };
    }

    /// Each store has the dimensions that `dims` gives it, or is left out.
    pub fn stores(
        &mut self,
        rw: &mut Rewriter<'_>,
        arguments: &mut Arguments<'_>,
        dims: impl Fn(&Store) -> Option<Vec<usize>>,
    ) {
        let body = self.body;
        let chosen = Vec::from_iter(body.stores.iter().filter_map(|store| Some((store, dims(store)?))));
        for (term, _) in body.terms.iter().enumerate().filter(|(_, (term, _))| {
            matches!(term, Term::Load(buffer, _) if chosen.iter().any(|(store, _)| store.buffer == *buffer))
        }) {
            self.term(rw, arguments, term);
        }
        for (store, dims) in chosen {
            let value = self.term(rw, arguments, store.value);
            self.store(rw, arguments, store, &value, &dims);
        }
    }
}

pub fn identity(rw: &mut Rewriter<'_>, op: BinaryOp, ty: &Type) -> Value {
    rw.full(Number::identity(op, ty.dtype).expect("a reduction has an identity"), &ty.axes)
}
