//! One trace of a root loop with its code: checks a launch's inputs, gathers its arguments and runs it.

use super::guards::{Found, Guard, Measure, Path};
use super::lock;
use super::torch::Torch;
use crate::{IrKernel, raise};
use ferrion_ir::{DType, Error, Host, Location, Number};
use ferrion_runtime::cuda::Stream;
use ferrion_runtime::{Device, Executable, Launch, Signature, TensorArgument};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyString, PyTuple};
use smallvec::SmallVec;
use std::cell::RefCell;
use std::sync::{Arc, Mutex};

enum Source {
    Path(Path),
    /// A size or stride of one of the kernel's own tensors, which has been read already.
    Tensor(usize, Measure),
}

pub struct Variant {
    pub root: usize,
    pub trace: Py<PyAny>,
    /// Makes new seeds, for a loop that calls PyTorch's random functions.
    pub draw: Option<Py<PyAny>>,
    pub location: Location,
    pub executable: Arc<Executable>,
    /// The classes of arguments that tracing has led here. `None` takes any that the signature admits.
    pub classes: Option<Mutex<Vec<u64>>>,
    /// The trace of each further class. Its sizes decide how its derivatives are made and tuned.
    pub traces: Py<PyDict>,
    /// Each class's `_autograd.Loop`, once a launch has needed a derivative.
    pub loops: Py<PyDict>,
    device: Device,
    signature: Signature,
    guards: Vec<Guard>,
    tensors: Vec<Path>,
    scalars: Vec<(Source, DType)>,
    name: Py<PyString>,
}

#[derive(Default)]
pub struct Arguments<'py> {
    /// A path may lead to a tensor that nothing else holds, as a property can make one.
    pub tensors: SmallVec<[Bound<'py, PyAny>; 8]>,
    /// Whether a tensor is a wrapper of `torch.func`, and so has only been admitted by an example.
    pub is_wrapped: bool,
    pub class: u64,
    addresses: SmallVec<[u64; 8]>,
    scalars: SmallVec<[u64; 24]>,
}

thread_local! {
    /// Is told of each tensor before a launch on this thread writes it.
    static WATCHER: RefCell<Option<Py<PyAny>>> = const { RefCell::new(None) };
}

/// Sets this thread's watcher, and gives the one before.
#[pyfunction]
pub fn watch_writes(watcher: Option<Py<PyAny>>) -> Option<Py<PyAny>> {
    WATCHER.replace(watcher)
}

#[inline]
pub fn tell_watcher<'py>(
    py: Python<'py>,
    mut written: impl Iterator<Item = Option<Bound<'py, PyAny>>>,
) -> PyResult<()> {
    match WATCHER.with_borrow(|watcher| watcher.as_ref().map(|watcher| watcher.clone_ref(py))) {
        Some(watcher) => written.try_for_each(|tensor| watcher.call1(py, (tensor,)).map(drop)),
        None => Ok(()),
    }
}

