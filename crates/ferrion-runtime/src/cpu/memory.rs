//! Each thread's scratch memory, and advice to the operating system about fresh outputs.

use ferrion_ir::TensorParam;
use memmap2::MmapMut;
use std::cell::Cell;

const HUGE_PAGE: usize = 2 << 20;

/// From this size on scratch lies in huge pages, which map evenly on the sets of the L2 cache.
const LARGE_SCRATCH: usize = 128 << 10;

/// A thread keeps no more than this between launches.
const KEPT_SCRATCH: usize = 64 << 20;

struct Scratch {
    map: MmapMut,
    start: usize,
}

impl Scratch {
    fn new(bytes: usize) -> Option<Scratch> {
        if bytes < LARGE_SCRATCH {
            return Some(Scratch { map: MmapMut::map_anon(LARGE_SCRATCH).ok()?, start: 0 });
        }
        let bytes = bytes.next_multiple_of(HUGE_PAGE);
        let map = MmapMut::map_anon(bytes + HUGE_PAGE).ok()?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        advise_huge_pages(map.as_ptr() as usize + start, bytes);
        Some(Scratch { map, start })
    }

    fn len(&self) -> usize {
        self.map.len() - self.start
    }
}

/// Calls `work` with `bytes` of this thread's own memory, unless there is not that much to be had.
pub(super) fn with_scratch(bytes: usize, work: impl FnOnce(*mut u8)) {
    thread_local!(static KEPT: Cell<Option<Scratch>> = const { Cell::new(None) });
    let kept = KEPT.take().filter(|scratch| scratch.len() >= bytes);
    let Some(mut scratch) = kept.or_else(|| Scratch::new(bytes)) else { return };
    work(scratch.map[scratch.start..].as_mut_ptr());
    KEPT.set(Some(scratch).filter(|scratch| scratch.len() <= KEPT_SCRATCH));
}

/// Asks for huge pages under a large, dense output that has not been touched. Filling one in pages of
/// 4 KiB spends more time on faults than on the kernel.
pub(super) fn prepare_output(address: u64, facts: &TensorParam, scalars: &[u64]) {
    let (mut elements, mut span) = (1i64, 1i64);
    for (size, stride) in facts.sizes.iter().zip(&facts.strides) {
        let size = size.at_launch(scalars);
        elements = elements.saturating_mul(size);
        span = span.saturating_add((size - 1).saturating_mul(stride.at_launch(scalars)));
    }
    let bytes = (elements as usize).saturating_mul(facts.dtype.bytes() as usize);
    if elements == span && bytes >= 2 * HUGE_PAGE {
        let start = (address as usize).next_multiple_of(HUGE_PAGE);
        let end = (address as usize + bytes) / HUGE_PAGE * HUGE_PAGE;
        advise_huge_pages(start, end - start);
    }
}

#[cfg(target_os = "linux")]
fn advise_huge_pages(start: usize, bytes: usize) {
    let mut resident = 0u8;
    // SAFETY: neither call reads or changes the memory, and `mincore` writes one byte for one page. If
    // either fails, pages stay small.
    unsafe {
        if libc::mincore((start + bytes - HUGE_PAGE) as *mut _, 1, &mut resident) == 0 && resident & 1 == 0 {
            libc::madvise(start as *mut _, bytes, libc::MADV_HUGEPAGE);
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn advise_huge_pages(_start: usize, _bytes: usize) {}
