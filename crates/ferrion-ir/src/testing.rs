//! Seeded inputs for tests that run one kernel in two ways and compare all of its memory.

use crate::{DType, Kernel, Memory, Number, PrimaryMap, Tensor};

/// SplitMix64.
#[derive(Clone, Debug)]
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    /// A small number: floats are quarters in `-2..2`, so that most sums of them are exact in any order.
    pub fn number(&mut self, dtype: DType) -> Number {
        match dtype {
            DType::Bool => Number::from_bool(self.below(2) == 1),
            _ if dtype.is_float() => Number::from_float(dtype, self.below(16) as f64 / 4.0 - 2.0),
            _ => Number::from_int(dtype, self.below(8) as i128),
        }
    }
}

/// Tensors are aligned to this, which is more than any kernel assumes.
const ALIGNMENT: usize = 128;

#[derive(Debug)]
struct Buffer {
    dtype: DType,
    /// `ALIGNMENT` bytes longer than the tensor, which starts at its first aligned byte.
    storage: Vec<u8>,
}

impl Buffer {
    fn new(dtype: DType, numbers: &[Number]) -> Self {
        let width = dtype.bytes() as usize;
        let mut buffer = Buffer { dtype, storage: vec![0; numbers.len() * width + ALIGNMENT] };
        let range = buffer.range();
        for (element, number) in buffer.storage[range].chunks_exact_mut(width).zip(numbers) {
            element.copy_from_slice(&number.cast(dtype).bits().to_le_bytes()[..width]);
        }
        buffer
    }

    fn range(&self) -> std::ops::Range<usize> {
        let start = self.storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        start..start + self.storage.len() - ALIGNMENT
    }

    fn numbers(&self) -> Vec<Number> {
        let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let elements = self.storage[self.range()].chunks_exact(self.dtype.bytes() as usize);
        elements.map(|element| Number::from_bits(self.dtype, bits(element))).collect()
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Buffer::new(self.dtype, &self.numbers())
    }
}

/// Separate storage for each tensor of a kernel.
#[derive(Clone, Debug)]
pub struct Buffers(PrimaryMap<Tensor, Buffer>);

impl Buffers {
    /// Fills every tensor from [`Random::number`].
    pub fn random(kernel: &Kernel, scalars: &[u64], seed: u64) -> Self {
        let mut random = Random(seed);
        let buffers = kernel.tensors.values().map(|tensor| {
            let elements = tensor.span_bytes(scalars) / u64::from(tensor.dtype.bytes());
            Buffer::new(tensor.dtype, &Vec::from_iter((0..elements).map(|_| random.number(tensor.dtype))))
        });
        Buffers(buffers.collect())
    }

    pub fn memory(&mut self) -> Memory<'_> {
        let mut memory = Memory::new();
        for buffer in self.0.values_mut() {
            let range = buffer.range();
            memory.push(&mut buffer.storage[range]);
        }
        memory
    }

    /// A tensor's storage, in address order.
    pub fn get(&self, tensor: Tensor) -> Vec<f64> {
        self.0[tensor].numbers().into_iter().map(Number::as_float).collect()
    }

    pub fn set(&mut self, tensor: Tensor, values: impl IntoIterator<Item = f64>) {
        let dtype = self.0[tensor].dtype;
        let numbers = Vec::from_iter(values.into_iter().map(|value| Number::from_float(dtype, value)));
        self.0[tensor] = Buffer::new(dtype, &numbers);
    }

    /// The first element that differs: a float by more than `tolerance * (1 + |expected|)`, any other at all.
    pub fn difference(&self, expected: &Buffers, tolerance: f64) -> Option<String> {
        let close = |found: Number, expected: Number| {
            let (a, b) = (found.as_float(), expected.as_float());
            let near = a == b
                || a.is_nan() && b.is_nan()
                || b.is_finite() && (a - b).abs() <= tolerance * (1.0 + b.abs());
            found == expected || found.dtype().is_float() && near
        };
        self.0.iter().find_map(|(tensor, buffer)| {
            let mut pairs = buffer.numbers().into_iter().zip(expected.0[tensor].numbers()).enumerate();
            let (at, (found, expected)) = pairs.find(|&(_, (found, expected))| !close(found, expected))?;
            Some(format!("element {at} of {tensor} is {found}, not {expected}"))
        })
    }

    #[track_caller]
    pub fn assert_close(&self, expected: &Buffers, tolerance: f64) {
        if let Some(difference) = self.difference(expected, tolerance) {
            panic!("{difference}");
        }
    }
}
