//! The disk cache under damage, sudden death and many processes.

use ferrion_runtime::{Cache, Key, Kind};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

const ROOMY: u64 = 1 << 30;
const ENTRIES: usize = 24;

fn key(number: usize) -> Key {
    Key::of(&[&number.to_string()])
}

fn payload(number: usize, bytes: usize) -> Vec<u8> {
    (0..bytes).map(|at| (at * 31 + number) as u8).collect()
}

fn files(cache: &Cache) -> Vec<PathBuf> {
    let folder = cache.directory().unwrap().join("binary");
    fs::read_dir(folder).into_iter().flatten().map(|file| file.unwrap().path()).collect()
}

/// Runs the named test in a new process, where `child_cache` gives it the cache in `directory`.
fn spawn(test: &str, directory: &Path) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test]).env("CACHE_OF_PARENT", directory).stdout(Stdio::null()).spawn().unwrap()
}

fn child_cache() -> Option<Cache> {
    std::env::var_os("CACHE_OF_PARENT").map(|directory| Cache::new(directory.as_ref(), ROOMY))
}

#[test]
fn eight_processes_lose_nothing() {
    if let Some(cache) = child_cache() {
        for number in (0..ENTRIES).cycle().skip(std::process::id() as usize % ENTRIES).take(5 * ENTRIES) {
            let content = payload(number, 40_000);
            cache.store(Kind::Binary, key(number), "label", &content);
            assert!(cache.load(Kind::Binary, key(number)) == Some(content));
        }
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let children: Vec<_> = (0..8).map(|_| spawn("eight_processes_lose_nothing", directory.path())).collect();
    assert!(children.into_iter().all(|mut child| child.wait().unwrap().success()));
    let cache = Cache::new(directory.path(), ROOMY);
    assert_eq!(files(&cache).len(), ENTRIES);
    assert!(
        (0..ENTRIES).all(|number| cache.load(Kind::Binary, key(number)) == Some(payload(number, 40_000)))
    );
}

#[test]
fn a_writer_that_dies_half_way_leaves_the_old_entry() {
    if let Some(cache) = child_cache() {
        // The kernel kills a process whose write would pass this limit.
        let limit = libc::rlimit { rlim_cur: 50_000, rlim_max: 50_000 };
        // SAFETY: both calls only read a valid `rlimit`.
        unsafe {
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
            libc::signal(libc::SIGXFSZ, libc::SIG_DFL);
        }
        return cache.store(Kind::Binary, key(0), "new", &payload(1, 100_000));
    }
    let directory = tempfile::tempdir().unwrap();
    let cache = Cache::new(directory.path(), ROOMY);
    cache.store(Kind::Binary, key(0), "old", &payload(0, 100_000));
    let status = spawn("a_writer_that_dies_half_way_leaves_the_old_entry", directory.path()).wait().unwrap();
    assert_eq!(status.code(), None, "the writer should die of a signal");
    assert!(cache.load(Kind::Binary, key(0)) == Some(payload(0, 100_000)));
    let mut labels: Vec<_> = cache.entries().into_iter().map(|entry| (entry.label, entry.bytes)).collect();
    labels.sort();
    assert_eq!(labels, [(None, 50_000), (Some("old".into()), 100_020)]);
    assert_eq!(cache.clear().unwrap(), 2);
}

#[test]
fn a_full_disk_is_only_a_miss() {
    if let Some(cache) = child_cache() {
        // SAFETY: the calls only read their arguments. With the signal ignored, the write fails instead.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 1000, rlim_max: 1000 });
        }
        cache.store(Kind::Binary, key(0), "label", &payload(0, 100_000));
        return assert_eq!((cache.load(Kind::Binary, key(0)), files(&cache)), (None, Vec::new()));
    }
    let directory = tempfile::tempdir().unwrap();
    assert!(spawn("a_full_disk_is_only_a_miss", directory.path()).wait().unwrap().success());
}

#[test]
fn any_damage_is_a_miss() {
    let directory = tempfile::tempdir().unwrap();
    let cache = Cache::new(directory.path(), ROOMY);
    cache.store(Kind::Binary, key(0), "label", &payload(0, 50));
    let path = files(&cache).remove(0);
    let sound = fs::read(&path).unwrap();
    for at in 0..sound.len() {
        let mut flipped = sound.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped[..], &sound[..at]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(cache.load(Kind::Binary, key(0)), None);
        }
    }
    fs::write(path.with_file_name(key(1).to_string()), &sound).unwrap();
    assert_eq!(cache.load(Kind::Binary, key(1)), None, "an entry under another's name");
}

#[test]
fn the_size_stays_bounded_and_what_is_in_use_stays() {
    let directory = tempfile::tempdir().unwrap();
    let cache = Cache::new(directory.path(), 400_000);
    cache.store(Kind::Config, key(0), "tuned", b"{}");
    for number in 0..400 {
        cache.store(Kind::Binary, key(number), "label", &payload(number, 5000));
        let file = fs::File::open(cache.directory().unwrap().join("binary").join(key(number).to_string()));
        file.unwrap().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(number as u64)).ok();
        assert!(cache.load(Kind::Binary, key(0)).is_some());
        assert!(cache.entries().iter().map(|entry| entry.bytes).sum::<u64>() < 500_000);
    }
    assert!(cache.load(Kind::Config, key(0)).is_some());
}

#[test]
fn a_directory_that_others_can_write_is_not_trusted() {
    let directory = tempfile::tempdir().unwrap();
    let cache = Cache::new(directory.path(), ROOMY);
    cache.store(Kind::Binary, key(0), "label", b"code");
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(cache.directory().unwrap()), mode(&files(&cache)[0])), (0o700, 0o600));
    fs::set_permissions(cache.directory().unwrap(), fs::Permissions::from_mode(0o777)).unwrap();
    assert_eq!(cache.load(Kind::Binary, key(0)), None);
    assert!(cache.check_writable().unwrap_err().to_string().contains("other users"));
}

#[test]
fn relatives_are_found_by_family() {
    let directory = tempfile::tempdir().unwrap();
    let cache = Cache::new(directory.path(), ROOMY);
    for (number, family) in ["add", "add", "matmul"].into_iter().enumerate() {
        cache.store(Kind::Config, key(number).within(family), family, &[number as u8]);
    }
    let mut found = cache.relatives(Kind::Config, key(9).within("add"));
    found.sort();
    assert_eq!(found, [[0], [1]]);
}
