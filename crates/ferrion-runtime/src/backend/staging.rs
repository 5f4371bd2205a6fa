//! Lets the interpreter and the simulator run on GPU tensors, by copying them to the host and back.

use crate::arguments::written_tensors;
use crate::cuda::Gpu;
use crate::{Device, Launch};
use ferrion_ir::{Error, ErrorKind, Kernel, Memory, Result};
use std::ops::Range;

/// Copies keep their address modulo this, and so their alignment.
const ALIGNMENT: u64 = 256;

/// Runs `run` on the launch's tensors, or on copies of them if they are on a GPU.
///
/// # Safety
/// As for [`super::Code::launch`].
pub unsafe fn on_host(
    kernel: &Kernel,
    launch: &Launch,
    run: impl FnOnce(&Memory) -> Result<()>,
) -> Result<()> {
    let run = |addresses: &[u64]| {
        // SAFETY: these are the caller's tensors, or copies that are laid out alike.
        run(&unsafe { Memory::from_addresses(&kernel.tensors, addresses, launch.scalars) })
    };
    match launch.device {
        Device::Cpu => run(launch.tensors),
        // SAFETY: the caller vouches for the tensors.
        Device::Cuda(ordinal) => unsafe { on_copies(Gpu::get(ordinal)?, kernel, launch, run) },
    }
}

/// Calls `run` with the addresses of copies of the tensors, which overlap as the tensors do.
///
/// # Safety
/// The launch's tensors must be in the memory of `gpu`.
unsafe fn on_copies(
    gpu: &Gpu,
    kernel: &Kernel,
    launch: &Launch,
    run: impl FnOnce(&[u64]) -> Result<()>,
) -> Result<()> {
    let accesses = kernel.walk(kernel.body).into_iter().filter_map(|inst| kernel.insts[inst].op.access());
    if accesses.into_iter().any(|access| access.base.is_some()) {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "the interpreter cannot follow addresses in GPU memory",
        )
        .remedy("Pass CPU tensors, or unset FERRION_INTERPRET and FERRION_SIMULATE."));
    }
    let spans: Vec<Range<u64>> = (kernel.tensors.values().zip(launch.tensors))
        .map(|(tensor, &address)| address..address + tensor.span_bytes(launch.scalars))
        .collect();
    let written = written_tensors(kernel);
    let mut addresses = vec![0; spans.len()];
    let mut copies = Vec::new();
    for group in merge(&spans) {
        let length = (group.end - group.start) as usize;
        let mut copy = vec![0u8; length + ALIGNMENT as usize];
        let skip = (group.start.wrapping_sub(copy.as_ptr() as u64) % ALIGNMENT) as usize;
        // SAFETY: a group is covered by tensors.
        unsafe { gpu.download(group.start, &mut copy[skip..skip + length], launch.stream)? };
        for (address, span) in
            addresses.iter_mut().zip(&spans).filter(|(_, span)| group.contains(&span.start))
        {
            *address = copy.as_mut_ptr() as u64 + skip as u64 + (span.start - group.start);
        }
        let is_written = written.iter().any(|&tensor| group.contains(&spans[tensor].start));
        copies.push((group.start, copy, skip..skip + length, is_written));
    }
    run(&addresses)?;
    for (start, copy, part, _) in copies.into_iter().filter(|copy| copy.3) {
        // SAFETY: the same bytes were read above.
        unsafe { gpu.upload(start, &copy[part], launch.stream)? };
    }
    Ok(())
}

/// The union of `spans`, with those that overlap joined. Those that merely touch may be two allocations.
fn merge(spans: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut spans: Vec<_> = spans.iter().filter(|span| !span.is_empty()).cloned().collect();
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, group| {
        let overlaps = next.start < group.end;
        group.end = if overlaps { group.end.max(next.end) } else { group.end };
        overlaps
    });
    spans
}

#[cfg(test)]
mod tests {
    #[test]
    fn overlapping_spans_are_copied_as_one() {
        assert_eq!(super::merge(&[40..50, 0..30, 7..7, 10..20, 25..40]), [0..40, 40..50]);
    }
}
