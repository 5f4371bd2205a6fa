//! Adds up the partial sums of a cluster's blocks, in the first block.
//!
//! All blocks hold the same elements in the same threads, so a thread deals only with its counterparts. Each block
//! sums one share of the registers, always in the order of the ranks, and hands it to the first.

use super::Lowering;
use super::hazards::Touch;
use super::registers::Registers;
use super::shared::shared_address;
use crate::gpu::thread::{Care, Expr, Space, Special, Stmt, Var};
use ferrion_ir::BinaryOp;
use std::ops::Range;

/// How one block of partial sums travels.
struct Route<'a> {
    sums: &'a Registers,
    /// Registers in a vector, vectors in a share, and shares.
    width: u32,
    vectors: u32,
    shares: u32,
    /// Every block's part of this block's share, and in the first block all the finished shares.
    inbox: Range<u32>,
    totals: Range<u32>,
}

impl Lowering<'_> {
    pub(super) fn sum_over_cluster(&mut self, partial_sums: &[Registers]) {
        self.code.comment("Add up the cluster's sums.");
        self.meet_cluster();
        self.hazards.pending.clear();
        self.free_loop_rings();
        let routes: Vec<Route<'_>> = partial_sums.iter().map(|sums| self.route(sums)).collect();
        routes.iter().for_each(|route| self.send_shares(route));
        self.meet_cluster();
        routes.iter().for_each(|route| self.sum_share(route));
        self.meet_cluster();
        for route in routes {
            let (is_first, vector) = (Expr::from(Special::ClusterRank).equals(0), self.vector(&route));
            self.unroll(route.shares * route.vectors, |this, number| {
                this.read_vector(&route, vector, this.place(&route, &route.totals, &number), Some(is_first));
                this.unroll(route.width, |this, part| {
                    let value = this.code.element(vector, part.clone());
                    this.code.set_element(route.sums.var, number * route.width + part, value);
                });
            });
            self.hazards.leave(Touch::Shared { range: route.totals.clone(), writes: false });
            [route.inbox, route.totals].into_iter().for_each(|range| self.arena.free(range));
        }
    }

    fn route<'a>(&mut self, sums: &'a Registers) -> Route<'a> {
        let (count, blocks) = (self.code.length(sums.var), self.cx.choices.split);
        let width = count.min(4);
        let shares = (1 << blocks.ilog2()).min(count / width);
        let vectors = count / width / shares;
        let share_bytes = vectors * width * sums.dtype.bytes() * self.cx.choices.threads();
        let [inbox, totals] = [blocks, shares].map(|count| self.arena.allocate(count * share_bytes));
        Route { sums, width, vectors, shares, inbox, totals }
    }

    /// This thread's place for the vector of that `number` in `range`.
    fn place(&self, route: &Route<'_>, range: &Range<u32>, number: &Expr) -> Expr {
        let bytes = route.width * route.sums.dtype.bytes();
        shared_address(range.start)
            + self.thread.clone() * bytes
            + number.clone() * (bytes * self.cx.choices.threads())
    }

    fn vector(&mut self, route: &Route<'_>) -> Var {
        self.code.declare("part", route.sums.dtype, Some(route.width))
    }

    fn read_vector(&mut self, route: &Route<'_>, into: Var, address: Expr, predicate: Option<Expr>) {
        let (space, first) = (Space::Shared, Expr::int(0));
        self.code.push(Stmt::Load { space, address, predicate, into, first, count: route.width });
    }

    fn send_vector(&mut self, route: &Route<'_>, from: Var, first: Expr, rank: u32, address: Expr) {
        let values = (0..route.width).map(|part| self.code.element(from, first.clone() + part)).collect();
        self.code.push(Stmt::Store { space: Space::Peer(rank), address, predicate: None, values });
    }

    fn send_shares(&mut self, route: &Route<'_>) {
        let own = Expr::from(Special::ClusterRank) * route.vectors;
        for rank in 0..route.shares {
            self.unroll(route.vectors, |this, number| {
                let address = this.place(route, &route.inbox, &(own.clone() + number.clone()));
                this.send_vector(
                    route,
                    route.sums.var,
                    (number + rank * route.vectors) * route.width,
                    rank,
                    address,
                );
            });
        }
    }

    fn sum_share(&mut self, route: &Route<'_>) {
        let rank = Expr::from(Special::ClusterRank);
        self.when(rank.clone().below(route.shares), |this| {
            this.unroll(route.vectors, |this, number| {
                let (total, next) = (this.vector(route), this.vector(route));
                this.read_vector(route, total, this.place(route, &route.inbox, &number), None);
                this.unroll(this.cx.choices.split - 1, |this, other| {
                    let address =
                        this.place(route, &route.inbox, &((other + 1) * route.vectors + number.clone()));
                    this.read_vector(route, next, address, None);
                    this.unroll(route.width, |this, part| {
                        let [a, b] = [total, next].map(|var| this.code.element(var, part.clone()));
                        this.code.set_element(total, part, a.binary(BinaryOp::Add, Care::Full, b));
                    });
                });
                let address = this.place(route, &route.totals, &(rank * route.vectors + number));
                this.send_vector(route, total, Expr::int(0), 0, address);
            });
        });
    }
}
