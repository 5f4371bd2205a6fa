//! The verifier. It checks that:
//! - the signature, the symbols and the grid refer to things that exist, and state sensible facts;
//! - each live instruction and region is reached once, and each value is defined where it says, before its uses;
//! - each operation has the operands, results and regions that [`Op`] states.
//!
//! It does not check that a combiner is associative, nor that the facts hold for a launch's arguments.

use crate::{
    Access, AtomicOp, Axis, BinaryOp, Combine, Composite, DType, Definition, Error, ErrorKind, Input, Inst,
    Kernel, Op, Region, Result, SecondaryMap, Site, Size, Step, Symbol, SymbolDef, Type, UnaryOp, Value,
    text,
};

/// How deep regions may nest.
pub(crate) const MAX_DEPTH: usize = 100;

/// A broken rule, before it is given a place.
type Check = Result<(), String>;

macro_rules! require {
    ($holds:expr, $($cause:tt)*) => {
        if !$holds {
            return Err(format!($($cause)*));
        }
    };
}

/// Checks a kernel, specialised or not. It never panics, whatever the tables hold.
pub fn verify(kernel: &Kernel) -> Result<()> {
    let mut verifier = Verifier {
        kernel,
        lengths: SecondaryMap::new(),
        in_scope: SecondaryMap::new(),
        seen_insts: SecondaryMap::new(),
        seen_regions: SecondaryMap::new(),
    };
    let at_root = |cause| {
        let error = Error::new(ErrorKind::InvalidIr, cause);
        kernel.locations.get(kernel.loc).map_or(error.clone(), |location| error.at(location))
    };
    verifier.signature().and_then(|()| verifier.enter(kernel.body)).map_err(at_root)?;
    verifier.region(kernel.body, 0, false)?;
    verifier.region_types(kernel.body, &[], &[]).map_err(at_root)
}

/// A length as `numerator / denominator` times tuned block sizes, so that equal lengths can be told.
#[derive(Clone, Default)]
struct Length {
    numerator: u128,
    denominator: u128,
    sites: Vec<Site>,
}

impl Length {
    fn ratio(numerator: u64, denominator: u64) -> Self {
        Length { numerator: numerator.into(), denominator: denominator.into(), sites: Vec::new() }
    }

    fn times(mut self, other: &Length) -> Self {
        self.numerator = self.numerator.saturating_mul(other.numerator);
        self.denominator = self.denominator.saturating_mul(other.denominator);
        self.sites.extend(&other.sites);
        self.sites.sort_unstable();
        self
    }

    fn equals(&self, other: &Length) -> bool {
        self.sites == other.sites
            && self.numerator.saturating_mul(other.denominator)
                == other.numerator.saturating_mul(self.denominator)
    }
}

struct Verifier<'a> {
    kernel: &'a Kernel,
    lengths: SecondaryMap<Symbol, Length>,
    in_scope: SecondaryMap<Value, bool>,
    seen_insts: SecondaryMap<Inst, bool>,
    seen_regions: SecondaryMap<Region, bool>,
}

fn is_index(dtype: DType) -> bool {
    matches!(dtype, DType::I32 | DType::I64)
}

fn is_wide_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64)
}

fn unary_takes(op: UnaryOp, dtype: DType) -> bool {
    match op {
        UnaryOp::Neg | UnaryOp::Abs => dtype.is_int() || is_wide_float(dtype),
        UnaryOp::Not => !dtype.is_float(),
        _ => is_wide_float(dtype),
    }
}

fn binary_takes(op: BinaryOp, dtype: DType) -> bool {
    use BinaryOp::*;
    match op {
        Add | Sub | Mul | Div | Rem | Min | Max => dtype.is_int() || is_wide_float(dtype),
        FloorDiv | Mod | Shl | Shr => dtype.is_int(),
        And | Or | Xor => !dtype.is_float(),
        Pow | Atan2 => is_wide_float(dtype),
    }
}

fn same_types(what: &str, found: &[&Type], expected: &[&Type]) -> Check {
    let list = |types: &[&Type]| types.iter().map(|ty| ty.to_string()).collect::<Vec<_>>().join(", ");
    require!(found == expected, "{what} must be ({}), not ({})", list(expected), list(found));
    Ok(())
}

