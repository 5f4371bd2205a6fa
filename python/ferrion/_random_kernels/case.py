"""One random kernel with its arguments, and its form as a file."""

from __future__ import annotations

import json
import linecache
import math
import re
import types
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

GUARD = 16
"""Elements of storage after each tensor, which must stay as they are."""

REFERENCE_ONLY = re.compile("«(.*?)»")
"""Text that only the PyTorch reference runs, such as a mask that the language applies by itself."""


@dataclass
class TensorSpec:
    name: str
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int = GUARD
    low: int = -4
    high: int = 4
    tolerance: float = 0.0
    storage_of: str | None = None
    varies: bool = False
    """Whether only its length is read, and may differ from call to call."""

    def storage(self, seed: int) -> torch.Tensor:
        span = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        generator = torch.Generator().manual_seed(seed + int(re.sub(r"\D", "", self.name)))
        numbers = torch.randint(
            self.low, self.high + 1, [self.offset + span + 1 + GUARD], generator=generator
        )
        return numbers.to(getattr(torch, self.dtype))


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


@dataclass
class Line:
    text: str
    body: list[Line] = field(default_factory=list)
    simpler: list[str] = field(default_factory=list)
    """Other texts that keep the kernel valid, for the shrinker."""


def render(lines: list[Line], depth: int = 1) -> str:
    text = "".join(
        "    " * depth + line.text + "\n" + (render(line.body, depth + 1) if line.text.endswith(":") else "")
        for line in lines
    )
    return text or "    " * depth + "pass\n"


PLACES = {
    "s": "{}",
    "glob": "{}",
    "attr": "options.{}",
    "deep": "options.inner.{}",
    "shared": "Options.{}",
    "item": "table['{}']",
    "cell": "{}()",
}
"""How a kernel reads a scalar, by the letters of its name. Only `s` is an argument."""


class World:
    """The Python state around a kernel: where its scalars live, and what its host code has done."""

    def __init__(self) -> None:
        self.options: Any = type("Options", (), {})()
        self.options.inner = types.SimpleNamespace()
        self.effects, self.generator = (
            types.SimpleNamespace(count=0, log=[]),
            torch.Generator().manual_seed(1),
        )
        self.globals: dict[str, Any] = {
            "torch": torch,
            "F": torch.nn.functional,
            **COMBINERS,
            "table": {},
            **vars(self),
        }
        self.globals["Options"] = type(self.options)

    def set(self, name: str, value: int) -> None:
        """Changes a scalar in place, as a program would between two calls."""
        match name.rstrip("0123456789"):
            case "glob":
                self.globals[name] = value
            case "attr":
                setattr(self.options, name, value)
            case "deep":
                setattr(self.options.inner, name, value)
            case "shared":
                setattr(type(self.options), name, value)
            case "item":
                self.globals["table"][name] = value
            case "cell":
                self.globals.setdefault(name, lambda: value).__closure__[0].cell_contents = value

    def history(self) -> tuple[str, list[int]]:
        return repr(self.effects), self.generator.get_state().tolist()


