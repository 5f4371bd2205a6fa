//! Views of `cudarc`'s buffers.

use crate::arguments::Call;
use crate::{Element, View};
use cudarc::driver::sys::CUstreamCaptureStatus;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use ferrion_ir::{Error, ErrorKind, Result};
use ferrion_runtime::Device;
use smallvec::SmallVec;
use std::sync::Arc;

/// The stream that a view is used on. Dropping it tells cudarc that the uses have been queued.
pub struct Queue<'a> {
    stream: &'a Arc<CudaStream>,
    _uses: SyncOnDrop<'a>,
}

/// A call's stream, and the queues of the views that it was given by value.
#[derive(Default)]
pub struct Queues<'a> {
    pub stream: Option<&'a Arc<CudaStream>>,
    held: SmallVec<[Queue<'a>; 6]>,
}

impl<'a> Queues<'a> {
    #[inline]
    pub fn join(&mut self, queue: &Option<Queue<'a>>) -> Result<()> {
        match queue {
            Some(Queue { stream, .. })
                if self.stream.get_or_insert(stream).cu_stream() != stream.cu_stream() =>
            {
                Err(Error::new(ErrorKind::DeviceMismatch, "the views are not all on one stream"))
            }
            _ => Ok(()),
        }
    }

    pub fn hold(&mut self, queue: Option<Queue<'a>>) {
        self.held.extend(queue);
    }
}

impl<'a> View<'a> {
    /// As [`View::new`], for a GPU's buffer. Kernels that take the view are queued on `stream`.
    pub fn cuda<T: Element>(
        stream: &'a Arc<CudaStream>,
        data: &'a impl DevicePtr<T>,
        sizes: impl AsRef<[usize]>,
    ) -> Result<Self> {
        check_device(stream, data.stream())?;
        let (address, uses) = data.device_ptr(stream);
        Ok(View::dense::<T>(address, data.len(), sizes.as_ref(), false)?.on(stream, uses))
    }

    /// As [`View::cuda`], for a tensor that the kernel may write.
    pub fn cuda_mut<T: Element>(
        stream: &'a Arc<CudaStream>,
        data: &'a mut impl DevicePtrMut<T>,
        sizes: impl AsRef<[usize]>,
    ) -> Result<Self> {
        check_device(stream, data.stream())?;
        let length = data.len();
        let (address, uses) = data.device_ptr_mut(stream);
        Ok(View::dense::<T>(address, length, sizes.as_ref(), true)?.on(stream, uses))
    }

    fn on(mut self, stream: &'a Arc<CudaStream>, uses: SyncOnDrop<'a>) -> Self {
        self.tensor.device = Device::Cuda(stream.context().ordinal() as u32);
        self.queue = Some(Queue { stream, _uses: uses });
        self
    }
}

fn check_device(stream: &CudaStream, owner: &CudaStream) -> Result<()> {
    if stream.context().ordinal() != owner.context().ordinal() {
        return Err(Error::new(ErrorKind::DeviceMismatch, "the buffer and the stream are on different GPUs"));
    }
    Ok(())
}

impl Call<'_> {
    pub(crate) fn is_capturing(&self) -> bool {
        let idle = Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        self.queues.stream.is_some_and(|stream| stream.capture_status() != idle)
    }
}
