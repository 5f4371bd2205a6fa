//! Operations across lanes: reductions, scans and gathers.
//!
//! Each basis of the dimension is one step: between registers, by a shuffle, or through shared memory.

use super::Lowering;
use super::registers::Registers;
use crate::gpu::layout::{BitMap, LANE_BITS, Layout, SharedLayout};
use crate::gpu::thread::{Care, Expr, Node, Shuffle, Space};
use ferrion_ir::{Combine, DType, Value};

/// Register bits that a reduction keeps apart at first, so that its chains of additions overlap.
const CHAIN_BITS: usize = 2;

impl Lowering<'_> {
    fn combine(&mut self, combine: Combine, left: &[Expr], right: &[Expr]) -> Vec<Expr> {
        match combine {
            Combine::Binary(op) => vec![left[0].clone().binary(op, Care::Full, right[0].clone())],
            Combine::Region(region) => self.scoped(region, |this| {
                let data = &this.cx.kernel.regions[region];
                data.params
                    .iter()
                    .zip(left.iter().chain(right))
                    .for_each(|(&param, x)| this.bind_scalar(param, x.clone()));
                this.instructions(region);
                data.yields.iter().map(|&value| this.scalar(value)).collect()
            }),
        }
    }

    fn parts(&self, arrays: &[Registers], register: &Expr) -> Vec<Expr> {
        arrays.iter().map(|array| self.code.element(array.var, register.clone())).collect()
    }

    fn set_parts(&mut self, arrays: &[Registers], register: &Expr, values: Vec<Expr>) {
        arrays
            .iter()
            .zip(values)
            .for_each(|(array, value)| self.code.set_element(array.var, register.clone(), value));
    }

    fn work_arrays(&mut self, name: &str, like: &[Registers], layout: &Layout) -> Vec<Registers> {
        like.iter().map(|part| self.declare(name, part.dtype, layout, false)).collect()
    }

    pub(super) fn reduce(&mut self, inputs: &[Value], dim: usize, combine: Combine, results: &[Value]) {
        let (shape, layout) = (self.cx.shape(inputs[0]), self.layout_of(inputs[0]));
        let mut parts: Vec<Registers> = inputs.iter().map(|&input| self.in_threads(input, &layout)).collect();
        let (name, bits) = (self.name(results[0]), shape.mask(dim));
        parts = self.reduce_in_warps(&name, &parts, bits, combine);
        if parts[0].layout.warps().iter().any(|basis| basis & bits != 0) {
            // The warps' results go to the lanes that now hold copies, or else to registers.
            let mut gathered = parts[0].layout.clone();
            for warp in (LANE_BITS..layout.threads.len()).filter(|&warp| layout.threads[warp] & bits != 0) {
                match gathered.lanes().iter().position(|&basis| basis == 0) {
                    Some(lane) => gathered.threads.swap(lane, warp),
                    None => gathered.registers.push(std::mem::take(&mut gathered.threads[warp])),
                }
            }
            parts = parts.iter().map(|part| self.exchange(part, &gathered)).collect();
            parts = self.reduce_in_warps(&name, &parts, bits, combine);
        }
        let dropping = shape.ignoring(dim, &self.cx.shape(results[0]));
        for (&result, part) in results.iter().zip(parts) {
            self.bind(result, Registers { layout: part.layout.through(&dropping), ..part });
        }
    }

    /// Reduces over those of `bits` that are in registers or lanes.
    fn reduce_in_warps(
        &mut self,
        name: &str,
        parts: &[Registers],
        bits: u32,
        combine: Combine,
    ) -> Vec<Registers> {
        let (reduced, kept): (Vec<u32>, Vec<u32>) =
            parts[0].layout.registers.iter().partition(|&basis| basis & bits != 0);
        let chains = CHAIN_BITS.saturating_sub(kept.len()).min(reduced.len().saturating_sub(2));
        let mut sums = self.fold_registers(
            name,
            parts,
            &[&kept, &reduced[..chains]].concat(),
            &reduced[chains..],
            combine,
        );
        if chains > 0 {
            sums = self.fold_registers(name, &sums, &kept, &reduced[..chains], combine);
        }
        for lane in (0..LANE_BITS).filter(|&lane| parts[0].layout.threads[lane] & bits != 0) {
            self.unroll(1 << kept.len(), |this, register| {
                let own = this.parts(&sums, &register);
                let other: Vec<Expr> =
                    own.iter().map(|x| x.clone().shuffle(Shuffle::Butterfly, Expr::int(1 << lane))).collect();
                let joined = match combine {
                    Combine::Binary(_) => this.combine(combine, &own, &other),
                    // Both lanes must get the very same result, even from a function that breaks ties by order.
                    Combine::Region(_) => {
                        let other: Vec<Expr> =
                            other.into_iter().map(|x| this.code.define("other", x)).collect();
                        let is_lower = (this.thread.clone() & 1 << lane).equals(0);
                        this.combine(
                            combine,
                            &either(&is_lower, &own, &other),
                            &either(&is_lower, &other, &own),
                        )
                    }
                };
                this.set_parts(&sums, &register, joined);
            });
            sums.iter_mut().for_each(|sum| sum.layout.threads[lane] = 0);
        }
        sums
    }

    fn fold_registers(
        &mut self,
        name: &str,
        parts: &[Registers],
        kept: &[u32],
        reduced: &[u32],
        combine: Combine,
    ) -> Vec<Registers> {
        let threads = parts[0].layout.threads.clone();
        let walk = Layout { registers: [kept, reduced].concat(), threads: threads.clone() };
        let sums = self.work_arrays(name, parts, &Layout { registers: kept.to_vec(), threads });
        let read = |this: &Self, register: Expr| {
            parts.iter().map(|part| this.read(part, &walk, register.clone())).collect()
        };
        let count = 1 << kept.len();
        self.unroll(count, |this, register| this.set_parts(&sums, &register, read(this, register.clone())));
        self.unroll(walk.register_count() - count, |this, register| {
            let into = register.clone() & (count - 1);
            let joined = this.combine(combine, &this.parts(&sums, &into), &read(this, register + count));
            this.set_parts(&sums, &into, joined);
        });
        sums
    }

    /// Scans each run of consecutive registers, then doubles the groups of runs one basis at a time, keeping for
    /// each run its group's total and what comes before it in the group.
    pub(super) fn scan(
        &mut self,
        inputs: &[Value],
        dim: usize,
        reverse: bool,
        combine: Combine,
        results: &[Value],
    ) {
        let bases = self.cx.shape(results[0]).bases(dim);
        let layout = self.layout_of(results[0]).leading_with(&bases);
        let run_bits = bases.iter().zip(&layout.registers).take_while(|(a, b)| a == b).count();
        let runs =
            Layout { registers: layout.registers[run_bits..].to_vec(), threads: layout.threads.clone() };
        let (length, flip) = (1u32 << run_bits, if reverse { (1u32 << run_bits) - 1 } else { 0 });
        let sources: Vec<Registers> = inputs.iter().map(|&input| self.in_threads(input, &layout)).collect();
        let scanned = self.work_arrays(&self.name(results[0]), &sources, &layout);
        sources.iter().zip(&scanned).for_each(|(source, target)| self.copy(target, source));
        let [totals, carries] = ["total", "carry"].map(|name| self.work_arrays(name, &sources, &runs));
        self.unroll(runs.register_count(), |this, run| {
            let at = |step: Expr| run.clone() * length + (step ^ flip);
            this.unroll(length - 1, |this, step| {
                let (before, here) = (at(step.clone()), at(step + 1));
                let joined =
                    this.combine(combine, &this.parts(&scanned, &before), &this.parts(&scanned, &here));
                this.set_parts(&scanned, &here, joined);
            });
            for arrays in [&totals, &carries] {
                this.set_parts(arrays, &run, this.parts(&scanned, &at(Expr::int(length - 1))));
            }
        });

        // Whether any of these bits of a run's position puts something before it.
        let follows = |this: &Self, run: &Expr, bits: u32| {
            let seen = this.position(&runs.through(&BitMap::identity(31).masked(bits)), run);
            !seen.equals(if reverse { bits } else { 0 })
        };
        let mut passed = 0;
        for &basis in &bases[run_bits..] {
            let others: Vec<Registers> = totals.iter().map(|total| self.partners(total, basis)).collect();
            self.unroll(runs.register_count(), |this, run| {
                let is_later = this.code.define("later", follows(this, &run, basis));
                let [own, other, carry] = [&totals, &others, &carries].map(|arrays| this.parts(arrays, &run));
                let longer = this.combine(combine, &other, &carry);
                let before = either(&follows(this, &run, passed), &longer, &other);
                this.set_parts(&carries, &run, either(&is_later, &before, &carry));
                if Some(&basis) != bases.last() {
                    let total = this.combine(
                        combine,
                        &either(&is_later, &other, &own),
                        &either(&is_later, &own, &other),
                    );
                    this.set_parts(&totals, &run, total);
                }
            });
            passed |= basis;
        }
        self.unroll(if passed == 0 { 0 } else { layout.register_count() }, |this, register| {
            let (run, own) = (register.clone() >> run_bits as u32, this.parts(&scanned, &register));
            let joined = this.combine(combine, &this.parts(&carries, &run), &own);
            this.set_parts(&scanned, &register, either(&follows(this, &run, passed), &joined, &own));
        });
        results.iter().zip(scanned).for_each(|(&result, registers)| self.bind(result, registers));
    }

    /// For each element of `source`, the one whose position differs in `basis`.
    fn partners(&mut self, source: &Registers, basis: u32) -> Registers {
        let (layout, own) = (&source.layout, |this: &Self, register| this.code.element(source.var, register));
        let target = self.declare("other", source.dtype, layout, false);
        if let Some(bit) = layout.registers.iter().position(|&held| held == basis) {
            self.fill(&target, |this, register| own(this, register ^ 1 << bit));
        } else if let Some(lane) = layout.lanes().iter().position(|&held| held == basis) {
            self.fill(&target, |this, register| {
                own(this, register).shuffle(Shuffle::Butterfly, Expr::int(1 << lane))
            });
        } else {
            let mut both = layout.clone();
            both.threads.iter_mut().filter(|held| **held == basis).for_each(|held| *held = 0);
            both.registers.push(basis);
            let pairs = self.exchange(source, &both);
            let is_upper = !self.of_thread(&BitMap(layout.threads.clone()).masked(basis).0).equals(0);
            self.fill(&target, |this, register| {
                let [lower, upper] = [0, layout.register_count()]
                    .map(|half| this.read(&pairs, &both, register.clone() + half));
                is_upper.clone().select(lower, upper)
            });
        }
        target
    }

    pub(super) fn gather(&mut self, source: Value, dim: usize, index: Value, result: Value) {
        let (shape, layout, dtype) =
            (self.cx.shape(source), self.layout_of(result), self.cx.kernel.dtype(result));
        let (name, bases) = (self.name(result), shape.bases(dim));
        let beside = layout.through(&self.cx.shape(result).ignoring(dim, &shape));
        self.require(index, &layout);
        let coordinate = |this: &Self, register: Expr| {
            this.element(index, &layout, register).cast(DType::I32) & ((1 << bases.len()) - 1)
        };
        let is_constant = self.cx.kernel.constant(index).is_some();
        let registers =
            if self.layout_of(source).threads == beside.threads && (is_constant || bases.len() <= 2) {
                let whole =
                    Layout { registers: [&beside.registers[..], &bases].concat(), threads: beside.threads };
                self.require(source, &whole);
                self.compute(&name, dtype, &layout, |this, register| {
                    let lane = |lane: u32| {
                        this.element(source, &whole, register.clone() + lane * layout.register_count())
                    };
                    let pick = |other: Expr, next: u32| {
                        coordinate(this, register.clone()).equals(next).select(lane(next), other)
                    };
                    (1..1 << bases.len()).fold(lane(0), pick)
                })
            } else {
                let buffer =
                    self.stage(source, &SharedLayout::new(&shape, dtype.bytes(), shape.rank() - 1, None));
                self.before_reading(std::slice::from_ref(&buffer));
                let offsets = buffer.layout.offsets();
                let (bytes, along) = (beside.through(&offsets), BitMap(bases.clone()).then(&offsets));
                self.compute(&name, dtype, &layout, |this, register| {
                    let rest = this.of_thread(&bytes.threads) ^ BitMap(bytes.registers.clone()).of(&register);
                    let address = buffer.address.clone() + (rest ^ along.of(&coordinate(this, register)));
                    Expr::new(dtype, Node::Load { space: Space::Shared, address, predicate: None })
                })
            };
        self.bind(result, registers);
    }
}

fn either(condition: &Expr, on_true: &[Expr], on_false: &[Expr]) -> Vec<Expr> {
    on_true.iter().zip(on_false).map(|(a, b)| condition.clone().select(a.clone(), b.clone())).collect()
}
