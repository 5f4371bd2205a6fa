//! The path of a call: hash the arguments to find a [`Binding`], run the host code, and at each root loop
//! launch the first variant whose guards hold. A hit runs no Python but the user's own.
//!
//! Locks here are held only while attached to the interpreter, and never while Python code runs. So they
//! cannot deadlock with it, and a fork finds them free.

mod autograd;
mod binding;
mod facts;
mod guards;
mod key;
mod libtorch;
mod replay;
mod torch;
mod variant;

use binding::{Binding, Call};
use foldhash::fast::FixedState;
use key::{Hashing, KeyRules};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
pub(crate) use torch::Torch;
pub(crate) use variant::PythonHost;

/// Past this many the table starts afresh. Python keeps the bindings themselves.
const MOST_KEYS: usize = 1 << 16;

static SALT: AtomicU64 = AtomicU64::new(0);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Dispatcher>()?;
    module.add_class::<Binding>()?;
    module.add_class::<Call>()?;
    module.add_class::<replay::Replayer>()?;
    autograd::register(module)?;
    facts::register(module)?;
    module.add_function(wrap_pyfunction!(empty_like, module)?)?;
    module.add_function(wrap_pyfunction!(set_salt, module)?)?;
    module.add_function(wrap_pyfunction!(size_along, module)?)?;
    module.add_function(wrap_pyfunction!(variant::watch_writes, module)?)
}

/// Joins every key, so that calls under another salt share no binding.
#[pyfunction]
fn set_salt(salt: u64) {
    SALT.store(salt, Ordering::Relaxed);
}

/// `otherwise(value)`, where that is `torch.empty_like`, without the cost of PyTorch's parser and dispatcher.
#[pyfunction]
#[pyo3(signature = (value, otherwise, /))]
fn empty_like<'py>(value: &Bound<'py, PyAny>, otherwise: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let torch = Torch::get(value.py())?;
    let made = otherwise.is(&torch.empty_like).then(|| torch.allocate_like(value)).flatten();
    made.map_or_else(|| otherwise.call1((value,)), Ok)
}

/// `value.size(dim)`, without the cost of PyTorch's argument parser.
#[pyfunction]
#[pyo3(signature = (value, dim, /))]
fn size_along<'py>(value: &Bound<'py, PyAny>, dim: usize) -> PyResult<Bound<'py, PyAny>> {
    let (py, torch) = (value.py(), Torch::get(value.py())?);
    let read = || torch.glance(value, |_, sizes, _| sizes.get(dim).copied())?;
    match torch.is_plain_tensor(value).then(read).flatten() {
        Some(size) => Ok(size.into_pyobject(py)?.into_any()),
        None => value.call_method1(intern!(py, "size"), (dim,)),
    }
}

#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Table {
    host: Py<PyAny>,
    rules: KeyRules,
    by_shape: bool,
    /// Whether the user has registered a backward, which takes the place of the derived one.
    has_own_backward: bool,
    /// The user's `key=`, taking the call's own arguments.
    user_key: Option<Py<PyAny>>,
    bindings: Mutex<HashMap<u64, Py<Binding>, FixedState>>,
}

/// The base of `ferrion.Kernel`, which supplies `_start`, `_binding_for` and `_call_otherwise`.
#[pyclass(frozen, subclass, module = "ferrion._native")]
pub struct Dispatcher {
    table: Mutex<Option<Arc<Table>>>,
}

