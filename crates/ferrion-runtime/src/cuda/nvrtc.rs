//! Compiles CUDA C++ with NVRTC, which needs neither a GPU nor a driver.

use super::driver::Driver;
use super::nvshmem::{Nvshmem, RELOCATABLE};
use crate::environment::{flag, variable};
use crate::{Cache, Key, Kind};
use ferrion_codegen::gpu::{Compiled, Target};
use ferrion_ir::{Error, ErrorKind, Result};
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{OnceLock, RwLock};

type Program = *mut c_void;
type FlowCallback = extern "C" fn(*mut c_void, *mut c_void) -> c_int;
/// `nvrtcSetFlowCallback`, which came with version 12.8.
type SetFlowCallback = unsafe extern "C" fn(Program, FlowCallback, *mut c_void) -> c_int;

library! {
    Functions {
        version = c"nvrtcVersion" (*mut c_int, *mut c_int) -> c_int;
        count_architectures = c"nvrtcGetNumSupportedArchs" (*mut c_int) -> c_int;
        architectures = c"nvrtcGetSupportedArchs" (*mut c_int) -> c_int;
        create = c"nvrtcCreateProgram" (
            *mut Program,
            *const c_char, // source
            *const c_char, // name
            c_int, *const *const c_char, *const *const c_char // headers
        ) -> c_int;
        destroy = c"nvrtcDestroyProgram" (*mut Program) -> c_int;
        compile = c"nvrtcCompileProgram" (Program, c_int, *const *const c_char) -> c_int;
        log_size = c"nvrtcGetProgramLogSize" (Program, *mut usize) -> c_int;
        log = c"nvrtcGetProgramLog" (Program, *mut c_char) -> c_int;
        cubin_size = c"nvrtcGetCUBINSize" (Program, *mut usize) -> c_int;
        cubin = c"nvrtcGetCUBIN" (Program, *mut c_char) -> c_int;
    }
}

static PREFERRED: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Names copies of the library to try before the system's, such as PyTorch's. Only the first call counts.
pub fn prefer(libraries: Vec<PathBuf>) {
    let _ = PREFERRED.set(libraries);
}

/// Counts the calls of [`cancel_all`]. A compilation goes on while this is what it was at the start.
static CANCELLATIONS: AtomicU64 = AtomicU64::new(0);
/// Is held for reading by each compilation.
static RUNNING: RwLock<()> = RwLock::new(());

/// Makes the compilations in progress fail, and waits until they have. A process that exits with one
/// running may crash in NVRTC's destructors.
pub fn cancel_all() {
    CANCELLATIONS.fetch_add(1, Ordering::SeqCst);
    drop(RUNNING.write());
}

extern "C" fn is_cancelled(at_start: *mut c_void, _: *mut c_void) -> c_int {
    (CANCELLATIONS.load(Ordering::SeqCst) != at_start as u64).into()
}

/// A kernel's machine code, with what the compiler said about it.
#[derive(Clone, Debug)]
pub struct Cubin {
    pub key: Key,
    pub image: Vec<u8>,
    pub log: String,
}

impl Cubin {
    /// Registers per thread.
    pub fn registers(&self) -> u64 {
        self.numbers_before(" registers").max().unwrap_or(0)
    }

    /// Bytes per thread that did not fit in registers.
    pub fn spilled_bytes(&self) -> u64 {
        self.numbers_before(" bytes spill stores").sum()
    }

    /// Whether ptxas gave up overlapping the tensor-core instructions.
    pub fn is_serialised(&self) -> bool {
        self.log.contains("instructions are serialized")
    }

    fn numbers_before(&self, words: &'static str) -> impl Iterator<Item = u64> {
        self.log.match_indices(words).filter_map(|(at, _)| self.log[..at].rsplit(' ').next()?.parse().ok())
    }
}

/// Why an NVRTC of this version will not do, under a driver for that major version of CUDA.
fn unfit(version: (u32, u32), driver: Option<u32>) -> Option<String> {
    // `--minimal` came with it.
    if version < (12, 4) {
        return Some("12.4 or later is needed".into());
    }
    let driver = driver.filter(|&driver| driver < version.0)?;
    Some(format!("the driver loads only code of CUDA {driver} or earlier (CUDA 13 needs driver 580)"))
}

