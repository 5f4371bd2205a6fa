//! The paths and guards of `ferrion._guards`, in the form that is evaluated at every launch.

use super::torch::Torch;
use pyo3::exceptions::PyValueError;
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
            match (kind.as_str(), parsed.measure) {
                ("item", None) => parsed.steps.push(Step::Item(key.clone().unbind(), key.extract().ok())),
                ("attr", None) => {
                    let name = PyString::intern(path.py(), &key.extract::<String>()?);
                    parsed.steps.push(Step::Attribute(name.unbind()));
                }
                ("size", None) => parsed.measure = Some(Measure::Size(key.extract()?)),
                ("stride", None) => parsed.measure = Some(Measure::Stride(key.extract()?)),
                _ => return Err(PyValueError::new_err(format!("a path cannot have the step {kind:?} here"))),
            }
        }
        Ok(parsed)
    }

    /// The object that the steps lead to.
    #[inline]
    pub fn object<'py>(&self, inputs: &Bound<'py, PyTuple>) -> Option<Bound<'py, PyAny>> {
        let mut object = inputs.clone().into_any();
        for step in &self.steps {
            object = match step {
                Step::Item(key, index) => match (object.cast_exact::<PyTuple>(), index) {
                    (Ok(tuple), &Some(index)) => tuple.get_item(index),
                    _ => object.get_item(key),
                },
                Step::Attribute(name) => object.getattr(name),
            }
            .ok()?;
        }
        Some(object)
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
    Keys(Py<PyAny>),
    Same(Path),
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
            "keys" => Test::Keys(expected.unbind()),
            "same" => Test::Same(Path::parse(&expected)?),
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
                object.cast::<PyDict>().ok()?.keys().to_tuple().eq(expected).ok()?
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
