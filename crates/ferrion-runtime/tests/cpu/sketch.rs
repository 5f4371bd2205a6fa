//! Builds a kernel of one program, and the contents of its tensors.

use ferrion_ir::testing::Random;
use ferrion_ir::{
    Access, DType, GridDim, Kernel, Loc, Number, Op, Region, Size, Step, Tensor, TensorParam, Type, Value,
};

pub struct Sketch {
    pub kernel: Kernel,
    pub region: Region,
    /// Each tensor's storage.
    pub data: Vec<Vec<Number>>,
    random: Random,
}

impl Sketch {
    pub fn new(name: &str) -> Sketch {
        let mut kernel = Kernel::new(name);
        kernel.grid.push(GridDim {
            begin: Size::Const(0),
            end: Size::Const(1),
            step: Step::Index(Size::Const(1)),
        });
        Sketch { region: kernel.body, kernel, data: Vec::new(), random: Random(1) }
    }

    pub fn op(&mut self, op: Op, ty: Type) -> Value {
        self.ops(op, vec![ty])[0]
    }

    pub fn ops(&mut self, op: Op, types: Vec<Type>) -> Vec<Value> {
        let inst = self.kernel.append(self.region, op, types, Loc::UNKNOWN);
        self.kernel.insts[inst].results.clone()
    }

    /// An operation whose result has the axes of `like`.
    pub fn map(&mut self, op: Op, dtype: DType, like: Value) -> Value {
        self.op(op, self.kernel.ty(like).with_dtype(dtype))
    }

    pub fn view(&mut self, source: Value, dims: &[Option<usize>], lengths: &[u64]) -> Value {
        self.op(Op::View { source, dims: dims.to_vec() }, Type::fixed(self.kernel.dtype(source), lengths))
    }

    pub fn full(&mut self, number: Number, lengths: &[u64]) -> Value {
        let scalar = self.op(Op::Const(number), Type::scalar(number.dtype()));
        self.view(scalar, &vec![None; lengths.len()], lengths)
    }

    pub fn coordinate(&mut self, dim: usize, lengths: &[u64]) -> Value {
        let iota = self.op(Op::Iota, Type::fixed(DType::I32, &[lengths[dim]]));
        self.view(iota, &Vec::from_iter((0..lengths.len()).map(|at| (at == dim).then_some(0))), lengths)
    }

    pub fn tensor(&mut self, dtype: DType, sizes: &[u64], strides: &[u64]) -> Tensor {
        let span = 1 + sizes.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<u64>();
        self.data.push((0..span).map(|_| self.random.number(dtype)).collect());
        let constants = |list: &[u64]| list.iter().map(|&item| Size::Const(item as i64)).collect();
        let (sizes, strides, alias_set) = (constants(sizes), constants(strides), self.data.len() as u32);
        let name = "t".into();
        self.kernel.tensors.push(TensorParam {
            name,
            dtype,
            sizes,
            strides,
            alignment: dtype.bytes(),
            wide: false,
            alias_set,
        })
    }

    /// All of a new tensor, whose contiguous dimension is the first if it is `transposed` and else the last.
    pub fn whole(&mut self, dtype: DType, lengths: &[u64], transposed: bool) -> Access {
        let stride =
            |dim: usize| if transposed { &lengths[..dim] } else { &lengths[dim + 1..] }.iter().product();
        let tensor = self.tensor(dtype, lengths, &Vec::from_iter((0..lengths.len()).map(stride)));
        let indices = (0..lengths.len()).map(|dim| self.coordinate(dim, lengths)).collect();
        Access { tensor, indices, mask: None, base: None }
    }

    pub fn input(&mut self, dtype: DType, lengths: &[u64], transposed: bool) -> Value {
        let access = self.whole(dtype, lengths, transposed);
        self.op(Op::Load(access), Type::fixed(dtype, lengths))
    }

    pub fn given(&mut self, numbers: &[Number]) -> Value {
        let block = self.input(numbers[0].dtype(), &[numbers.len() as u64], false);
        *self.data.last_mut().unwrap() = numbers.to_vec();
        block
    }

    pub fn output(&mut self, value: Value) {
        let access = self.whole(self.kernel.dtype(value), &self.kernel.ty(value).lengths(), false);
        self.ops(Op::Store(access, value), Vec::new());
    }

    /// A region that yields what `build` returns.
    pub fn nested(
        &mut self,
        params: Vec<Type>,
        build: impl FnOnce(&mut Self, &[Value]) -> Vec<Value>,
    ) -> Region {
        let inner = self.kernel.add_region(params);
        let outer = std::mem::replace(&mut self.region, inner);
        self.kernel.regions[inner].yields = build(self, &self.kernel.regions[inner].params.clone());
        std::mem::replace(&mut self.region, outer)
    }
}