/// The signature, and the structure of the body.
impl Verifier<'_> {
    fn signature(&mut self) -> Check {
        let kernel = self.kernel;
        for (id, scalar) in &kernel.scalars {
            let allowed =
                is_index(scalar.dtype) || is_wide_float(scalar.dtype) || scalar.dtype == DType::Bool;
            require!(allowed, "{id} cannot have dtype {}", scalar.dtype);
            require!(scalar.multiple_of.is_power_of_two(), "{id} must be a multiple of a power of two");
        }
        for (id, tensor) in &kernel.tensors {
            require!(tensor.sizes.len() == tensor.strides.len(), "{id} needs one stride per size");
            require!(tensor.alignment.is_power_of_two(), "the alignment of {id} must be a power of two");
            for &size in tensor.sizes.iter().chain(&tensor.strides) {
                require!(size.constant().is_none_or(|size| size >= 0), "{id} has a negative size or stride");
                self.size(size)?;
            }
        }
        for (symbol, definition) in &kernel.symbols {
            self.lengths[symbol] = self.symbol(symbol, definition)?;
        }
        for dim in &kernel.grid {
            self.size(dim.begin).and(self.size(dim.end))?;
            match dim.step {
                Step::Tile(axis) => self.axis(axis)?,
                Step::Index(Size::Const(0)) => return Err("a step of the grid is 0".into()),
                Step::Index(step) => self.size(step)?,
            }
        }
        Ok(())
    }

    fn size(&self, size: Size) -> Check {
        if let Size::Param(scalar) = size {
            let param = self.kernel.scalars.get(scalar);
            require!(
                param.is_some_and(|param| is_index(param.dtype)),
                "{scalar} is not an integer parameter"
            );
        }
        Ok(())
    }

    fn symbol(&self, symbol: Symbol, definition: &SymbolDef) -> Result<Length, String> {
        let length = match definition {
            SymbolDef::Tuned { site, min, max, .. } => {
                require!((1..=*max).contains(min), "{symbol} has no block size in {min}..={max}");
                Length { sites: vec![*site], ..Length::ratio(1, 1) }
            }
            SymbolDef::Given(length) => Length::ratio(*length, 1),
            SymbolDef::Covering { length, capacity } => {
                self.size(Size::Param(*length))?;
                Length::ratio(*capacity, 1)
            }
            SymbolDef::Product { numerator, denominator, factors } => {
                require!(factors.iter().all(|&factor| factor < symbol), "{symbol} must follow its factors");
                let ratio = Length::ratio(*numerator, *denominator);
                factors.iter().fold(ratio, |product, &factor| product.times(&self.lengths[factor]))
            }
        };
        require!(length.numerator > 0 && length.denominator > 0, "{symbol} has no lanes");
        require!(length.sites.len() <= 64, "{symbol} is a product of too many block sizes");
        Ok(length)
    }

    fn axis(&self, axis: Axis) -> Check {
        match axis {
            Axis::Fixed(length) => {
                require!((1..=i64::MAX as u64).contains(&length), "an axis has {length} lanes")
            }
            Axis::Symbol(symbol) => {
                require!(self.kernel.symbols.is_valid(symbol), "{symbol} is not declared")
            }
        }
        Ok(())
    }

    fn length(&self, axes: &[Axis]) -> Length {
        axes.iter().fold(Length::ratio(1, 1), |product, axis| match *axis {
            Axis::Fixed(length) => product.times(&Length::ratio(length, 1)),
            Axis::Symbol(symbol) => product.times(&self.lengths[symbol]),
        })
    }

    fn define(&mut self, values: &[Value], definition: impl Fn(usize) -> Definition) -> Check {
        for (index, &value) in values.iter().enumerate() {
            let data = self.kernel.values.get(value).filter(|data| data.definition == definition(index));
            let data = data.ok_or_else(|| format!("{value} is defined elsewhere"))?;
            data.ty.axes.iter().try_for_each(|&axis| self.axis(axis))?;
            self.in_scope[value] = true;
        }
        Ok(())
    }

    fn uses(&self, values: &[Value]) -> Check {
        let stray = values.iter().find(|&&value| !self.in_scope[value]);
        stray.map_or(Ok(()), |value| Err(format!("{value} is not defined here")))
    }

    /// Checks what a region's own entry says, and brings its parameters into scope.
    fn enter(&mut self, region: Region) -> Check {
        let data = self.kernel.regions.get(region).ok_or_else(|| format!("{region} does not exist"))?;
        require!(!std::mem::replace(&mut self.seen_regions[region], true), "{region} is used twice");
        for &inst in &data.insts {
            let known =
                self.kernel.insts.get(inst).is_some_and(|data| self.kernel.locations.is_valid(data.loc));
            require!(known, "{inst} or its location does not exist");
            require!(!std::mem::replace(&mut self.seen_insts[inst], true), "{inst} is used twice");
        }
        self.define(&data.params, |index| Definition::Param(region, index))
    }

    fn leave(&mut self, region: Region) -> Check {
        let data = &self.kernel.regions[region];
        self.uses(&data.yields)?;
        let results = data.insts.iter().flat_map(|&inst| &self.kernel.insts[inst].results);
        data.params.iter().chain(results).for_each(|&value| self.in_scope[value] = false);
        Ok(())
    }

    fn region(&mut self, region: Region, depth: usize, in_combiner: bool) -> Result<()> {
        let kernel = self.kernel;
        for &inst in &kernel.regions[region].insts {
            let data = &kernel.insts[inst];
            let at = |cause: String| {
                let cause = format!("{cause}, in `{}`", text::summary(kernel, inst));
                Error::new(ErrorKind::InvalidIr, cause).at(kernel.location(inst))
            };
            self.uses(&data.op.operands()).map_err(at)?;
            for inner in data.op.regions() {
                if depth == MAX_DEPTH {
                    return Err(at(format!("regions nest more than {MAX_DEPTH} deep")));
                }
                self.enter(inner).map_err(at)?;
                let combines = matches!(data.op, Op::Reduce { .. } | Op::Scan { .. });
                self.region(inner, depth + 1, in_combiner || combines)?;
                self.leave(inner).map_err(at)?;
            }
            self.define(&data.results, |index| Definition::Result(inst, index)).map_err(at)?;
            let results = self.types(&data.results);
            let pure = !data.op.has_effect() && data.op.access().is_none();
            if in_combiner && !(pure && results.iter().all(|ty| ty.rank() == 0)) {
                return Err(at("a combiner holds only pure scalar operations".into()));
            }
            self.operation(&data.op, &results).map_err(at)?;
        }
        Ok(())
    }
}

