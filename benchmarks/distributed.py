"""Times Ferrion's collectives against those of `torch.distributed`, in turns and in one run.

    torchrun --standalone --nproc-per-node 8 benchmarks/distributed.py --device cuda   # against NCCL
    torchrun --standalone --nproc-per-node 2 benchmarks/distributed.py --device cpu    # against Gloo

A time is the median over rounds of the slowest rank's mean for back-to-back calls, host overhead included.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from ferrion import collectives, symm_mem


def all_reduce(device, dtype, size):
    # Zeros stay finite however often they are summed in place.
    x = torch.zeros(size // dtype.itemsize, dtype=dtype, device=device)

    def peer():
        dist.all_reduce(x)
        return x

    def check():
        expected = x.copy_(torch.arange(x.numel()) % 7 + dist.get_rank()).clone()
        dist.all_reduce(expected)
        torch.testing.assert_close(collectives.all_reduce(x, out=x), expected)
        x.zero_()

    return lambda: collectives.all_reduce(x, out=x), peer, check


def all_reduce_bias_rmsnorm(device, dtype, rows, width):
    x, bias, weight = (torch.randn(shape, device=device).to(dtype) for shape in [(rows, width), width, width])

    def peer():
        dist.all_reduce(total := x.clone())
        return torch.nn.functional.rms_norm(total + bias, [width], weight, 1e-5)

    return lambda: collectives.all_reduce_bias_rmsnorm(x, bias, weight), peer, None


def matrices(device, dtype, rows, depth, width):
    return torch.randn(rows, depth, device=device).to(dtype), torch.randn(depth, width, device=device).div(
        depth**0.5
    ).to(dtype)


def matmul_reduce_scatter(device, dtype, rows, depth, width):
    a, b = matrices(device, dtype, rows * dist.get_world_size(), depth, width)

    def peer():
        dist.reduce_scatter_tensor(out := a.new_empty(rows, width), a @ b)
        return out

    return lambda: collectives.matmul_reduce_scatter(a, b), peer, None


def all_gather_matmul(device, dtype, rows, depth, width):
    a, b = matrices(device, dtype, rows, depth, width)

    def peer():
        dist.all_gather_into_tensor(whole := a.new_empty(rows * dist.get_world_size(), depth), a)
        return whole @ b

    return lambda: collectives.all_gather_matmul(a, b), peer, None


CASES = {
    "cpu": [
        *((all_reduce, size) for size in (16 << 10, 1 << 20, 16 << 20)),
        (all_reduce_bias_rmsnorm, 128, 1024),
        (matmul_reduce_scatter, 128, 512, 512),
        (all_gather_matmul, 128, 512, 512),
    ],
    "cuda": [
        *((all_reduce, size) for size in (16 << 10, 512 << 10, 4 << 20, 16 << 20, 64 << 20)),
        (all_reduce_bias_rmsnorm, 128, 4096),
        (matmul_reduce_scatter, 1024, 2048, 8192),
        (all_gather_matmul, 1024, 8192, 2048),
    ],
}


def seconds_per_call(run, calls, device):
    run()  # It also lines the ranks up.
    symm_mem.check()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    symm_mem.check()
    slowest = torch.tensor((time.perf_counter() - start) / calls, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", choices=list(CASES), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--only", help="the name of one collective")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    device = options.device
    backend, dtype = ("nccl", torch.bfloat16) if device == "cuda" else ("gloo", torch.float32)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    say = print if dist.get_rank() == 0 else lambda _: None
    title = f"{dist.get_world_size()} ranks, {dtype}"
    say(f"{title:46}{'Ferrion, us':>12}{f'{backend}, us':>12}{'speed-up':>10}")
    for make, *sizes in CASES[device]:
        if options.only in (None, make.__name__):
            *runs, check = make(device, dtype, *sizes)
            check() if check else torch.testing.assert_close(*(run() for run in runs), atol=0.2, rtol=0.05)
            calls = [min(max(int(0.02 / seconds_per_call(run, 2, device)), 2), 200) for run in runs]
            rounds = [
                [seconds_per_call(*each, device) for each in zip(runs, calls, strict=True)]
                for _ in range(options.rounds)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            say(f"{f'{make.__name__} {sizes}':46}{ours * 1e6:12.1f}{theirs * 1e6:12.1f}{theirs / ours:10.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
