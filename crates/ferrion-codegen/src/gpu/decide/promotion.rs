//! Tensor cores keep only about 14 bits of a running sum of fp8 products, which spoils a long one. So they sum
//! short parts of it, each from zero, and ordinary additions *promote* each part into the float32 sum.

use crate::gpu::roles::{Roles, SPARE_REGISTERS};
use ferrion_ir::{DType, Kernel, Value};

/// The products in one part, as in cuBLAS and DeepGEMM (DeepSeek-V3's report, section 3.3.2).
pub const PART_DEPTH: u64 = 128;
/// A narrower `wgmma` waits for shared memory more than it multiplies.
const LEAST_PART_REGISTERS: u32 = 32;

/// Whether a dot that adds `depth` products of `lhs` to `acc` is summed in parts.
pub fn is_promoted(kernel: &Kernel, lhs: Value, acc: Value, depth: u64) -> bool {
    let is_one_part = depth <= PART_DEPTH && kernel.constant(acc).is_some_and(|start| !start.as_bool());
    matches!(kernel.dtype(lhs), DType::F8E4M3 | DType::F8E5M2) && !kernel.fast_math && !is_one_part
}

/// The registers that the parts in flight may take, in a thread whose sums take `sum_registers`.
pub fn part_registers(roles: &Roles, sum_registers: u32) -> u32 {
    let free = roles.consumers.registers.saturating_sub(sum_registers + SPARE_REGISTERS);
    1 << free.max(LEAST_PART_REGISTERS).ilog2()
}
