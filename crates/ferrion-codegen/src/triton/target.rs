//! The GPUs that Triton is printed for.

use crate::gpu::{self, Feature};

const MOST_THREADS: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub vendor: Vendor,
    pub warp_lanes: u32,
    /// Whether a dot of `F32` may be asked for in TF32.
    pub has_tf32: bool,
    /// The NVIDIA generation that it is most like, with its own multiprocessors and shared memory. The passes and
    /// the cost model work with this.
    pub model: gpu::Target,
}

impl Target {
    /// The GPUs of AMD that can be printed for without being here: MI300X, MI355X and RX 9070 XT.
    pub const AMD: [(&'static str, Target); 3] = [
        ("gfx942", Target::amd(true, false, 64, 304, 65_536)),
        ("gfx950", Target::amd(false, true, 64, 256, 163_840)),
        ("gfx1201", Target::amd(false, true, 32, 64, 65_536)),
    ];

    pub fn nvidia(gpu: gpu::Target) -> Target {
        let gpu = gpu::Target { capability: gpu.machine, ..gpu };
        // Triton reaches the tensor cores of the large Blackwells, which want a Hopper's tiles.
        let capability = if gpu.has(Feature::Multicast) { gpu::Target::H100.capability } else { gpu.machine };
        let model = gpu::Target { capability, ..gpu };
        Target { vendor: Vendor::Nvidia, warp_lanes: 32, has_tf32: model.has(Feature::WideProducts), model }
    }

    /// A GPU of AMD or Intel, from what Triton's driver says of it.
    pub fn foreign(vendor: Vendor, arch: &str, warp_lanes: u32, multiprocessors: u32, shared: u32) -> Target {
        let known = Target::AMD.into_iter().find(|(name, _)| *name == arch).map(|(_, target)| target);
        let like = known.unwrap_or(Target::amd(false, false, warp_lanes, multiprocessors, shared));
        let model = gpu::Target { multiprocessors, shared_bytes: shared, ..like.model };
        Target { vendor, model, ..like }
    }

    const fn amd(
        has_tf32: bool,
        has_fp8: bool,
        warp_lanes: u32,
        multiprocessors: u32,
        shared: u32,
    ) -> Target {
        let model = gpu::Target::new(if has_fp8 { 89 } else { 80 }, multiprocessors, shared);
        Target { vendor: Vendor::Amd, warp_lanes, has_tf32, model }
    }

    pub fn most_warps(&self) -> u32 {
        MOST_THREADS / self.warp_lanes
    }

    /// AMD's pipeline passes loads through registers, which hold one turn's.
    pub fn most_stages(&self) -> u32 {
        if self.vendor == Vendor::Amd { 2 } else { 8 }
    }
}
