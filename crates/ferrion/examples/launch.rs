//! What a launch costs the host, beside a bare `cuLaunchKernel`: `cargo run --release --example launch`.

use ferrion::cudarc::driver::{CudaContext, DevicePtr, result};
use ferrion::{Effort, Kernel, Tensor, View, tile};
use std::time::Instant;

const LAUNCHES: u32 = 500;
const EMPTY_KERNEL: &std::ffi::CStr = c".version 7.0\n.target sm_80\n.address_size 64\n\
    .visible .entry empty(.param .u64 a, .param .u64 b, .param .u64 c) { ret; }";

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn add(a: Tensor, b: Tensor, out: Tensor) {
    tile(a.size(0), |tile| out.store(tile, a.load(tile) + b.load(tile)));
}

/// The microseconds that queueing takes, in a batch too short to fill the queue.
fn time(mut launch: impl FnMut() -> Outcome) -> Outcome<f64> {
    let start = Instant::now();
    (0..LAUNCHES).try_for_each(|_| launch())?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(LAUNCHES))
}

fn main() -> Outcome {
    let stream = CudaContext::new(0)?.default_stream();
    let (x, mut out) = (stream.clone_htod(&[1f32; 1024])?, stream.alloc_zeros::<f32>(1024)?);
    let kernel = Kernel::new(add).effort(Effort::None);
    // SAFETY: the text is a whole module.
    let empty = unsafe {
        result::module::get_function(
            result::module::load_data(EMPTY_KERNEL.as_ptr().cast())?,
            c"empty".into(),
        )?
    };
    let mut address = x.device_ptr(&stream).0;
    let mut parameters = [(&raw mut address).cast(); 3];
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    for _ in 0..21 {
        ours.push(time(|| {
            let (a, b) = (View::cuda(&stream, &x, [1024])?, View::cuda(&stream, &x, [1024])?);
            // SAFETY: the tensors have one size.
            Ok(unsafe { kernel.launch((a, b, View::cuda_mut(&stream, &mut out, [1024])?)) }?)
        })?);
        stream.synchronize()?;
        bare.push(time(|| {
            // SAFETY: the kernel takes three addresses, and reads none.
            Ok(unsafe {
                result::launch_kernel(empty, (1, 1, 1), (128, 1, 1), 0, stream.cu_stream(), &mut parameters)
            }?)
        })?);
        stream.synchronize()?;
    }
    assert_eq!(stream.clone_dtoh(&out)?, [2.0; 1024]);
    let [ours, bare] = [ours, bare].map(|mut times| *times.select_nth_unstable_by(10, f64::total_cmp).1);
    println!("{ours:.2} us with its views, {:.2} times the {bare:.2} us of cuLaunchKernel", ours / bare);
    Ok(())
}
