//! Runs one function on several threads.
//!
//! PyTorch's OpenMP threads spin for a while after each operator, so a second pool would fight them for
//! the cores. Where the process has an OpenMP runtime, kernels run on its threads. Elsewhere, and after a
//! fork, which that runtime does not survive, each launching thread keeps workers of its own.

use std::cell::RefCell;
use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

type Work<'a> = &'a (dyn Fn() + Sync);

/// libgomp's entry for `#pragma omp parallel`. LLVM's and Intel's runtimes have it too.
type GompParallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

const OPENMP_LIBRARIES: [&str; 4] = ["libgomp.so.1", "libiomp5.so", "libomp.so", "libomp.so.5"];

/// How long a worker polls before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

/// Calls `work` on at least one and at most `threads` threads, and waits for them all. `team_size` is how
/// many threads the process's other parallel work uses.
pub(super) fn run(threads: usize, team_size: usize, work: Work) {
    thread_local!(static TEAM: RefCell<Option<Team>> = const { RefCell::new(None) });
    if threads <= 1 {
        return work();
    }
    TEAM.with_borrow_mut(|team| {
        let process = std::process::id();
        // A team from before a fork has lost its threads, perhaps in the middle of using their channels.
        std::mem::forget(team.take_if(|team| team.process != process));
        team.get_or_insert_with(|| Team { process, openmp: find_openmp(), workers: Vec::new() })
            .run(threads, team_size, work);
    });
}

struct Team {
    process: u32,
    openmp: Option<GompParallel>,
    workers: Vec<Worker>,
}

impl Team {
    fn run(&mut self, threads: usize, team_size: usize, work: Work) {
        extern "C" fn call(work: *mut c_void) {
            // SAFETY: this is the pointer passed below, and `parallel` returns only after every call has.
            unsafe { (*work.cast::<Work>())() }
        }
        if let Some(parallel) = self.openmp {
            // libgomp ends the threads that a smaller team leaves out, so all are called and some do nothing.
            let arrived = AtomicUsize::new(0);
            let mut work: Work = &|| {
                if arrived.fetch_add(1, Ordering::Relaxed) < threads {
                    work()
                }
            };
            // SAFETY: the function has this type in every OpenMP runtime that exports it.
            return unsafe { parallel(call, (&raw mut work).cast(), team_size as c_uint, 0) };
        }
        let lacking = (threads - 1).saturating_sub(self.workers.len());
        self.workers.extend((0..lacking).map_while(|_| Worker::spawn()));
        // SAFETY: dropping `Busy` waits until the worker has finished with the reference.
        let shared = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        let started = self.workers.iter().take(threads - 1).filter(|worker| worker.jobs.send(shared).is_ok());
        let _busy: Vec<Busy> = started.map(Busy).collect();
        work();
    }
}

struct Worker {
    jobs: Sender<Work<'static>>,
    done: Receiver<()>,
}

impl Worker {
    fn spawn() -> Option<Worker> {
        let (jobs, inbox) = channel::<Work>();
        let (outbox, done) = channel();
        let serve = move || {
            while let Some(work) = receive(&inbox) {
                work();
                outbox.send(()).ok();
            }
        };
        std::thread::Builder::new().name("ferrion-cpu".into()).spawn(serve).ok()?;
        Some(Worker { jobs, done })
    }
}

struct Busy<'a>(&'a Worker);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        receive(&self.0.done);
    }
}

fn receive<T>(channel: &Receiver<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match channel.try_recv() {
            Err(TryRecvError::Empty) if start.elapsed() < SPIN => std::hint::spin_loop(),
            Err(TryRecvError::Empty) => return channel.recv().ok(),
            outcome => return outcome.ok(),
        }
    }
}

fn find_openmp() -> Option<GompParallel> {
    use libloading::os::unix::{Library, RTLD_LAZY};
    if may_be_forked() {
        return None;
    }
    // SAFETY: `RTLD_NOLOAD` opens only what is loaded already, so no initialiser runs.
    let loaded = |name| unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    let library = OPENMP_LIBRARIES.into_iter().find_map(loaded).unwrap_or_else(Library::this);
    // SAFETY: the symbol has this type, and the library is never closed.
    let parallel = *unsafe { library.get::<GompParallel>(b"GOMP_parallel") }.ok()?;
    library.into_raw();
    Some(parallel)
}

/// Whether this process has been forked and has not executed a program since. Linux keeps that as
/// `PF_FORKNOEXEC` in the ninth field of `stat`, so it is known even if Ferrion was loaded afterwards.
fn may_be_forked() -> bool {
    const PF_FORKNOEXEC: u64 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let flags =
        stat.rsplit_once(')').and_then(|(_, rest)| rest.split_whitespace().nth(6)?.parse::<u64>().ok());
    flags.is_none_or(|flags| flags & PF_FORKNOEXEC != 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;

    #[test]
    fn each_launching_thread_gets_a_team_that_runs_at_once() {
        let launch = || {
            for threads in [1, 3, 2, 4] {
                let (barrier, calls) = (Barrier::new(threads), AtomicUsize::new(0));
                run(threads, 4, &|| {
                    barrier.wait();
                    calls.fetch_add(1, Ordering::Relaxed);
                });
                assert_eq!(calls.into_inner(), threads);
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(launch);
            scope.spawn(launch);
        });
    }
}
