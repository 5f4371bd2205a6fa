//! Runs one function on several threads.
//!
//! PyTorch's OpenMP threads spin for a while after each operator, so a second pool would fight them for
//! the cores. Where the process has an OpenMP runtime, kernels run on its threads. Elsewhere, and after a
//! fork, which that runtime does not survive, each launching thread keeps workers of its own.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

type Work<'a> = &'a (dyn Fn() + Sync);

/// libgomp's entry for `#pragma omp parallel`. LLVM's and Intel's runtimes have it too.
type GompParallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

const OPENMP_LIBRARIES: [&str; 4] = ["libgomp.so.1", "libiomp5.so", "libomp.so", "libomp.so.5"];

/// How long a worker polls before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

/// Calls `own` on this thread and `work` on at most `threads - 1` others, and waits for them all. `team_size` is
/// how many threads the process's other parallel work uses.
pub(super) fn run(threads: usize, team_size: usize, own: &mut dyn FnMut(), work: Work) {
    thread_local!(static TEAM: Cell<Option<Team>> = const { Cell::new(None) });
    if threads <= 1 {
        return own();
    }
    // It is taken out, since `own` may run a signal's handler that launches too.
    let (mut team, process) = (TEAM.take(), std::process::id());
    // A team from before a fork has lost its threads, perhaps in the middle of using their channels.
    std::mem::forget(team.take_if(|team| team.process != process));
    let mut team = team.unwrap_or_else(|| Team { process, openmp: find_openmp(), workers: Vec::new() });
    match team.openmp {
        Some(parallel) => run_with_openmp(parallel, threads, team_size, own, work),
        None => team.run(threads, own, work),
    }
    TEAM.set(Some(team));
}

fn run_with_openmp(
    parallel: GompParallel,
    threads: usize,
    team_size: usize,
    own: &mut dyn FnMut(),
    work: Work,
) {
    struct Job<'a> {
        caller: ThreadId,
        own: *mut (dyn FnMut() + 'a),
        work: Work<'a>,
        /// libgomp ends the threads that a smaller team leaves out, so all are called and some do nothing.
        vacancies: AtomicIsize,
    }
    extern "C" fn call(job: *mut c_void) {
        // SAFETY: this is the pointer passed below, and `parallel` returns only after every call has.
        let job = unsafe { &*job.cast::<Job>() };
        if std::thread::current().id() == job.caller {
            // SAFETY: only the thread that lent it gets here, once.
            unsafe { (*job.own)() }
        } else if job.vacancies.fetch_sub(1, Ordering::Relaxed) > 0 {
            (job.work)()
        }
    }
    let vacancies = AtomicIsize::new(threads as isize - 1);
    let mut job = Job { caller: std::thread::current().id(), own, work, vacancies };
    // SAFETY: the function has this type in every OpenMP runtime that exports it, and the caller joins the team.
    unsafe { parallel(call, (&raw mut job).cast(), team_size as c_uint, 0) }
}

struct Team {
    process: u32,
    openmp: Option<GompParallel>,
    workers: Vec<Worker>,
}

impl Team {
    fn run(&mut self, threads: usize, own: &mut dyn FnMut(), work: Work) {
        let lacking = (threads - 1).saturating_sub(self.workers.len());
        self.workers.extend((0..lacking).map_while(|_| Worker::spawn()));
        // SAFETY: dropping `Busy` waits until the worker has finished with the reference.
        let shared = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        let started = self.workers.iter().take(threads - 1).filter(|worker| worker.jobs.send(shared).is_ok());
        let _busy: Vec<Busy> = started.map(Busy).collect();
        own();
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
                let (barrier, calls) = (Barrier::new(threads), AtomicIsize::new(0));
                let work = || {
                    barrier.wait();
                    calls.fetch_add(1, Ordering::Relaxed);
                };
                run(threads, 4, &mut || work(), &work);
                assert_eq!(calls.into_inner(), threads as isize);
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(launch);
            scope.spawn(launch);
        });
    }
}
