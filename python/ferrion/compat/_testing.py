"""What Helion's examples import from `helion._testing`: a device, a checker and a timer."""

from __future__ import annotations

import functools
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from .._backend import default_device
from .._ranks.exchange import is_symmetric
from .._ranks.group import resolve

__all__ = [
    "DEVICE",
    "HALF_DTYPE",
    "LONG_INT_TYPE",
    "assert_close_with_mismatch_tolerance",
    "do_bench",
    "import_path",
    "run_example",
]

DEVICE = torch.device(default_device().type)
HALF_DTYPE = torch.float16
LONG_INT_TYPE = torch.int64

_Function = Callable[..., Any]
_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
    "all": list,
}


def import_path(filename: Path) -> ModuleType:
    name = f"_imported_by_path.{filename.stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, filename)
        if spec is None or spec.loader is None:
            raise ImportError(f"{filename} is not a Python file")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]


def _milliseconds(function: Callable[[], object]) -> float:
    if DEVICE.type != "cuda":
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) * 1e3
    before, after = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    before.record()
    function()
    after.record()
    after.synchronize()
    return before.elapsed_time(after)


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def _least_of_all_ranks(calls: int, group_name: str | None) -> int:
    """Ranks that made unequally many calls would leave barriers unmatched."""
    if group_name is None or not _has_ranks():
        return calls
    group = resolve(group_name)
    return int(min(group.board.exchange("to time a function", calls, group.timeout)))


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    process_group_name: str | None = None,
    **_hints: object,
) -> Any:
    """Milliseconds for a call of `fn`, from `rep` ms of calls that follow `warmup` ms of them.

    All ranks of the process group that it is given must call it.
    """
    fn()
    times: list[float] = []
    for budget in (warmup, rep):
        start = time.perf_counter()
        _milliseconds(fn)
        calls = _least_of_all_ranks(int(budget / 1e3 / (time.perf_counter() - start)), process_group_name)
        times = [_milliseconds(fn) for _ in range(max(calls, 1))]
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = torch.tensor(times).quantile(torch.tensor(quantiles)).tolist()
    return found[0] if len(found) == 1 else found


def assert_close_with_mismatch_tolerance(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    atol: float = 1e-4,
    rtol: float = 1e-4,
    max_mismatch_pct: float = 0.01,
    max_mismatched_abs_diff: float | None = None,
) -> None:
    """Lets a share of the elements (0.01 is 1%) be out of tolerance, each by a limited amount."""
    assert actual.shape == expected.shape, f"the shape is {actual.shape}, not {expected.shape}"
    wrong = ~torch.isclose(actual, expected, rtol=rtol, atol=atol)
    if wrong.any():
        share, worst = wrong.float().mean().item(), (actual - expected)[wrong].abs().max().item()
        assert share <= max_mismatch_pct, f"{share:.3%} of the elements are out of tolerance"
        assert max_mismatched_abs_diff is None or worst <= max_mismatched_abs_diff, f"one is off by {worst}"


def _fresh(arguments: Sequence[Any]) -> list[Any]:
    """Copies, so that a function which writes to its arguments does not change what the next one sees. A copy
    of symmetric memory would be ordinary, so that stays.
    """
    return [
        each.detach().clone().requires_grad_(each.requires_grad)
        if isinstance(each, torch.Tensor) and not (_has_ranks() and is_symmetric(each))
        else each
        for each in arguments
    ]


def _observe(function: _Function, arguments: Sequence[Any], backward: bool) -> list[torch.Tensor | None]:
    """The function's results, and then the gradient of each argument that wants one."""
    arguments = _fresh(arguments)
    result = function(*arguments)
    observed: list[torch.Tensor | None] = list(result) if isinstance(result, (tuple, list)) else [result]
    if backward:
        upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
        result.backward(upstream.to(result))
        observed += [each.grad for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad]
    return [None if each is None else each.detach().float() for each in observed]


def check_agreement(
    functions: Mapping[str, _Function],
    reference: _Function,
    args: Sequence[Any],
    *,
    rtol: float = 1e-2,
    atol: float = 1e-1,
    max_mismatch_pct: float | None = None,
    max_mismatched_abs_diff: float | None = None,
    bwd: bool = False,
    **_timing_hints: object,
) -> None:
    expected = _observe(reference, args, bwd)
    for name, function in functions.items():
        for got, want in zip(_observe(function, args, bwd), expected, strict=True):
            if max_mismatch_pct is None or got is None or want is None:
                torch.testing.assert_close(got, want, rtol=rtol, atol=atol, msg=f"{name}: {{}}".format)
            else:
                limits = {
                    "max_mismatch_pct": max_mismatch_pct,
                    "max_mismatched_abs_diff": max_mismatched_abs_diff,
                }
                assert_close_with_mismatch_tolerance(got, want, rtol=rtol, atol=atol, **limits)  # type: ignore[arg-type]


def run_example(
    kernel_fn: _Function | dict[str, _Function],
    baseline_fn: _Function | dict[str, _Function],
    args: Sequence[Any],
    kernel_name: str = "ferrion",
    baseline_name: str = "torch",
    **options: Any,
) -> dict[str, float]:
    """Checks the kernels against the first baseline, then prints and returns every function's time in ms."""
    kernels = kernel_fn if isinstance(kernel_fn, dict) else {kernel_name: kernel_fn}
    baselines = baseline_fn if isinstance(baseline_fn, dict) else {baseline_name: baseline_fn}
    check_agreement(kernels, next(iter(baselines.values())), args, **options)
    times, group_name = {}, options.get("process_group_name") or (resolve().name if _has_ranks() else None)
    for name, function in {**kernels, **baselines}.items():
        run = functools.partial(function, *_fresh(args))
        times[name] = do_bench(run, process_group_name=group_name)
    fastest_baseline = min(times[name] for name in baselines)
    for name, taken in times.items():
        print(f"{name:<24}{taken:>12.4f} ms{fastest_baseline / taken:>8.2f}x", file=sys.stderr)
    return times
