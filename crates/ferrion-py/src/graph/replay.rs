//! Runs a fused program on PyTorch's tensors.
//!
//! It takes over its arguments, and lets go of each buffer after the last launch that uses it. So the memory
//! of a saved activation serves the gradients that follow.

use super::capture::Captures;
use super::describe::number;
use super::kernels::{Trial, tune};
use crate::backend::{Backend, Executable};
use crate::dispatch::{PythonHost, Torch};
use crate::program::Program;
use crate::raise;
use crate::workspace::lend;
use ferrion_ir::program::{self as ir, Expr, Parameter, Work, tensor_uses};
use ferrion_ir::{DType, EntityRef, Error, Kernel, Number};
use ferrion_runtime::cuda::{Gpu, Graph, Stream};
use ferrion_runtime::tuning::{Bench, FLUSH_BYTES, Queue, Tolerance};
use ferrion_runtime::{self as runtime, Device, Launch, TensorArgument};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

/// A captured run has so many launches. With fewer a graph saves nothing, and with more one new address
/// spoils much.
const CAPTURED_LAUNCHES: Range<usize> = 4..40;
/// A run's buffers all live until its end, so it ends once it has finished with this many bytes.
const MOST_HELD_BYTES: i64 = 32 << 20;

/// A view whose numbers are positions in [`GraphReplay::numbers`].
type View = ir::View<usize>;
type Object<'py> = Bound<'py, PyAny>;

struct Code {
    kernel: Arc<Kernel>,
    name: Py<PyString>,
    untuned: Arc<runtime::Executable>,
    /// It is empty until the kernel's first launch, if that is to tune it.
    chosen: OnceLock<Arc<runtime::Executable>>,
}

struct Step {
    code: usize,
    tensors: Vec<View>,
    scalars: Vec<(usize, DType)>,
}

/// Launches that are queued together.
#[derive(Default)]
struct Run {
    /// Each as the tensor that is made for it.
    allocations: Vec<View>,
    steps: Vec<Step>,
    finished: Vec<usize>,
    captures: Option<Captures>,
}

/// What `ferrion.graphs._compiled` passes beside the program.
#[derive(FromPyObject)]
struct Options {
    gpu: Option<u32>,
    backend: Py<Backend>,
    executables: Vec<Py<Executable>>,
    /// Whether each kernel is to be tuned.
    tunes: Vec<bool>,
    captures: bool,
    /// What divides each parameter's address.
    alignments: Vec<u64>,
    examples: Vec<Py<PyAny>>,
    /// Takes sizes and strides, for each dtype by its name.
    allocators: HashMap<String, Py<PyAny>>,
    /// Takes a tensor, sizes, strides and an offset from its own, and gives another tensor on its storage.
    view: Py<PyAny>,
    /// Gives the last parameter, which the caller does not pass.
    draw_seeds: Option<Py<PyAny>>,
}

#[pyclass(frozen, module = "ferrion._native")]
pub struct GraphReplay {
    /// Each distinct expression of the program.
    numbers: Vec<Expr>,
    conditions: Vec<Expr>,
    parameters: Vec<(View, u64)>,
    buffers: usize,
    codes: Vec<Code>,
    runs: Vec<Run>,
    /// Each with whether it is the tensor that its buffer is allocated as.
    results: Vec<(View, bool)>,
    device: Device,
    backend: Arc<dyn runtime::Backend>,
    allocators: HashMap<DType, Py<PyAny>>,
    view: Py<PyAny>,
    draw_seeds: Option<Py<PyAny>>,
}

#[derive(Default)]
struct Numbering(HashMap<Expr, usize>, Vec<Expr>);

impl Numbering {
    fn of(&mut self, expr: &Expr) -> usize {
        *self.0.entry(expr.clone()).or_insert_with(|| {
            self.1.push(expr.clone());
            self.1.len() - 1
        })
    }

