"""One kernel, over mapped memory and as a group that spans nodes compiles it.

Under `torchrun` this file runs that kernel through NVSHMEM's own library, on one GPU for each rank.
"""

import os
import sys

import ferrion
import ferrion.language as hl
import pytest
import torch
import torch.distributed as dist
from ferrion import _debug, collectives, exc, nvshmem, symm_mem
from ferrion._ranks import group as groups
from ferrion._ranks import handle as handles
from ferrion._ranks.board import Board
from ranks import Rank, on_ranks


@ferrion.kernel
def around_the_ring(source, inbox, pulled, swapped, spread, flags, call):
    out = torch.empty_like(inbox)
    for _ in hl.grid(1):
        size = nvshmem.n_pes()
        right, left = ((nvshmem.my_pe() + step) % size for step in (1, -1))
        nvshmem.barrier_all()
        nvshmem.get(pulled, source, 2, right, source_offset=1)
        nvshmem.putmem_signal_block(inbox, source, 16, flags, call, nvshmem.SIGNAL_SET, right)
        nvshmem.signal_op(flags, 2, nvshmem.SIGNAL_ADD, left, index=1)
        nvshmem.signal_wait_until(flags, nvshmem.CMP_EQ, call)
        nvshmem.signal_wait_until(flags, nvshmem.CMP_GT, 2 * call - 1, index=1)
        out[:] = inbox[:] * 1000 + pulled[:]
        nvshmem.alltoall(nvshmem.TEAM_WORLD, swapped, source, 2)
        nvshmem.broadcast(nvshmem.TEAM_WORLD, spread, source, 2, call % size)
    return out


def check_ring(r, calls):
    counts = (2 * r.size + 1, 2, 2, 2 * r.size, 2, 2)
    source, _, _, swapped, spread, _ = tensors = [r.share(torch.zeros(count).long()) for count in counts]
    everyones = torch.arange(r.size * counts[0], device=source.device).view(r.size, -1)
    for call in range(1, calls + 1):
        r.dawdle(0.1)
        source.copy_(everyones.add_(1)[r.rank])
        got = around_the_ring(*tensors, call)
        assert torch.equal(got, everyones[r.left, :2] * 1000 + everyones[r.right, 1:3])
        assert torch.equal(swapped, everyones[:, 2 * r.rank :][:, :2].flatten())
        assert torch.equal(spread, everyones[call % r.size, :2])
    r.meet()


@on_ranks(2)
def test_over_mapped_memory(r):
    check_ring(r, 5)


@pytest.fixture
def distant(monkeypatch):
    """Makes symmetric tensors as rank 0 of two nodes sees them. They serve only to compile."""
    monkeypatch.setattr(groups, "_groups", {})
    group, unmapped = groups.Group("distant", 0, 2, Board(None, 0, 2)), torch.empty(0, dtype=torch.uint8)
    monkeypatch.setattr(group.board, "exchange", lambda *_: ["here", "there"])
    assert group.stranger() == 1

    def parts(size):
        return [torch.zeros(size, dtype=torch.uint8), unmapped]

    def make(count, dtype=torch.int64):
        handles.registry.add(handle := handles.Handle(group, parts(count * dtype.itemsize), parts(64)))
        return handle.get_buffer(0, [count], dtype)

    group.controls[torch.device("cpu")] = groups.Control(group, parts(groups.CONTROL_BYTES))
    yield make
    for handle in list(group.handles):
        handles.registry.remove(handle)


@pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="NVSHMEM comes with CUDA")
def test_it_links_with_nvshmem(distant):
    arguments = (*map(distant, (5, 2, 2, 4, 2, 2)), 1)
    (cuda,) = _debug.code(around_the_ring, arguments, target="sm_90")
    for call in ("put", "get", "signal", "test", "fence", "quiet"):
        assert f" = network_{call}(" in cuda.source
    assert ".nc" not in cuda.source and "#include" not in cuda.source
    is_executable = cuda.cubin[16] == 2  # ELF's type: nothing is left to resolve.
    assert (
        is_executable and b"nvshmemi_device_state_d" in cuda.cubin and b"nvshmemi_transfer_rma" in cuda.cubin
    )
    with pytest.raises(exc.Unsupported, match="only a real GPU"):
        _debug.code(around_the_ring, arguments)


@ferrion.kernel
def attempt(x, other, operation: hl.constexpr):
    for _ in hl.grid(1):
        if operation == "put":
            nvshmem.put(x, other, 2, 1)
        elif operation == "signal":
            nvshmem.signal_op(other, 1, nvshmem.SIGNAL_SET, 1)
        elif operation == "reduce":
            nvshmem.reduce(nvshmem.TEAM_WORLD, other, x, 2, "sum")
        else:
            hl.rank_barrier(x)


def test_what_cannot_cross_a_network_is_refused(distant):
    x = distant(2)
    for other, operation, kind, cause in [
        (torch.zeros_like(x), "put", exc.NotSymmetric, "`other` is not the rank's own symmetric memory"),
        (distant(1, torch.int32), "signal", exc.InvalidAPIUsage, "has 64 bits, but `other` is torch.int32"),
        (distant(2), "reduce", exc.NotSymmetric, "rank 1 is on another node"),
        (x, "barrier", exc.NotSymmetric, "rank 1 is on another node"),
    ]:
        with pytest.raises(kind, match=cause):
            _debug.ir(attempt, (x, other, operation))
    with pytest.raises(exc.NotSymmetric, match="rank 1 is on another node"):
        symm_mem.get_remote_tensors(x, "distant")


if __name__ == "__main__":
    import ranks
    import torch.distributed._symmetric_memory as torch_symm_mem

    ranks.DEVICE, os.environ["FERRION_NODE"] = "cuda", os.environ["RANK"]
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    torch_symm_mem.set_backend("NVSHMEM")
    check_ring(Rank(dist.get_rank(), dist.get_world_size(), dist.group.WORLD), 20)
    # Within a node, each pair goes its own way. A hidden allocation would wait for the world.
    del os.environ["FERRION_NODE"]
    pair, _ = dist.new_subgroups(2)
    workspace, x = symm_mem.empty(8, device="cuda"), torch.ones(8, device="cuda")
    if dist.get_rank() < 2:
        for given in (None, workspace):
            assert collectives.all_reduce(x, pair, workspace=given).eq(2).all()
        symm_mem.check(pair)
    dist.barrier()
    print(f"rank {dist.get_rank()} agrees")
    dist.destroy_process_group()