@dataclass
class Case:
    seed: int
    lines: list[Line]
    tensors: list[TensorSpec]
    scalars: dict[str, int]
    settings: dict[str, Any]
    gradients: bool = False
    """Whether its gradients are compared, in place of its memory."""

    def used(self) -> tuple[list[TensorSpec], dict[str, int]]:
        """The tensors and the scalars that the kernel names."""
        words = set(re.findall(r"\w+", render(self.lines)))
        return [spec for spec in self.tensors if spec.name in words], {
            name: value for name, value in self.scalars.items() if name in words
        }

    def shifted(self) -> Case:
        """The same kernel with other scalars, and with tensors that are aligned otherwise or shorter."""

        def changed(spec: TensorSpec) -> TensorSpec:
            if spec.varies and spec.shape[0] > 4:
                return replace(spec, shape=[max(4, spec.shape[0] * 2 // 3)])
            return replace(spec, offset=spec.offset + self.seed % 2)

        scalars = {name: (n + 1) % 5 for name, n in self.scalars.items()}
        return replace(self, tensors=list(map(changed, self.tensors)), scalars=scalars)

    def calls(self) -> list[Case]:
        """The calls of one kernel. The second must not take code that relies on facts of the first."""
        if self.seed % 7 and self.used()[1] == self.parameters():
            return [self]
        return [self, self.shifted()][:: 1 if self.seed % 4 < 2 else -1]

    def parameters(self) -> dict[str, int]:
        return {name: value for name, value in self.used()[1].items() if re.fullmatch(r"s\d+", name)}

    def source(self) -> str:
        names = [spec.name for spec in self.used()[0]] + list(self.parameters())
        return f"def kernel({', '.join(names)}):\n{render(self.lines)}"

    def function(self, namespace: dict[str, Any], reference: bool) -> tuple[Callable[..., Any], World]:
        """The kernel, and the world that it lives in."""
        text = REFERENCE_ONLY.sub(r"\1" if reference else "", self.source())
        file = f"<random kernel {self.seed}{' reference' * reference}>"
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        (world := World()).globals.update(namespace)
        self.enter(world)
        exec(compile(text, file, "exec"), world.globals)
        return world.globals["kernel"], world

    def enter(self, world: World) -> None:
        for name, value in self.scalars.items():
            world.set(name, value)

    def arguments(self, device: str = "cpu") -> tuple[list[Any], dict[str, torch.Tensor]]:
        """The kernel's arguments, and each storage by the name of its first tensor."""
        tensors = self.used()[0]
        specs = {spec.name: spec for spec in self.tensors}
        owners = [spec.storage_of or spec.name for spec in tensors]
        storages = {name: specs[name].storage(self.seed).to(device) for name in dict.fromkeys(owners)}
        views = [
            storages[owner].as_strided(spec.shape, spec.strides, spec.offset)
            for spec, owner in zip(tensors, owners, strict=True)
        ]
        return [*views, *self.parameters().values()], storages

    def padding(self) -> dict[str, torch.Tensor]:
        """For each storage, the elements that belong to no tensor."""
        views, storages = self.arguments()
        outside = {name: torch.ones(len(storage), dtype=torch.bool) for name, storage in storages.items()}
        for spec, view in zip(self.used()[0], views, strict=False):
            positions = torch.arange(len(mask := outside[spec.storage_of or spec.name]))
            mask[positions.as_strided(view.shape, view.stride(), spec.offset)] = False
        return outside

    def to_text(self, **header: Any) -> str:
        tensors, scalars = self.used()
        owners = {spec.storage_of for spec in tensors}
        specs = [asdict(spec) for spec in self.tensors if spec in tensors or spec.name in owners]
        header |= {"seed": self.seed, "scalars": scalars, "settings": self.settings}
        header |= {"gradients": True} if self.gradients else {}
        return "".join(f"# {json.dumps(part)}\n" for part in [header, *specs]) + self.source()

    @staticmethod
    def from_text(text: str) -> tuple[Case, dict[str, Any]]:
        """The case, and the rest of the header that `to_text` was given."""
        header, *specs = [json.loads(line[1:]) for line in text.splitlines() if line.startswith("#")]
        bodies: list[list[Line]] = [[]]
        for line in text.splitlines():
            if depth := (len(line) - len(line.lstrip(" "))) // 4:
                bodies[depth - 1].append(Line(line.strip()))
                bodies[depth:] = [bodies[depth - 1][-1].body]
        tensors = [TensorSpec(**spec) for spec in specs]
        rest = header.pop("scalars"), header.pop("settings"), header.pop("gradients", False)
        return Case(header.pop("seed"), bodies[0], tensors, *rest), header


def larger(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.maximum(a, b)


def first_largest(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """A tie has one winner, in whatever order a scan joins its lanes."""
    return torch.where(a >= b, a, b)


def sum_plus_one(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """It has no identity that a back end could guess."""
    return a + b + 1


def segment_sum(
    left: torch.Tensor, left_starts: torch.Tensor, right: torch.Tensor, right_starts: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """It does not commute."""
    return torch.where(right_starts != 0, right, left + right), left_starts | right_starts


COMBINERS = {combiner.__name__: combiner for combiner in [larger, first_largest, sum_plus_one, segment_sum]}