    fn view(&mut self, view: &ir::View) -> View {
        let [sizes, strides] =
            [&view.sizes, &view.strides].map(|all| all.iter().map(|it| self.of(it)).collect());
        View { buffer: view.buffer, dtype: view.dtype, offset: self.of(&view.offset), sizes, strides }
    }
}

/// The tensor that each buffer is allocated as: its first result if that spans it, and else a flat one.
fn allocation(program: &ir::Program, buffer: ir::Buffer, spanning: &[bool]) -> (ir::View, Option<usize>) {
    let first = program.results.iter().position(|result| result.buffer == buffer);
    if let Some(first) = first.filter(|&first| spanning[first]) {
        return (program.results[first].clone(), Some(first));
    }
    let dtype = first.map_or(DType::U8, |first| program.results[first].dtype);
    let both = vec![program.buffers[buffer].bytes.clone(), i64::from(dtype.bytes()).into()];
    let sizes = vec![Expr::Apply(ir::Function::FloorDiv, both)];
    (ir::View { buffer, dtype, offset: 0.into(), sizes, strides: vec![1.into()] }, None)
}

#[pymethods]
impl GraphReplay {
    /// `spanning` says which results reach from the start of their buffer to its end.
    #[new]
    fn new(
        py: Python<'_>,
        program: &Program,
        spanning: Vec<bool>,
        options: Options,
    ) -> PyResult<GraphReplay> {
        let (program, mut numbering) = (&program.0, Numbering::default());
        let examples = options.examples.iter().map(|it| number(it.bind(py))).collect::<PyResult<Vec<_>>>()?;
        let mut results = Vec::from_iter(program.results.iter().map(|view| (numbering.view(view), false)));
        let mut last_uses = vec![0; program.buffers.len()];
        for (position, step) in program.steps.iter().enumerate() {
            if let Work::Launch { tensors, .. } = &step.work {
                tensors.iter().for_each(|view| last_uses[view.buffer.index()] = position);
            }
        }
        program.results.iter().for_each(|view| last_uses[view.buffer.index()] = usize::MAX);
        let (mut runs, mut held) = (vec![Run::default()], 0);
        for (position, step) in program.steps.iter().enumerate() {
            let run = runs.last_mut().expect("there is one");
            match &step.work {
                Work::Allocate { buffer, .. } => {
                    let (view, result) = allocation(program, *buffer, &spanning);
                    result.into_iter().for_each(|result| results[result].1 = true);
                    run.allocations.push(numbering.view(&view));
                }
                Work::Launch { kernel, tensors, scalars } => {
                    let dtypes = program.kernels[*kernel].scalars.values().map(|scalar| scalar.dtype);
                    let scalars = scalars.iter().map(|scalar| numbering.of(scalar)).zip(dtypes).collect();
                    let views = tensors.iter().map(|view| numbering.view(view)).collect();
                    run.steps.push(Step { code: *kernel, tensors: views, scalars });
                    for buffer in
                        tensors.iter().map(|view| view.buffer).filter(|it| last_uses[it.index()] == position)
                    {
                        run.finished.push(buffer.index());
                        let data = &program.buffers[buffer];
                        held += if data.is_given {
                            0
                        } else {
                            data.bytes.evaluate(&examples).map_err(raise)?.as_int() as i64
                        };
                    }
                    if !options.captures || run.steps.len() == CAPTURED_LAUNCHES.end || held > MOST_HELD_BYTES
                    {
                        runs.push(Run::default());
                        held = 0;
                    }
                }
                Work::Fill { .. } | Work::Opaque { .. } => {
                    return Err(raise(Error::internal("a graph was not fused")));
                }
            }
        }
        for run in runs.iter_mut().filter(|run| run.steps.len() >= CAPTURED_LAUNCHES.start) {
            run.captures = Some(Captures::default());
        }
        let code = |((kernel, executable), tunes): ((&Arc<Kernel>, &Py<Executable>), &bool)| {
            let untuned = executable.get().0.clone();
            untuned.keep_loaded();
            let chosen = if *tunes { OnceLock::new() } else { untuned.clone().into() };
            Code { kernel: kernel.clone(), name: PyString::new(py, &kernel.name).unbind(), untuned, chosen }
        };
        let tensors = program.parameters.iter().filter_map(|(_, parameter)| match parameter {
            Parameter::Tensor(view) => Some(numbering.view(view)),
            Parameter::Number(_) => None,
        });
        Ok(GraphReplay {
            parameters: tensors.zip(options.alignments).collect(),
            numbers: numbering.1,
            conditions: program.conditions.iter().map(|condition| condition.holds.clone()).collect(),
            buffers: program.buffers.len(),
            codes: program.kernels.iter().zip(&options.executables).zip(&options.tunes).map(code).collect(),
            runs,
            results,
            device: options.gpu.map_or(Device::Cpu, Device::Cuda),
            backend: options.backend.get().0.clone(),
            allocators: options
                .allocators
                .into_iter()
                .filter_map(|(name, it)| Some((DType::from_name(&name)?, it)))
                .collect(),
            view: options.view,
            draw_seeds: options.draw_seeds,
        })
    }

