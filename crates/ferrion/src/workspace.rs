//! The memory that a call lends to its launches, and the copies that fill it.

use crate::arguments::Call;
use ferrion_ir::{Error, ErrorKind, Result};
use ferrion_runtime::cuda::Gpu;
use ferrion_runtime::{Device, TensorArgument};
use std::any::Any;

/// A copy keeps its tensor's address modulo this, and so its alignment.
const ALIGNMENT: u64 = 256;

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

    /// Memory that outlives the call.
    pub fn borrowed(address: u64) -> Lent {
        Lent { address, _owner: None }
    }

    /// Room for a copy of `tensor`, with its strides.
    pub fn like(call: &Call, tensor: &TensorArgument) -> Result<Lent> {
        let lent = Lent::new(call, span(tensor) + ALIGNMENT)?;
        Ok(Lent { address: lent.address + tensor.address.wrapping_sub(lent.address) % ALIGNMENT, ..lent })
    }

    #[cfg_attr(not(feature = "cudarc"), expect(unused_variables))]
    fn allocate(call: &Call, bytes: usize) -> Result<Lent, Box<dyn std::error::Error>> {
        #[cfg(feature = "cudarc")]
        if let Some(stream) = call.queues.stream {
            // SAFETY: launches write it before they read it.
            let buffer = unsafe { stream.alloc::<u8>(bytes) }?;
            let address = cudarc::driver::DevicePtr::device_ptr(&buffer, stream).0;
            return Ok(Lent { address, _owner: Some(Box::new(buffer)) });
        }
        let mut buffer = Vec::<u128>::new();
        buffer.try_reserve_exact(bytes.div_ceil(size_of::<u128>()))?;
        Ok(Lent { address: buffer.as_mut_ptr() as u64, _owner: Some(Box::new(buffer)) })
    }
}

impl Call<'_> {
    /// # Safety
    /// The bytes must be on the call's device, and the call must be free to write them.
    pub(crate) unsafe fn zero(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            match self.device() {
                _ if bytes == 0 => {}
                Device::Cpu => (address as *mut u8).write_bytes(0, bytes as usize),
                Device::Cuda(ordinal) => Gpu::get(ordinal)?.zero(address, bytes, self.stream())?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Call::zero`], and the call must be free to read as many bytes at `from`.
    pub(crate) unsafe fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            match self.device() {
                _ if bytes == 0 => {}
                Device::Cpu => (to as *mut u8).copy_from(from as *const u8, bytes as usize),
                Device::Cuda(ordinal) => Gpu::get(ordinal)?.copy(to, from, bytes, self.stream())?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// `tensor` must be one of the call's, and `to` come from [`Lent::like`].
    pub(crate) unsafe fn copy_elements(&self, to: u64, tensor: &TensorArgument) -> Result<()> {
        // On the CPU, the gaps between a tensor's runs may belong to another borrow.
        let (offsets, length) =
            if tensor.device == Device::Cpu { runs(tensor) } else { (vec![0], span(tensor)) };
        // SAFETY: the call has borrowed the tensor, and its copy is laid out alike.
        offsets
            .into_iter()
            .try_for_each(|offset| unsafe { self.copy(to + offset, tensor.address + offset, length) })
    }
}

/// The bytes from a tensor's first element to the end of its last.
pub fn span(tensor: &TensorArgument) -> u64 {
    tensor.bytes().end - tensor.address
}

/// A tensor's memory as runs of equal length: their offsets and that length, in bytes.
fn runs(tensor: &TensorArgument) -> (Vec<u64>, u64) {
    let mut dims: Vec<_> =
        tensor.strides.iter().zip(&tensor.sizes).map(|(&a, &b)| (a as u64, b as u64)).collect();
    dims.sort_unstable();
    let element = u64::from(tensor.dtype.bytes());
    let (mut starts, mut length) = (vec![0], 1);
    for (stride, size) in dims {
        if stride == length {
            length *= size;
        } else {
            starts = (0..size)
                .flat_map(|at| starts.iter().map(move |start| start + at * stride * element))
                .collect();
        }
    }
    (starts, length * element)
}
