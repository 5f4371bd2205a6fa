//! Copies of results, and how rounding is told from a wrong one.

use crate::cuda::{Gpu, Stream};
use crate::{Device, TensorArgument};
use ferrion_ir::{DType, Error, Number, Result};

/// A larger tensor is compared in this many windows, spread evenly from its first element to its last. All of it
/// would take longer than compiling and timing the candidate.
const WINDOWS: u64 = 64;
const WINDOW_ELEMENTS: u64 = 1 << 15;

/// What is left out depends on the dtype.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tolerance {
    pub absolute: Option<f64>,
    pub relative: Option<f64>,
}

pub struct Sample {
    dtype: DType,
    sizes: Vec<i64>,
    bytes: Vec<u8>,
}

impl Sample {
    /// On a GPU the tensor must be contiguous.
    ///
    /// # Safety
    /// The tensor must be readable, after all that is queued on `stream`.
    pub unsafe fn take(tensor: &TensorArgument, stream: Stream) -> Result<Sample> {
        let width = u64::from(tensor.dtype.bytes());
        let dims = tensor.sizes.iter().zip(&tensor.strides).rev().map(|(&n, &step)| (n as u64, step as u64));
        let elements: u64 = dims.clone().map(|(size, _)| size).product();
        // This many neighbours in index are also neighbours in memory.
        let run = dims
            .clone()
            .filter(|&(size, _)| size != 1)
            .try_fold(1, |run, (size, stride)| if stride == run { Ok(run * size) } else { Err(run) });
        let run = run.unwrap_or_else(|run| run).max(1);
        if tensor.device != Device::Cpu && run < elements {
            return Err(Error::internal("a result on a GPU is not contiguous"));
        }
        let mut bytes = Vec::new();
        for window in windows(elements) {
            let mut next = window.start;
            while next < window.end {
                let step = |(rest, offset), (size, stride)| (rest / size, offset + rest % size * stride);
                let address = tensor.address + dims.clone().fold((next, 0), step).1 * width;
                let (count, filled) = ((run - next % run).min(window.end - next), bytes.len());
                bytes.resize(filled + (count * width) as usize, 0);
                let part = &mut bytes[filled..];
                // SAFETY: these are `count` neighbouring elements of the tensor.
                unsafe {
                    match tensor.device {
                        Device::Cpu => part.as_mut_ptr().copy_from(address as *const u8, part.len()),
                        Device::Cuda(ordinal) => Gpu::get(ordinal)?.download(address, part, stream)?,
                    }
                }
                next += count;
            }
        }
        Ok(Sample { dtype: tensor.dtype, sizes: tensor.sizes.to_vec(), bytes })
    }

    /// How it differs from `expected` beyond rounding, if it does.
    pub fn difference(&self, expected: &Sample, tolerance: Tolerance) -> Option<String> {
        if self.sizes != expected.sizes {
            return Some(format!("got the shape {:?} where {:?} was expected", self.sizes, expected.sizes));
        }
        if (self.dtype, &self.bytes) == (expected.dtype, &expected.bytes) {
            return None;
        }
        let share = match self.dtype.bytes().min(expected.dtype.bytes()) {
            _ if !self.dtype.is_float() => 0.0,
            // Two steps of fp8, and a few of bfloat16.
            1 => 0.26,
            2 => 3e-2,
            // Kernels with wide results often round on the way, in TF32 or by casting.
            _ => 1e-2,
        };
        let (got, wanted) = (self.numbers(), expected.numbers());
        let finite = |number: f64| if number.is_finite() { number.abs() } else { 0.0 };
        let typical = wanted.iter().copied().map(finite).sum::<f64>() / wanted.len() as f64;
        let largest = wanted.iter().copied().map(finite).fold(0.0, f64::max);
        // A small value that is a sum of large ones has their rounding error. So single values are judged against
        // the largest, and only the mean error against the mean. A quantised value may round the other way.
        let usual = if matches!(self.dtype, DType::I8 | DType::U8) {
            1.0
        } else {
            share * typical.max(largest / 4.0)
        };
        let (absolute, relative) = (tolerance.absolute.unwrap_or(usual), tolerance.relative.unwrap_or(share));
        let mut error = 0.0;
        for (&got, &wanted) in got.iter().zip(&wanted) {
            let is_close = wanted.is_finite() && (got - wanted).abs() <= absolute + relative * wanted.abs();
            if !(is_close || got == wanted || (got.is_nan() && wanted.is_nan())) {
                return Some(format!("got {} where {} was expected", got as f32, wanted as f32));
            }
            error += finite(got - wanted);
        }
        let error = error / wanted.len() as f64;
        (tolerance.absolute.is_none() && self.dtype.is_float() && error > share.max(relative) * typical)
            .then(|| format!("got values of about {typical:.2e} that are off by {error:.2e} on average"))
    }

    fn numbers(&self) -> Vec<f64> {
        let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let elements = self.bytes.chunks(self.dtype.bytes() as usize).map(bits);
        elements.map(|bits| Number::from_bits(self.dtype, bits).cast(DType::F64).as_float()).collect()
    }
}

fn windows(elements: u64) -> impl Iterator<Item = std::ops::Range<u64>> {
    let (count, length) =
        if elements > WINDOWS * WINDOW_ELEMENTS { (WINDOWS, WINDOW_ELEMENTS) } else { (1, elements) };
    (0..count)
        .map(move |nth| nth * (elements - length) / (WINDOWS - 1))
        .map(move |start| start..start + length)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(numbers: &[f32], sizes: &[i64], strides: &[i64]) -> Sample {
        let (address, sizes, strides) = (numbers.as_ptr() as u64, sizes.into(), strides.into());
        let tensor = TensorArgument { address, device: Device::Cpu, dtype: DType::F32, sizes, strides };
        // SAFETY: each test's layout lies within its numbers.
        unsafe { Sample::take(&tensor, Stream::default()) }.unwrap()
    }

    #[test]
    fn a_sample_is_bounded_and_reaches_both_ends() {
        let found: Vec<_> = windows(10_000_004).collect();
        assert_eq!((found.len() as u64, found[0].start, found[63].end), (WINDOWS, 0, 10_000_004));
    }

    #[test]
    fn elements_are_taken_in_the_order_of_their_indices() {
        let numbers = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
        assert_eq!(sample(&numbers, &[3, 2], &[1, 3]).numbers(), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
        assert_eq!(sample(&numbers, &[2, 1, 2], &[3, 9, 1]).numbers(), [0.0, 1.0, 3.0, 4.0]);
        assert_eq!(sample(&numbers, &[2, 0], &[1, 1]).numbers(), [0.0; 0]);
    }

    #[test]
    fn rounding_beside_large_values_passes_but_a_small_error_everywhere_does_not() {
        let mut wanted = [0.01; 500];
        (wanted[0], wanted[1]) = (0.0005, 3.0);
        let difference = |got: [f32; 500]| {
            sample(&got, &[500], &[1]).difference(&sample(&wanted, &[500], &[1]), Tolerance::default())
        };
        assert_eq!(difference(std::array::from_fn(|at| if at == 0 { 0.002 } else { wanted[at] })), None);
        assert!(difference(wanted.map(|number| number + 0.002)).unwrap().ends_with("on average"));
    }
}
