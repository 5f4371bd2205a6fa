//! The processes in which Triton compiles.
//!
//! Much of Triton is Python, so threads would take turns, and it ends the process on some inputs. A worker's
//! standard input is a socket. It reads a request there as a line of JSON, and answers with a line that says how
//! many bytes follow, or what went wrong. It ends when that socket closes, or when it has long been idle.

use super::Installation;
use ferrion_codegen::triton::Compiled;
use ferrion_ir::{Error, ErrorKind, Result};
use serde::Deserialize;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Most kernels take a second or two, and a few blocks that fit no registers take many minutes.
const PATIENCE: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(50);

static IDLE: Mutex<Vec<Worker>> = Mutex::new(Vec::new());
/// Counts the calls of [`stop_triton`]. A compilation goes on while this is what it was at the start.
static STOPS: AtomicU64 = AtomicU64::new(0);

/// Makes the compilations in progress fail soon, and ends the idle workers.
pub fn stop_triton() {
    STOPS.fetch_add(1, SeqCst);
    IDLE.lock().unwrap_or_else(PoisonError::into_inner).clear();
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Answer {
    Built { bytes: usize },
    Failed { kind: String, cause: String, remedy: String },
}

struct Worker {
    /// The process that started it. A fork must leave it alone.
    owner: u32,
    child: Child,
    socket: BufReader<UnixStream>,
    /// Its standard output and error.
    log: File,
}

/// The metadata as a line of JSON, and then the binary. With `is_for_triton`, Triton's own cache gets it too.
pub fn compile(
    triton: &Installation,
    compiled: &Compiled,
    target: &str,
    is_for_triton: bool,
) -> Result<Vec<u8>> {
    let request =
        serde_json::json!([compiled.source, compiled.entry, target, is_for_triton]).to_string() + "\n";
    let stops = STOPS.load(SeqCst);
    loop {
        let idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let is_new = idle.is_none();
        let mut worker = idle.map_or_else(|| Worker::start(triton), Ok).map_err(|error| {
            Error::new(ErrorKind::DeviceError, format!("no process can be started for Triton: {error}"))
        })?;
        if worker.owner != std::process::id() {
            continue;
        }
        match worker.ask(&request, stops) {
            Ok(result) => {
                IDLE.lock().unwrap_or_else(PoisonError::into_inner).push(worker);
                return result;
            }
            // It may have been idle for too long.
            Err(error) if !is_new && error.kind() != io::ErrorKind::TimedOut => {}
            Err(error) => {
                let cause = format!(
                    "Triton could not compile the kernel under this config: {error}\n{}",
                    worker.last_words()
                );
                return Err(Error::new(ErrorKind::InvalidConfig, cause.trim_end())
                    .remedy("Choose other block sizes."));
            }
        }
    }
}

impl Worker {
    fn start(triton: &Installation) -> io::Result<Worker> {
        let ((command, path), (ours, theirs), log) =
            (&triton.worker, UnixStream::pair()?, tempfile::tempfile()?);
        ours.set_read_timeout(Some(POLL))?;
        let child = Command::new(&command[0])
            .args(&command[1..])
            .env("PYTHONPATH", path)
            .env_remove("TRITON_INTERPRET")
            .stdin(OwnedFd::from(theirs))
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            // Ctrl-C is for the user's process to handle.
            .process_group(0)
            .spawn()?;
        Ok(Worker { owner: std::process::id(), child, socket: BufReader::new(ours), log })
    }

    fn ask(&mut self, request: &str, stops: u64) -> io::Result<Result<Vec<u8>>> {
        self.socket.get_mut().write_all(request.as_bytes())?;
        let (start, mut line) = (Instant::now(), Vec::new());
        while let Err(error) = self.socket.read_until(b'\n', &mut line) {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error);
            }
            if start.elapsed() > PATIENCE || STOPS.load(SeqCst) != stops {
                let cause = format!("it was stopped after {} s", start.elapsed().as_secs());
                return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
            }
        }
        match serde_json::from_slice(&line).map_err(|_| io::Error::other("its process ended"))? {
            Answer::Built { bytes } => {
                let header = line.len();
                line.resize(header + bytes, 0);
                self.socket.get_ref().set_read_timeout(Some(PATIENCE))?;
                self.socket.read_exact(&mut line[header..])?;
                self.socket.get_ref().set_read_timeout(Some(POLL))?;
                Ok(Ok(line))
            }
            Answer::Failed { kind, cause, remedy } => {
                Ok(Err(Error::new(ErrorKind::from_name(&kind).unwrap_or(ErrorKind::Internal), cause)
                    .remedy(remedy)))
            }
        }
    }

    fn last_words(&mut self) -> String {
        let mut bytes = Vec::new();
        _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(600)..]).into_owned()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.owner == std::process::id() {
            _ = self.child.kill();
            _ = self.child.wait();
        }
    }
}
