//! The reference meaning of a program: its steps in order, each launch in the kernels' interpreter.

use super::{Buffer, Program, View, Work};
use crate::{Error, ErrorKind, Host, Memory, Number, Result, SecondaryMap, Site};

/// What a new buffer holds: a NaN in every float format, so that a missing store shows.
const UNWRITTEN: u8 = 0xff;

/// Runs a program that verifies and has no opaque step. `buffers` holds the given ones, and gains the others.
pub fn interpret(
    program: &Program,
    values: &[Number],
    block_size: &dyn Fn(Site) -> Option<u64>,
    buffers: &mut SecondaryMap<Buffer, Vec<u8>>,
    host: &mut dyn Host,
) -> Result<()> {
    for (buffer, data) in program.buffers.iter().filter(|(_, data)| data.is_given) {
        if buffers[buffer].len() as i128 != data.bytes.evaluate(values)?.as_int() {
            return Err(Error::new(ErrorKind::InvalidApiUsage, format!("{buffer} has the wrong size")));
        }
    }
    for (work, step) in program.work_at(values)?.into_iter().zip(&program.steps) {
        match work {
            Work::Allocate { buffer, bytes } => buffers[buffer] = vec![UNWRITTEN; bytes as usize],
            Work::Fill { view, value } => fill(&mut buffers[view.buffer], &view, value),
            Work::Launch { kernel, tensors, scalars } => {
                let kernel = program.kernels[kernel].specialise(block_size)?;
                let scalars: Vec<_> = scalars.iter().map(|scalar| scalar.bits()).collect();
                let address = |view: &View<i64>| {
                    buffers[view.buffer].as_mut_ptr().expose_provenance() as u64 + view.bytes().start
                };
                let addresses: Vec<_> = tensors.iter().map(address).collect();
                let accesses =
                    kernel.walk(kernel.body).into_iter().filter_map(|it| kernel.insts[it].op.access());
                if accesses.into_iter().any(|access| access.base.is_some()) {
                    return Err(unsupported("follow addresses").at(&step.location));
                }
                // SAFETY: `work_at` has seen each tensor lie in its buffer, and no access has a base of its own.
                let memory = unsafe { Memory::from_addresses(&kernel.tensors, &addresses, &scalars) };
                crate::interpret(&kernel, &memory, &scalars, host)?;
            }
            Work::Opaque { name, .. } => return Err(unsupported(&format!("do {name}")).at(&step.location)),
        }
    }
    Ok(())
}

fn fill(buffer: &mut [u8], view: &View<i64>, value: Number) {
    let width = view.dtype.bytes() as usize;
    for element in 0..view.sizes.iter().product() {
        let (mut rest, mut offset) = (element, view.offset);
        for (size, stride) in view.sizes.iter().zip(&view.strides) {
            (rest, offset) = (rest / size, offset + rest % size * stride);
        }
        buffer[offset as usize * width..][..width].copy_from_slice(&value.bits().to_le_bytes()[..width]);
    }
}

fn unsupported(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the interpreter of programs cannot {what}"))
}
