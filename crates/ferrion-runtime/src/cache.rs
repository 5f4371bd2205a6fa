//! The disk cache: one checksummed file per entry, in a directory that only its owner can write.
//!
//! No process ever locks it. An entry appears by an atomic rename, and whatever fails (a damaged entry, a
//! full disk, a directory that cannot be written) is only a miss.

use crate::environment::{flag, log, variable};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

/// Names the layout of the directory and of its entries.
const FORMAT: &str = "ferrion-v1";
const DEFAULT_LIMIT_MIB: u64 = 1024;
const UNFINISHED: &str = ".partial";
const HOUR: Duration = Duration::from_secs(3600);
const FAMILY_SHIFT: u32 = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Binary,
    Config,
    /// The name of the C compiler that built the binaries.
    Compiler,
    /// A compiled graph of `torch.compile`.
    Graph,
}

impl Kind {
    const ALL: [Kind; 4] = [Kind::Binary, Kind::Config, Kind::Compiler, Kind::Graph];

    pub fn name(self) -> &'static str {
        match self {
            Kind::Binary => "binary",
            Kind::Config => "config",
            Kind::Compiler => "compiler",
            Kind::Graph => "graph",
        }
    }
}

/// A digest of everything that an entry depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(u128);

impl Key {
    pub fn of(parts: &[&str]) -> Key {
        let mut hasher = Xxh3::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes());
            hasher.update(part.as_bytes());
        }
        Key(hasher.digest128())
    }

    /// The same key, marked so that [`Cache::relatives`] finds it among the others of `family`.
    pub fn within(self, family: &str) -> Key {
        Key(Key::of(&[family]).0 << FAMILY_SHIFT | self.0 & ((1 << FAMILY_SHIFT) - 1))
    }

    pub fn bits(self) -> u128 {
        self.0
    }

    fn checksum(self, content: &[u8]) -> [u8; 16] {
        (xxh3_128_with_seed(content, self.0 as u64) ^ self.0).to_le_bytes()
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// What `ferrion cache` shows of an entry.
#[derive(Clone, Debug)]
pub struct Entry {
    pub kind: Kind,
    /// `None` if the entry is damaged or was never finished.
    pub label: Option<String>,
    pub bytes: u64,
    pub used: SystemTime,
}

struct Stored {
    kind: Kind,
    path: PathBuf,
    bytes: u64,
    used: SystemTime,
}

impl Stored {
    fn key(&self) -> Option<Key> {
        u128::from_str_radix(self.path.file_name()?.to_str()?, 16).ok().map(Key)
    }
}

#[derive(Clone, Debug)]
pub struct Cache {
    /// `None` when the cache is switched off.
    directory: Option<PathBuf>,
    limit_bytes: u64,
}

impl Cache {
    /// A cache in a subdirectory of `parent`.
    pub fn new(parent: &Path, limit_bytes: u64) -> Cache {
        Cache { directory: Some(parent.join(FORMAT)), limit_bytes }
    }

    pub fn disabled() -> Cache {
        Cache { directory: None, limit_bytes: 0 }
    }

    pub fn from_environment() -> Cache {
        let path = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let parent = (path("FERRION_CACHE_DIR").or_else(|| path("HELION_CACHE_DIR")))
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("ferrion")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/ferrion")));
        let limit =
            variable("CACHE_LIMIT_MB").and_then(|text| text.parse().ok()).unwrap_or(DEFAULT_LIMIT_MIB);
        match parent {
            Some(parent) if !flag("SKIP_CACHE") => Cache::new(&parent, limit.saturating_mul(1 << 20)),
            _ => Cache::disabled(),
        }
    }

    pub fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    pub fn load(&self, kind: Kind, key: Key) -> Option<Vec<u8>> {
        let found = self.folder(kind).and_then(|folder| read_entry(&folder.join(key.to_string()), key, true));
        if let Err(error) = &found {
            let reason = match error.kind() {
                io::ErrorKind::NotFound => "nothing is stored under that key".to_owned(),
                _ => error.to_string(),
            };
            log(|| format!("cache miss for {} {key}: {reason}", kind.name()));
        }
        found.ok().map(|(_, payload)| payload)
    }

    /// `label` is a line for people, which [`Cache::entries`] gives back.
    pub fn store(&self, kind: Kind, key: Key, label: &str, payload: &[u8]) {
        if let Err(error) = self.write(kind, key, label, payload) {
            return log(|| format!("{} {key} is not cached: {error}", kind.name()));
        }
        // Trimming reads the whole directory, so it is done about once per sixteenth of the limit written.
        // The key serves as the dice, and so processes need no shared counter.
        if (key.0 as u64) % (self.limit_bytes / 16).max(1) < payload.len() as u64 + 256 {
            self.trim();
        }
    }

    /// The payloads of all sound entries whose keys are [`Key::within`] the same family as `key`.
    pub fn relatives(&self, kind: Kind, key: Key) -> Vec<Vec<u8>> {
        let Ok(folder) = self.folder(kind) else { return Vec::new() };
        let related = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|file| {
            let other = Key(u128::from_str_radix(file.file_name().to_str()?, 16).ok()?);
            (other.0 >> FAMILY_SHIFT == key.0 >> FAMILY_SHIFT).then(|| (file.path(), other))
        });
        related.filter_map(|(path, key)| Some(read_entry(&path, key, false).ok()?.1)).collect()
    }

    pub fn entries(&self) -> Vec<Entry> {
        let describe = |file: Stored| {
            let label = file.key().and_then(|key| Some(read_entry(&file.path, key, false).ok()?.0));
            Entry { kind: file.kind, label, bytes: file.bytes, used: file.used }
        };
        self.files().into_iter().map(describe).collect()
    }

    /// Removes every entry, and says how many there were.
    pub fn clear(&self) -> io::Result<usize> {
        let files = self.files();
        for file in &files {
            match fs::remove_file(&file.path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(files.len())
    }

    /// Makes the directory if need be, and says what stops entries from being written to it.
    pub fn check_writable(&self) -> io::Result<()> {
        self.begin(Kind::Binary)?.close()
    }

    /// Binaries from the cache are executed, so a directory that someone else can write is never read.
    fn folder(&self, kind: Kind) -> io::Result<PathBuf> {
        let directory =
            self.directory.as_ref().ok_or_else(|| io::Error::other("the cache is switched off"))?;
        let metadata = fs::metadata(directory)?;
        // SAFETY: geteuid has no preconditions.
        if metadata.uid() != unsafe { libc::geteuid() } || metadata.mode() & 0o022 != 0 {
            return Err(io::Error::other(format!("other users can write to {}", directory.display())));
        }
        Ok(directory.join(kind.name()))
    }

    /// Creates a file under a name that no other writer has.
    fn begin(&self, kind: Kind) -> io::Result<NamedTempFile> {
        let make = |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        self.directory.as_deref().map(make).transpose()?;
        let folder = self.folder(kind)?;
        make(&folder)?;
        NamedTempFile::with_suffix_in(UNFINISHED, folder)
    }

    fn write(&self, kind: Kind, key: Key, label: &str, payload: &[u8]) -> io::Result<()> {
        let label: String = label.chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
        let content = [label.as_bytes(), b"\n", payload].concat();
        let mut file = self.begin(kind)?;
        file.write_all(&key.checksum(&content))?;
        file.write_all(&content)?;
        let path = file.path().with_file_name(key.to_string());
        Ok(file.persist(path).map(drop)?)
    }

    fn files(&self) -> Vec<Stored> {
        let mut files = Vec::new();
        for kind in Kind::ALL {
            for file in self.folder(kind).and_then(fs::read_dir).into_iter().flatten().flatten() {
                if let Some(metadata) = file.metadata().ok().filter(fs::Metadata::is_file) {
                    let used = metadata.modified().unwrap_or(UNIX_EPOCH);
                    files.push(Stored { kind, path: file.path(), bytes: metadata.len(), used });
                }
            }
        }
        files
    }

    /// Removes what dead writers left, then the binaries used longest ago. Configs go last, being tiny and
    /// far dearer to make again.
    fn trim(&self) {
        let mut files = self.files();
        files.sort_by_key(|file| (file.kind != Kind::Binary, file.used));
        let mut total: u64 = files.iter().map(|file| file.bytes).sum();
        for file in files {
            let unwanted = match file.key() {
                Some(_) => total > self.limit_bytes / 4 * 3,
                None => file.used.elapsed().is_ok_and(|age| age > HOUR),
            };
            if unwanted && fs::remove_file(&file.path).is_ok() {
                total -= file.bytes;
            }
        }
    }
}

/// An entry is a checksum, a label, a newline and the payload.
fn read_entry(path: &Path, key: Key, mark_used: bool) -> io::Result<(String, Vec<u8>)> {
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let damaged = || io::Error::other("the entry is damaged");
    let (checksum, content) = bytes.split_first_chunk::<16>().ok_or_else(damaged)?;
    let end = content.iter().position(|&byte| byte == b'\n').ok_or_else(damaged)?;
    if *checksum != key.checksum(content) {
        return Err(damaged());
    }
    if mark_used {
        let _ = file.set_modified(SystemTime::now());
    }
    Ok((String::from_utf8_lossy(&content[..end]).into_owned(), content[end + 1..].to_vec()))
}
