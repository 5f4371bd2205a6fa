//! CUDA graphs: launches that are recorded once, and then queued by one call.

use super::driver::{CAPTURE_MODE_RELAXED, Handle};
use super::{Gpu, Stream};
use ferrion_ir::Result;

const ATTEMPT: &str = "capture a CUDA graph";
/// `CU_STREAM_NON_BLOCKING`: the stream does not wait for the default one, which a capture forbids.
const NON_BLOCKING: u32 = 1;

pub struct Graph {
    gpu: &'static Gpu,
    instance: Handle,
}

impl Graph {
    pub fn is_capturing(gpu: &Gpu, stream: Stream) -> Result<bool> {
        // SAFETY: the call writes one int.
        let ask =
            || gpu.driver.ask(ATTEMPT, |out| unsafe { (gpu.driver.is_capturing)(Handle(stream.0), out) });
        Ok(stream.0 != 0 && gpu.within(ask)? != 0)
    }

    /// Records what `launch` queues on the stream that it is given. None of that runs yet.
    pub fn capture(gpu: &'static Gpu, launch: impl FnOnce(Stream) -> Result<()>) -> Result<Graph> {
        let driver = gpu.driver;
        // SAFETY: each call takes handles that are alive, and writes at most one. The stream and the graph
        // are destroyed after their last use, and the instance needs neither.
        gpu.within(|| unsafe {
            let stream = driver.ask(ATTEMPT, |out| (driver.create_stream)(out, NON_BLOCKING))?;
            let began = driver.check((driver.begin_capture)(stream, CAPTURE_MODE_RELAXED), ATTEMPT);
            let launched = began.and_then(|()| launch(Stream(stream.0)));
            let recorded = driver.ask(ATTEMPT, |out| (driver.end_capture)(stream, out));
            driver.check((driver.destroy_stream)(stream), ATTEMPT)?;
            let recorded = launched.and(recorded)?;
            let instance = driver.ask(ATTEMPT, |out| (driver.instantiate_graph)(out, recorded, 0));
            driver.check((driver.destroy_graph)(recorded), ATTEMPT)?;
            Ok(Graph { gpu, instance: instance? })
        })
    }

    /// # Safety
    /// The recorded launches must be safe to make again, and their code must still be loaded.
    pub unsafe fn launch(&self, stream: Stream) -> Result<()> {
        let driver = self.gpu.driver;
        // SAFETY: the instance is alive, and the caller vouches for its launches.
        let launch = || unsafe { (driver.launch_graph)(self.instance, Handle(stream.0)) };
        self.gpu.within(|| driver.check(launch(), "launch a CUDA graph"))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let driver = self.gpu.driver;
        // SAFETY: nothing launches it again, and the driver frees it only after its last run.
        let destroy = || driver.check(unsafe { (driver.destroy_instance)(self.instance) }, ATTEMPT);
        // It fails only when the context has gone.
        let _ = self.gpu.beside_capture(destroy);
    }
}
