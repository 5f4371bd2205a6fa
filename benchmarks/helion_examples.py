"""Times kernels of Helion's own examples under Ferrion and under Helion, neither tuned, in one run.

    python helion_examples.py PATH_TO_HELION [--more] [--only a,b] [--jobs 4]

It needs a GPU and the `helion` package. Each example's file is imported once for each compiler, any config
that it states is dropped, and the two results must agree. The timing is that of `compare.py`.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from ferrion.compat._aliases import modules as ferrion_as_helion
from timing import check, median_us
from wide import import_dsl

DEVICE = "cuda"
TOLERANCE = 1e-2
Arguments = tuple[Any, ...]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def single(*shape: int) -> torch.Tensor:
    return normal(*shape, dtype=torch.float32)


def below(limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.randint(limit, shape, device=DEVICE, dtype=dtype)


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(lengths.dtype)


def jagged(rows: int, longest: int, *features: int) -> Arguments:
    offsets = offsets_of(below(longest, rows) + 1)
    return single(int(offsets[-1]), *features), offsets


def experts(tokens: int, width: int, count: int) -> Arguments:
    choice = below(count, tokens)
    sizes = choice.bincount(minlength=count).int()
    routing = sizes, offsets_of(sizes), choice.argsort().int(), int(sizes.max())
    return normal(tokens, width), normal(count, width, width), *routing


def decays(*shape: int, dim: int = -1) -> torch.Tensor:
    return (-0.01 * single(*shape).abs()).cumsum(dim)


def chunk_state() -> Arguments:
    steps = normal(4, 32, 16, 256), decays(4, 32, 16, 256).bfloat16()
    return normal(4, 4096, 1, 128), normal(4, 4096, 32, 64), *steps


def chunk_scan() -> Arguments:
    c, *rest = chunk_state()
    return normal(4, 16, 1, 256, 256), *rest, c, normal(4, 16, 32, 64, 128), normal(32)


def gated_delta() -> Arguments:
    k, w = (normal(4, 4096, 32, 64) / 16 for _ in range(2))
    return k, w, normal(4, 4096, 32, 128), decays(4, 4096, 32, dim=1), 64


def fp8(*shape: int) -> torch.Tensor:
    return normal(*shape, dtype=torch.float8_e4m3fn)


EXAMPLES: dict[str, Callable[[], Arguments]] = {
    "add.add": lambda: (normal(8192, 8192), normal(8192, 8192)),
    "geglu._geglu": lambda: (normal(4, 2048, 8192), normal(4, 2048, 8192)),
    "low_mem_dropout.low_mem_dropout": lambda: (0.25, single(1 << 25), 123),
    "embedding.embedding": lambda: (below(32000, 8, 2048, dtype=torch.int32), normal(32000, 4096)),
    "rope.rope_fwd": lambda: (normal(4, 32, 2048, 128), normal(4, 8, 2048, 128), *normal(2, 4, 2048, 128)),
    "softmax.softmax": lambda: (normal(8192, 8192),),
    "layer_norm.layer_norm_fwd": lambda: (normal(4096, 10240), [10240], normal(10240), normal(10240)),
    "rms_norm.rms_norm_bwd": lambda: (*normal(2, 8192, 4096), normal(4096), single(8192, 1)),
    "cross_entropy.cross_entropy": lambda: (single(2048, 32000), below(32000, 2048)),
    "kl_div.kl_div_forward": lambda: (single(2048, 32768).log_softmax(1), single(2048, 32768).softmax(1)),
    "matmul.matmul": lambda: (normal(4096, 4096), normal(4096, 4096)),
    "matmul_split_k.matmul_split_k": lambda: (single(64, 32768), single(32768, 64)),
    "fp8_gemm.fp8_gemm": lambda: (fp8(4096, 4096), fp8(4096, 4096).T),
    "int4_gemm.matmul_bf16_int4": lambda: (normal(256, 4096), below(256, 2048, 4096).to(torch.int8)),
    "moe_matmul_ogs.moe_matmul_ogs": lambda: experts(8192, 1024, 16),
    "attention.attention": lambda: tuple(normal(3, 4, 16, 2048, 128)),
    "jagged_softmax.jagged_softmax_kernel": lambda: jagged(4096, 64, 128),
    "segment_reduction.segmented_reduction_helion": lambda: (
        below(10000, 200000).sort().values,
        single(200000, 128),
        10000,
    ),
    "mamba2_chunk_scan.helion_mamba2_chunk_scan_kernel": chunk_scan,
    "gdn_fwd_h.helion_gdn_fwd_h": gated_delta,
}
MORE: dict[str, Callable[[], Arguments]] = {
    "concatenate.concat2d_dim1": lambda: (single(8192, 1500), single(8192, 2500)),
    "sum.sum_kernel": lambda: (single(5120, 10240),),
    "softmax.softmax_two_pass": lambda: (normal(8192, 8192),),
    "welford.welford": lambda: (single(1536), single(1536), single(32768, 1536)),
    "layer_norm.layer_norm_bwd": lambda: (*normal(2, 8192, 4096), *single(2, 8192), normal(4096)),
    "bmm.bmm": lambda: (normal(16, 512, 768), normal(16, 768, 1024)),
    "matmul_layernorm.matmul_layernorm": lambda: (normal(8192, 1024), normal(1024, 256), *normal(2, 256)),
    "gather_gemv.gather_gemv": lambda: (normal(8, 4096, 4096), below(8, 2, dtype=torch.int32), normal(4096)),
    "grouped_gemm.grouped_gemm_jagged": lambda: (
        normal(8192, 1024),
        normal(1024, 1024),
        offsets_of(torch.full([16], 512, device=DEVICE, dtype=torch.int32)),
    ),
    "attention.causal_attention": lambda: tuple(normal(3, 4, 16, 2048, 64)),
    "jagged_dense_add.jagged_dense_add_2d": lambda: (*jagged(4096, 5000), single(4096, 5000)),
    "mamba2_chunk_state.helion_mamba2_chunk_state_kernel": chunk_state,
}


@contextmanager
def serving(dsl: str) -> Iterator[ModuleType]:
    """Inside it, `import helion` gives `dsl`."""
    import_dsl("helion")
    aliases = ferrion_as_helion() if dsl == "ferrion" else {}
    real = {name: sys.modules[name] for name in aliases if name in sys.modules}
    sys.modules.update(aliases)
    try:
        yield sys.modules["helion"]
    finally:
        for name in aliases:
            del sys.modules[name]
        sys.modules.update(real)


def untuned(dsl: str, checkout: Path, example: str) -> Callable[..., Any]:
    file, _, function = example.partition(".")
    spec = importlib.util.spec_from_file_location(f"{dsl}_{file}", checkout / "examples" / f"{file}.py")
    assert spec and spec.loader
    with serving(dsl) as helion:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    kernel = getattr(module, function)
    settings = {name: getattr(kernel.settings, name) for name in ("static_shapes", "ignore_warnings")}
    return helion.kernel(kernel.fn, autotune_effort="none", **settings)


def prepare(checkout: Path, example: str) -> tuple[dict[str, Callable[..., Any]], Arguments]:
    torch.manual_seed(0)
    args = (EXAMPLES | MORE)[example]()
    contenders = {dsl: untuned(dsl, checkout, example) for dsl in ("ferrion", "helion")}
    check(*(kernel(*args) for kernel in contenders.values()), TOLERANCE)
    return contenders, args


def measure(checkout: Path, examples: list[str], all_ready: Any, gpu: Any) -> dict[str, dict[str, float]]:
    """Workers compile side by side, and then have the GPU to themselves one after another."""
    ready, rows = {}, {}
    for example in examples:
        try:
            ready[example] = prepare(checkout, example)
        except Exception as problem:  # One failure must not cost the whole run.
            print(f"{example} FAILED: {problem!r:.300}", flush=True)
    all_ready.wait()
    with gpu:
        for example, (contenders, args) in ready.items():
            calls = {dsl: functools.partial(kernel, *args) for dsl, kernel in contenders.items()}
            us = rows[example] = median_us(calls, DEVICE)
            cells = "".join(f"  {name} {time:9.1f} us" for name, time in us.items())
            print(f"{example:52}{cells}  {us['helion'] / us['ferrion']:6.2f}x", flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path, help="the root of a checkout of Helion")
    parser.add_argument("--more", action="store_true", help="run twelve others in place of the twenty")
    parser.add_argument("--only", help="the examples to run, each by its file or as file.kernel")
    parser.add_argument("--jobs", type=int, default=4, help="processes that compile")
    parser.add_argument("--json", type=Path, help="also write the times here")
    options = parser.parse_args()
    examples = list(MORE if options.more else EXAMPLES)
    if options.only:
        wanted = set(options.only.split(","))
        examples = [each for each in EXAMPLES | MORE if wanted & {each, each.partition(".")[0]}]
    if not examples or options.jobs < 1 or not (options.checkout / "examples").is_dir():
        parser.error("give a checkout that has examples/, examples that exist, and at least one job")

    jobs, context = min(options.jobs, len(examples)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        turns = manager.Barrier(jobs), manager.Lock()
        parts = [pool.submit(measure, options.checkout, examples[job::jobs], *turns) for job in range(jobs)]
        rows = {example: us for part in parts for example, us in part.result().items()}
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if ratios := [us["helion"] / us["ferrion"] for us in rows.values()]:
        mean = statistics.geometric_mean(ratios)
        print(
            f"ferrion speed-up, geometric mean: {mean:.2f}x (worst {min(ratios):.2f}x, {len(ratios)} kernels)"
        )
    return int(len(rows) < len(examples))


if __name__ == "__main__":
    sys.exit(main())
