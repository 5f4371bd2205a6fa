//! Links a kernel that calls other nodes with NVSHMEM's device library, which needs no GPU.
//!
//! Only `nvshmem.cu` sees NVSHMEM's headers. It takes seconds to compile, once, so kernels stay quick.

use super::driver::Handle;
use super::nvrtc::{Cubin, Nvrtc};
use crate::{Cache, Key};
use ferrion_codegen::gpu::Compiled;
use ferrion_ir::{Error, ErrorKind, Result};
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub const RELOCATABLE: &str = "--relocatable-device-code=true";
const CALLS: &str = include_str!("nvshmem.cu");

/// Values of `nvJitLinkInputType`.
const CUBIN: c_int = 1;
const ARCHIVE: c_int = 6;

type Job = *mut c_void;

library! {
    Linker {
        create = c"nvJitLinkCreate" (*mut Job, u32, *const *const c_char) -> c_int;
        destroy = c"nvJitLinkDestroy" (*mut Job) -> c_int;
        add = c"nvJitLinkAddData" (Job, c_int, *const c_void, usize, *const c_char) -> c_int;
        complete = c"nvJitLinkComplete" (Job) -> c_int;
        log_size = c"nvJitLinkGetErrorLogSize" (Job, *mut usize) -> c_int;
        log = c"nvJitLinkGetErrorLog" (Job, *mut c_char) -> c_int;
        cubin_size = c"nvJitLinkGetLinkedCubinSize" (Job, *mut usize) -> c_int;
        cubin = c"nvJitLinkGetLinkedCubin" (Job, *mut c_char) -> c_int;
    }
}

library! {
    HostLibrary {
        init_module = c"nvshmemx_cumodule_init" (Handle) -> c_int;
    }
}

pub struct Nvshmem {
    linker: Linker,
    home: PathBuf,
    includes: Vec<PathBuf>,
    archive: Vec<u8>,
    /// The text of the header that states it.
    version: String,
}

fn missing(problem: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::MissingDependency,
        format!("a kernel that reaches other nodes needs NVSHMEM: {problem}"),
    )
    .remedy(
        "Install `ferrion[nvshmem]` beside a CUDA 13 build of PyTorch, or set NVSHMEM_HOME and CUDA_HOME.",
    )
}

