"""Times the first call of kernels whose body is repeated, to show how compiling grows with length.

    python compile_time.py [--device cuda|cpu] [--repeats 4]

Each kernel is compiled untuned and uncached with `repeats` copies of its body, and with ten times as many.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from typing import Any

import ferrion
import ferrion.language as hl
import torch
from torch import Tensor


def elementwise(x: Tensor, weights: Tensor, repeats: hl.constexpr) -> Tensor:
    out = torch.empty_like(x)
    for i, j in hl.tile(x.size()):
        value = x[i, j]
        for layer in hl.static_range(repeats):
            value = torch.sigmoid(value * weights[layer, 0, j] + layer) - value.abs()
        out[i, j] = value
    return out


def reductions(x: Tensor, weights: Tensor, repeats: hl.constexpr) -> Tensor:
    out = torch.empty_like(x)
    for i in hl.tile(x.size(0)):
        value = x[i, :].float()
        for layer in hl.static_range(repeats):
            value = torch.softmax(value * weights[layer, 0, :], 1) + value.mean(1, keepdim=True)
        out[i, :] = value
    return out


def products(x: Tensor, weights: Tensor, repeats: hl.constexpr) -> Tensor:
    out = torch.empty_like(x)
    for i in hl.tile(x.size(0)):
        value = x[i, :]
        for layer in hl.static_range(repeats):
            value = torch.relu(value @ weights[layer, :, :])
        out[i, :] = value
    return out


def loops(x: Tensor, weights: Tensor, repeats: hl.constexpr) -> Tensor:
    out = x.new_empty(x.size(0), repeats)
    for i in hl.tile(x.size(0)):
        for layer in hl.static_range(repeats):
            total = hl.zeros([i])
            for j in hl.tile(x.size(1)):
                total += (x[i, j] * weights[layer, 0, j]).sum(1)
            out[i, layer] = total
    return out


def first_call_seconds(function: Callable[..., Tensor], *args: Any) -> float:
    start = time.perf_counter()
    ferrion.kernel(function, autotune_effort="none")(*args).cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args()
    os.environ["FERRION_SKIP_CACHE"] = "1"
    lengths = options.repeats, 10 * options.repeats
    x, weights = (
        torch.randn(shape, device=options.device).bfloat16() for shape in ([1000, 64], [lengths[1], 64, 64])
    )
    first_call_seconds(elementwise, x, weights, 1)  # Loads the compiler and the driver.
    for function in (elementwise, reductions, products, loops):
        short, long = (first_call_seconds(function, x, weights, length) for length in lengths)
        print(
            f"{function.__name__:12} {short:6.2f} s, ten times as long {long:6.2f} s: {long / short:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
