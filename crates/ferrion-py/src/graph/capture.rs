//! CUDA graphs for runs of launches.
//!
//! A graph holds its launches' addresses. No buffer is set aside for it: a call allocates as usual, and
//! PyTorch's allocator soon gives the same addresses at every call. A run whose addresses have been seen
//! before is captured, and any other is launched as it is. So results are never overwritten, and inputs never
//! copied.

use ferrion_ir::Result;
use ferrion_runtime::cuda::{Gpu, Graph, Stream};
use std::sync::{Mutex, PoisonError};

/// How many sets of addresses a run remembers.
const REMEMBERED: usize = 16;

/// The latest sets of arguments of one run, the newest first, each with its graph if it has come twice.
#[derive(Default)]
pub struct Captures(Mutex<Vec<(Vec<u64>, Option<Graph>)>>);

impl Captures {
    /// Queues on `stream` what `launch` queues on the stream that it is given. `words` decide all of that.
    pub fn launch(
        &self,
        gpu: &'static Gpu,
        stream: Stream,
        words: &[u64],
        mut launch: impl FnMut(Stream) -> Result<()>,
    ) -> Result<()> {
        let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(at) = seen.iter().position(|(known, _)| known == words) else {
            seen.truncate(REMEMBERED - 1);
            seen.insert(0, (words.to_vec(), None));
            return launch(stream);
        };
        seen[..=at].rotate_right(1);
        let graph = match seen[0].1.take() {
            Some(graph) => graph,
            None => Graph::capture(gpu, launch)?,
        };
        // SAFETY: the words are the launches' arguments, for which the caller vouches now as it did then.
        unsafe { seen[0].1.insert(graph).launch(stream) }
    }
}
