//! Runs jobs on threads that nobody has to wait for, since a compiler cannot be stopped half-way.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub type Job<T> = Box<dyn FnOnce() -> T + Send>;

type Queue<T> = Mutex<VecDeque<(usize, Job<T>)>>;

const STACK_BYTES: usize = 32 << 20;
pub(crate) const POLL: Duration = Duration::from_millis(40);

static WORKERS: AtomicUsize = AtomicUsize::new(0);

/// Counts a worker for as long as it lives.
struct Alive;

impl Alive {
    fn new() -> Alive {
        WORKERS.fetch_add(1, Ordering::SeqCst);
        Alive
    }
}

impl Drop for Alive {
    fn drop(&mut self) {
        WORKERS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Waits, for at most `patience`, for compilers that a search left running.
pub fn wait_for_workers(patience: Duration) {
    let start = Instant::now();
    while WORKERS.load(Ordering::SeqCst) > 0 && start.elapsed() < patience {
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub(crate) enum Arrival<T> {
    Done(usize, T),
    NotYet,
    Finished,
}

/// Jobs start in order. Dropping the pool cancels those that have not started.
pub(crate) struct Pool<T> {
    queue: Arc<Queue<T>>,
    results: Receiver<(usize, T)>,
}

impl<T: Send + 'static> Pool<T> {
    pub fn start(jobs: Vec<(usize, Job<T>)>, threads: usize) -> Pool<T> {
        let threads = threads.clamp(1, jobs.len().max(1));
        let queue = Arc::new(Mutex::new(VecDeque::from(jobs)));
        let (sender, results) = channel();
        let spawn = |_: &usize| {
            let (queue, sender, alive) = (queue.clone(), sender.clone(), Alive::new());
            let thread = std::thread::Builder::new().name("ferrion-compile".into()).stack_size(STACK_BYTES);
            let started = thread.spawn(move || {
                work(&queue, sender);
                drop(alive);
            });
            started.is_ok()
        };
        if (0..threads).filter(spawn).count() == 0 {
            work(&queue, sender);
        }
        Pool { queue, results }
    }

    pub fn next(&self) -> Arrival<T> {
        match self.results.recv_timeout(POLL) {
            Ok((index, result)) => Arrival::Done(index, result),
            Err(RecvTimeoutError::Timeout) => Arrival::NotYet,
            Err(RecvTimeoutError::Disconnected) => Arrival::Finished,
        }
    }
}

impl<T> Pool<T> {
    pub fn cancel(&self) {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn work<T>(queue: &Queue<T>, results: Sender<(usize, T)>) {
    let take = || queue.lock().unwrap_or_else(PoisonError::into_inner).pop_front();
    while let Some((index, job)) = take() {
        let _ = results.send((index, job()));
    }
}

/// Runs `jobs`, which must not panic, and gives their results in order. An error from `poll` stops the wait.
pub fn run_all<T: Send + 'static, E>(
    jobs: Vec<Job<T>>,
    threads: usize,
    mut poll: impl FnMut() -> Result<(), E>,
) -> Result<Vec<T>, E> {
    let pool = Pool::start(jobs.into_iter().enumerate().collect(), threads);
    let mut results = Vec::new();
    loop {
        match pool.next() {
            Arrival::Done(index, result) => results.push((index, result)),
            Arrival::NotYet => poll()?,
            Arrival::Finished => break,
        }
    }
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}
