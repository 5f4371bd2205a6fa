//! Stores of a dot's result through TMA. Each warp hands its own rows to the copy engine and goes on, so the
//! store runs under the next tile's work and needs no barrier.

use super::Lowering;
use super::rings::box_coordinates;
use super::shared::{Transfer, shared_address};
use crate::gpu::decide::Contiguity;
use crate::gpu::layout::{BitMap, Layout, SharedLayout, VECTOR_BYTES};
use crate::gpu::thread::Stmt;
use ferrion_ir::Inst;
use ferrion_opt::analysis::size_multiple;

impl Lowering<'_> {
    /// Whether nothing in the program has to be ordered with the store `inst`, which the copy engine would not do.
    fn is_unordered(&self, inst: Inst) -> bool {
        let cx = self.cx;
        let alias_set = |inst: Inst| {
            cx.op(inst).access().map(|x| x.base.is_none().then(|| cx.kernel.tensors[x.tensor].alias_set))
        };
        let is_apart = |&other: &Inst| {
            let may_publish = matches!(cx.op(other), ferrion_ir::Op::Atomic { .. } | ferrion_ir::Op::Fence);
            other == inst
                || (!may_publish
                    && alias_set(other).is_none_or(|set| set.is_some() && Some(set) != alias_set(inst)))
        };
        cx.order.iter().all(is_apart)
            && cx.loops_around(inst).into_iter().all(|around| cx.is_program_loop(around))
    }

    /// Makes the store `inst` of a block in `layout`, if it qualifies.
    pub(super) fn tensor_store(&mut self, inst: Inst, run: &Contiguity, layout: &Layout) -> bool {
        let buffers = self.cx.choices.store_buffers;
        let is_wanted =
            buffers > 0 && !self.rings.is_empty() && layout.copy_mask() == 0 && layout.registers.len() >= 4;
        let Some(inner) = run.dim.filter(|_| is_wanted && self.is_unordered(inst)) else { return false };
        let outer =
            layout.lanes().iter().filter_map(|&basis| run.shape.dim_of(basis)).find(|&dim| dim != inner);
        let rows = outer.map(|outer| run.shape.bases(outer)).unwrap_or_default();
        let row_bits = rows.iter().take_while(|basis| !layout.warps().contains(basis)).count().min(5);
        let shared = SharedLayout::new(&run.shape, run.element_bytes, inner, outer);
        // TMA writes whole pieces of 16 bytes, even past the end of a row.
        let ends_well =
            |size| size_multiple(self.cx.kernel, size) >= (VECTOR_BYTES / run.element_bytes).into();
        let in_one_warp = |covered: u32| {
            layout.warps().iter().all(|basis| basis & covered == 0)
                && layout.lanes().iter().all(|basis| basis & covered != 0)
        };
        let Some(copy) = self
            .cx
            .tensor_box(inst, &shared, row_bits)
            .filter(|copy| in_one_warp(copy.covered) && ends_well(copy.map.sizes[0]))
        else {
            return false;
        };

        let (within, rounds): (Vec<u32>, Vec<u32>) =
            layout.registers.iter().partition(|&basis| basis & copy.covered != 0);
        let order = Layout { registers: [&within[..], &rounds].concat(), threads: layout.threads.clone() };
        let source = self.in_threads(self.cx.accessed(inst), &order);
        let box_bytes = run.element_bytes << copy.covered.count_ones();
        let buffers = buffers.min(1 << rounds.len());
        let range = self.arena.reserve(box_bytes * buffers * self.cx.choices.warps());
        let own = self
            .code
            .define("staging", shared_address(range.start) + self.warp.clone() * (box_bytes * buffers));
        let offsets = BitMap(run.shape.all()).masked(copy.covered).then(&shared.offsets());
        let (map, origin, leads) = (self.map_number(&copy), self.box_origin(&copy), self.lane().equals(0));
        let first = self.code.define("first", BitMap(layout.warps().to_vec()).of(&self.warp));
        self.unroll(1 << rounds.len(), |this, round| {
            let address = own + (round.clone() & (buffers - 1)) * box_bytes;
            this.when(leads.clone(), |this| this.code.push(Stmt::BulkWait { pending: buffers - 1 }));
            this.code.push(Stmt::WarpBarrier);
            let (bits, all) = (within.len(), Transfer::whole(&address, &offsets, &order));
            this.write_shared(&source, Transfer { bits, first: round.clone() * (1 << bits), ..all });
            this.code.push(Stmt::ProxyFence);
            this.code.push(Stmt::WarpBarrier);
            this.when(leads, |this| {
                let coordinates =
                    box_coordinates(&copy, &run.shape, &origin, &(first + BitMap(rounds).of(&round)));
                this.code.push(Stmt::TensorStore { map, coordinates, shared: address });
                this.code.push(Stmt::BulkCommit);
            });
        });
        self.tensor_stores.push(inst);
        true
    }
}
