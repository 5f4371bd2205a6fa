"""An MLP whose hidden units are split over the ranks. The second product and its all-reduce are one kernel.

    torchrun --standalone --nproc-per-node 2 examples/distributed/tensor_parallel_mlp.py [cpu | cuda]

By default it takes the GPUs if there are any. Ranks share them if there are too few, which is slow.
"""

import os
import sys

import ferrion
import ferrion.language as hl
import torch
import torch.distributed as dist
from ferrion import collectives, symm_mem


@ferrion.kernel
def matmul_all_reduce(a, b, buffer, group: hl.ProcessGroupName):
    out = torch.empty_like(buffer)
    buffers = symm_mem.get_remote_tensors(buffer, group)
    for rows, columns in hl.tile(out.shape):
        product = hl.zeros([rows, columns])
        for inner in hl.tile(a.size(1)):
            product = torch.addmm(product, a[rows, inner], b[inner, columns])
        buffer[rows, columns] = product
        hl.rank_barrier(buffer)  # Every rank has written this tile.
        out[rows, columns] = sum(each[rows, columns].float() for each in buffers)
        hl.rank_barrier(buffer, acquire=False)  # Every rank has read it, so the next call may overwrite it.
    return out


def main(device):
    rank, size, tokens, width, hidden = dist.get_rank(), dist.get_world_size(), 24, 96, 128
    torch.manual_seed(0)
    x = torch.randn(size * tokens, width).to(device)
    up = (torch.randn(width, size * hidden) / width**0.5).to(device)
    down = (torch.randn(size * hidden, width) / hidden**0.5).to(device)
    want = torch.relu(x @ up) @ down
    own_up, own_down = up.chunk(size, 1)[rank], down.chunk(size, 0)[rank]

    # Every rank has all tokens.
    buffer = symm_mem.empty(x.shape, device=device)
    got = matmul_all_reduce(torch.relu(x @ own_up), own_down, buffer, dist.group.WORLD.group_name)
    torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)

    # With sequence parallelism, each has only its own before and after.
    activations = torch.relu(collectives.all_gather_matmul(x.chunk(size)[rank], own_up))
    got = collectives.matmul_reduce_scatter(activations, own_down)
    torch.testing.assert_close(got, want.chunk(size)[rank], atol=2e-2, rtol=2e-2)

    symm_mem.check()
    print(f"rank {rank} of {size} on {device} agrees with the whole MLP")


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")  # Within a node, the ranks need it only to meet.
    main(device)
    dist.destroy_process_group()
