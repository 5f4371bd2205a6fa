//! A hash of a call's arguments, which selects the binding whose config and variants the call tries.
//! It only has to be fast and to tell most things apart: each variant's guards decide what runs, so
//! two calls that collide share a config and nothing else.

use super::torch::Torch;
use foldhash::fast::FixedState;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use std::cell::Cell;
use std::hash::{BuildHasher, Hasher};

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
    /// Set on meeting a tensor of a subclass, or one that no kernel could read, as PyTorch's tracers pass.
    pub met_stand_in: Cell<bool>,
}

impl Hashing<'_> {
    #[inline]
    pub fn call(&self, salt: u64, args: &Bound<'_, PyTuple>, kwargs: Option<&Bound<'_, PyDict>>) -> u64 {
        let mut key = FixedState::default().build_hasher();
        key.write_u64(salt);
        for (position, argument) in args.iter_borrowed().enumerate() {
            self.add(&mut key, &argument, self.rules.constexpr.get(position) == Some(&true), 0);
        }
        if let Some(kwargs) = kwargs.filter(|kwargs| !kwargs.is_empty()) {
            self.add(&mut key, kwargs, false, 0);
        }
        key.finish()
    }

    fn add(&self, key: &mut impl Hasher, value: &Bound<'_, PyAny>, by_value: bool, depth: u32) {
        let Hashing { rules, torch, .. } = self;
        let of_tensor = |kind: u64, sizes: &[i64], strides: &[i64]| {
            key.write_u64(kind ^ (sizes.len() as u64) << 16);
            if self.by_shape {
                sizes.iter().chain(strides).for_each(|&number| key.write_i64(number));
            }
        };
        if torch.is_tensor(value) {
            if torch.glance(value, of_tensor).is_none() || !torch.is_plain_tensor(value) {
                self.met_stand_in.set(true);
            }
            return;
        }
        let class = value.get_type_ptr();
        key.write_usize(class as usize);
        let by_value = by_value || class.cast() == rules.wrapper.as_ptr();
        if value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() {
            // A NaN hashes by its address, which would make a binding of each call.
            if by_value && !value.cast::<PyFloat>().is_ok_and(|float| float.value().is_nan()) {
                key.write_isize(value.hash().unwrap_or(0));
            }
        } else if value.is_instance_of::<PyString>() || torch.is_dtype_or_device(value) {
            key.write_isize(value.hash().unwrap_or(0));
        } else if class.cast() == rules.function.as_ptr() {
            key.write_usize(
                value.getattr(intern!(value.py(), "__code__")).map_or(0, |code| code.as_ptr().addr()),
            );
        } else if depth < DEEPEST {
            let mut add = |item: Bound<'_, PyAny>| self.add(key, &item, by_value, depth + 1);
            if let Ok(tuple) = value.cast::<PyTuple>() {
                tuple.iter().for_each(add);
            } else if let Ok(list) = value.cast::<PyList>() {
                list.iter().for_each(add);
            } else if let Ok(dict) = value.cast::<PyDict>() {
                dict.iter().flat_map(<[_; 2]>::from).for_each(&mut add);
            }
        }
    }
}
