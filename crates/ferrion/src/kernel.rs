//! A kernel's function with its compiled variants, and the path of a call.

mod gradient;

use crate::arguments::{Call, Counts};
use crate::language::trace::{self, Root};
use crate::workspace::Lent;
use crate::{Arguments, Signature, tuning};
use ferrion_ir::builder::Options;
use ferrion_ir::{Error, ErrorKind, Host, Precision, Result};
use ferrion_runtime::config::Config;
use ferrion_runtime::cuda::Stream;
use ferrion_runtime::tuning::{Built, Policy};
use ferrion_runtime::{Device, Executable, Launch, Mode, environment};
use ferrion_tune::Effort;
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

/// One search at a time, since two would spoil each other's timings.
static COMPILING: Mutex<()> = Mutex::new(());

/// Everything about a call's arguments that its code depends on.
type Key = SmallVec<[i64; 64]>;

/// A launch's addresses, or its numbers.
type Words = SmallVec<[u64; 8]>;

struct Variant {
    roots: Vec<Root>,
    built: Built,
    /// By which arguments have a gradient.
    reverses: Mutex<BTreeMap<Key, Arc<[gradient::Reverse]>>>,
}

/// A function in the kernel language. The first call with new dtypes, sizes or strides compiles and tunes it.
///
/// `P` is the tuple of the function's parameter types. Threads can share a kernel.
pub struct Kernel<P> {
    name: String,
    function: Box<dyn Fn() + Send + Sync>,
    options: Options,
    config: Option<Config>,
    effort: Option<Effort>,
    threads: usize,
    variants: RwLock<BTreeMap<Key, Arc<Variant>>>,
    parameters: PhantomData<fn(P)>,
}

impl<P> Kernel<P> {
    /// The kernel takes the function's name, which profilers show.
    pub fn new<F: Signature<P>>(function: F) -> Self {
        let path = std::any::type_name::<F>().split('<').next().unwrap_or_default();
        Kernel {
            name: path.rsplit("::").find(|part| !part.starts_with('{')).unwrap_or("kernel").into(),
            function: Box::new(move || function.trace(&mut Counts::default())),
            options: Options::default(),
            config: None,
            effort: None,
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            variants: RwLock::default(),
            parameters: PhantomData,
        }
    }

    /// Fixes the config, as the JSON that [`Kernel::configs`] and Python's `Config.save` give.
    pub fn config(self, json: &str) -> Result<Self> {
        Ok(Kernel { config: Some(Config::parse(json)?), ..self.afresh() })
    }

    /// How hard to tune. Without it, `FERRION_AUTOTUNE_EFFORT` decides.
    pub fn effort(self, effort: Effort) -> Self {
        Kernel { effort: Some(effort), ..self.afresh() }
    }

    /// How a GPU multiplies `f32` blocks; by default in full precision.
    pub fn dot_precision(self, dot_precision: Precision) -> Self {
        Kernel { options: Options { dot_precision, ..self.options }, ..self.afresh() }
    }

    /// Allows approximate division and transcendental functions.
    pub fn fast_math(self, fast_math: bool) -> Self {
        Kernel { options: Options { fast_math, ..self.options }, ..self.afresh() }
    }

    /// The most CPU threads that a call uses; by default, one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Kernel { threads: threads.max(1), ..self.afresh() }
    }

    /// The config of each variant so far, as JSON.
    pub fn configs(&self) -> Vec<String> {
        let variants = self.variants.read().unwrap_or_else(PoisonError::into_inner);
        variants.values().map(|variant| variant.built.config.to_json().to_string()).collect()
    }

    /// Runs the kernel on tensors in the CPU's memory, and returns when it has ended.
    ///
    /// Tuning runs it many times, on copies of what it writes. An index outside its tensor is an error.
    pub fn run<'a>(&self, arguments: impl Arguments<'a, P>) -> Result<()> {
        let call = Call::of(arguments)?;
        call.require_cpu("run", "launch")?;
        // SAFETY: code for the CPU checks every access that it cannot prove to be in range.
        unsafe { self.call(&call) }
    }

    /// As [`Kernel::run`], and on a GPU it queues the kernel on the stream of its views.
    ///
    /// # Safety
    /// A GPU's buffers must not be used from outside `cudarc` until the stream has passed the kernel.
    pub unsafe fn launch<'a>(&self, arguments: impl Arguments<'a, P>) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.call(&Call::of(arguments)?) }
    }

    fn afresh(self) -> Self {
        Kernel { variants: RwLock::default(), ..self }
    }

    /// # Safety
    /// As for [`Kernel::launch`].
    #[inline]
    unsafe fn call(&self, call: &Call) -> Result<()> {
        // SAFETY: the key holds every fact that the variant was traced with.
        unsafe {
            let variant = self.variant(call)?;
            let mut loops = variant.roots.iter().zip(&variant.built.executables);
            loops.try_for_each(|(root, executable)| call.launch(root, executable, self.threads))
        }
    }

    /// # Safety
    /// As for [`Kernel::launch`].
    #[inline]
    unsafe fn variant(&self, call: &Call) -> Result<Arc<Variant>> {
        let key = call.key();
        // SAFETY: the caller vouches for the buffers.
        self.find(&key).map_or_else(|| unsafe { self.add_variant(key, call) }, Ok)
    }

    fn find(&self, key: &Key) -> Option<Arc<Variant>> {
        self.variants.read().unwrap_or_else(PoisonError::into_inner).get(key).cloned()
    }

    /// # Safety
    /// As for [`Kernel::launch`].
    #[cold]
    unsafe fn add_variant(&self, key: Key, call: &Call) -> Result<Arc<Variant>> {
        let roots = trace::trace(&self.name, self.options, call, &self.function)?;
        let _turn = COMPILING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(variant) = self.find(&key) {
            return Ok(variant);
        }
        let backend = Mode::from_environment()?.backend(call.device(), self.threads)?;
        // SAFETY: the roots were traced from this call.
        let built = unsafe { tuning::choose(&roots, call, backend, &self.policy(call)?, self.threads) }?;
        built.executables.iter().for_each(|executable| executable.keep_loaded());
        let variant = Arc::new(Variant { roots, built, reverses: Mutex::default() });
        self.variants.write().unwrap_or_else(PoisonError::into_inner).insert(key, variant.clone());
        Ok(variant)
    }

    fn policy(&self, call: &Call) -> Result<Policy> {
        let from_environment = || match environment::variable("AUTOTUNE_EFFORT") {
            None => Ok(Effort::default()),
            Some(name) => Effort::from_name(&name).ok_or_else(|| {
                Error::new(ErrorKind::InvalidConfig, format!("FERRION_AUTOTUNE_EFFORT is {name:?}"))
                    .remedy("Set it to none, quick, default or full.")
            }),
        };
        Ok(Policy {
            configs: self.config.iter().cloned().collect(),
            effort: self.effort.map_or_else(from_environment, Ok)?,
            force: environment::flag("FORCE_AUTOTUNE"),
            may_time: !call.is_capturing(),
            name: self.name.clone(),
            sizes: call.tensors.iter().flat_map(|tensor| &tensor.sizes).map(|&size| size as u64).collect(),
            ..Policy::default()
        })
    }
}

