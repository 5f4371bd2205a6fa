//! What the protocols between ranks are made of, besides loops and atomics.

use crate::builder::{Builder, Operand};
use crate::{BinaryOp, DType, GridDim, NetworkCall, Op, Step, Tensor, Type, Value};

impl Builder {
    /// Notes that other ranks may access `tensor` during the launch.
    pub fn share(&mut self, tensor: Tensor) {
        self.kernel.shared.insert(tensor);
    }

    /// Notes that `tensor` lies at a multicast address.
    pub fn multicast(&mut self, tensor: Tensor) {
        self.share(tensor);
        self.kernel.multicast.insert(tensor);
    }

    pub fn fence(&mut self) {
        self.append(Op::Fence, Vec::new());
    }

    /// Gives the clock afterwards.
    pub fn pause(&mut self, nanoseconds: Operand) -> Operand {
        let nanoseconds = self.convert(nanoseconds, DType::I64);
        Operand::Scalar(self.append(Op::Pause(nanoseconds), vec![Type::scalar(DType::I64)])[0])
    }

    pub fn network(&mut self, call: NetworkCall, arguments: &[Operand]) -> Operand {
        let arguments = arguments.iter().map(|&argument| self.convert(argument, DType::I64)).collect();
        self.fence();
        let answer = self.append(Op::Network(call, arguments), vec![Type::scalar(DType::I64)])[0];
        self.fence();
        Operand::Scalar(answer)
    }

    /// This program's number in the grid, the number of programs, and the program's [`Op::Slot`].
    pub fn place_in_grid(&mut self) -> [Operand; 3] {
        let (mut number, mut programs) = (self.int(DType::I64, 0), self.int(DType::I64, 1));
        for (position, dim) in self.kernel.grid.clone().into_iter().enumerate() {
            let (id, count) =
                (self.emit(Op::ProgramId(position), Type::scalar(DType::I64)), self.count_of(dim));
            let before = self.binary(BinaryOp::Mul, number, count);
            number = self.binary(BinaryOp::Add, before, id);
            programs = self.binary(BinaryOp::Mul, programs, count);
        }
        let slot = self.emit(Op::Slot(number), Type::scalar(DType::I64));
        [number, programs, slot].map(Operand::Scalar)
    }

    /// The begin and the end of each dimension of the root loop.
    pub fn grid_bounds(&mut self) -> Vec<Operand> {
        let bounds: Vec<_> = self.kernel.grid.iter().flat_map(|dim| [dim.begin, dim.end]).collect();
        bounds.into_iter().map(|bound| self.size_operand(bound)).collect()
    }

    fn count_of(&mut self, dim: GridDim) -> Value {
        let step = match dim.step {
            Step::Tile(axis) => Operand::Scalar(self.emit(Op::Length(axis), Type::scalar(DType::I64))),
            Step::Index(step) => self.size_operand(step),
        };
        let [begin, end] = [dim.begin, dim.end].map(|bound| self.size_operand(bound));
        let [begin, end, step] = [begin, end, step].map(|operand| self.convert(operand, DType::I64));
        let (backwards, zero) = (self.binary(BinaryOp::Sub, begin, end), self.int(DType::I64, 0));
        let rounded = self.binary(BinaryOp::FloorDiv, backwards, step);
        self.binary(BinaryOp::Sub, zero, rounded)
    }
}
