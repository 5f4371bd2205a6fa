//! A GPU and its primary context.

use super::driver::{self, Driver, Handle};
use crate::environment::variable;
use ferrion_codegen::gpu::Target;
use ferrion_ir::{Error, ErrorKind, Result};
use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

const MAX_DEVICES: usize = 128;

/// A `CUstream`. The default is the device's legacy default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub usize);

pub struct Gpu {
    pub ordinal: u32,
    pub name: String,
    pub target: Target,
    pub(super) driver: &'static Driver,
    context: Handle,
}

impl Gpu {
    pub fn count() -> Result<u32> {
        let driver = Driver::get()?;
        // SAFETY: the call writes one int.
        Ok(driver.ask("count the GPUs", |count| unsafe { (driver.device_count)(count) })? as u32)
    }

    /// The newest CUDA version that the driver supports, as major and minor.
    pub fn driver_version() -> Result<(u32, u32)> {
        Driver::cuda_version()
    }

    pub fn get(ordinal: u32) -> Result<&'static Gpu> {
        static GPUS: [OnceLock<Gpu>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
        let slot = GPUS.get(ordinal as usize).ok_or_else(|| {
            Error::new(ErrorKind::LimitExceeded, format!("only {MAX_DEVICES} GPUs can be used in a process"))
        })?;
        match slot.get() {
            Some(gpu) => Ok(gpu),
            None => Gpu::open(ordinal).map(|gpu| slot.get_or_init(|| gpu)),
        }
    }

    fn open(ordinal: u32) -> Result<Gpu> {
        let driver = Driver::get()?;
        let attempt = &format!("open GPU {ordinal}");
        // SAFETY: the call writes one device number.
        let device = driver.ask(attempt, |out| unsafe { (driver.device)(out, ordinal as c_int) })?;
        let attribute = |which| -> Result<u32> {
            // SAFETY: the call writes one int.
            Ok(driver.ask(attempt, |out| unsafe { (driver.device_attribute)(out, which, device) })? as u32)
        };
        let mut name = [0u8; 256];
        // SAFETY: the call writes at most the 255 bytes that it is told of.
        driver.check(unsafe { (driver.device_name)(name.as_mut_ptr().cast(), 255, device) }, attempt)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let capability = 10 * attribute(driver::DEVICE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(driver::DEVICE_COMPUTE_CAPABILITY_MINOR)?;
        let mut target = Target::new(
            capability,
            attribute(driver::DEVICE_MULTIPROCESSOR_COUNT)?,
            attribute(driver::DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        );
        // Kilohertz, with two transfers a cycle; and bits.
        let [clock, width] = [
            attribute(driver::DEVICE_MEMORY_CLOCK_RATE)?,
            attribute(driver::DEVICE_GLOBAL_MEMORY_BUS_WIDTH)?,
        ];
        target.memory_gigabytes_per_second = Some(clock / 1000 * width / 4000).filter(|&rate| rate > 0);
        let oldest = Target::ALL[0];
        if capability < oldest.capability {
            let cause =
                format!("the {name} is {}, and Ferrion needs {} or later", target.name(), oldest.name());
            return Err(Error::new(ErrorKind::Unsupported, cause).remedy("Use a newer GPU, or CPU tensors."));
        }
        if let Some(other) = variable("LOWER_AS") {
            target = target.lowered_as(Target::named(&other)?)?;
        }
        // SAFETY: the call writes one handle. The context is retained for the life of the process.
        let context = driver.ask(attempt, |out| unsafe { (driver.retain_primary_context)(out, device) })?;
        Ok(Gpu { ordinal, name, target, driver, context })
    }

    /// Runs `work` in this GPU's context, and leaves the thread in the context that it had.
    #[inline]
    pub(super) fn within<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (driver, attempt) = (self.driver, "enter the GPU's context");
        // SAFETY: the call writes one handle.
        if driver.ask(attempt, |out| unsafe { (driver.current_context)(out) })? == self.context {
            return work();
        }
        // SAFETY: the context is retained.
        driver.check(unsafe { (driver.push_context)(self.context) }, attempt)?;
        let result = work();
        // SAFETY: this pops the context pushed above, and writes one handle.
        let popped = driver.ask(attempt, |out| unsafe { (driver.pop_context)(out) });
        result.and_then(|value| popped.map(|_| value))
    }

    /// As [`Gpu::within`], for calls that would otherwise invalidate a graph capture in progress.
    pub(super) fn beside_capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.within(|| {
            let mut mode = driver::CAPTURE_MODE_RELAXED;
            let mut exchange = || {
                // SAFETY: the call swaps the thread's mode with one valid mode.
                let status = unsafe { (self.driver.exchange_capture_mode)(&raw mut mode) };
                self.driver.check(status, "set the capture mode")
            };
            exchange()?;
            let result = work();
            exchange().and(result)
        })
    }

    /// Copies device memory to `host`, after all that is queued on `stream`.
    ///
    /// # Safety
    /// `address` must start `host.len()` bytes of this GPU's memory.
    pub unsafe fn download(&self, address: u64, host: &mut [u8], stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the source, and `finish` outlasts the copy.
        self.finish(stream, |stream| unsafe {
            (self.driver.copy_to_host)(host.as_mut_ptr().cast(), address, host.len(), stream)
        })
    }

    /// # Safety
    /// As for [`Gpu::download`].
    pub unsafe fn upload(&self, address: u64, host: &[u8], stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the destination, and `finish` outlasts the copy.
        self.finish(stream, |stream| unsafe {
            (self.driver.copy_to_device)(address, host.as_ptr().cast(), host.len(), stream)
        })
    }

    fn finish(&self, stream: Stream, copy: impl FnOnce(Handle) -> driver::Status) -> Result<()> {
        self.within(|| {
            self.driver.check(copy(Handle(stream.0)), "copy a tensor")?;
            // SAFETY: the stream has just taken the copy.
            self.driver.check(unsafe { (self.driver.synchronize)(Handle(stream.0)) }, "copy a tensor")
        })
    }
}