struct StandardOutput;

impl Host for StandardOutput {
    fn print(&mut self, line: &str) {
        println!("{line}");
    }
}

impl Call<'_> {
    pub(crate) fn device(&self) -> Device {
        self.tensors.first().map_or(Device::Cpu, |tensor| tensor.device)
    }

    #[cfg(not(feature = "cudarc"))]
    pub(crate) fn stream(&self) -> Stream {
        Stream::default()
    }

    #[cfg(not(feature = "cudarc"))]
    fn is_capturing(&self) -> bool {
        false
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn stream(&self) -> Stream {
        self.queues.stream.map_or(Stream::default(), |stream| Stream(stream.cu_stream() as usize))
    }

    #[inline]
    fn key(&self) -> Key {
        let mut key = Key::new();
        key.push(if let Device::Cuda(ordinal) = self.device() { ordinal.into() } else { -1 });
        for (tensor, &is_mutable) in self.tensors.iter().zip(&self.are_mutable) {
            let flags = i64::from(is_mutable) << 7 | i64::from(tensor.alignment());
            key.push((tensor.sizes.len() as i64) << 16 | (tensor.dtype as i64) << 8 | flags);
            key.extend_from_slice(&tensor.sizes);
            key.extend_from_slice(&tensor.strides);
        }
        key.extend(self.numbers.iter().map(|number| number.dtype() as i64));
        key
    }

    fn require_cpu(&self, method: &str, other: &str) -> Result<()> {
        if self.device() == Device::Cpu {
            return Ok(());
        }
        Err(Error::new(ErrorKind::DeviceMismatch, format!("`{method}` was given tensors on a GPU"))
            .remedy(format!("Use `{other}`.")))
    }

    /// # Safety
    /// `root` must have been traced from a call with this one's key, and be safe to run on its device.
    #[inline]
    unsafe fn launch(&self, root: &Root, executable: &Executable, threads: usize) -> Result<()> {
        let tensors = root.tensors.iter().map(|&at| self.tensors[at].address).collect();
        let scalars = root.numbers.iter().map(|&at| self.numbers[at].bits()).collect();
        // SAFETY: the caller vouches for the root.
        unsafe { self.launch_with(&tensors, &scalars, executable, threads) }
    }

    /// # Safety
    /// As for [`Call::launch`], where the kernel takes all arguments in their order.
    unsafe fn launch_all(&self, executable: &Executable, threads: usize) -> Result<()> {
        let tensors = self.tensors.iter().map(|tensor| tensor.address).collect();
        let scalars = self.numbers.iter().map(|number| number.bits()).collect();
        // SAFETY: the caller vouches for the kernel.
        unsafe { self.launch_with(&tensors, &scalars, executable, threads) }
    }

    /// # Safety
    /// As for [`Call::launch`].
    #[inline]
    unsafe fn launch_with(
        &self,
        tensors: &Words,
        scalars: &Words,
        executable: &Executable,
        threads: usize,
    ) -> Result<()> {
        let launch = Launch { device: self.device(), stream: self.stream(), threads, tensors, scalars };
        let workspace = Lent::new(self, executable.workspace().bytes(scalars))?;
        // SAFETY: the signature states only what the key does. Borrowing keeps written tensors apart from
        // the others and alive, and cudarc frees a buffer in the order of its streams.
        unsafe { executable.launch(&launch, workspace.address, &mut StandardOutput) }
    }
}
