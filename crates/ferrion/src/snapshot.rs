//! Copies of a tensor's contents, with which tuning restores its arguments and compares its candidates.

use crate::arguments::Call;
use ferrion_ir::{DType, Number, Result};
use ferrion_runtime::cuda::Gpu;
use ferrion_runtime::{Device, TensorArgument};

/// A sample is this many windows, spread evenly. Copying a large result from a GPU would take longer than
/// compiling and timing the candidate.
const WINDOWS: usize = 64;
const WINDOW_BYTES: usize = 1 << 14;

#[derive(Clone, Copy)]
pub enum Part {
    Whole,
    Sample,
}

pub struct Snapshot {
    dtype: DType,
    /// The addresses of equally long stretches, whose contents follow one another in `bytes`.
    starts: Vec<u64>,
    length: usize,
    bytes: Vec<u8>,
}

impl Snapshot {
    /// `tensor` is one of the call's.
    pub fn take(call: &Call, tensor: &TensorArgument, part: Part) -> Result<Snapshot> {
        let (starts, length) = match part {
            Part::Whole => runs(tensor),
            Part::Sample => sample(runs(tensor)),
        };
        let mut bytes = vec![0; starts.len() * length];
        for (&start, stretch) in starts.iter().zip(bytes.chunks_mut(length.max(1))) {
            // SAFETY: the stretch lies within the tensor, which the call has borrowed.
            unsafe { call.read(start, stretch) }?;
        }
        Ok(Snapshot { dtype: tensor.dtype, starts, length, bytes })
    }

    /// # Safety
    /// It must have been taken of a tensor that `call` has borrowed mutably.
    pub unsafe fn put_back(&self, call: &Call) -> Result<()> {
        for (&start, stretch) in self.starts.iter().zip(self.bytes.chunks(self.length.max(1))) {
            // SAFETY: the stretch lies within that tensor.
            unsafe { call.write(start, stretch) }?;
        }
        Ok(())
    }

    /// Whether two results differ by no more than rounding.
    pub fn agrees_with(&self, expected: &Snapshot) -> bool {
        if self.bytes == expected.bytes {
            return true;
        }
        let expected = expected.numbers();
        let typical =
            expected.iter().filter(|x| x.is_finite()).map(|x| x.abs()).sum::<f64>() / expected.len() as f64;
        let slack = |wanted: f64| match self.dtype {
            DType::I8 | DType::U8 => 1.0,
            dtype if dtype.is_float() => 3e-2 * (typical + wanted.abs()),
            _ => 0.0,
        };
        (self.numbers().into_iter().zip(expected)).all(|(got, wanted)| {
            got == wanted || (got.is_nan() && wanted.is_nan()) || (got - wanted).abs() <= slack(wanted)
        })
    }

    fn numbers(&self) -> Vec<f64> {
        let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let elements = self.bytes.chunks(self.dtype.bytes() as usize).map(bits);
        elements.map(|bits| Number::from_bits(self.dtype, bits).cast(DType::F64).as_float()).collect()
    }
}

impl Call<'_> {
    /// # Safety
    /// `address` must start `bytes.len()` bytes of one of the call's tensors.
    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe {
            match self.device() {
                Device::Cpu => {
                    std::ptr::copy_nonoverlapping(address as *const u8, bytes.as_mut_ptr(), bytes.len())
                }
                Device::Cuda(ordinal) => Gpu::get(ordinal)?.download(address, bytes, self.stream())?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Call::read`], and the tensor must be mutable.
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe {
            match self.device() {
                Device::Cpu => std::ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, bytes.len()),
                Device::Cuda(ordinal) => Gpu::get(ordinal)?.upload(address, bytes, self.stream())?,
            }
        }
        Ok(())
    }
}

/// A tensor's memory as runs of equal length: their addresses, and that length in bytes. The gaps between
/// them may belong to another borrow.
fn runs(tensor: &TensorArgument) -> (Vec<u64>, usize) {
    let mut dims: Vec<(u64, u64)> = tensor
        .strides
        .iter()
        .zip(&tensor.sizes)
        .map(|(&stride, &size)| (stride as u64, size as u64))
        .collect();
    dims.sort_unstable();
    let element = u64::from(tensor.dtype.bytes());
    let (mut starts, mut length) = (vec![tensor.address], 1);
    for (stride, size) in dims {
        if stride == length {
            length *= size;
        } else {
            starts = (0..size)
                .flat_map(|at| starts.iter().map(move |start| start + at * stride * element))
                .collect();
        }
    }
    (starts, (length * element) as usize)
}

/// Windows of those runs, the first byte and the last among them.
fn sample((starts, length): (Vec<u64>, usize)) -> (Vec<u64>, usize) {
    let window = length.min(WINDOW_BYTES);
    let per_run = length.div_ceil(window.max(1));
    let count = starts.len() * per_run;
    let chosen = count.min(WINDOWS * WINDOW_BYTES / window.max(1));
    let address = |nth: usize| {
        let index = nth * (count - 1) / (chosen - 1).max(1);
        starts[index / per_run] + (index % per_run * window).min(length - window) as u64
    };
    ((0..chosen).map(address).collect(), window)
}

#[test]
fn a_sample_is_bounded_and_reaches_both_ends() {
    let (starts, length) = sample((vec![0, 1 << 30], 10_000_004));
    assert_eq!((starts.len(), length), (WINDOWS, WINDOW_BYTES));
    assert_eq!((starts[0], starts[WINDOWS - 1] + length as u64), (0, (1 << 30) + 10_000_004));
    assert_eq!(sample((vec![8, 80], 12)), (vec![8, 80], 12));
    assert!(sample((vec![8], 0)).0.is_empty());
}