/// The rules of each operation, whose values are by now known to exist.
impl<'a> Verifier<'a> {
    fn types(&self, values: &[Value]) -> Vec<&'a Type> {
        values.iter().map(|&value| self.kernel.ty(value)).collect()
    }

    fn has_type(&self, value: Value, expected: &Type) -> Check {
        let found = self.kernel.ty(value);
        require!(found == expected, "{value} must be {expected}, not {found}");
        Ok(())
    }

    fn region_types(&self, region: Region, params: &[&Type], yields: &[&Type]) -> Check {
        let data = &self.kernel.regions[region];
        require!(data.yields.len() == yields.len(), "the region must yield {} values", yields.len());
        same_types("the region's parameters", &self.types(&data.params), params)?;
        same_types("what the region yields", &self.types(&data.yields), yields)
    }

    fn operation(&self, op: &Op, results: &[&Type]) -> Check {
        let kernel = self.kernel;
        let boolean = Type::scalar(DType::Bool);
        match op {
            Op::Asm(asm) => {
                require!(asm.pack > 0, "an instance must take at least one element");
                let types = [results, &self.types(&asm.arguments)].concat();
                require!(types.iter().all(|ty| ty.axes == types[0].axes), "the axes must all agree");
                Ok(())
            }
            Op::Reduce { inputs, dim, combine } => {
                self.combination(inputs, *dim, *combine)?;
                let mut expected: Vec<Type> = self.types(inputs).into_iter().cloned().collect();
                expected.iter_mut().for_each(|ty| _ = ty.axes.remove(*dim));
                same_types("the results", results, &Vec::from_iter(&expected))
            }
            Op::Scan { inputs, dim, combine, .. } => {
                self.combination(inputs, *dim, *combine)?;
                same_types("the results", results, &self.types(inputs))
            }
            Op::Composite(composite) => self.composite(composite, results),
            Op::Store(access, value) => {
                self.access(access, kernel.ty(*value))?;
                same_types("the results", results, &[])
            }
            Op::Assert { condition, .. } => {
                self.has_type(*condition, &Type { dtype: DType::Bool, ..kernel.ty(*condition).clone() })?;
                same_types("the results", results, &[])
            }
            Op::Rule { inputs, outputs, backward } => {
                same_types("the results", results, &self.types(outputs))?;
                let reads = |inst: Inst| kernel.insts[inst].op.access().is_some();
                require!(!kernel.walk(*backward).into_iter().any(reads), "a rule touches no memory");
                self.region_types(*backward, results, &self.types(inputs))
            }
            Op::Snippet(snippet) => {
                require!(
                    snippet.tensors.iter().all(|&it| kernel.tensors.is_valid(it)),
                    "a tensor is not declared"
                );
                Ok(())
            }
            Op::Print(_) | Op::Fence => same_types("the results", results, &[]),
            Op::Pause(nanoseconds) => {
                let time = Type::scalar(DType::I64);
                self.has_type(*nanoseconds, &time)?;
                same_types("the results", results, &[&time])
            }
            Op::Network(call, arguments) => {
                let word = Type::scalar(DType::I64);
                same_types("the arguments", &self.types(arguments), &vec![&word; call.arity()])?;
                same_types("the results", results, &[&word])
            }
            Op::Slot(program) => {
                let number = kernel.ty(*program);
                require!(is_index(number.dtype) && number.rank() == 0, "it takes an i32 or i64 scalar");
                same_types("the results", results, &[number])
            }
            Op::For { begin, end, step, inits, body } => {
                let index = kernel.ty(*begin);
                require!(is_index(index.dtype) && index.rank() == 0, "the bounds must be i32 or i64 scalars");
                self.has_type(*end, index).and(self.has_type(*step, index))?;
                same_types("the results", results, &self.types(inits))?;
                self.region_types(*body, &[&[index], results].concat(), results)
            }
            Op::While { inits, condition, body } => {
                same_types("the results", results, &self.types(inits))?;
                self.region_types(*condition, results, &[&boolean])?;
                self.region_types(*body, results, results)
            }
            Op::If { condition, then, otherwise } => {
                self.has_type(*condition, &boolean)?;
                self.region_types(*then, &[], results).and(self.region_types(*otherwise, &[], results))
            }
            _ => match results {
                [result] if op.is_elementwise() => self.elementwise(op, result),
                [result] => self.single(op, result),
                _ => Err("there must be one result".into()),
            },
        }
    }

    fn elementwise(&self, op: &Op, result: &Type) -> Check {
        let operands = op.operands();
        let dtype = self.kernel.dtype(operands[operands.len() - 1]);
        let (takes, gives) = match *op {
            Op::Unary(op, _) => (unary_takes(op, dtype), dtype),
            Op::Binary(op, ..) => (binary_takes(op, dtype), dtype),
            Op::Compare(..) => (!dtype.is_narrow_float(), DType::Bool),
            Op::Select { .. } | Op::Detach(_) => (true, dtype),
            Op::Bitcast(_) => {
                require!(dtype.bytes() == result.dtype.bytes(), "the dtypes must have one size");
                (dtype != DType::Bool && result.dtype != DType::Bool, result.dtype)
            }
            _ => (true, result.dtype),
        };
        require!(takes, "the operation is not defined on these dtypes");
        require!(result.dtype == gives, "the result must have dtype {gives}");
        operands.iter().enumerate().try_for_each(|(position, &operand)| {
            let is_condition = position == 0 && matches!(op, Op::Select { .. });
            self.has_type(operand, &result.with_dtype(if is_condition { DType::Bool } else { dtype }))
        })
    }

    /// The other operations that have one result.
    fn single(&self, op: &Op, result: &Type) -> Check {
        let kernel = self.kernel;
        let gives = |expected: Type| same_types("the result", &[result], &[&expected]);
        let is_int_of_rank = |rank| result.dtype.is_int() && result.rank() == rank;
        match op {
            Op::Const(number) => gives(Type::scalar(number.dtype()))?,
            Op::Param(scalar) => {
                let param = kernel.scalars.get(*scalar).ok_or_else(|| format!("{scalar} is not declared"))?;
                gives(Type::scalar(param.dtype))?;
            }
            Op::ProgramId(dim) => {
                require!(*dim < kernel.grid.len(), "the grid has no dimension {dim}");
                require!(is_int_of_rank(0), "the result must be an integer scalar");
            }
            Op::Length(axis) => {
                self.axis(*axis)?;
                require!(is_int_of_rank(0), "the result must be an integer scalar");
            }
            Op::Iota => require!(is_int_of_rank(1), "the result must be an integer block of rank 1"),
            Op::View { source, dims } => self.view(kernel.ty(*source), dims, result)?,
            Op::Reshape(source) => {
                let source = kernel.ty(*source);
                gives(result.with_dtype(source.dtype))?;
                let kept = self.length(&source.axes).equals(&self.length(&result.axes));
                require!(kept, "{source} has another number of elements");
            }
            Op::Gather { source, dim, index } => {
                let (mut expected, index) = (kernel.ty(*source).clone(), kernel.ty(*index));
                require!(*dim < expected.rank().min(index.rank()), "there is no dimension {dim}");
                expected.axes[*dim] = index.axes[*dim];
                require!(index.dtype.is_int(), "the index must hold integers");
                require!(index.axes == expected.axes, "the index must have the axes of {expected}");
                gives(expected)?;
            }
            Op::Dot { lhs, rhs, acc, .. } => {
                self.has_type(*acc, result)?;
                dot(kernel.ty(*lhs), kernel.ty(*rhs), result)?;
            }
            Op::Load(access) => self.access(access, result)?,
            Op::Atomic { op, access, value, expected, .. } => {
                self.access(access, result)?;
                let compares = *op == AtomicOp::CompareExchange;
                require!(expected.is_some() == compares, "cas, and only cas, has an expected value");
                let bitwise = matches!(op, AtomicOp::And | AtomicOp::Or | AtomicOp::Xor);
                require!(!(bitwise && result.dtype.is_float()), "the operation is not defined on floats");
                expected.iter().chain([value]).try_for_each(|&value| self.has_type(value, result))?;
            }
            _ => unreachable!("checked by the caller"),
        }
        Ok(())
    }

    fn view(&self, source: &Type, dims: &[Option<usize>], result: &Type) -> Check {
        require!(result.dtype == source.dtype, "the result must have dtype {}", source.dtype);
        require!(dims.len() == result.rank(), "there must be one entry per dimension of the result");
        let mut joined = vec![None; source.rank()];
        for (dim, &axis) in dims.iter().zip(&result.axes) {
            let Some(dim) = *dim else { continue };
            require!(dim < source.rank(), "the source has no dimension {dim}");
            require!(joined[dim].replace(axis).is_none(), "dimension {dim} is named twice");
        }
        for (dim, (joined, &axis)) in joined.into_iter().zip(&source.axes).enumerate() {
            let needed = joined.unwrap_or(Axis::UNIT);
            let kept = self.length(&[axis]).equals(&self.length(&[needed]));
            require!(kept, "dimension {dim} of {source} must have length {needed}");
        }
        Ok(())
    }

    fn combination(&self, inputs: &[Value], dim: usize, combine: Combine) -> Check {
        use BinaryOp::*;
        let types = self.types(inputs);
        require!(!types.is_empty(), "there must be an input");
        require!(types.iter().all(|ty| ty.axes == types[0].axes), "the inputs must have the same axes");
        require!(dim < types[0].rank(), "there is no dimension {dim}");
        match combine {
            Combine::Binary(op) => {
                require!(types.len() == 1, "several inputs need a region to combine them");
                require!(matches!(op, Add | Mul | Min | Max | And | Or | Xor), "{op} is not associative");
                require!(binary_takes(op, types[0].dtype), "{op} is not defined on {}", types[0].dtype);
                Ok(())
            }
            Combine::Region(region) => {
                let parts: Vec<Type> = types.iter().map(|ty| Type::scalar(ty.dtype)).collect();
                let parts = Vec::from_iter(&parts);
                self.region_types(region, &parts.repeat(2), &parts)
            }
        }
    }

    fn composite(&self, Composite { name, arguments, body }: &Composite, results: &[&Type]) -> Check {
        let kernel = self.kernel;
        let parameters = crate::builder::composite_parameters(name);
        let parameters = parameters.ok_or_else(|| format!("the library has no composite `{name}`"))?;
        let given = arguments.iter().map(|(parameter, _)| parameter.as_str());
        require!(given.eq(parameters.iter().copied()), "the arguments must be {}", parameters.join(", "));
        for input in arguments.iter().flat_map(|(_, argument)| argument.leaves()) {
            let Input::Operand { value, masks } = input else { continue };
            for (mask, dims) in masks {
                let axes = dims.iter().map(|&dim| kernel.ty(*value).axes.get(dim).copied());
                let axes = axes
                    .collect::<Option<Vec<_>>>()
                    .ok_or_else(|| format!("{value} has no dimensions {dims:?}"))?;
                let ty = kernel.ty(*mask);
                let lanes_agree = |(&a, &b)| self.length(&[a]).equals(&self.length(&[b]));
                let fits = ty.dtype == DType::Bool
                    && ty.rank() == axes.len()
                    && ty.axes.iter().zip(&axes).all(lanes_agree);
                require!(fits, "{mask} must be {}, not {ty}", Type::new(DType::Bool, axes));
            }
        }
        let is_pure = |op: &Op| !op.has_effect() && op.access().is_none();
        let pure = kernel.walk(*body).into_iter().all(|inst| is_pure(&kernel.insts[inst].op));
        require!(pure, "a formula holds only pure operations");
        self.region_types(*body, &[], results)
    }

    /// Checks an access to a block of type `block`.
    fn access(&self, access: &Access, block: &Type) -> Check {
        let id = access.tensor;
        let tensor = self.kernel.tensors.get(id).ok_or_else(|| format!("{id} is not declared"))?;
        require!(block.dtype == tensor.dtype, "{id} holds {}, not {}", tensor.dtype, block.dtype);
        require!(access.indices.len() == tensor.sizes.len(), "{id} takes {} indices", tensor.sizes.len());
        for &index in &access.indices {
            let dtype = self.kernel.dtype(index);
            require!(is_index(dtype), "the index {index} must be i32 or i64");
            self.has_type(index, &block.with_dtype(dtype))?;
        }
        access.mask.iter().try_for_each(|&mask| self.has_type(mask, &block.with_dtype(DType::Bool)))?;
        access.base.iter().try_for_each(|&base| self.has_type(base, &block.with_dtype(DType::U64)))
    }
}

fn dot(lhs: &Type, rhs: &Type, result: &Type) -> Check {
    let fits = match (&lhs.axes[..], &rhs.axes[..], &result.axes[..]) {
        ([m, k], [k2, n], [m2, n2]) => (m, k, n) == (m2, k2, n2),
        ([b, m, k], [b2, k2, n], [b3, m2, n2]) => (b, b, m, k, n) == (b2, b3, m2, k2, n2),
        _ => false,
    };
    require!(fits, "{lhs} times {rhs} does not have the axes of {result}");
    let is_fp8 = |ty: &Type| matches!(ty.dtype, DType::F8E4M3 | DType::F8E5M2);
    require!(lhs.dtype == rhs.dtype || is_fp8(lhs) && is_fp8(rhs), "the operands must share a dtype");
    let sums = match lhs.dtype {
        DType::Bool => return Err("the operation is not defined on bool".into()),
        DType::I8 => DType::I32,
        dtype if dtype.is_narrow_float() => DType::F32,
        dtype => dtype,
    };
    require!(result.dtype == sums, "products of {} are summed in {sums}", lhs.dtype);
    Ok(())
}
