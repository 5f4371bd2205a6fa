//! The paths and guards of `ferrion._guards`, in the form that is evaluated at every launch.

use super::torch::Torch;
use pyo3::exceptions::{PyLookupError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString, PyTuple};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Size(usize),
    Stride(usize),
}

enum Step {
    /// The index is kept as a number too, for tuples.
    Item(Py<PyAny>, Option<usize>),
    Attribute(Py<PyString>),
    Root(Py<PyAny>),
    Call(Py<PyTuple>, Option<Py<PyDict>>),
    Through(Py<PyAny>),
}

impl Step {
    fn parse(kind: &str, key: Bound<'_, PyAny>) -> PyResult<Step> {
        Ok(match kind {
            "item" => Step::Item(
                key.clone().unbind(),
                key.cast_exact::<PyInt>().ok().and_then(|n| n.extract().ok()),
            ),
            "attr" => Step::Attribute(PyString::intern(key.py(), &key.extract::<String>()?).unbind()),
            "root" => Step::Root(key.getattr("value")?.unbind()),
            "call" => {
                let (args, named): (Py<PyTuple>, Bound<'_, PyTuple>) = key.extract()?;
                let named = (!named.is_empty()).then(|| PyDict::from_sequence(&named)).transpose()?;
                Step::Call(args, named.map(Bound::unbind))
            }
            "through" => Step::Through(key.unbind()),
            _ => return Err(PyValueError::new_err(format!("a path cannot have the step {kind:?} here"))),
        })
    }

    #[inline]
    fn take<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = object.py();
        match self {
            Step::Item(key, index) => match (object.cast_exact::<PyTuple>(), index) {
                (Ok(tuple), &Some(index)) => tuple.get_item(index),
                _ => object.get_item(key),
            },
            Step::Attribute(name) => object.getattr(name),
            Step::Root(root) => Ok(root.bind(py).clone()),
            Step::Call(args, named) => object.call(args.bind(py), named.as_ref().map(|named| named.bind(py))),
            Step::Through(function) => function.bind(py).call1((object,)),
        }
    }

    /// Whether `object` has no such item or attribute.
    fn is_absent(&self, object: &Bound<'_, PyAny>) -> Option<bool> {
        match (self, object.cast_exact::<PyDict>()) {
            (Step::Item(key, _), Ok(dict)) => dict.contains(key).ok().map(|is_there| !is_there),
            (Step::Attribute(name), _) => object.hasattr(name).ok().map(|is_there| !is_there),
            _ => {
                Some(self.take(object).is_err_and(|error| error.is_instance_of::<PyLookupError>(object.py())))
            }
        }
    }
}

pub struct Path {
    steps: Vec<Step>,
    /// What is read of the tensor that the steps lead to.
    pub measure: Option<Measure>,
}

pub enum Found<'py> {
    Object(Bound<'py, PyAny>),
    Int(i64),
}

impl Found<'_> {
    /// An int that is no bool.
    pub fn int(&self) -> Option<i64> {
        match self {
            Found::Int(value) => Some(*value),
            Found::Object(object) if object.is_instance_of::<PyBool>() => None,
            Found::Object(object) => object.cast::<PyInt>().ok()?.extract().ok(),
        }
    }
}

impl Path {
    pub fn parse(path: &Bound<'_, PyAny>) -> PyResult<Path> {
        let mut parsed = Path { steps: Vec::new(), measure: None };
        for (kind, key) in path.extract::<Vec<(String, Bound<'_, PyAny>)>>()? {
            match kind.as_str() {
                "size" => parsed.measure = Some(Measure::Size(key.extract()?)),
                "stride" => parsed.measure = Some(Measure::Stride(key.extract()?)),
                _ => parsed.steps.push(Step::parse(&kind, key)?),
            }
        }
        Ok(parsed)
    }

    /// The object that the steps lead to.
    #[inline]
    pub fn object<'py>(&self, inputs: &Bound<'py, PyTuple>) -> Option<Bound<'py, PyAny>> {
        let (first, rest) = self.steps.split_first()?;
        rest.iter().try_fold(first.take(inputs).ok()?, |object, step| step.take(&object).ok())
    }

    #[inline]
    pub fn follow<'py>(&self, torch: &Torch, inputs: &Bound<'py, PyTuple>) -> Option<Found<'py>> {
        let object = self.object(inputs)?;
        let Some(measure) = self.measure else { return Some(Found::Object(object)) };
        let py = inputs.py();
        let value = match (torch.tensor(&object), measure) {
            (Some(tensor), Measure::Size(dim)) => *tensor.sizes.get(dim)?,
            (Some(tensor), Measure::Stride(dim)) => *tensor.strides.get(dim)?,
            // Device code may measure a tensor that it could not read.
            (None, Measure::Size(dim)) => {
                object.call_method1(intern!(py, "size"), (dim,)).ok()?.extract().ok()?
            }
            (None, Measure::Stride(dim)) => {
                object.call_method1(intern!(py, "stride"), (dim,)).ok()?.extract().ok()?
            }
        };
        Some(Found::Int(value))
    }
}

