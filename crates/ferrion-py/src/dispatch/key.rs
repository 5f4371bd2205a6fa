//! A hash of a call's arguments, which selects the binding whose config and variants the call tries.
//! It only has to be fast and to tell most things apart: each variant's guards decide what runs.

use super::torch::Torch;
use ferrion_runtime::mix;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use std::cell::Cell;

const DEEPEST: u32 = 4;

pub struct KeyRules {
    /// For each parameter, whether it is annotated `hl.constexpr`.
    pub constexpr: Vec<bool>,
    /// `hl.constexpr` itself.
    pub wrapper: Py<PyAny>,
    /// `types.FunctionType`.
    pub function: Py<PyAny>,
}

pub struct Hashing<'a> {
    pub rules: &'a KeyRules,
    pub torch: &'a Torch,
    /// Whether sizes and strides count.
    pub by_shape: bool,
    /// Set on meeting a tensor that no kernel could read, such as those that PyTorch's tracers pass.
    pub met_stand_in: Cell<bool>,
}

impl Hashing<'_> {
    #[inline]
    pub fn call(&self, mut key: u64, args: &Bound<'_, PyTuple>, kwargs: Option<&Bound<'_, PyDict>>) -> u64 {
        for (position, argument) in args.iter_borrowed().enumerate() {
            key = self.add(key, &argument, self.rules.constexpr.get(position) == Some(&true), 0);
        }
        kwargs.filter(|kwargs| !kwargs.is_empty()).map_or(key, |kwargs| self.add(key, kwargs, false, 0))
    }

    fn add(&self, key: u64, value: &Bound<'_, PyAny>, by_value: bool, depth: u32) -> u64 {
        let Hashing { rules, torch, .. } = self;
        let of_tensor = |kind: u64, sizes: &[i64], strides: &[i64]| {
            let shape = sizes.iter().zip(strides).filter(|_| self.by_shape);
            shape.fold(mix(key, kind ^ (sizes.len() as u64) << 16), |key, (&size, &stride)| {
                mix(mix(key, size as u64), stride as u64)
            })
        };
        if let Some(key) = torch.glance(value, of_tensor) {
            return key;
        }
        let class = value.get_type_ptr();
        let key = mix(key, class as u64);
        let by_value = by_value || class.cast() == rules.wrapper.as_ptr();
        let item = |key, item: Bound<'_, PyAny>| self.add(key, &item, by_value, depth + 1);
        if value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() {
            // A NaN hashes by its address, which would make a binding of each call.
            let is_nan = || value.cast::<PyFloat>().is_ok_and(|float| float.value().is_nan());
            if by_value && !is_nan() { mix(key, value.hash().unwrap_or(0) as u64) } else { key }
        } else if value.is_instance_of::<PyString>() || torch.is_dtype_or_device(value) {
            mix(key, value.hash().unwrap_or(0) as u64)
        } else if class.cast() == rules.function.as_ptr() {
            value.getattr(intern!(value.py(), "__code__")).map_or(key, |code| mix(key, code.as_ptr() as u64))
        } else if depth == DEEPEST {
            key
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            tuple.iter().fold(key, item)
        } else if let Ok(list) = value.cast::<PyList>() {
            list.iter().fold(key, item)
        } else if let Ok(dict) = value.cast::<PyDict>() {
            dict.iter().fold(key, |key, (name, value)| item(item(key, name), value))
        } else {
            self.met_stand_in.set(self.met_stand_in.get() || torch.is_tensor(value));
            key
        }
    }
}