pub struct Nvrtc {
    functions: Functions,
    pub path: PathBuf,
    pub version: (u32, u32),
    /// The GPUs that it compiles for, as [`Target::machine`] numbers them.
    machines: Vec<c_int>,
}

impl Nvrtc {
    pub fn get() -> Result<&'static Nvrtc> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        NVRTC.get_or_init(Nvrtc::find).as_ref().map_err(Error::clone)
    }

    /// The same, if it knows that GPU.
    pub fn for_target(target: &Target) -> Result<&'static Nvrtc> {
        let nvrtc = Nvrtc::get()?;
        if nvrtc.machines.contains(&(target.machine as c_int)) {
            Ok(nvrtc)
        } else {
            Err(nvrtc.too_old(&target.architecture()))
        }
    }

    fn too_old(&self, gpu: &str) -> Error {
        let (major, minor) = self.version;
        Error::new(ErrorKind::MissingDependency, format!("NVRTC {major}.{minor} is too old for {gpu}")).remedy(
            "Install a build of PyTorch for a newer CUDA, or set FERRION_NVRTC to a newer libnvrtc.so. Blackwell \
             needs 12.8 or later.",
        )
    }

    fn find() -> Result<Nvrtc> {
        let missing = |problem: String| {
            Error::new(ErrorKind::MissingDependency, format!("NVRTC cannot be loaded: {problem}")).remedy(
                "Install a CUDA build of PyTorch, or `pip install nvidia-cuda-nvrtc` (for a driver before 580, \
                 `nvidia-cuda-nvrtc-cu12`), or set FERRION_NVRTC to the path of libnvrtc.so.",
            )
        };
        if let Some(path) = variable("NVRTC") {
            return Nvrtc::open(path.into()).map_err(missing);
        }
        let names = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"].map(PathBuf::from);
        let toolkit = PathBuf::from(std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
        let in_toolkit = names.clone().map(|name| toolkit.join("lib64").join(name));
        let mut first_problem = None;
        for path in PREFERRED.get().into_iter().flatten().cloned().chain(names).chain(in_toolkit) {
            match Nvrtc::open(path) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(problem) => first_problem.get_or_insert(problem),
            };
        }
        Err(missing(first_problem.unwrap_or_default()))
    }

    fn open(path: PathBuf) -> Result<Nvrtc, String> {
        let functions = Functions::open(&path)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the call writes two ints.
        unsafe { (functions.version)(&raw mut major, &raw mut minor) };
        let version = (major as u32, minor as u32);
        let driver = Driver::cuda_version().ok().map(|(major, _)| major);
        if let Some(problem) = unfit(version, driver) {
            return Err(format!("{} is version {major}.{minor}, and {problem}", path.display()));
        }
        // NVRTC opens this companion by name alone, which finds it in a wheel only if it is loaded already.
        let builtins = format!("libnvrtc-builtins.so.{major}.{minor}");
        let _ = super::open_for_good(&path.parent().unwrap_or(Path::new("")).join(builtins));
        let mut count = 0;
        // SAFETY: the first call writes one int, and the second that many.
        let machines = unsafe {
            (functions.count_architectures)(&raw mut count);
            let mut machines = vec![0; count as usize];
            (functions.architectures)(machines.as_mut_ptr());
            machines
        };
        Ok(Nvrtc { functions, path, version, machines })
    }

    /// The machine code of `compiled`, from the cache if it is there.
    pub fn build(&self, compiled: &Compiled, cache: &Cache) -> Result<Cubin> {
        let mut options: Vec<&str> = compiled.options.iter().map(String::as_str).collect();
        options.push("--ptxas-options=-v");
        if self.version >= (12, 9) {
            // A hit in the driver's own cache would come without the log.
            options.push("--no-cache");
        }
        let with_lines = flag("LINE_INFO").then(|| super::lines::with_directives(compiled));
        options.extend(with_lines.is_some().then_some("--generate-line-info"));
        let source = with_lines.as_ref().unwrap_or(&compiled.source);
        options.extend(compiled.calls_network.then_some(RELOCATABLE));
        let label = format!("{} for the GPU", compiled.entry);
        let own = self.cached(source, &options, &label, cache)?;
        if compiled.calls_network { Nvshmem::get()?.link(own, compiled, cache) } else { Ok(own) }
    }

    pub(super) fn cached(&self, source: &str, options: &[&str], label: &str, cache: &Cache) -> Result<Cubin> {
        let compiler = format!("NVRTC {:?} {options:?}", self.version);
        let key = Key::of(&[&compiler, source]);
        if let Some(stored) = cache.load(Kind::Binary, key)
            && let Some(end) = stored.iter().position(|&byte| byte == 0)
        {
            let log = String::from_utf8_lossy(&stored[..end]).into_owned();
            return Ok(Cubin { key, image: stored[end + 1..].to_vec(), log });
        }
        let (image, log) = self.compile(source, options)?;
        cache.store(Kind::Binary, key, label, &[log.as_bytes(), &[0], &image].concat());
        Ok(Cubin { key, image, log })
    }

    fn compile(&self, source: &str, options: &[&str]) -> Result<(Vec<u8>, String)> {
        let text = |text: &str| CString::new(text).map_err(|_| Error::internal("generated CUDA has a NUL"));
        let source = text(source)?;
        let options = options.iter().map(|option| text(option)).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, none) = (&self.functions, std::ptr::null());
        let mut program = std::ptr::null_mut();
        let at_start = std::ptr::without_provenance_mut(CANCELLATIONS.load(Ordering::SeqCst) as usize);
        let _running = RUNNING.read();
        // SAFETY: the strings outlive the program, which is destroyed last. Each buffer has the size that
        // NVRTC gave for it.
        let (status, image, log) = unsafe {
            if (api.create)(&raw mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, none, none) != 0 {
                return Err(Error::new(ErrorKind::DeviceError, "NVRTC could not create a program"));
            }
            if let Ok(set_callback) = api.library.get::<SetFlowCallback>(c"nvrtcSetFlowCallback") {
                set_callback(program, is_cancelled, at_start);
            }
            let status = (api.compile)(program, options.len() as c_int, options.as_ptr());
            let outputs = [(api.cubin_size, api.cubin), (api.log_size, api.log)];
            let [image, log] = outputs.map(|(size_of, read)| {
                let mut size = 0;
                size_of(program, &raw mut size);
                let mut bytes = vec![0u8; size];
                if size > 0 {
                    read(program, bytes.as_mut_ptr().cast());
                }
                bytes
            });
            (api.destroy)(&raw mut program);
            (status, image, String::from_utf8_lossy(&log).replace('\0', ""))
        };
        if status != 0 || image.is_empty() {
            return Err(self.explain_failure(&log));
        }
        Ok((image, log))
    }

    fn explain_failure(&self, log: &str) -> Error {
        let errors: Vec<&str> = log.lines().filter(|line| !line.contains("ptxas info")).take(30).collect();
        let log = errors.join("\n");
        if log.contains("invalid value for --gpu-architecture") {
            return self.too_old("this GPU");
        }
        if log.contains("Insufficient registers") || log.contains("Register allocation failed") {
            return Error::new(ErrorKind::InvalidConfig, "the kernel needs more registers than a thread has")
                .remedy("Choose smaller block sizes or another num_warps.");
        }
        Error::internal(format!("NVRTC refused the generated code:\n{log}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compiler_is_neither_too_old_for_us_nor_too_new_for_the_driver() {
        let cases = [
            ((12, 1), Some(13)),
            ((12, 4), Some(12)),
            ((13, 0), Some(12)),
            ((12, 8), Some(13)),
            ((13, 0), None),
        ];
        assert_eq!(
            cases.map(|(version, driver)| unfit(version, driver).is_none()),
            [false, true, false, true, true]
        );
    }

    #[test]
    fn resources_are_read_from_the_log() {
        let log = "ptxas info    : Function properties for k\n\
                   ptxas         .     16 bytes stack frame, 24 bytes spill stores, 40 bytes spill loads\n\
                   ptxas info    : Used 168 registers, used 1 barriers\n";
        let cubin = Cubin { key: Key::of(&[]), image: Vec::new(), log: log.into() };
        assert_eq!((cubin.registers(), cubin.spilled_bytes(), cubin.is_serialised()), (168, 24, false));
    }
}
