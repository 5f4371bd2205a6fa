//! Checks and times candidates, for both front ends.

use super::sample::Sample;
use super::{Queue, Tolerance};
use crate::cuda::{Event, Gpu};
use crate::{Device, TensorArgument};
use ferrion_ir::{Error, Result};
use ferrion_tune::Dice;
use std::ops::Range;
use std::time::{Duration, Instant};

/// Well over any L2 cache. Writing it also keeps the GPU busy while the host queues the next launch.
pub const FLUSH_BYTES: u64 = 1 << 28;
/// Less than a flush takes at the 4.8 TB/s of an H200.
const FLUSH_MICROSECONDS: u128 = 50;
const MOST_FLUSHES: u128 = 8;
const SHORTEST_CPU_SAMPLE: Duration = Duration::from_micros(50);

pub struct Bench {
    queue: Queue,
    tolerance: Tolerance,
    flush: Range<u64>,
    /// How long the host took to queue the latest run.
    queueing: Duration,
    dice: Dice,
    expected: Option<Vec<Sample>>,
}

impl Bench {
    /// # Safety
    /// On a GPU, `flush` must be memory that nothing else uses while the bench lives: [`FLUSH_BYTES`] if they
    /// can be had. With less the cache stays warm, which is better than no tuning.
    pub unsafe fn new(queue: Queue, tolerance: Tolerance, flush: Range<u64>, seed: u64) -> Bench {
        Bench { queue, tolerance, flush, queueing: Duration::ZERO, dice: Dice(seed), expected: None }
    }

    /// Waits for what has been run, and reports its faults.
    pub fn wait(&self) -> Result<()> {
        self.gpu()?.map_or(Ok(()), |gpu| gpu.wait(self.queue.stream))
    }

    /// How `results` differ, beyond rounding, from the first that were given here.
    ///
    /// # Safety
    /// They must be readable, after the queue's work. Those on a GPU must be contiguous.
    pub unsafe fn judge(&mut self, results: &[TensorArgument]) -> Result<Option<String>> {
        // SAFETY: the caller vouches for them.
        let mut found = results.iter().map(|tensor| unsafe { Sample::take(tensor, self.queue.stream) });
        let Some(expected) = &self.expected else {
            self.expected = Some(found.collect::<Result<_>>()?);
            return Ok(None);
        };
        if results.len() != expected.len() {
            return Ok(Some(format!("got {} results where {} were expected", results.len(), expected.len())));
        }
        let differ = |wanted| found.next()?.map(|got| got.difference(wanted, self.tolerance)).transpose();
        expected.iter().find_map(differ).transpose()
    }

    /// The seconds of each of `count` candidates, `rounds` times. `reset` readies one for its next run, and
    /// says whether it needed that.
    pub fn time<E: From<Error>>(
        &mut self,
        count: usize,
        rounds: usize,
        reset: impl Fn(usize) -> Result<bool, E>,
        run: impl Fn(usize) -> Result<(), E>,
    ) -> Result<Vec<Vec<f64>>, E> {
        let mut times = vec![Vec::new(); count];
        let (gpu, stream, mut marks) = (self.gpu()?, self.queue.stream, Vec::new());
        // A kernel that draws much power slows the next one down, so each round has another order.
        for index in (0..rounds).flat_map(|_| self.dice.order(count)) {
            let runs_once = reset(index)?;
            if let Some(gpu) = gpu {
                // The GPU must not wait for the host between the two events.
                let flushes = (1 + self.queueing.as_micros() / FLUSH_MICROSECONDS).min(MOST_FLUSHES);
                for _ in (0..flushes).filter(|_| !self.flush.is_empty()) {
                    // SAFETY: the caller of `new` vouches for the memory.
                    unsafe { gpu.zero(self.flush.start, self.flush.end - self.flush.start, stream) }?;
                }
                let (start, began) = (Event::record(gpu, stream)?, Instant::now());
                run(index)?;
                self.queueing = began.elapsed();
                marks.push((index, start, Event::record(gpu, stream)?));
            } else {
                let (start, mut runs) = (Instant::now(), 0.0);
                while runs == 0.0 || (!runs_once && start.elapsed() < SHORTEST_CPU_SAMPLE) {
                    run(index)?;
                    runs += 1.0;
                }
                times[index].push(start.elapsed().as_secs_f64() / runs);
            }
        }
        self.wait()?;
        for (index, start, end) in marks {
            times[index].push(end.seconds_since(&start)?);
        }
        Ok(times)
    }

    fn gpu(&self) -> Result<Option<&'static Gpu>> {
        match self.queue.device {
            Device::Cpu => Ok(None),
            Device::Cuda(ordinal) => Gpu::get(ordinal).map(Some),
        }
    }
}
