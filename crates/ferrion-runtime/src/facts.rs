//! The facts that a signature states of a call's tensors. Both front ends derive them here, and
//! [`crate::Signature::admit`] checks them at each launch.

use crate::{Device, TensorArgument};
use std::ops::Range;

/// Of the widest access.
const VECTOR_BYTES: u32 = 16;

/// The divisors of a stride or a contiguous length that allow wider accesses, the strongest first. Of any other
/// size they would only make for more variants.
pub fn vector_multiples(element_bytes: u32) -> [u32; 2] {
    [VECTOR_BYTES, (VECTOR_BYTES / element_bytes).max(1)]
}

impl TensorArgument {
    /// What a signature states of its first element's address.
    #[inline]
    pub fn alignment(&self) -> u32 {
        let divides = |bytes: &u32| self.address.is_multiple_of((*bytes).into());
        // Weights that are mapped from a file can start at any byte, which a CPU accepts.
        let least = if self.device == Device::Cpu { 1 } else { self.dtype.bytes() };
        [VECTOR_BYTES, self.dtype.bytes()].into_iter().find(divides).unwrap_or(least)
    }

    /// Whether an element's offset passes `i32::MAX`.
    pub fn is_wide(&self) -> bool {
        let bytes = self.bytes();
        (bytes.end - bytes.start) / u64::from(self.dtype.bytes()) > 1 << 31
    }

    pub fn needs_wide_indices(&self) -> bool {
        self.is_wide() || self.sizes.iter().any(|&size| size > i32::MAX.into())
    }
}

/// A set for each span of addresses, named by its first member. Spans that overlap, also through others, share one.
pub fn alias_sets(spans: &[Range<u64>]) -> Vec<u32> {
    let mut order: Vec<usize> = (0..spans.len()).filter(|&at| !spans[at].is_empty()).collect();
    order.sort_by_key(|&at| spans[at].start);
    let mut runs: Vec<Vec<usize>> = Vec::new();
    let mut end = 0;
    for at in order {
        match runs.last_mut() {
            Some(run) if spans[at].start < end => run.push(at),
            _ => runs.push(vec![at]),
        }
        end = end.max(spans[at].end);
    }
    let mut sets: Vec<u32> = (0..spans.len() as u32).collect();
    for run in runs {
        let first = run.iter().copied().min().unwrap_or(0);
        run.into_iter().for_each(|at| sets[at] = first as u32);
    }
    sets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_that_overlap_through_another_share_a_set() {
        assert_eq!(alias_sets(&[20..30, 0..10, 5..21, 30..40, 7..7]), [0, 0, 0, 3, 4]);
    }
}