impl Nvshmem {
    pub fn get() -> Result<&'static Nvshmem> {
        static NVSHMEM: OnceLock<Result<Nvshmem>> = OnceLock::new();
        NVSHMEM.get_or_init(Nvshmem::find).as_ref().map_err(Error::clone)
    }

    /// NVIDIA's wheels put everything around NVRTC: `nvidia/cu13/{lib,include}` and `nvidia/nvshmem`.
    fn find() -> Result<Nvshmem> {
        let nvrtc = Nvrtc::get()?;
        let libraries = nvrtc.path.parent().unwrap_or(Path::new(""));
        let home = std::env::var_os("NVSHMEM_HOME").map_or(libraries.join("../../nvshmem"), PathBuf::from);
        let toolkit = PathBuf::from(std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
        let folders = [libraries.join("../include"), toolkit.join("include")];
        let folders = || folders.iter().flat_map(|folder| [folder.clone(), folder.join("cccl")]);
        let mut includes = vec![home.join("include")];
        for header in ["cuda_runtime.h", "crt/host_config.h", "cuda/std/cstdint"] {
            let folder = folders().find(|folder| folder.join(header).is_file());
            includes.push(folder.ok_or_else(|| missing(format!("CUDA's header {header} is not installed")))?);
        }
        let read = |file: &str| {
            let path = home.join(file);
            std::fs::read(&path).map_err(|error| missing(format!("{}: {error}", path.display())))
        };
        let version = String::from_utf8_lossy(&read("include/non_abi/nvshmem_version.h")?).into_owned();
        let archive = read("lib/libnvshmem_device.a")?;
        let linker = libraries.join(format!("libnvJitLink.so.{}", nvrtc.version.0));
        Ok(Nvshmem { linker: Linker::open(&linker).map_err(missing)?, home, includes, archive, version })
    }

    /// Makes a whole cubin of `kernel`, which was built from `compiled` as [`RELOCATABLE`].
    pub fn link(&self, kernel: Cubin, compiled: &Compiled, cache: &Cache) -> Result<Cubin> {
        let mut architectures = compiled.options.iter().filter_map(|x| x.strip_prefix("--gpu-architecture="));
        let architecture = architectures.next().ok_or_else(|| Error::internal("a compiled names no GPU"))?;
        let architecture = format!("-arch={architecture}");
        let includes: Vec<_> = self.includes.iter().map(|folder| format!("-I{}", folder.display())).collect();
        // A callee may not use more registers than its kernel, and none has fewer than these.
        let mut options =
            vec![&architecture, RELOCATABLE, "--maxrregcount=32", "-default-device", "--std=c++17"];
        options.extend(includes.iter().map(String::as_str));
        let source = format!("// NVSHMEM {}\n{CALLS}", Key::of(&[&self.version]));
        let calls = Nvrtc::get()?.cached(&source, &options, "NVSHMEM's calls", cache).map_err(|error| {
            missing(format!("the headers in {} do not compile: {}", self.home.display(), error.cause))
        })?;
        let inputs = [(CUBIN, &kernel.image[..]), (CUBIN, &calls.image), (ARCHIVE, &self.archive)];
        let image = self.join(&architecture, &inputs)?;
        Ok(Cubin { key: Key::of(&[&kernel.key.to_string(), &calls.key.to_string()]), image, log: kernel.log })
    }

    fn join(&self, architecture: &str, inputs: &[(c_int, &[u8])]) -> Result<Vec<u8>> {
        let option = CString::new(architecture).map_err(|_| Error::internal("an architecture has a NUL"))?;
        let (api, mut job) = (&self.linker, std::ptr::null_mut());
        // SAFETY: the inputs outlive the job, which is destroyed last. The buffer has the size that the linker
        // gave for it.
        let (is_linked, output) = unsafe {
            if (api.create)(&raw mut job, 1, [option.as_ptr()].as_ptr()) != 0 {
                return Err(missing(format!("nvJitLink does not take {architecture}")));
            }
            let add = |&(kind, bytes): &(c_int, &[u8])| {
                (api.add)(job, kind, bytes.as_ptr().cast(), bytes.len(), c"input".as_ptr()) == 0
            };
            let is_linked = inputs.iter().all(add) && (api.complete)(job) == 0;
            let (size_of, read) =
                if is_linked { (api.cubin_size, api.cubin) } else { (api.log_size, api.log) };
            let mut size = 0;
            size_of(job, &raw mut size);
            let mut output = vec![0u8; size + 1];
            read(job, output.as_mut_ptr().cast());
            (api.destroy)(&raw mut job);
            (is_linked, output)
        };
        if is_linked {
            return Ok(output);
        }
        let log = String::from_utf8_lossy(&output).replace('\0', "");
        Err(missing(format!("the library in {} does not link: {log}", self.home.display())))
    }

    /// Gives a loaded module its copy of NVSHMEM's state. The process has initialised NVSHMEM, since it has
    /// symmetric memory, so the loader finds that very library by its name.
    pub fn introduce(&self, module: Handle) -> Result<()> {
        let host = HostLibrary::open("libnvshmem_host.so.3".as_ref()).map_err(missing)?;
        // SAFETY: the module is loaded, and stays so.
        match unsafe { (host.init_module)(module) } {
            0 => Ok(()),
            status => Err(Error::new(
                ErrorKind::DeviceError,
                format!("NVSHMEM refused the kernel, with status {status}"),
            )
            .remedy("NVSHMEM_HOME must hold the version that PyTorch has loaded.")),
        }
    }
}
