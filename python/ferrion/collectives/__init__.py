"""Collectives, alone and fused with the work beside them, written in the kernel language.

All ranks of `group` (by default the world) make each call, in one order and with equal shapes. A group within
one node works through `workspace`, a tensor from `ferrion.symm_mem.empty`, or else through one that is kept
here. Any other group moves its data with `torch.distributed`. Sums are taken in rank order, those of narrow
floats in float32, so all ranks get the same bits either way. Nothing here is differentiable.
"""

from ._products import all_gather_matmul, matmul_reduce_scatter
from ._sums import all_reduce, all_reduce_bias_rmsnorm

__all__ = ["all_gather_matmul", "all_reduce", "all_reduce_bias_rmsnorm", "matmul_reduce_scatter"]
