"""Times the two overlapped products on one GPU, as rank 0 of a group that is emulated.

    python benchmarks/overlap.py [--ranks 8] [--shape 16384 3584 8192] [--link 370]

The other ranks' memory is local, and they reach every barrier at once. Each fetch from them is held back to
the link's pace. It is made by a kernel on the few multiprocessors that the product leaves free, where real
peers would use a copy engine. Stores to them run at the pace of local memory. So no link is measured.
"""

import argparse
import statistics

import torch
import torch.distributed as dist
from ferrion import collectives
from ferrion._ranks import group as groups
from ferrion._ranks.board import Board
from ferrion._ranks.handle import Handle, registry
from ferrion._ranks.topology import Topology
from ferrion.collectives import _copies, _products


def mirrors(size, ranks, device):
    """Pads for which rank 0's signal to each rank is also that rank's answer."""
    storage = torch.zeros(size + 4 * ranks, dtype=torch.uint8, device=device).untyped_storage()
    return [
        torch.empty(0, dtype=torch.uint8, device=device).set_(storage[4 * rank :][:size])
        for rank in range(ranks)
    ]


def emulated_group(ranks, size, device):
    """The group's name, and a workspace of `size` bytes for each rank."""
    group = groups.Group("emulated", 0, ranks, Board(dist.HashStore(), 0, 1))
    group.topologies[device] = Topology()
    group.controls[device] = groups.Control(group, mirrors(groups.CONTROL_BYTES, ranks, device))
    workspaces = [torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(ranks)]
    registry.add(Handle(group, workspaces, mirrors(1 << 16, ranks, device)))
    return group, workspaces


def milliseconds(run, calls=10):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def hold_fetches_back(gigabytes_a_second):
    cycles_a_millisecond = 10**6 / milliseconds(lambda: torch.cuda._sleep(10**6))
    fetch, clock = _copies.Fetcher.fetch, torch.cuda.Stream(priority=-1)

    def paced(self, to, source):
        clock.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(clock):
            torch.cuda._sleep(int(to.nbytes / gigabytes_a_second / 1e6 * cycles_a_millisecond))
        fetch(self, to, source)
        torch.cuda.current_stream().wait_stream(clock)

    _copies.Fetcher.fetch = paced


def checked_runs(ranks, rows, width, depth, device):
    share = rows // ranks
    a, b = (
        torch.randn(rows, depth, device=device).bfloat16(),
        (torch.randn(depth, width, device=device) / depth**0.5).bfloat16(),
    )
    group, workspaces = emulated_group(ranks, 2 * max(rows * width, share * depth), device)
    options, out = {"group": group.name, "workspace": workspaces[0]}, a.new_empty(rows, width)
    runs = {
        "PyTorch's product alone": lambda: a @ b,
        "Ferrion's product alone": lambda: _products.scaled_matmul(a, b, None, None, out),
        "matmul_reduce_scatter": lambda: collectives.matmul_reduce_scatter(a, b, **options),
        "all_gather_matmul": lambda: collectives.all_gather_matmul(a[:share], b, **options),
    }
    want, memory = a @ b, [each.view(a.dtype) for each in workspaces]
    runs["Ferrion's product alone"]()
    own = runs["matmul_reduce_scatter"]()
    sent = torch.cat([each[: share * width].view(share, width) for each in memory])
    for each, shard in zip(memory, a.chunk(ranks), strict=True):
        each[: shard.numel()] = shard.flatten()
    got = [out, own, sent, runs["all_gather_matmul"]()]
    group.check()
    torch.testing.assert_close(got, [want, want[:share], want, want], rtol=2e-2, atol=2e-2)
    return group, runs


def report(runs, rounds):
    samples = [[milliseconds(run) for run in runs.values()] for _ in range(rounds)]
    times = list(map(statistics.median, zip(*samples, strict=True)))
    print(f"{torch.cuda.get_device_name():26}{'us':>8}{'to PyTorch':>12}{'to Ferrion':>12}")
    for name, time in zip(runs, times, strict=True):
        print(f"{name:26}{time * 1000:8.0f}{time / times[0]:12.3f}{time / times[1]:12.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--shape", type=int, nargs=3, default=[16384, 3584, 8192], metavar=("M", "N", "K"))
    parser.add_argument("--link", type=float, default=370, help="GB/s; an H100's NVLink has at most 450")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    hold_fetches_back(options.link)
    group, runs = checked_runs(
        options.ranks, *options.shape, torch.device("cuda", torch.cuda.current_device())
    )
    report(runs, options.rounds)
    group.check()


if __name__ == "__main__":
    main()
