"""Calls of aten operators, recorded from PyTorch's own test samples."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import random
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import exc
from ..._record import DispatchMode
from .._names import Overload, name_of, overload_of
from .cases import Arguments, Case, Packed, leaves, redrawn, tensors_in, walk
from .notation import describe_call
from .verdict import is_loosely_close

_DECORATION = re.compile(
    r"^_+|native_|safe_|_backward(_data)?|_dense|_forward|_with_indices|_flash|_for_cpu|_+$"
)
_ENTRIES = {
    "convolution": "conv",
    "threshold": "relu",
    "to_copy": "to half bfloat16 float long bool",
    "copy": "to clone",
    "bernoulli": "dropout",
    "index": "getitem",
    "scalar_tensor": "scalar_tensor",
    "softmax": "softmax scaled_dot_product",
}
"""Where an operator's samples are, if not under its own name."""
_NOT_SCORED = re.compile(
    r"(bernoulli|cat|copy_|elu_backward|new_(empty|empty_strided|full|ones|zeros)|nonzero|repeat|split|"
    r"split_with_sizes|unsqueeze_|embedding|scatter|native_layer_norm_backward|_fft_c2c|_cudnn_rnn(_backward)?|"
    r"(im2col|col2im|upsample_nearest2d|upsample_bilinear2d)_backward)\."
)
"""The operators that BackendBench leaves out of its opinfo suite."""
_OVERWRITES = re.compile(r"(index_put|index_copy|put|scatter)_?\.")
"""Enlarging a sample repeats its indices, which leaves the result of these open unless they accumulate."""
_LARGE_ELEMENTS = 1 << 17
_LEAST_LARGE = 1000
_LARGE_WORK = 1 << 27
_LARGEST_SAMPLE = 1 << 20
_SAMPLES_PER_ENTRY = 2000


def _database() -> list[Any]:
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except ImportError as error:
        cause = f"PyTorch's OpInfo samples cannot be imported: {error}."
        raise exc.MissingDependency(cause, "Install ferrion[ops].") from None
    return op_db


class _Stop(BaseException):
    """Ends a sample whose rest is of no interest."""