enum Test {
    Is(Py<PyAny>),
    EqualsInt(i64),
    Equals(Py<PyAny>),
    Type(Py<PyAny>),
    Length(usize),
    Keys(Py<PyTuple>),
    Same(Path),
    Lacks(Step),
    /// Whether it is the very object at the path.
    Identical(Path, bool),
}

pub struct Guard {
    path: Path,
    test: Test,
}

impl Guard {
    pub fn parse(guard: &Bound<'_, PyAny>) -> PyResult<Guard> {
        let expected = guard.getattr("expected")?;
        let test = match guard.getattr("test")?.extract::<String>()?.as_str() {
            "is" => Test::Is(expected.unbind()),
            "equals" => match expected.cast_exact::<PyInt>().ok().and_then(|int| int.extract().ok()) {
                Some(value) => Test::EqualsInt(value),
                None => Test::Equals(expected.unbind()),
            },
            "type" => Test::Type(expected.unbind()),
            "len" => Test::Length(expected.extract()?),
            "keys" => Test::Keys(expected.extract()?),
            "same" => Test::Same(Path::parse(&expected)?),
            "lacks" => {
                let (kind, key): (String, _) = expected.extract()?;
                Test::Lacks(Step::parse(&kind, key)?)
            }
            "alias" => Test::Identical(Path::parse(&expected)?, true),
            "other" => Test::Identical(Path::parse(&expected)?, false),
            other => return Err(PyValueError::new_err(format!("there is no guard named {other:?}"))),
        };
        Ok(Guard { path: Path::parse(&guard.getattr("path")?)?, test })
    }

    #[inline]
    pub fn holds(&self, torch: &Torch, inputs: &Bound<'_, PyTuple>) -> bool {
        self.outcome(torch, inputs) == Some(true)
    }

    fn outcome(&self, torch: &Torch, inputs: &Bound<'_, PyTuple>) -> Option<bool> {
        let py = inputs.py();
        let found = self.path.follow(torch, inputs)?;
        Some(match (&self.test, &found) {
            (Test::EqualsInt(expected), Found::Int(value)) => value == expected,
            (Test::EqualsInt(expected), Found::Object(object)) => {
                object.cast_exact::<PyInt>().ok()?.extract::<i64>().ok()? == *expected
            }
            (Test::Same(other), _) => found.int()? == other.follow(torch, inputs)?.int()?,
            (_, Found::Int(_)) => false,
            (Test::Is(expected), Found::Object(object)) => object.is(expected),
            (Test::Equals(expected), Found::Object(object)) => is_equal(object, expected.bind(py))?,
            (Test::Type(expected), Found::Object(object)) => {
                object.get_type_ptr().cast() == expected.as_ptr()
            }
            (Test::Length(expected), Found::Object(object)) => object.len().ok()? == *expected,
            (Test::Keys(expected), Found::Object(object)) => {
                let mut keys = object.try_iter().ok()?;
                let next_is = |key| keys.next().and_then(|found| is_equal(&found.ok()?, &key)) == Some(true);
                object.len().ok()? == expected.bind(py).len() && expected.bind(py).iter().all(next_is)
            }
            (Test::Lacks(step), Found::Object(object)) => step.is_absent(object)?,
            (Test::Identical(other, expected), Found::Object(object)) => {
                object.is(other.object(inputs)?) == *expected
            }
        })
    }
}

/// Floats are compared by their bits: a NaN is a constant like any other, and `-0.0` is not `0.0`.
fn is_equal(object: &Bound<'_, PyAny>, expected: &Bound<'_, PyAny>) -> Option<bool> {
    if object.is(expected) || object.get_type_ptr() != expected.get_type_ptr() {
        return Some(object.is(expected));
    }
    match (object.cast::<PyFloat>(), expected.cast::<PyFloat>()) {
        (Ok(a), Ok(b)) => Some(a.value().to_bits() == b.value().to_bits()),
        _ => object.eq(expected).ok(),
    }
}
