"""Configs tuned ahead of time: a small JSON file that is committed beside the kernels."""

from __future__ import annotations

import json
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from . import _native, exc
from ._backend import backend_for
from ._config import Config
from ._files import parse_json, write_atomically
from ._log import logger
from ._tensors import find
from .language import constexpr

VERSION = 1

Batched: TypeAlias = Sequence[Sequence[int | None] | None]

_TENSOR = re.compile(r"(\w+)\[([\d, ]*)\]")
_REMEDY = "Correct it, or delete the file and run `ferrion tune` again."


class Row(NamedTuple):
    kernel: str
    device: str
    arguments: list[str]
    """A tensor is written `bfloat16[4096, 512]`."""
    config: Config

    def __str__(self) -> str:
        return f"{self.kernel}({', '.join(self.arguments)}) on {self.device}"


def row_for(name: str, values: Sequence[Any], constants: Sequence[bool]) -> Row:
    devices = [tensor.device for tensor in find(torch.Tensor, list(values))]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    arguments = list(map(_describe, values, [*constants, *[False] * len(values)]))
    return Row(name, backend_for(device).name, arguments, Config())


class Table:
    def __init__(
        self,
        fn: Callable[..., Any],
        path: str | Path | None,
        batched: Batched | None,
        collect: Callable[[], Sequence[Sequence[Any]]] | None,
    ) -> None:
        source = Path(fn.__code__.co_filename).absolute()
        self.path = source.parent / path if path else source.with_suffix(".ferrion.json")
        self.collect = collect
        self._name, self._batched = fn.__name__, batched or ()
        self._rows: list[Row] | None = None
        self._reported: set[str] = set()

    @property
    def rows(self) -> list[Row]:
        if self._rows is None:
            self._rows = [row for row in read_rows(self.path) if row.kernel == self._name]
        return self._rows

    def forget(self) -> None:
        self._rows = None

    def lookup(self, wanted: Row) -> Config | None:
        rows = [row for row in self.rows if row.device == wanted.device]
        distances = [
            (self._distance(row.arguments, wanted.arguments), index) for index, row in enumerate(rows)
        ]
        distance, index = min(distances, default=(math.inf, 0))
        return rows[index].config if distance < math.inf else None

    def lacks(self, wanted: Row, is_strict: bool) -> None:
        cause = f"{self.path} has no config for {wanted}"
        if is_strict:
            raise exc.NotInTable(cause)
        if cause not in self._reported:
            self._reported.add(cause)
            level = logging.WARNING if self.path.exists() else logging.DEBUG
            logger.log(level, "%s, so it takes the cost model's", cause)

    def is_stale(self, reason: str, is_strict: bool) -> None:
        cause = f"the table's config for `{self._name}` no longer fits it: {reason}"
        if is_strict:
            raise exc.NotInTable(cause, "Run `ferrion tune` again.")
        warnings.warn(exc.SlowFallback(cause, "Run `ferrion tune` again."), stacklevel=1)

    def record(self, row: Row) -> None:
        """Adds or replaces one row of the file, and leaves the others."""
        rows = [*(other for other in read_rows(self.path) if other[:3] != row[:3]), row]
        rows.sort(key=lambda each: each[:2])
        lines = ",\n".join(f"  {json.dumps(each._asdict() | {'config': dict(each.config)})}" for each in rows)
        write_atomically(self.path, f'{{"ferrion_table": {VERSION}, "rows": [\n{lines}\n]}}\n')

    def _distance(self, listed: Sequence[str], wanted: Sequence[str]) -> float:
        """0 for the same arguments; infinite unless they differ only along batched dimensions."""
        if len(listed) != len(wanted):
            return math.inf
        batched = [*self._batched, *[None] * len(wanted)]
        return sum(
            step for each in zip(listed, wanted, batched, strict=False) for step in _differences(*each)
        )


def parse_tensor(text: str) -> tuple[str, list[int]] | None:
    """The dtype's name and the sizes in `bfloat16[4096, 512]`."""
    match = _TENSOR.fullmatch(text.strip())
    return (match[1], [int(size) for size in re.findall(r"\d+", match[2])]) if match else None


def _differences(listed: str, wanted: str, batched: Sequence[int | None] | None) -> Iterator[float]:
    one, other = parse_tensor(listed), parse_tensor(wanted)
    if not (one and other and one[0] == other[0] and len(one[1]) == len(other[1])):
        yield 0.0 if listed == wanted else math.inf
        return
    free = [*(batched or ()), *[None] * len(one[1])]
    for a, b, mark in zip(one[1], other[1], free, strict=False):
        yield abs(math.log((a + 1) / (b + 1))) if a == b or mark is not None else math.inf


def _describe(value: Any, is_constant: bool) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, constexpr):
        return _describe(value.value, True)
    if isinstance(value, (tuple, list)):
        return f"({', '.join(_describe(item, is_constant) for item in value)})"
    if (
        value is None
        or isinstance(value, (str, torch.dtype))
        or (is_constant and isinstance(value, (int, float)))
    ):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))


def read_rows(path: Path) -> list[Row]:
    try:
        table = parse_json(path.read_bytes(), str(path))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise exc.InvalidConfig(f"the table {path} cannot be read: {error.strerror}") from None
    if not isinstance(table, dict) or "ferrion_table" not in table or not isinstance(table.get("rows"), list):
        raise exc.InvalidConfig(
            f'{path} is no table of configs: it needs "ferrion_table" and "rows"', _REMEDY
        )
    if table["ferrion_table"] != VERSION:
        cause = f"{path} has the format {table['ferrion_table']!r}, and this Ferrion reads {VERSION}"
        raise exc.InvalidConfig(cause, "Upgrade Ferrion, or delete the file and run `ferrion tune` again.")
    return [_read_row(row, f"row {number} of {path}") for number, row in enumerate(table["rows"], 1)]


def _read_row(row: Any, place: str) -> Row:
    for field, kind in [("kernel", str), ("device", str), ("arguments", list), ("config", dict)]:
        if not isinstance(row, dict) or not isinstance(row.get(field), kind):
            raise exc.InvalidConfig(f'{place} needs "{field}" to be a {kind.__name__}', _REMEDY)
    config = Config.from_dict(row["config"])
    config.origin = "table"
    try:
        _native.check_config(config.to_json())
    except exc.InvalidConfig as error:
        raise exc.InvalidConfig(f"{place}: {error.cause}", error.remedy) from None
    return Row(row["kernel"], row["device"], [str(each) for each in row["arguments"]], config)
