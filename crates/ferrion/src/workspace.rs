//! The memory that a call lends to a root loop's plan.

use crate::arguments::Call;
use ferrion_ir::{Error, ErrorKind, Result};
use std::any::Any;

/// On a GPU it is allocated and freed in the order of the call's stream, so other streams and graphs get their own.
#[derive(Default)]
pub struct Lent {
    pub address: u64,
    _owner: Option<Box<dyn Any>>,
}

impl Lent {
    #[inline]
    pub fn new(call: &Call, bytes: u64) -> Result<Lent> {
        if bytes == 0 {
            return Ok(Lent::default());
        }
        Lent::allocate(call, bytes as usize).map_err(|error| {
            Error::new(ErrorKind::DeviceError, format!("a workspace of {bytes} bytes cannot be had: {error}"))
        })
    }

    #[cfg_attr(not(feature = "cudarc"), expect(unused_variables))]
    fn allocate(call: &Call, bytes: usize) -> Result<Lent, Box<dyn std::error::Error>> {
        #[cfg(feature = "cudarc")]
        if let Some(stream) = call.queues.stream {
            // SAFETY: a plan writes its workspace before it reads it.
            let buffer = unsafe { stream.alloc::<u8>(bytes) }?;
            let address = cudarc::driver::DevicePtr::device_ptr(&buffer, stream).0;
            return Ok(Lent { address, _owner: Some(Box::new(buffer)) });
        }
        let mut buffer = Vec::<u128>::new();
        buffer.try_reserve_exact(bytes.div_ceil(size_of::<u128>()))?;
        Ok(Lent { address: buffer.as_mut_ptr() as u64, _owner: Some(Box::new(buffer)) })
    }
}