class _Recorder(DispatchMode):
    def __init__(self, note: Callable[[Overload, Arguments, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, overload: Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._note(overload, (args, kwargs or {}), lambda: overload(*args, **kwargs or {}))


def _is_testable(arguments: Arguments, device: str) -> bool:
    for leaf in leaves(arguments):
        if isinstance(leaf, Tensor):
            is_plain = leaf.layout is torch.strided and not (
                leaf.is_complex() or leaf.is_neg() or leaf.is_nested
            )
            is_here = leaf.device.type == device or (leaf.is_cpu and not leaf.dim())
            if not is_plain or not is_here or leaf.numel() > _LARGEST_SAMPLE or leaf._is_zerotensor():
                return False
        elif (
            isinstance(leaf, (complex, torch.Generator))
            or getattr(leaf, "is_complex", False)
            or (isinstance(leaf, torch.device) and leaf.type != device)
        ):
            return False
    tensors = tensors_in(arguments)
    return (
        any(x.device.type == device for x in tensors)
        if tensors
        else bool(arguments[1].get("device") or device == "cpu")
    )


def _case(arguments: Arguments, kind: str, group: str | None = None) -> Case:
    packed = Packed.of(arguments)
    return Case(describe_call(arguments), lambda: packed, kind, group)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A sample that PyTorch itself cannot run gives no test."""
    with warnings.catch_warnings(), contextlib.suppress(Exception, _Stop):
        warnings.simplefilter("ignore")
        yield


def _samples(source: Callable[..., Iterable[Any]] | None, *args: Any, **kwargs: Any) -> list[Any]:
    samples: list[Any] = []

    def collect() -> None:
        samples.extend(itertools.islice(source(*args, **kwargs) if source else (), _SAMPLES_PER_ENTRY))

    # PyTorch inspects the whole stack for its samples, which can take minutes. A new thread's is short.
    with _quietly(), ThreadPoolExecutor(1) as thread:
        thread.submit(collect).result()
    return samples


def comparable_cases(names: Collection[str], device: str, dtype: torch.dtype) -> dict[str, list[Case]]:
    """BackendBench's selection: the samples that are one aten call, which the overload takes as they are."""
    wanted = {overload_of(name) for name in names if not _NOT_SCORED.match(name)}
    cases: dict[str, list[Case]] = defaultdict(list)
    seen: list[Overload] = []

    def note(overload: Overload, _: Arguments, run: Callable[[], Any]) -> Any:
        if seen or overload not in wanted:
            raise _Stop
        seen.append(overload)
        return run()

    for entry in _database() if wanted else ():
        is_listed = (
            "." not in entry.name or "nn.functional" in entry.name
        ) and entry.name != "nonzero_static"
        if not is_listed or dtype not in entry.supported_dtypes(device):
            continue
        for sample in _samples(entry.sample_inputs, device, dtype):
            args, kwargs = (sample.input, *sample.args), sample.kwargs
            seen.clear()
            with _quietly():
                with _Recorder(note):
                    expected = entry.op(*args, **kwargs)
                if is_loosely_close(seen[0](*args, **kwargs), expected):
                    cases[name_of(seen[0])].append(_case((args, kwargs), "comparable", entry.full_name))
    return cases


def _entries_for(name: str) -> list[Any]:
    stem = _DECORATION.sub("", name.partition(".")[0])
    words = _ENTRIES.get(stem, stem).split()

    def titles(entry: Any) -> set[str]:
        return {entry.name.rpartition(".")[2].strip("_"), entry.aten_name or ""}

    exact = [entry for entry in _database() if titles(entry) & set(words)]
    if exact and stem not in _ENTRIES:
        return exact
    is_near = re.compile("|".join(rf"(^|_){re.escape(word)}(\dd|_|$)" for word in words)).search
    return [entry for entry in _database() if any(map(is_near, titles(entry)))]


def _enlarged(entry: Any, arguments: Arguments, chance: random.Random) -> Arguments:
    """Replaces a few sizes, wherever they occur, by larger ones that no tile divides. Indices stay valid."""
    tensors = [x for x in tensors_in(arguments) if x.numel()]
    shapes: list[Any] = [x.shape for x in tensors]
    shapes = shapes or [each for each in arguments[0] if isinstance(each, (tuple, list))]
    sizes = sorted({size for shape in shapes for size in shape if size > 1})
    larger = {size: size for size in chance.sample(sizes, min(len(sizes), chance.choice([1, 2, 3])))}
    limit = _LARGE_ELEMENTS * chance.uniform(0.1, 1)
    results = [y.shape for y in tensors_in(entry.op(*arguments[0], **arguments[1]))]
    while larger:
        counts = [math.prod(larger.get(size, size) for size in shape) for shape in shapes + results]
        # A product passes over its largest tensor for each enlarged size, and a convolution for each weight.
        passes = 8 * counts[1] if "conv" in entry.name else math.prod(larger.values())
        if max(counts) > limit or max(counts) * passes > _LARGE_WORK:
            break
        size = chance.choice(sorted(larger))
        larger[size] = int(larger[size] * 1.3 + 1) | 1

    def grow(x: Tensor) -> Tensor:
        grown = x.detach()
        for dim, size in enumerate(x.shape):
            if size in larger:
                grown = grown.index_select(dim, torch.arange(larger[size], device=x.device) % size)
        if grown.is_floating_point() and grown.shape != x.shape:
            grown = grown * torch.empty_like(grown).uniform_(0.5, 1)
        return grown.requires_grad_(x.requires_grad)

    def grow_shape(value: Any) -> Any:
        is_shape = isinstance(value, (tuple, list)) and any(
            tuple(shape[-len(value) :]) == tuple(value) for shape in shapes if value and not tensors_in(value)
        )
        return tuple(larger.get(size, size) for size in value) if is_shape else value

    args, kwargs = walk(grow, arguments)
    return tuple(map(grow_shape, args)), kwargs


class _Collector:
    """Runs samples forward, backward and in place, and keeps the calls of the wanted overloads."""

    def __init__(self, names: Collection[str], device: str, dtype: torch.dtype) -> None:
        self.found: dict[str, dict[str, Case]] = {name: {} for name in names}
        self._device, self._dtype, self._kind = device, dtype, ""

    def keep(self, name: str, arguments: Arguments, kind: str) -> None:
        is_race = self._kind == "large" and _OVERWRITES.match(name) and arguments[0][-1] is not True
        if name in self.found and not is_race and _is_testable(arguments, self._device):
            text = describe_call(arguments)
            if text not in self.found[name]:
                self.found[name][text] = _case(arguments, kind)

    def _note(self, overload: Overload, arguments: Arguments, run: Callable[[], Any]) -> Any:
        name = name_of(overload)
        in_place = name.replace(".", "_.")
        if name not in self.found and in_place not in self.found:
            return run()
        before = (
            walk(lambda x: x.clone(), arguments)
            if overload._schema.is_mutable or "batch_norm" in name
            else arguments
        )
        try:
            result = run()
        except Exception:
            if self._kind == "invalid":
                self.keep(name, arguments, "invalid")
            raise
        sizes = [y.numel() for y in tensors_in(result)]
        if self._kind != "invalid" and max(sizes, default=0) <= _LARGEST_SAMPLE:
            is_small = (
                0 in sizes or max([0, *sizes, *map(Tensor.numel, tensors_in(arguments))]) < _LEAST_LARGE
            )
            kind = "sample" if self._kind == "large" and is_small else self._kind
            self.keep(name, before, kind)
            if before[0] and isinstance(before[0][0], Tensor):
                self.keep(in_place, before, kind)
        return result

    def run(self, function: Callable[..., Any], arguments: Arguments, kind: str) -> None:
        self._kind = kind
        with _quietly(), _Recorder(self._note):
            results = tensors_in(function(*arguments[0], **arguments[1]))
            results = [y for y in results if y.requires_grad and y.numel() <= _LARGEST_SAMPLE]
            inputs = [x for x in tensors_in(arguments) if x.requires_grad]
            if results and kind != "invalid":
                torch.autograd.grad(results, inputs, list(map(torch.randn_like, results)), allow_unused=True)

    def run_entry(self, entry: Any, chance: random.Random, count: int) -> None:
        supported, device = entry.supported_dtypes(self._device), self._device
        dtype = next((each for each in (self._dtype, torch.int32, torch.bool) if each in supported), None)
        if dtype is None:
            return
        differentiable = entry.supports_autograd and dtype.is_floating_point
        samples = _samples(entry.sample_inputs, device, dtype, requires_grad=differentiable)
        references = _samples(entry.reference_inputs if entry.reference_inputs_func else None, device, dtype)
        errors = [
            each.sample_input
            for each in _samples(entry.error_inputs if entry.error_inputs_func else None, device)
        ]
        for kind, pool in (
            ("sample", samples),
            ("reference", references),
            ("invalid", errors),
            ("large", samples),
        ):
            for sample in chance.sample(pool, min(len(pool), count // 3 + 4 if kind == "large" else count)):
                arguments = (sample.input, *sample.args), sample.kwargs
                with _quietly():
                    self.run(
                        entry.op,
                        _enlarged(entry, arguments, chance) if kind == "large" else arguments,
                        kind,
                    )


def _extras(
    device: str, dtype: torch.dtype, chance: random.Random
) -> Iterator[tuple[Callable[..., Any], Any]]:
    """Overloads that Python reaches only from inside other operators, and so have no samples of their own."""
    aten = torch.ops.aten
    for shape in [
        (),
        (0, 3),
        (7,),
        (3, 1, 5),
        (chance.randrange(101, 301, 2), chance.randrange(101, 301, 2)),
    ]:
        x, y = (torch.randn(shape, device=device).to(dtype) for _ in range(2))
        for packet in ("add", "sub", "mul", "div", "eq", "ne", "ge", "gt", "le", "lt"):
            for number in (2, -0.75):
                yield getattr(aten, packet).Scalar, (x, number)
                yield getattr(aten, packet).Scalar, (x.round(), number)
        for source in (y, y.half(), (y * 9).long(), y.new_ones(())):
            yield aten.copy_.default, (x, source)
        yield aten._safe_softmax.default, (x.masked_fill(y > -0.5, -math.inf), -1)
        yield aten.bernoulli_.float, (x, 0.3)
        for mask in (y > -9, y > 9, y > 3.9, y < 3.9):
            yield aten.all.default, (mask,)
            yield aten.any.default, (mask,)
        for bounds in ((-0.5, 1), (0,), (None, 0.25), (1, -1)):
            yield aten.clamp.default, (x, *bounds)
        yield aten.rsub.Scalar, (x, 1.5, -2)
        yield aten.masked_fill.Scalar, (x, y > 0, 2)
        yield aten.masked_fill.Tensor, (x, y > 0, y.new_ones(()))
        yield aten.new_ones.default, (x, shape)
        yield lambda like: torch.arange(like.numel(), device=device), (x,)
        yield lambda like: torch.arange(like.numel() + 0.5, device=device, dtype=torch.float32), (x,)


def _layers(
    device: str, dtype: torch.dtype, chance: random.Random
) -> Iterator[tuple[Callable[..., Any], Any]]:
    """Widths that are multiples of 16 and long sums, for which kernels often have paths of their own."""

    def tensors(*shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
        return tuple(torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes)

    odd = chance.randrange(9, 19, 2)
    yield torch.mm, tensors((48, 400 * odd), (400 * odd, 80))
    yield F.linear, tensors((20 * odd, 256), (30 * odd + 1, 256), (30 * odd + 1,))
    yield F.conv2d, (*tensors((3, 32, odd, 14), (48, 32, 3, 3), (48,)), chance.choice([1, 2]), 1)
    yield F.softmax, (*tensors((odd, 500 * odd)), 1)
    for keys, is_causal in ((10 * odd, True), (8 * odd + 1, False)):
        heads = tensors((2, 4, 10 * odd, 32), (2, 2, keys, 32), (2, 2, keys, 32))
        mask = None if is_causal else tensors((10 * odd, keys))[0].detach()
        yield (
            functools.partial(F.scaled_dot_product_attention, enable_gqa=True),
            (*heads, mask, 0.0, is_causal),
        )


def _is_valid(name: str, case: Case) -> bool:
    args, kwargs = arguments = case.make().unpack()
    with _quietly():
        results = tensors_in(overload_of(name)(*args, **kwargs))
        is_cast = name == "copy_.default" or any(isinstance(each, torch.dtype) for each in leaves(arguments))
        if not is_cast or results[0].is_floating_point() or results[0].dtype is torch.bool:
            return True
        # Casting a float that does not fit gives an integer that differs from one processor to the next.
        limits, floats = (
            torch.iinfo(results[0].dtype),
            filter(Tensor.is_floating_point, tensors_in(arguments)),
        )
        return all(((x >= limits.min) & (x < limits.max)).all() for x in floats)
    return False


def _selection(name: str, pool: list[Case], count: int, chance: random.Random, device: str) -> list[Case]:
    """Some of each kind, and from those more with new values, other strides and extremes."""
    overload, generator = overload_of(name), torch.Generator(device).manual_seed(chance.getrandbits(63))
    chance.shuffle(pool)

    def some(kind: str, most: int) -> list[Case]:
        fitting = (
            case for case in pool if case.kind == kind and (kind == "invalid" or _is_valid(name, case))
        )
        return list(itertools.islice(fitting, most))

    few = max(count // 4, 1)
    small, large = some("sample", count) + some("reference", few), some("large", few) + some("layer", few)
    derived = []
    for kind in ("fresh", "strided", "extreme"):
        filled = [case for case in small if case.make().storages and len(case.make().storages[0][1]) > 8]
        for case in [*chance.sample(filled, min(few, len(filled))), *large[:1]]:
            with _quietly():
                derived.append(_case(redrawn(overload, case.make(), generator, kind).unpack(), kind))
    return [*small, *large, *(case for case in derived if _is_valid(name, case)), *some("invalid", count)]


def strict_cases(
    names: Collection[str], device: str, dtype: torch.dtype, count: int, seed: int
) -> dict[str, list[Case]]:
    """For each overload, up to `count` of OpInfo's samples and about twice as many harder calls."""
    collector = _Collector(names, device, dtype)
    entries = {entry.full_name: entry for name in sorted(names) for entry in _entries_for(name)}
    # Without cuDNN, a GPU reaches the same overloads as the CPU.
    with torch.backends.cudnn.flags(enabled=False), torch.random.fork_rng([0] if device == "cuda" else []):
        for title, entry in entries.items():
            collector.run_entry(entry, random.Random(f"{seed} {title}"), 2 * count)
        torch.manual_seed(seed)
        for function, args in _extras(device, dtype, random.Random(seed)):
            collector.run(function, (args, {}), "large")
        for function, args in _layers(device, dtype, random.Random(seed)):
            collector.run(function, (args, {}), "layer")
    return {
        name: _selection(name, list(found.values()), count, random.Random(f"{seed} {name}"), device)
        for name, found in collector.found.items()
    }