impl Variant {
    pub fn new(
        root: usize,
        trace: &Bound<'_, PyAny>,
        executable: Arc<Executable>,
        device: Device,
    ) -> PyResult<Variant> {
        let kernel = trace.getattr("kernel")?.cast_into::<IrKernel>()?.get().0.clone();
        let list = |name: &str| trace.getattr(name)?.extract::<Vec<Bound<'_, PyAny>>>();
        let (tensors, scalars) = (list("tensors")?, list("scalars")?);
        if (tensors.len(), scalars.len()) != (kernel.tensors.len(), kernel.scalars.len()) {
            return Err(raise(Error::internal("a trace lacks the path to one of its parameters")));
        }
        let source = |path: &Bound<'_, PyAny>| -> PyResult<Source> {
            let (parsed, steps) = (Path::parse(path)?, path.cast::<PyTuple>()?);
            let owner = steps.get_slice(0, steps.len().saturating_sub(1));
            let tensor = tensors.iter().position(|tensor| tensor.eq(&owner).unwrap_or(false));
            Ok(tensor.zip(parsed.measure).map_or(Source::Path(parsed), |(at, what)| Source::Tensor(at, what)))
        };
        let scalars = scalars.iter().zip(kernel.scalars.values());
        let signature = Signature::of(&kernel);
        Ok(Variant {
            name: PyString::new(trace.py(), &kernel.name).unbind(),
            trace: trace.clone().unbind(),
            draw: trace.getattr("draw")?.extract()?,
            location: kernel.locations[kernel.loc].clone(),
            root,
            executable,
            classes: None,
            traces: PyDict::new(trace.py()).unbind(),
            loops: PyDict::new(trace.py()).unbind(),
            device,
            signature,
            guards: list("guards")?.iter().map(Guard::parse).collect::<PyResult<_>>()?,
            scalars: scalars
                .map(|(path, scalar)| Ok((source(path)?, scalar.dtype)))
                .collect::<PyResult<_>>()?,
            tensors: tensors.iter().map(Path::parse).collect::<PyResult<_>>()?,
        })
    }

    /// Fills `arguments` and gives their class, if this variant's code is right for `inputs`.
    #[inline]
    pub fn admit<'py>(
        &self,
        torch: &Torch,
        inputs: &Bound<'py, PyTuple>,
        arguments: &mut Arguments<'py>,
    ) -> Option<u64> {
        if !self.guards.iter().all(|guard| guard.holds(torch, inputs)) {
            return None;
        }
        arguments.is_wrapped = false;
        arguments.tensors.clear();
        arguments.addresses.clear();
        arguments.scalars.clear();
        let mut tensors: SmallVec<[TensorArgument; 8]> = SmallVec::new();
        for path in &self.tensors {
            let object = path.object(inputs)?;
            let tensor = torch.tensor(&object).or_else(|| {
                arguments.is_wrapped = true;
                torch.wrapped_tensor(&object)
            })?;
            arguments.tensors.push(object);
            arguments.addresses.push(tensor.address);
            tensors.push(tensor);
        }
        for (source, dtype) in &self.scalars {
            let found = match *source {
                Source::Path(ref path) => path.follow(torch, inputs)?,
                Source::Tensor(at, Measure::Size(dim)) => Found::Int(*tensors[at].sizes.get(dim)?),
                Source::Tensor(at, Measure::Stride(dim)) => Found::Int(*tensors[at].strides.get(dim)?),
            };
            arguments.scalars.push(scalar_bits(&found, *dtype)?);
        }
        arguments.class = self.signature.admit(self.device, &tensors, &arguments.scalars)?;
        Some(arguments.class)
    }

    /// Whether its code is also the best that tracing would give for `inputs`.
    #[inline]
    pub fn suits<'py>(
        &self,
        torch: &Torch,
        inputs: &Bound<'py, PyTuple>,
        arguments: &mut Arguments<'py>,
    ) -> bool {
        (self.admit(torch, inputs, arguments))
            .is_some_and(|class| self.classes.as_ref().is_none_or(|classes| lock(classes).contains(&class)))
    }

    /// # Safety
    /// [`Variant::admit`] must just have filled `arguments`, and none of them may be wrapped.
    #[inline]
    pub unsafe fn launch(&self, py: Python<'_>, torch: &Torch, arguments: &Arguments) -> PyResult<()> {
        self.note_writes(py, torch, arguments)?;
        // SAFETY: the arguments are admitted, and keep the tensors alive.
        unsafe { self.run(py, torch, &arguments.addresses, &arguments.scalars) }
    }

    #[inline]
    pub fn note_writes(&self, py: Python<'_>, torch: &Torch, arguments: &Arguments) -> PyResult<()> {
        let mut written = self.written().iter().map(|&tensor| Some(arguments.tensors[tensor].clone()));
        tell_watcher(py, written.clone())?;
        written.try_for_each(|tensor| torch.note_write(tensor))
    }

    /// The scalars of `arguments`, as Python's numbers.
    pub fn numbers<'py>(&self, py: Python<'py>, arguments: &Arguments) -> PyResult<Bound<'py, PyTuple>> {
        let number = |(&(_, dtype), &bits): (&(Source, DType), &u64)| match dtype {
            DType::Bool => (bits != 0).into_py_any(py),
            DType::F32 | DType::F64 => Number::from_bits(dtype, bits).as_float().into_py_any(py),
            _ => (bits as i64).into_py_any(py),
        };
        PyTuple::new(
            py,
            self.scalars.iter().zip(&arguments.scalars).map(number).collect::<PyResult<Vec<_>>>()?,
        )
    }

    pub fn written(&self) -> &[usize] {
        self.signature.written()
    }

    pub fn takes(&self, tensors: &[TensorArgument], scalars: &[u64]) -> bool {
        self.signature.admit(self.device, tensors, scalars).is_some()
    }

    /// # Safety
    /// The signature must admit the arguments, and their tensors must stay alive during the call.
    #[inline]
    pub unsafe fn run(
        &self,
        py: Python<'_>,
        torch: &Torch,
        addresses: &[u64],
        scalars: &[u64],
    ) -> PyResult<()> {
        let (stream, threads) = match self.device {
            Device::Cpu => (Stream::default(), torch.thread_count(py)?),
            Device::Cuda(ordinal) => (torch.current_stream(py, ordinal)?, 1),
        };
        let launch = Launch { device: self.device, stream, threads, tensors: addresses, scalars };
        let (workspace, _lent) =
            crate::workspace::lend(py, self.device, self.executable.workspace().bytes(scalars))?;
        let mut host = PythonHost::default();
        // SAFETY: the caller vouches for the arguments, and PyTorch reuses GPU memory only in the order of
        // the current stream.
        let run = || py.detach(|| unsafe { self.executable.launch(&launch, workspace, &mut host) });
        let result = torch.profiled(self.name.bind(py), run)?;
        result.map_err(|error| host.interrupt.unwrap_or_else(|| raise(error)))
    }
}

fn scalar_bits(found: &Found<'_>, dtype: DType) -> Option<u64> {
    match (dtype, found) {
        (DType::I32, _) => Some(i64::from(i32::try_from(found.int()?).ok()?) as u64),
        (DType::I64, _) => Some(found.int()? as u64),
        (DType::Bool, Found::Object(object)) => Some(object.cast::<PyBool>().ok()?.is_true().into()),
        (DType::F32 | DType::F64, Found::Object(object)) => {
            Some(Number::from_float(dtype, object.cast::<PyFloat>().ok()?.value()).bits())
        }
        _ => None,
    }
}

/// Gives the interpreter and the simulator Python's standard output and Ctrl-C.
#[derive(Default)]
pub struct PythonHost {
    pub interrupt: Option<PyErr>,
}

impl Host for PythonHost {
    fn print(&mut self, line: &str) {
        let printed = Python::attach(|py| py.import("builtins")?.call_method1("print", (line,)).map(drop));
        self.interrupt = self.interrupt.take().or(printed.err());
    }

    fn poll(&mut self) -> ferrion_ir::Result<()> {
        self.interrupt = self.interrupt.take().or_else(|| Python::attach(|py| py.check_signals().err()));
        if self.interrupt.is_some() { Err(Error::internal("the run was interrupted")) } else { Ok(()) }
    }
}
