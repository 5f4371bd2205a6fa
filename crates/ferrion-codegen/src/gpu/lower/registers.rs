//! Blocks in registers, and how a value is brought to the layout that a use needs.

use super::Lowering;
use crate::gpu::decide::Residence;
use crate::gpu::layout::{BitMap, Layout};
use crate::gpu::thread::{Expr, Node, Var};
use ferrion_ir::{DType, Op, Value};

#[derive(Clone, Debug)]
pub struct Registers {
    pub var: Var,
    pub dtype: DType,
    pub layout: Layout,
    /// Elements to each element of `var`: above 1 when narrow ones are packed into words.
    pub packing: u32,
}

impl Registers {
    /// An element of `var`, from the registers in it.
    pub fn word_from(&self, part: impl Fn(u32) -> Expr) -> Expr {
        match self.packing.min(self.layout.register_count()) {
            1 => part(0),
            parts => Expr::new(DType::U32, Node::Pack((0..parts).map(part).collect())),
        }
    }

    /// The element of `var` that holds `register`.
    pub fn word_of(&self, register: &Expr) -> Expr {
        register.field(!(self.packing - 1), -(self.packing.ilog2() as i32))
    }
}

pub fn packing(dtype: DType) -> u32 {
    if dtype == DType::Bool { 1 } else { (4 / dtype.bytes()).max(1) }
}

