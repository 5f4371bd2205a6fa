//! What it takes to time work on a stream, and to reset its memory in between.

use super::driver::Handle;
use super::{Gpu, Stream};
use ferrion_ir::Result;

const ATTEMPT: &str = "time a kernel";

/// A point in a stream's work.
pub struct Event<'a> {
    gpu: &'a Gpu,
    handle: Handle,
}

impl<'a> Event<'a> {
    pub fn record(gpu: &'a Gpu, stream: Stream) -> Result<Self> {
        gpu.within(|| {
            // SAFETY: the call writes one handle.
            let handle = gpu.driver.ask(ATTEMPT, |out| unsafe { (gpu.driver.create_event)(out, 0) })?;
            let event = Event { gpu, handle };
            // SAFETY: the event is alive.
            gpu.driver.check(unsafe { (gpu.driver.record_event)(handle, Handle(stream.0)) }, ATTEMPT)?;
            Ok(event)
        })
    }

    /// The stream must have passed both events.
    pub fn seconds_since(&self, start: &Event) -> Result<f64> {
        let driver = self.gpu.driver;
        // SAFETY: the events are alive, and the call writes one float.
        let ask = || driver.ask(ATTEMPT, |out| unsafe { (driver.elapsed)(out, start.handle, self.handle) });
        self.gpu.within(ask).map(|milliseconds: f32| f64::from(milliseconds) * 1e-3)
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        let driver = self.gpu.driver;
        // SAFETY: nothing uses the event afterwards. A failure leaves nothing to be done.
        let _ = self.gpu.within(|| driver.check(unsafe { (driver.destroy_event)(self.handle) }, ATTEMPT));
    }
}

impl Gpu {
    /// Waits for all that is queued on `stream`.
    pub fn wait(&self, stream: Stream) -> Result<()> {
        // SAFETY: the call takes only the stream.
        let wait = || unsafe { (self.driver.synchronize)(Handle(stream.0)) };
        self.within(|| self.driver.check(wait(), "run a kernel"))
    }

    /// # Safety
    /// `address` must start `bytes` of this GPU's memory that may be overwritten.
    pub unsafe fn zero(&self, address: u64, bytes: u64, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        let queue = || unsafe { (self.driver.set_bytes)(address, 0, bytes as usize, Handle(stream.0)) };
        self.within(|| self.driver.check(queue(), "clear a buffer"))
    }

    /// # Safety
    /// As for [`Gpu::zero`], and `from` must start as many other bytes.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: u64, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        let queue = || unsafe { (self.driver.copy_on_device)(to, from, bytes as usize, Handle(stream.0)) };
        self.within(|| self.driver.check(queue(), "copy a tensor"))
    }
}