#[pymethods]
impl Dispatcher {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Dispatcher {
        Dispatcher { table: Mutex::new(None) }
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        slf: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, table) = (slf.py(), Self::table(slf)?);
        let hashing = table.hashing(py, table.by_shape)?;
        let key = hashing.call(SALT.load(Ordering::Relaxed), args, kwargs);
        let takes_own_backward = table.has_own_backward && hashing.torch.is_grad_enabled(py)?;
        if hashing.met_stand_in.get() || hashing.torch.is_traced(py) || takes_own_backward {
            let result = slf.call_method1(intern!(py, "_call_otherwise"), (args, kwargs))?;
            if !result.is(py.NotImplemented()) {
                return Ok(result);
            }
        }
        let key = table.with_user_key(key, args, kwargs)?;
        let known = lock(&table.bindings).get(&key).map(|binding| binding.clone_ref(py));
        let binding = match known {
            Some(binding) => binding,
            None => Self::bind(slf, &table, key, args, kwargs)?,
        };
        binding::run(binding, table.host.bind(py), args, kwargs)
    }

    fn _install(
        &self,
        host: Bound<'_, PyAny>,
        by_shape: bool,
        constexpr: Vec<bool>,
        wrapper: Py<PyAny>,
        user_key: Option<Py<PyAny>>,
        has_own_backward: bool,
    ) {
        let rules = KeyRules { constexpr, wrapper, function: host.get_type().into_any().unbind() };
        self.replace(Some(Table {
            host: host.unbind(),
            rules,
            by_shape,
            has_own_backward,
            user_key,
            bindings: Mutex::default(),
        }));
    }

    /// Forgets everything, so that the next call goes through `_start`.
    fn _uninstall(&self) {
        self.replace(None);
    }

    fn _key(
        slf: &Bound<'_, Self>,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
        by_shape: bool,
    ) -> PyResult<u64> {
        let table = Self::table(slf)?;
        let key = table.hashing(slf.py(), by_shape)?.call(SALT.load(Ordering::Relaxed), args, Some(kwargs));
        table.with_user_key(key, args, Some(kwargs))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Ok(table) = self.table.try_lock() else { return Ok(()) };
        let Some(table) = &*table else { return Ok(()) };
        visit.call(&table.host)?;
        visit.call(&table.user_key)?;
        let bindings = table.bindings.try_lock();
        bindings.iter().flat_map(|bindings| bindings.values()).try_for_each(|binding| visit.call(binding))
    }

    fn __clear__(&self) {
        self.replace(None);
    }
}

impl Dispatcher {
    fn replace(&self, table: Option<Table>) {
        // Dropping the old table can run Python code, so the lock must be free by then.
        let previous = std::mem::replace(&mut *lock(&self.table), table.map(Arc::new));
        drop(previous);
    }

    #[inline]
    fn table(slf: &Bound<'_, Self>) -> PyResult<Arc<Table>> {
        loop {
            let table = lock(&slf.get().table).clone();
            match table {
                Some(table) => return Ok(table),
                None => slf.call_method0(intern!(slf.py(), "_start"))?,
            };
        }
    }

    #[cold]
    fn bind(
        slf: &Bound<'_, Self>,
        table: &Table,
        key: u64,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<Binding>> {
        let py = slf.py();
        let kwargs = kwargs.cloned().unwrap_or_else(|| PyDict::new(py));
        let binding =
            slf.call_method1(intern!(py, "_binding_for"), (args, kwargs))?.cast_into::<Binding>()?;
        let mut bindings = lock(&table.bindings);
        let overflow = (bindings.len() >= MOST_KEYS).then(|| std::mem::take(&mut *bindings));
        let displaced = bindings.insert(key, binding.clone().unbind());
        drop(bindings);
        drop((overflow, displaced));
        Ok(binding.unbind())
    }
}

impl Table {
    #[inline]
    fn hashing(&self, py: Python<'_>, by_shape: bool) -> PyResult<Hashing<'_>> {
        Ok(Hashing { rules: &self.rules, torch: Torch::get(py)?, by_shape, met_stand_in: false.into() })
    }

    #[inline]
    fn with_user_key(
        &self,
        key: u64,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<u64> {
        let py = args.py();
        match &self.user_key {
            Some(user_key) => {
                Ok(FixedState::default().hash_one((key, user_key.bind(py).call(args, kwargs)?.hash()?)))
            }
            None => Ok(key),
        }
    }
}