impl Lowering<'_> {
    pub(super) fn name(&self, value: Value) -> String {
        let named = |value: Value| self.cx.kernel.values[value].name.clone();
        named(value).or_else(|| named(self.cx.root_of(value).0)).unwrap_or_else(|| "v".into())
    }

    pub(super) fn declare(&mut self, name: &str, dtype: DType, layout: &Layout, packed: bool) -> Registers {
        let is_array = !layout.registers.is_empty();
        let packing = if packed && is_array { packing(dtype) } else { 1 };
        let length = is_array.then(|| layout.register_count().div_ceil(packing));
        let var = self.code.declare(name, if packing > 1 { DType::U32 } else { dtype }, length);
        Registers { var, dtype, layout: layout.clone(), packing }
    }

    /// Sets each register to what `element` gives for its number.
    pub(super) fn fill(&mut self, target: &Registers, element: impl Fn(&Self, Expr) -> Expr) {
        self.unroll(self.code.length(target.var), |this, word| {
            let value = target.word_from(|part| element(this, word.clone() * target.packing + part));
            this.code.set_element(target.var, word, value);
        });
    }

    pub(super) fn compute(
        &mut self,
        name: &str,
        dtype: DType,
        layout: &Layout,
        element: impl Fn(&Self, Expr) -> Expr,
    ) -> Registers {
        if layout.registers.is_empty() {
            let var = self.code.variable(name, element(self, Expr::int(0)));
            return Registers { var, dtype, layout: layout.clone(), packing: 1 };
        }
        let registers = self.declare(name, dtype, layout, true);
        self.fill(&registers, element);
        registers
    }

    /// Copies between blocks in the same threads.
    pub(super) fn copy(&mut self, target: &Registers, source: &Registers) {
        if target.packing > 1 && target.layout.register_count() >= target.packing {
            self.unroll(self.code.length(target.var), |this, word| {
                let value = this.word(source, &target.layout, word.clone() * target.packing);
                this.code.set_element(target.var, word, value);
            });
        } else {
            self.fill(target, |this, register| this.read(source, &target.layout, register));
        }
    }

    /// The element of `source` that `register` of `layout` stands for. The two have the same threads.
    pub(super) fn read(&self, source: &Registers, layout: &Layout, register: Expr) -> Expr {
        let own = source.layout.registers_of(layout).of(&register);
        let word = self.code.element(source.var, source.word_of(&own));
        if source.packing == 1 {
            word
        } else {
            Expr::new(source.dtype, Node::Unpack(word, own.field(source.packing - 1, 0)))
        }
    }

    /// The 32 bits, or the one wider element, that start at `register` of `layout`.
    pub(super) fn word(&self, source: &Registers, layout: &Layout, register: Expr) -> Expr {
        let parts = packing(source.dtype);
        let bits = parts.ilog2() as usize;
        if parts == 1 {
            self.read(source, layout, register)
        } else if source.packing == parts
            && source.layout.registers.get(..bits) == Some(&layout.registers[..bits])
        {
            let words = BitMap(source.layout.registers_of(layout).0.iter().map(|own| own >> bits).collect());
            self.code.element(source.var, words.of(&register))
        } else {
            let parts = (0..parts).map(|part| self.read(source, layout, register.clone() + part));
            Expr::new(DType::U32, Node::Pack(parts.collect()))
        }
    }

    pub(super) fn bind(&mut self, value: Value, registers: Registers) {
        self.scope().registers.entry(value).or_default().push(registers);
    }

    pub(super) fn bind_scalar(&mut self, value: Value, scalar: Expr) {
        let registers = self.compute(&self.name(value), scalar.dtype, &self.uniform(), |_, _| scalar.clone());
        self.bind(value, registers);
    }

    fn copies(&self, value: Value) -> impl Iterator<Item = &Registers> {
        self.scopes.iter().rev().filter_map(move |scope| scope.registers.get(&value)).flatten()
    }

    /// Whether all that `value` is made of has been computed.
    pub(super) fn is_ready(&self, value: Value) -> bool {
        match self.cx.residence[value] {
            Residence::Stored => self.copies(value).next().is_some(),
            _ => {
                self.cx.kernel.op(value).is_some_and(|op| op.operands().into_iter().all(|x| self.is_ready(x)))
            }
        }
    }

    /// A copy of the stored `value` in the threads of `layout`.
    pub(super) fn held(&self, value: Value, layout: &Layout) -> Option<&Registers> {
        self.copies(value).find(|copy| copy.layout.threads == layout.threads)
    }

    /// Emits what [`Self::element`] needs in order to give `value` in `layout`.
    pub(super) fn require(&mut self, value: Value, layout: &Layout) {
        if let Some((source, map)) = self.cx.source_of(value) {
            return self.require(source, &layout.through(&map));
        }
        let op = self.cx.kernel.op(value);
        if self.cx.residence[value] != Residence::Stored {
            return op.iter().flat_map(|op| op.operands()).for_each(|operand| self.require(operand, layout));
        }
        if let Some(var) = self.held(value, layout).map(|copy| copy.var) {
            return self.settle(var);
        }
        let layout = layout.clone().compact();
        let is_formula = |operand: Value| self.cx.residence[operand] == Residence::Formula;
        let buffer = self.buffers(value).next().cloned();
        let registers = if let Some(buffer) = buffer {
            self.read_buffer(&self.name(value), &buffer, &layout)
        } else if let Some(Op::Load(access)) = op
            && self.cx.is_read_only(access)
            && access.operands().all(is_formula)
        {
            return self.load(self.cx.kernel.producer(value).expect("a load gives it"), &layout);
        } else {
            let source = self.copies(value).next().expect("a stored value is somewhere").clone();
            self.settle(source.var);
            self.exchange(&source, &layout)
        };
        self.bind(value, registers);
    }

    /// `value` as registers in the threads of `layout`, in whatever order needs no work.
    pub(super) fn in_threads(&mut self, value: Value, layout: &Layout) -> Registers {
        self.require(value, layout);
        let (root, map) = self.cx.root_of(value);
        if let Some((held, inverse)) = self.held(root, &layout.through(&map)).zip(map.inverse()) {
            return Registers { layout: held.layout.through(&inverse), ..held.clone() };
        }
        let dtype = self.cx.kernel.dtype(value);
        self.compute(&self.name(value), dtype, layout, |this, register| this.element(value, layout, register))
    }

    /// A copy of `value` in exactly `layout` that nothing else refers to.
    pub(super) fn fresh_copy(&mut self, name: &str, value: Value, layout: &Layout) -> Registers {
        let dtype = self.cx.kernel.dtype(value);
        if self.cx.residence[value] == Residence::Stored && packing(dtype) > 1 {
            let (source, target) = (self.in_threads(value, layout), self.declare(name, dtype, layout, true));
            self.copy(&target, &source);
            return target;
        }
        self.require(value, layout);
        self.compute(name, dtype, layout, |this, register| this.element(value, layout, register))
    }

    pub(super) fn scalar(&mut self, value: Value) -> Expr {
        self.require(value, &self.uniform());
        self.element(value, &self.uniform(), Expr::int(0))
    }
}