    /// Empties `tensors` and gives the results, or gives `None` if the program does not hold for these
    /// arguments.
    fn __call__<'py>(
        &self,
        tensors: &Bound<'py, PyList>,
        variables: Vec<Object<'py>>,
    ) -> PyResult<Option<Vec<Object<'py>>>> {
        let (py, variables) = (tensors.py(), variables.iter().map(number).collect::<PyResult<Vec<_>>>()?);
        if !self.conditions.iter().all(|condition| condition.evaluate(&variables).is_ok_and(Number::as_bool))
        {
            return Ok(None);
        }
        let numbers = self.numbers.iter().map(|expr| expr.evaluate(&variables)).collect::<Result<_, _>>();
        let mut call = Call {
            replay: self,
            torch: Torch::get(py)?,
            numbers: numbers.map_err(raise)?,
            owners: vec![None; self.buffers],
            addresses: vec![0; self.buffers],
        };
        let is_complete = tensors.len() + usize::from(self.draw_seeds.is_some()) == self.parameters.len();
        if !is_complete || !tensors.iter().zip(&self.parameters).all(|(it, stated)| call.take(it, stated)) {
            return Ok(None);
        }
        if let Some((draw, stated)) = self.draw_seeds.as_ref().zip(self.parameters.last())
            && !call.take(draw.bind(py).call0()?, stated)
        {
            return Err(raise(Error::internal("the seeds are not a plain tensor")));
        }
        tensors.del_slice(0, tensors.len())?;
        call.run(py)?;
        self.results
            .iter()
            .map(|(view, is_owner)| call.result(py, view, *is_owner))
            .collect::<PyResult<_>>()
            .map(Some)
    }
}

struct Call<'a, 'py> {
    replay: &'a GraphReplay,
    torch: &'static Torch,
    numbers: Vec<Number>,
    owners: Vec<Option<Object<'py>>>,
    addresses: Vec<u64>,
}

impl<'a, 'py> Call<'a, 'py> {
    fn size(&self, number: usize) -> i64 {
        self.numbers[number].bits() as i64
    }

    fn tuple(&self, py: Python<'py>, numbers: &[usize]) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, numbers.iter().map(|&number| self.size(number)))
    }

    /// Holds a parameter, and says whether it is what the program states.
    fn take(&mut self, object: Object<'py>, (view, alignment): &(View, u64)) -> bool {
        let Some(tensor) = self.torch.tensor(&object) else { return false };
        (self.addresses[view.buffer.index()], self.owners[view.buffer.index()]) =
            (tensor.address, Some(object));
        let has_sizes = view.sizes.iter().map(|&size| self.size(size)).eq(tensor.sizes.iter().copied());
        let steps =
            |dim: usize| tensor.sizes[dim] == 1 || tensor.strides[dim] == self.size(view.strides[dim]);
        let lies_so = || (0..view.sizes.len()).all(steps) && tensor.address.is_multiple_of(*alignment);
        (tensor.dtype, tensor.device) == (view.dtype, self.replay.device)
            && has_sizes
            && (tensor.sizes.contains(&0) || lies_so())
    }

