//! What the GPU back end tells the runtime about a launch.

use super::thread::Program;
use crate::Remark;
use ferrion_ir::{DType, GridDim, Size, Tensor};

/// The arguments of one `cuTensorMapEncodeTiled`: no interleave, element strides of 1, zeros out of range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMap {
    /// The map's base address is this tensor's.
    pub tensor: Tensor,
    pub element_bytes: u32,
    /// The elements' dtype, if stores through the map add. Otherwise they are described as unsigned integers.
    pub sum: Option<DType>,
    /// Innermost first. A size of 0 at launch is encoded as 1; no copy then reads it.
    pub sizes: Vec<Size>,
    /// In elements, for every dimension but the innermost.
    pub strides: Vec<Size>,
    pub box_sizes: Vec<u32>,
    /// 32, 64 or 128; 0 for none.
    pub swizzle_bytes: u32,
}

/// A compiled root loop. The entry's parameters are each tensor's address, then each scalar in its own
/// dtype, then each tensor map by value. The grid and the block are one-dimensional.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// CUDA C++ that includes no headers.
    pub source: String,
    pub entry: String,
    /// For NVRTC, the architecture among them.
    pub options: Vec<String>,
    pub threads: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    pub tensor_maps: Vec<TensorMap>,
    pub grid: Vec<GridDim>,
    /// Blocks per cluster. The source declares it, so a plain launch does.
    pub cluster: u32,
    pub blocks_per_program: u32,
    /// The most blocks to launch, if each loops over several programs.
    pub resident_blocks: Option<u32>,
    /// Whether `source` declares a `network_` function for each [`ferrion_ir::NetworkCall`] that it makes.
    pub calls_network: bool,
    /// What `source` says, for the simulator.
    pub program: Program,
    pub remarks: Vec<Remark>,
}

impl Compiled {
    /// A second entry of `source`, to be launched after the first with one thread and no parameters. It raises
    /// the assertions that the first could only note. It waits for the first by itself, so it may be launched early.
    pub fn reporter(&self) -> Option<&'static str> {
        self.program.defers_failure.then_some(super::print::REPORTER)
    }

    /// How many blocks to launch. There is nothing to do when it is 0.
    pub fn blocks(&self, scalars: &[u64]) -> u64 {
        let programs = self
            .grid
            .iter()
            .map(|dim| dim.count(scalars))
            .fold(self.blocks_per_program.into(), u64::saturating_mul);
        // Programs are numbered in 32 bits. With more, the count goes out as it is, for the launch to refuse.
        let resident = self.resident_blocks.filter(|_| i32::try_from(programs).is_ok());
        resident.map_or(programs, |resident| programs.min(resident.into()))
    }
}
