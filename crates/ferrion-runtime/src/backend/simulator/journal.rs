//! The memory that this process shares with other ranks, for the simulator.
//!
//! Each rank's part of an allocation is a file. Its journal is appended to that file, past what is mapped.

use ferrion_codegen::gpu::simulate::{Mapping, Meetings, Rank, Segment};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

/// What some addresses of this process stand for.
pub enum Shared {
    /// The start of the file at `path`, which is a link to something with `name` in it for as long as its owner keeps it. This
    /// rank's host may write the first `own_bytes`.
    Part { path: PathBuf, name: String, owner: u64, own_bytes: usize },
    /// The addresses from each of these on.
    Multicast(Vec<u64>),
}

/// Gives this rank's place in the world, and the meetings of its host so far.
pub type Whereabouts = Arc<dyn Fn() -> (u64, Meetings) + Send + Sync>;

/// Finalisers change it at any time, so it is never held for long.
#[derive(Default)]
struct Table {
    entries: BTreeMap<u64, (Range<u64>, Shared)>,
    count: u64,
    whereabouts: Option<Whereabouts>,
}

/// The rank, and the first address of each entry that it has been given.
type State = (Rank, BTreeMap<u64, u64>);

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);
static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives a number by which to forget it. Nothing is opened before a kernel is simulated.
pub fn watch(addresses: Range<u64>, shared: Shared, whereabouts: Whereabouts) -> u64 {
    let mut table = table();
    table.count += 1;
    let number = table.count;
    table.entries.insert(number, (addresses, shared));
    table.whereabouts.get_or_insert(whereabouts);
    number
}

pub fn forget(number: u64) {
    table().entries.remove(&number);
}

/// All ranks are taken to have seen what this rank's part at `start` holds now.
pub fn take_contents_as_known(start: u64) {
    as_rank(|rank| {
        rank.into_iter().for_each(|(rank, meetings)| rank.take_contents_as_known(start, meetings))
    });
}

/// Runs `work` with this process as a rank. It gets none if no memory is shared, or another thread has the rank.
pub(super) fn as_rank<T>(work: impl FnOnce(Option<(&mut Rank, Meetings)>) -> T) -> T {
    let whereabouts = Some(table()).filter(|it| !it.entries.is_empty()).and_then(|it| it.whereabouts.clone());
    let Some((whereabouts, mut state)) = whereabouts.zip(STATE.try_lock().ok()) else { return work(None) };
    let ((rank, given), (number, meetings)) = (&mut *state, whereabouts());
    rank.number = number;
    bring_up_to_date(rank, given);
    work(Some((rank, meetings)))
}

fn bring_up_to_date(rank: &mut Rank, given: &mut BTreeMap<u64, u64>) {
    let table = table();
    given.retain(|number, start| {
        let is_kept = table.entries.contains_key(number);
        if !is_kept {
            rank.unmap(*start);
        }
        is_kept
    });
    for (&number, (addresses, shared)) in &table.entries {
        if given.insert(number, addresses.start).is_some() {
            continue;
        }
        match *shared {
            Shared::Multicast(ref starts) => rank.map(addresses.clone(), Mapping::Multicast(starts.clone())),
            Shared::Part { ref path, ref name, owner, own_bytes } => {
                let file = File::options().read(true).write(true).open(path);
                if let Some(file) = file
                    .ok()
                    .filter(|_| path.read_link().is_ok_and(|now| now.to_string_lossy().contains(name)))
                {
                    let segment = Box::new(Journal { file, read: addresses.end - addresses.start });
                    rank.map(addresses.clone(), Mapping::Part { segment, owner, own_bytes });
                }
            }
        }
    }
}

struct Journal {
    file: File,
    /// How far this process has got.
    read: u64,
}

impl Journal {
    /// The system frees the lock of a process that dies.
    fn flock(&self, operation: libc::c_int) -> io::Result<()> {
        // SAFETY: the descriptor is open for as long as `self` lives.
        while unsafe { libc::flock(self.file.as_raw_fd(), operation) } != 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Segment for Journal {
    fn lock(&mut self) -> io::Result<Vec<u64>> {
        self.flock(libc::LOCK_EX)?;
        let mut bytes = vec![0; self.file.metadata()?.len().saturating_sub(self.read) as usize];
        self.file.read_exact_at(&mut bytes, self.read)?;
        self.read += bytes.len() as u64;
        Ok(bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect())
    }

    fn append_and_unlock(&mut self, words: &[u64]) -> io::Result<()> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let written = self.file.write_all_at(&bytes, self.read);
        self.read += bytes.len() as u64;
        self.flock(libc::LOCK_UN).and(written)
    }

    fn contents(&mut self, bytes: usize) -> io::Result<Vec<u8>> {
        let mut contents = vec![0; bytes];
        self.file.read_exact_at(&mut contents, 0).map(|()| contents)
    }
}
