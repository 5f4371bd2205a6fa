//! Tables in shared memory that gather the updates of an atomic.

use super::Lowering;
use super::hazards::Touch;
use super::shared::shared_address;
use crate::gpu::decide::Table;
use crate::gpu::thread::{Care, Expr, Node, Space, Stmt};
use ferrion_ir::{AtomicOp, BinaryOp, CompareOp, DType, Inst, MemoryOrder, Number, Region};
use ferrion_opt::analysis::Affine;

impl Lowering<'_> {
    /// Clears the tables of `region`, and returns their atomics.
    pub(super) fn open_tables(&mut self, region: Region) -> Vec<Inst> {
        let tables = self.decided.tables.iter().filter(|(_, table)| table.region == region);
        for (&inst, table) in tables.clone() {
            let vectors = (table.entries() * table.copies).div_ceil(4);
            let range = self.arena.allocate(16 * vectors);
            self.touch(Touch::Shared { range: range.clone(), writes: true });
            self.share_out(vectors, |this, vector| {
                let (address, values) =
                    (shared_address(range.start) + vector * 16, vec![table.identity.into(); 4]);
                this.code.push(Stmt::Store { space: Space::Shared, address, predicate: None, values });
            });
            self.tables.insert(inst, range);
        }
        let opened: Vec<Inst> = tables.map(|(&inst, _)| inst).collect();
        if !opened.is_empty() {
            self.barrier();
        }
        opened
    }

    /// Deals the numbers below `count` to the threads.
    fn share_out(&mut self, count: u32, fill: impl FnOnce(&mut Self, Expr)) {
        let index = self.code.var("entry", DType::I32, None);
        let body = self.block(|this| fill(this, this.code.read(index)));
        let [end, step] = [count, self.cx.choices.threads()].map(Expr::int);
        self.code.push(Stmt::For { index, begin: self.thread.clone(), end, step, body });
    }

    /// The value of a sum of scalars.
    pub(super) fn affine(&mut self, affine: &Affine, dtype: DType) -> Expr {
        let int = |value: i64| Expr::from(Number::from_int(dtype, value.into()));
        affine.terms.iter().fold(int(affine.constant), |sum, (&term, &factor)| {
            let term = self.scalar(term).cast(dtype).binary(BinaryOp::Mul, Care::Full, int(factor));
            sum.binary(BinaryOp::Add, Care::Full, term)
        })
    }

    /// Where the window starts along each dimension, in the dtype of its index.
    fn window_origins(&mut self, inst: Inst, table: &Table) -> Vec<Expr> {
        let indices = self.cx.op(inst).access().into_iter().flat_map(|access| &access.indices);
        let origin =
            |((origin, _), &index): (&(Affine, u32), _)| self.affine(origin, self.cx.kernel.dtype(index));
        table.window.iter().zip(indices).map(origin).collect()
    }

    fn update_globally(&mut self, op: AtomicOp, address: Expr, value: Expr) {
        self.code.push(Stmt::Atomic {
            op,
            order: MemoryOrder::Relaxed,
            address,
            value,
            expected: None,
            old: None,
        });
    }

    pub(super) fn update_table(&mut self, inst: Inst) {
        let (table, value) = (&self.decided.tables[&inst], self.cx.accessed(inst));
        let places = self.places(inst, &self.cx.contiguity(inst), &self.layout_of(self.cx.result(inst)));
        let (layout, origins) = (&places.layout, self.window_origins(inst, table));
        self.require(value, layout);
        let copy = shared_address(self.tables[&inst].start) + (self.thread.clone() & (table.copies - 1)) * 4;
        let (op, held) = (table.op, table.identity.dtype());
        self.unroll(layout.register_count(), |this, register| {
            let (mut entry, mut hits) = (Expr::int(0), Expr::bool(true));
            for ((&index, origin), &(_, extent)) in
                places.access.indices.iter().zip(origins).zip(&table.window)
            {
                let offset =
                    this.element(index, layout, register.clone()).binary(BinaryOp::Sub, Care::Full, origin);
                hits = hits & if table.may_miss { offset.clone().below(extent) } else { Expr::bool(true) };
                entry = (entry * extent).binary(BinaryOp::Add, Care::Full, offset.cast(DType::I32));
            }
            let (term, global) =
                (this.element(value, layout, register.clone()), this.address(&places, &register));
            let is_made = this.is_owner(layout) & this.lane_mask(&places, &register);
            this.when(is_made.clone() & !hits.clone(), |this| {
                this.update_globally(op, global.clone(), term.clone())
            });
            this.when(is_made & hits, |this| {
                let (address, zero) = (copy + entry * (4 * table.copies), Number::zero(held).into());
                let value = if table.unit.is_some() { Expr::int(1) } else { term.clone() }.cast(held);
                let old = (table.unit.is_none() && term.dtype.is_int() && term.dtype != held)
                    .then(|| this.code.variable("old", zero));
                this.code.push(Stmt::SharedAtomic { op, address, value: value.clone(), old });
                let Some(old) = old else { return };
                let carry = this.code.read(old).binary(BinaryOp::Add, Care::Full, value.clone()).below(value);
                let high = (term.clone().cast(DType::U64) >> 32).cast(held) + carry.cast(held);
                let rest = (high.clone().cast(DType::U64) << 32).cast(term.dtype);
                this.when(!high.equals(0), |this| this.update_globally(op, global, rest));
            });
        });
    }

    pub(super) fn flush_tables(&mut self, atomics: Vec<Inst>) {
        if !atomics.is_empty() {
            self.barrier();
        }
        for inst in atomics {
            let (table, range) =
                (&self.decided.tables[&inst], self.tables.remove(&inst).expect("it is open"));
            let origins = self.window_origins(inst, table);
            self.mark_line(inst);
            self.share_out(table.entries(), |this, entry| {
                this.flush_entry(inst, range.start, &origins, entry)
            });
            self.hazards.leave(Touch::Shared { range: range.clone(), writes: false });
            self.arena.free(range);
        }
    }

    fn flush_entry(&mut self, inst: Inst, start: u32, origins: &[Expr], entry: Expr) {
        let (table, access) =
            (&self.decided.tables[&inst], self.cx.op(inst).access().expect("it is an atomic"));
        let (tensor, held) = (&self.cx.kernel.tensors[access.tensor], table.identity.dtype());
        let identity =
            Expr::from(table.identity).cast(if tensor.dtype.bytes() == 8 { DType::U64 } else { held });
        let (total, join) =
            (self.code.variable("total", identity.clone()), BinaryOp::from_name(table.op.name()));
        self.unroll(table.copies, |this, copy| {
            // Each lane starts at a bank of its own.
            let word = entry.clone() * table.copies + ((copy + this.thread.clone()) & (table.copies - 1));
            let address = shared_address(start) + word * 4;
            let part = Expr::new(held, Node::Load { space: Space::Shared, address, predicate: None });
            let join = join.expect("a table's atomic is a binary operation");
            this.code.set(total, this.code.read(total).binary(join, Care::Full, part.cast(identity.dtype)));
        });
        let (mut rest, mut offset) = (entry, Expr::int(0).cast(DType::I64));
        for ((&(_, extent), origin), &stride) in table.window.iter().zip(origins).zip(&tensor.strides).rev() {
            let index =
                origin.clone().binary(BinaryOp::Add, Care::Full, (rest.clone() % extent).cast(origin.dtype));
            (rest, offset) = (rest / extent, offset + index.cast(DType::I64) * self.size(stride, DType::I64));
        }
        let base = Expr::new(DType::U64, Node::Address(access.tensor));
        let (address, total) =
            (base + (offset * tensor.dtype.bytes()).cast(DType::U64), self.code.read(total));
        let wide = if tensor.dtype.is_narrow_float() { DType::F32 } else { tensor.dtype };
        let counted =
            |unit: Number| total.clone().cast(wide).binary(BinaryOp::Mul, Care::Full, unit.cast(wide).into());
        let value = table.unit.map_or(total.clone(), counted).cast(tensor.dtype);
        self.when(total.compare(CompareOp::Ne, identity), |this| {
            this.update_globally(table.op, address, value)
        });
    }
}
