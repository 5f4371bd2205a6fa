//! The trace in progress on this thread. Handles are plain numbers into it, so that they can be `Copy` and
//! have operators.

use crate::arguments::Call;
use ferrion_ir::builder::{Builder, Operand, Options};
use ferrion_ir::{self as ir, DType, Error, ErrorKind, Location, Number, Result, Site, Size, TensorParam};
use ferrion_opt::derive::as_judged;
use ferrion_opt::legality::{Example, judge};
use ferrion_runtime::TensorArgument;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// One root loop, with the argument that each of its parameters takes.
pub struct Root {
    pub kernel: Arc<ir::Kernel>,
    /// The same with its composites, from which derivatives are made.
    pub whole: Arc<ir::Kernel>,
    pub tensors: Vec<usize>,
    pub numbers: Vec<usize>,
}

pub struct Trace {
    name: String,
    options: Options,
    pub tensors: Vec<(TensorArgument, bool)>,
    numbers: Vec<Number>,
    sites: Site,
    roots: Vec<Root>,
    open: Option<OpenRoot>,
    /// Of the step that is being taken.
    location: Location,
    error: Option<Error>,
}

pub struct OpenRoot {
    /// Unique in the process, so that a handle from any other loop is noticed.
    pub id: u64,
    pub builder: Builder,
    tensors: Vec<(usize, ir::Tensor)>,
    numbers: Vec<(usize, Operand)>,
}

thread_local!(static TRACES: RefCell<Vec<Trace>> = const { RefCell::new(Vec::new()) });

/// Runs `function`, and gives the root loops that it made.
pub fn trace(name: &str, mut options: Options, call: &Call, function: &dyn Fn()) -> Result<Vec<Root>> {
    struct Pop;
    impl Drop for Pop {
        fn drop(&mut self) {
            TRACES.with_borrow_mut(Vec::pop);
        }
    }
    if call.tensors.iter().any(TensorArgument::needs_wide_indices) {
        options.index_dtype = DType::I64;
    }
    let tensors = call.tensors.iter().cloned().zip(call.are_mutable.iter().copied()).collect();
    let (name, numbers) = (name.to_owned(), call.numbers.to_vec());
    let trace = Trace {
        name,
        options,
        tensors,
        numbers,
        sites: 0,
        roots: Vec::new(),
        open: None,
        location: Location::default(),
        error: None,
    };
    TRACES.with_borrow_mut(|traces| traces.push(trace));
    let _pop = Pop;
    function();
    current(|trace| match trace.error.take() {
        Some(error) => Err(error),
        None if trace.roots.is_empty() => {
            Err(misuse(format!("`{}` has no loop", trace.name)).remedy("Add one, with `tile`."))
        }
        None => Ok(std::mem::take(&mut trace.roots)),
    })
}

#[track_caller]
pub fn current<T>(work: impl FnOnce(&mut Trace) -> T) -> T {
    let result = TRACES.with_borrow_mut(|traces| traces.last_mut().map(work));
    result.expect("the kernel language can be used only inside a kernel's function")
}

/// Does `work` for the caller's line, unless an earlier step has failed.
#[track_caller]
pub fn step<T>(work: impl FnOnce(&mut Trace) -> Result<T>) -> Option<T> {
    let caller = std::panic::Location::caller();
    let location = Location {
        file: caller.file().into(),
        line: caller.line(),
        column: caller.column() - 1,
        text: String::new(),
    };
    current(|trace| {
        if trace.error.is_some() {
            return None;
        }
        if let Some(open) = &mut trace.open {
            open.builder.locate(location.clone());
        }
        trace.location = location;
        let result = work(trace);
        let checked = trace.open.as_ref().map_or(Ok(()), |open| open.builder.check()).and(result);
        checked.map_err(|error| trace.error = Some(error.at(&trace.location))).ok()
    })
}

pub fn misuse(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidApiUsage, cause)
}

impl Trace {
    pub fn is_in_loop(&self) -> bool {
        self.open.is_some()
    }

    pub fn root(&mut self) -> Result<&mut OpenRoot> {
        self.open
            .as_mut()
            .ok_or_else(|| misuse("blocks exist only inside a loop").remedy("Move this into `tile`."))
    }

    pub fn builder(&mut self) -> Result<&mut Builder> {
        Ok(&mut self.root()?.builder)
    }

    /// The builder, if `id` is that of the open loop.
    pub fn builder_of(&mut self, id: u64) -> Result<&mut Builder> {
        if self.root()?.id != id {
            return Err(misuse("this value belongs to another root loop").remedy("Pass it through a tensor."));
        }
        self.builder()
    }

    pub fn new_site(&mut self) -> Site {
        self.sites += 1;
        self.sites - 1
    }

    pub fn open_root(&mut self) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut builder = Builder::new(&self.name, self.options);
        builder.locate(self.location.clone());
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        self.open = Some(OpenRoot { id, builder, tensors: Vec::new(), numbers: Vec::new() });
    }

    pub fn close_root(&mut self) -> Result<()> {
        let OpenRoot { builder, tensors, numbers, .. } =
            self.open.take().ok_or_else(|| Error::internal("no loop is open"))?;
        let whole = builder.finish_whole()?;
        let kernel = Arc::new(judge(whole.clone().expanded(), &Example::new(&builder, Vec::new()))?.kernel);
        if builder.pinned().next().is_some() || !builder.equated().is_empty() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a number argument decides a shape or a root loop's range",
            )
            .remedy("Take it from a tensor's size, or capture it in the kernel's closure."));
        }
        let tensors = tensors.into_iter().map(|(argument, _)| argument).collect();
        self.roots.push(Root {
            whole: Arc::new(as_judged(&whole, &kernel)),
            kernel,
            tensors,
            numbers: numbers.into_iter().map(|(argument, _)| argument).collect(),
        });
        Ok(())
    }

    /// The open loop's parameter for a tensor argument. Borrowing has given each its own alias set.
    pub fn tensor(&mut self, argument: usize, is_written: bool) -> Result<ir::Tensor> {
        let (tensor, is_mutable) = self.tensors.get(argument).cloned().ok_or_else(foreign)?;
        if is_written && !is_mutable {
            let remedy = "Pass it as `&mut`, or as a view made by `new_mut` or `cuda_mut`.";
            return Err(
                misuse(format!("the kernel writes its tensor {argument}, which is read-only")).remedy(remedy)
            );
        }
        let root = self.root()?;
        if let Some(&(_, parameter)) = root.tensors.iter().find(|(known, _)| *known == argument) {
            return Ok(parameter);
        }
        let constants = |numbers: &[i64]| numbers.iter().copied().map(Size::Const).collect();
        let parameter = root.builder.add_tensor(TensorParam {
            name: format!("tensor{argument}"),
            dtype: tensor.dtype,
            sizes: constants(&tensor.sizes),
            strides: constants(&tensor.strides),
            alignment: tensor.alignment(),
            wide: tensor.is_wide(),
            alias_set: root.tensors.len() as u32,
        });
        root.tensors.push((argument, parameter));
        Ok(parameter)
    }

    pub fn number(&mut self, argument: usize) -> Result<Operand> {
        let example = *self.numbers.get(argument).ok_or_else(foreign)?;
        let root = self.root()?;
        if let Some(&(_, operand)) = root.numbers.iter().find(|(known, _)| *known == argument) {
            return Ok(operand);
        }
        let operand = root.builder.add_scalar(&format!("number{argument}"), example, 1);
        root.numbers.push((argument, operand));
        Ok(operand)
    }
}

pub fn foreign() -> Error {
    misuse("this parameter belongs to another kernel")
}