    fn allocate(&mut self, py: Python<'py>, view: &View) -> PyResult<()> {
        let layout = (self.tuple(py, &view.sizes)?, self.tuple(py, &view.strides)?);
        let tensor = self.replay.allocators[&view.dtype].bind(py).call1(layout)?;
        let found =
            self.torch.tensor(&tensor).ok_or_else(|| raise(Error::internal("a new tensor has no memory")))?;
        (self.addresses[view.buffer.index()], self.owners[view.buffer.index()]) =
            (found.address, Some(tensor));
        Ok(())
    }

    fn result(&self, py: Python<'py>, view: &View, is_owner: bool) -> PyResult<Object<'py>> {
        let owner = self.owners[view.buffer.index()].clone().expect("a result's buffer is kept");
        if is_owner {
            return Ok(owner);
        }
        let (sizes, strides) = (self.tuple(py, &view.sizes)?, self.tuple(py, &view.strides)?);
        self.replay.view.bind(py).call1((owner, sizes, strides, self.size(view.offset)))
    }

    fn address(&self, view: &View) -> u64 {
        self.addresses[view.buffer.index()] + self.size(view.offset) as u64 * u64::from(view.dtype.bytes())
    }

    fn run(&mut self, py: Python<'py>) -> PyResult<()> {
        let replay = self.replay;
        let (gpu, stream, threads) = match replay.device {
            Device::Cpu => (None, Stream::default(), self.torch.thread_count(py)?),
            Device::Cuda(ordinal) => (Some(ordinal), self.torch.current_stream(py, ordinal)?, 1),
        };
        let queue = Queue { device: replay.device, stream, threads };
        // The caller's own capture takes plain launches, and no timing.
        let gpu = gpu.filter(|_| replay.backend.is_gpu()).map(Gpu::get).transpose().map_err(raise)?;
        let is_captured = gpu.map_or(Ok(false), |gpu| Graph::is_capturing(gpu, stream)).map_err(raise)?;
        let (mut words, mut codes, mut workspace) = (Vec::new(), Vec::new(), (0, 0, None));
        for run in &replay.runs {
            run.allocations.iter().try_for_each(|view| self.allocate(py, view))?;
            words.clear();
            for step in &run.steps {
                words.extend(step.tensors.iter().map(|view| self.address(view)));
                words.extend(
                    step.scalars.iter().map(|&(number, dtype)| self.numbers[number].cast(dtype).bits()),
                );
            }
            let is_tuned = run.steps.iter().all(|step| replay.codes[step.code].chosen.get().is_some());
            let captures = run.captures.as_ref().zip(gpu).filter(|_| is_tuned && !is_captured);
            let mut rest = &words[..];
            codes.clear();
            for step in &run.steps {
                let (tensors, scalars);
                (tensors, rest) = rest.split_at(step.tensors.len());
                (scalars, rest) = rest.split_at(step.scalars.len());
                let (launch, code) = (
                    Launch { device: queue.device, stream, threads, tensors, scalars },
                    &replay.codes[step.code],
                );
                if code.chosen.get().is_none() && !is_captured {
                    _ = code.chosen.set(self.tuned(py, step, launch, queue)?);
                }
                let executable = code.chosen.get().unwrap_or(&code.untuned);
                let bytes = executable.workspace().bytes(scalars);
                if bytes > workspace.0 {
                    let (address, owner) = lend(py, queue.device, bytes)?;
                    workspace = (bytes, address, owner);
                }
                match captures {
                    Some(_) => codes.push((executable, step.tensors.len(), step.scalars.len())),
                    None => self.launch(py, code, executable, launch, workspace.1)?,
                }
            }
            if let Some((captures, gpu)) = captures {
                let (address, mut host) = (workspace.1, PythonHost::default());
                words.push(address);
                let launch_all = |stream| {
                    let mut rest = &words[..];
                    codes.iter().try_for_each(|&(executable, tensor_count, scalar_count)| {
                        let (tensors, scalars);
                        (tensors, rest) = rest.split_at(tensor_count);
                        (scalars, rest) = rest.split_at(scalar_count);
                        // SAFETY: as in `launch`.
                        unsafe {
                            executable.launch(
                                &Launch { device: queue.device, stream, threads, tensors, scalars },
                                address,
                                &mut host,
                            )
                        }
                    })
                };
                py.detach(|| captures.launch(gpu, stream, &words, launch_all)).map_err(raise)?;
            }
            run.finished.iter().for_each(|&buffer| self.owners[buffer] = None);
        }
        Ok(())
    }

    fn launch(
        &self,
        py: Python<'py>,
        code: &Code,
        executable: &runtime::Executable,
        launch: Launch<'_>,
        workspace: u64,
    ) -> PyResult<()> {
        let mut host = PythonHost::default();
        // SAFETY: the program's conditions hold and its parameters are as it states, from which `fuse`
        // derived each signature. The buffers are held, and PyTorch reuses a GPU's memory only in the order
        // of the stream.
        let run = || py.detach(|| unsafe { executable.launch(&launch, workspace, &mut host) });
        let ended = self.torch.profiled(code.name.bind(py), run)?;
        ended.map_err(|error| host.interrupt.unwrap_or_else(|| raise(error)))
    }

    /// Tunes a kernel on the buffers of its first launch, unless a second run of that would do other work.
    fn tuned(
        &self,
        py: Python<'py>,
        step: &Step,
        launch: Launch<'_>,
        queue: Queue,
    ) -> PyResult<Arc<runtime::Executable>> {
        let code = &self.replay.codes[step.code];
        let stretch = |view: &View| {
            let reach = |(&size, &stride)| (self.size(size) - 1) * self.size(stride);
            let length = 1 + view.sizes.iter().zip(&view.strides).map(reach).sum::<i64>();
            let (address, sizes, strides) = (self.address(view), [length][..].into(), [1][..].into());
            TensorArgument { address, device: queue.device, dtype: view.dtype, sizes, strides }
        };
        let accesses = Vec::from_iter(step.tensors.iter().map(stretch).zip(tensor_uses(&code.kernel)));
        let written = Vec::from_iter(accesses.iter().filter(|it| it.1.writes).map(|it| it.0.clone()));
        let overlaps = |a: Range<u64>, b: Range<u64>| a.start < b.end && b.start < a.end;
        let mut read = accesses.iter().filter(|it| it.1.reads);
        if read.any(|(read, _)| written.iter().any(|it| overlaps(it.bytes(), read.bytes()))) {
            return Ok(code.untuned.clone());
        }
        let flush_bytes = if queue.device == Device::Cpu { 0 } else { FLUSH_BYTES };
        let ((flush, _owner), lent) = (lend(py, queue.device, flush_bytes)?, Mutex::new(None));
        let workspace = |bytes| {
            let taken =
                Python::attach(|py| lend(py, queue.device, bytes).map(|it| (it.0, it.1.map(Bound::unbind))));
            let (address, owner) = taken.map_err(|error| Error::internal(error.to_string()))?;
            _ = lent.lock().map(|mut lent| *lent = owner);
            Ok(address)
        };
        // SAFETY: the flushed memory is held until this returns.
        let bench = unsafe { Bench::new(queue, Tolerance::default(), flush..flush + flush_bytes, 0) };
        let (trial, backend) =
            (Trial { bench, launch, written, workspace: &workspace }, self.replay.backend.clone());
        // SAFETY: as in `launch`.
        let tuned = py.detach(|| unsafe { tune(&code.kernel, backend, trial) }).map_err(raise)?;
        tuned.keep_loaded();
        Ok(tuned)
    }
}
