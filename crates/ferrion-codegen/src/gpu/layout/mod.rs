//! Linear layouts: which thread holds which element, and where an element lies in shared memory.
//!
//! Every length is a power of two here, so an element is named by the bits of its row-major position. A
//! layout gives one *basis* for each bit of the register number and of the thread number: the position that
//! setting only that bit leads to. Any register of any thread holds the XOR of the bases of its set bits.
//!
//! Take a block of 4 x 8 on 8 threads, with `registers = [1, 16]` and `threads = [2, 4, 8]`. Register 3 of
//! thread 5 holds position `1 ^ 16 ^ 2 ^ 8 = 27`, which is row 3, column 3. Summing the rows maps the
//! bases 8 and 16 to 0: one addition between registers, one shuffle. A basis of 0 means copies.
//!
//! So a reshape changes no layout, a transpose or a broadcast maps the bases, and nothing moves unless the
//! thread bases of two layouts differ. Lengths that are not powers of two cannot be expressed; they are padded.

mod bits;
mod shared;

pub use bits::{BitMap, Shape};
pub use shared::{SharedLayout, exchange_offsets, matrix_form, vector_bits};

pub const LANE_BITS: usize = 5;
/// The widest access that one thread can make.
pub const VECTOR_BYTES: u32 = 16;
/// The unit in which the caches move data.
pub const SECTOR_BYTES: u32 = 32;
/// A cache line, and also one pass over the banks of shared memory.
pub const LINE_BYTES: u32 = 128;

/// Each basis is one bit of the position, or 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub registers: Vec<u32>,
    /// Five for the lane, then the warp's.
    pub threads: Vec<u32>,
}

impl Layout {
    /// Every thread holds the block's one element.
    pub fn uniform(thread_bits: usize) -> Layout {
        Layout { registers: Vec::new(), threads: vec![0; thread_bits] }
    }

    /// Deals out `order`: up to `vector` bases to registers, then five to lanes, then those that cost least to
    /// warps, and the rest to registers.
    pub fn deal(order: &[u32], vector: usize, thread_bits: usize, warp_cost: impl Fn(u32) -> u64) -> Layout {
        let (low, rest) = order.split_at(vector.min(order.len().saturating_sub(thread_bits)));
        let (lanes, rest) = rest.split_at(LANE_BITS.min(rest.len()));
        let mut warps = rest.to_vec();
        warps.sort_by_key(|&basis| warp_cost(basis));
        warps.truncate(thread_bits - LANE_BITS);
        let mut threads = [lanes, &warps].concat();
        threads.resize(thread_bits, 0);
        let high = rest.iter().filter(|basis| !warps.contains(basis));
        Layout { registers: low.iter().chain(high).copied().collect(), threads }
    }

    pub fn lanes(&self) -> &[u32] {
        &self.threads[..LANE_BITS]
    }

    pub fn warps(&self) -> &[u32] {
        &self.threads[LANE_BITS..]
    }

    pub fn register_count(&self) -> u32 {
        1 << self.registers.len()
    }

    /// The bits of the thread number that only make copies.
    pub fn copy_mask(&self) -> u32 {
        self.threads.iter().enumerate().map(|(bit, &basis)| u32::from(basis == 0) << bit).sum()
    }

    /// What each register and thread sees through `map`. Registers keep their numbers, so some may be copies.
    pub fn through(&self, map: &BitMap) -> Layout {
        let apply = |bases: &[u32]| bases.iter().map(|&basis| map.apply(basis)).collect();
        Layout { registers: apply(&self.registers), threads: apply(&self.threads) }
    }

    /// Without the registers that are copies.
    pub fn compact(mut self) -> Layout {
        self.registers.retain(|&basis| basis != 0);
        self
    }

    /// With the registers renumbered so that they begin with as much of `first` as they hold.
    pub fn leading_with(&self, first: &[u32]) -> Layout {
        let mut registers: Vec<u32> =
            first.iter().copied().take_while(|basis| self.registers.contains(basis)).collect();
        let led = registers.len();
        registers.extend(self.registers.iter().filter(|basis| !first[..led].contains(basis)));
        Layout { registers, threads: self.threads.clone() }
    }

    /// From a register number of `other`, whose threads are the same, to the one here with that element.
    pub fn registers_of(&self, other: &Layout) -> BitMap {
        let find = |basis: &u32| self.registers.iter().position(|own| own == basis && *own != 0);
        BitMap(other.registers.iter().map(|basis| find(basis).map_or(0, |bit| 1 << bit)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn position(layout: &Layout, register: u32, thread: u32) -> u32 {
        BitMap(layout.registers.clone()).apply(register) ^ BitMap(layout.threads.clone()).apply(thread)
    }

    #[test]
    fn a_dealt_layout_holds_every_element_equally_often() {
        for (bits, vector, thread_bits) in [(0, 3, 5), (4, 2, 7), (9, 3, 7), (12, 3, 6)] {
            let layout = Layout::deal(&Shape::new(&[1 << bits]).bases(0), vector, thread_bits, u64::from);
            let mut holders = vec![0; 1 << bits];
            for register in 0..layout.register_count() {
                (0..1 << thread_bits)
                    .for_each(|thread| holders[position(&layout, register, thread) as usize] += 1);
            }
            assert!(holders.iter().all(|&count| count == 1 << layout.copy_mask().count_ones()));
        }
    }

    #[test]
    fn a_broadcast_operand_is_found_in_the_same_thread() {
        let (matrix, column) = (Shape::new(&[16, 64]), Shape::new(&[16]));
        let layout = Layout::deal(&matrix.all(), 2, 6, |_| 0);
        let seen = layout.through(&matrix.view_of(&column, &[Some(0), None]));
        let held = seen.clone().compact();
        for (register, thread) in (0..layout.register_count()).flat_map(|r| (0..64).map(move |t| (r, t))) {
            let row = position(&layout, register, thread) / 64;
            assert_eq!(position(&held, held.registers_of(&seen).apply(register), thread), row);
        }
    }
}
