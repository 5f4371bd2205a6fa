//! Runs an example's kernel on the CPU, or on a GPU if the first argument is `cuda`, and checks it.

use ferrion::cudarc::driver::sys::CUevent_flags;
use ferrion::cudarc::driver::{CudaContext, CudaSlice};
use ferrion::{View, bf16};
use std::time::Instant;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub struct Array {
    pub sizes: Vec<usize>,
    data: Vec<bf16>,
}

impl Array {
    /// Numbers between -1 and 1 that depend on `seed`.
    pub fn random(sizes: &[usize], mut seed: u64) -> Array {
        let mut next = || {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            bf16::from_f32((seed >> 40) as f32 / (1 << 23) as f32 - 1.0)
        };
        Array { sizes: sizes.into(), data: (0..sizes.iter().product()).map(|_| next()).collect() }
    }

    /// Row `index` of all the dimensions before the last.
    pub fn row(&self, index: usize) -> Vec<f32> {
        let length = self.sizes[self.sizes.len() - 1];
        self.data[index * length..][..length].iter().map(|x| x.to_f32()).collect()
    }

    /// Compares the first row, the last and a few between.
    pub fn check(&self, expected: impl Fn(usize) -> Vec<f32>) {
        let rows = self.data.len() / self.sizes[self.sizes.len() - 1];
        for row in (0..=4).map(|part| part * (rows - 1) / 4) {
            let expected = expected(row);
            let slack = expected.iter().fold(0f32, |most, x| most.max(x.abs())) / 64.0;
            assert!(
                self.row(row).iter().zip(&expected).all(|(a, b)| (a - b).abs() <= slack),
                "row {row} is wrong"
            );
        }
    }
}

pub fn on_gpu() -> bool {
    std::env::args().nth(1).is_some_and(|device| device == "cuda")
}

/// Calls `kernel` on views of the inputs and of a new array, prints its time, and gives that array.
pub fn run(
    inputs: &[&Array],
    sizes: &[usize],
    kernel: impl Fn(&[View], &mut View) -> ferrion::Result<()>,
) -> Outcome<Array> {
    let mut out = Array { sizes: sizes.into(), data: vec![bf16::NAN; sizes.iter().product()] };
    let mut times =
        if on_gpu() { run_on_gpu(inputs, &mut out, kernel)? } else { run_on_cpu(inputs, &mut out, kernel)? };
    times.sort_by(f32::total_cmp);
    println!("{:.1} us", times[times.len() / 2] * 1e6);
    Ok(out)
}

fn run_on_cpu(
    inputs: &[&Array],
    out: &mut Array,
    kernel: impl Fn(&[View], &mut View) -> ferrion::Result<()>,
) -> Outcome<Vec<f32>> {
    let inputs = inputs.iter().map(|x| View::new(&x.data, &x.sizes)).collect::<Result<Vec<_>, _>>()?;
    let mut out = View::new_mut(&mut out.data, &out.sizes)?;
    let time = |_| {
        let start = Instant::now();
        kernel(&inputs, &mut out)?;
        Ok(start.elapsed().as_secs_f32())
    };
    (0..11).map(time).collect()
}

/// Each launch starts with a cold L2 cache.
fn run_on_gpu(
    inputs: &[&Array],
    out: &mut Array,
    kernel: impl Fn(&[View], &mut View) -> ferrion::Result<()>,
) -> Outcome<Vec<f32>> {
    let stream = CudaContext::new(0)?.default_stream();
    let buffers =
        inputs.iter().map(|x| stream.clone_htod(&x.data)).collect::<Result<Vec<CudaSlice<bf16>>, _>>()?;
    let views = buffers.iter().zip(inputs).map(|(buffer, x)| View::cuda(&stream, buffer, &x.sizes));
    let views = views.collect::<Result<Vec<_>, _>>()?;
    let (mut result, mut flush) = (stream.clone_htod(&out.data)?, stream.alloc_zeros::<u8>(1 << 28)?);
    let mark = || stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
    let mut events = Vec::new();
    for _ in 0..101 {
        stream.memset_zeros(&mut flush)?;
        let start = mark()?;
        kernel(&views, &mut View::cuda_mut(&stream, &mut result, &out.sizes)?)?;
        events.push((start, mark()?));
    }
    out.data = stream.clone_dtoh(&result)?;
    events.iter().map(|(start, end)| Ok(start.elapsed_ms(end)? * 1e-3)).collect()
}
