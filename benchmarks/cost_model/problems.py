"""What the cost model is measured on: every suite's kernels, and common ones at many more sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import contenders
import ferrion
import torch
import wide
from wide.common import Maker, Workload


class Problem(NamedTuple):
    workload: Workload
    position: int
    """Which of the workload's kernels it is."""
    is_dynamic: bool = False
    """With dynamic shapes, one binary serves many sizes."""

    @property
    def function(self) -> Callable:
        return self.workload.kernels[self.position]

    def kernel(self) -> ferrion.Kernel:
        settings = contenders.settings_of(self.workload)
        return ferrion.kernel(
            self.function, autotune_effort="none", static_shapes=not self.is_dynamic, **settings
        )

    def arguments(self, make: Maker) -> tuple:
        torch.manual_seed(0)
        return contenders.launches(self.workload, self.workload.inputs(make))[self.position][1]


def _resized(
    workload: Workload, shapes_of: Callable[..., list], *sizes: tuple, dtype=None
) -> dict[str, Problem]:
    def problem(shapes: list) -> Problem:
        def inputs(make: Maker) -> tuple:
            return tuple(make.uniform(*each, low=-1.0, dtype=dtype or torch.bfloat16) for each in shapes)

        own = Workload(workload.name, workload.family, workload.kernels, inputs, workload.reference)
        own.settings.update(workload.settings)
        return Problem(own, 0, is_dynamic=True)

    return {f"{workload.name}:{'x'.join(map(str, each))}": problem(shapes_of(*each)) for each in sizes}


@functools.cache
def problems() -> dict[str, Problem]:
    known, found = wide.load(), {}
    for name, workload in known.items():
        for position, function in enumerate(workload.kernels):
            label = f"{name}.{function.__name__}" if workload.driver else name
            found[label] = Problem(workload, position, is_dynamic=workload.family in ("forward", "gradient"))
    rows = [
        (1, 4096),
        (8, 1024),
        (64, 4096),
        (512, 768),
        (2048, 4096),
        (32768, 128),
        (65536, 768),
        (16, 131072),
    ]
    long = [(8, 4096), (256, 4096), (4096, 64), (4096, 4096), (1 << 20, 16), (32768, 3072)]
    products = [(64, 64, 65536), (16, 4096, 1024), (512, 512, 512), (1024, 768, 8192), (8192, 256, 256)]
    heads = [(12, 128, 64), (12, 1024, 64), (384, 256, 64), (4, 8192, 128), (32, 512, 128), (32, 2048, 128)]
    decoding = [(1, 2, 8192), (1, 8, 512), (1, 8, 4096), (4, 8, 2048), (16, 8, 2048), (64, 8, 1024)]
    for name, shapes_of, sizes, dtype in [
        ("add", lambda n: [[n]] * 2, [(1 << bits,) for bits in (10, 14, 17, 20, 23)], None),
        ("swiglu", lambda m, n: [[m, n]] * 2, rows[:-1], None),
        ("transpose", lambda m, n: [[m, n]], long, None),
        ("softmax", lambda m, n: [[m, n]], rows, None),
        ("layer_norm", lambda m, n: [[m, n], [n], [n]], rows[:-1], None),
        ("column_sums", lambda m, n: [[m, n]], long, None),
        (
            "running_total",
            lambda m, n: [[m, n]],
            [(1, 1 << 16), (1, 1 << 25), (8, 1 << 18), (512, 1 << 14)],
            torch.float32,
        ),
        ("decayed_state", lambda m, n: [[m, n]] * 2, [(512, 4096), (4096, 256), (256, 65536)], None),
        ("matmul_fp32", lambda m, n, k: [[m, k], [k, n]], products, torch.float32),
        ("matmul_tf32", lambda m, n, k: [[m, k], [k, n]], products, torch.float32),
        ("matmul", lambda m, n, k: [[m, k], [k, n]], products, None),
        (
            "batched_matmul",
            lambda b, m, k: [[b, m, k], [b, k, m]],
            [(96, 128, 64), (12, 1024, 64), (8, 64, 4096)],
            None,
        ),
        ("attention", lambda *shape: [shape] * 3, heads, None),
        ("causal_attention", lambda *shape: [shape] * 3, heads, None),
        ("gqa_decode", lambda b, h, n: [[b, h, 4, 128], *[[b, h, n, 128]] * 2], decoding, None),
    ]:
        found |= _resized(known[name], shapes_of, *sizes, dtype=dtype)
    return found
