"""BackendBench's notation for arguments, such as `((T([96, 40], f16),), {})`. It is never evaluated."""

from __future__ import annotations

import ast
import dataclasses
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import exc
from .._names import canonical
from .cases import Arguments

DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
    "c32": torch.complex32,
    "c64": torch.complex64,
    "c128": torch.complex128,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "u8": torch.uint8,
    "b8": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_NAMES = {**DTYPES, "inf": math.inf, "nan": math.nan}
_RENAMED = {"aten.sum.SymInt": "aten.sum.dim_IntList"}
_OVERHEAD = "is_overhead_dominated_op"
_CALL = re.compile(r"cnt:\s*(\d+)\s*,(.*)")
_DEVICE = re.compile(r"""torch\.device\(.*\)""")


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None


class Device:
    """Stands for the device under test."""


class TracedCall(NamedTuple):
    name: str
    text: str
    arguments: Arguments


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f", {list(value.stride())}"
        return f"T({list(value.shape)}, {describe(value.dtype)}{strides})"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(describe, value)) + ",)" if value else "()"
    if isinstance(value, list):
        return "[" + ", ".join(map(describe, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, torch.device):
        return repr(f"torch.device({value.type!r})")
    return _DTYPE_NAMES[value] if isinstance(value, torch.dtype) and value in _DTYPE_NAMES else repr(value)


def describe_call(arguments: Arguments) -> str:
    return f"({describe(tuple(arguments[0]))}, {describe(arguments[1])})"


def _tensor(shape: Any, dtype: Any, stride: Any = None) -> TensorSpec:
    for numbers in (shape, shape if stride is None else stride):
        if not isinstance(numbers, (list, tuple)) or not all(
            type(n) is int and 0 <= n < 1 << 48 for n in numbers
        ):
            raise ValueError("a tensor's sizes and strides must be lists of whole numbers")
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{dtype!r} is none of the dtypes {' '.join(DTYPES)}")
    if stride is not None and len(stride) != len(shape):
        raise ValueError("a tensor needs one stride for each size")
    return TensorSpec(tuple(shape), dtype, None if stride is None else tuple(stride))


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(str(text)):
            return Device() if _DEVICE.fullmatch(text) else DTYPES.get(text, text)
        case ast.Constant(constant) if constant is None or isinstance(constant, (int, float, complex)):
            return constant
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := _value(operand), (int, float, complex)):
            return -number
        case ast.Name(name) if name in _NAMES:
            return _NAMES[name]
        case ast.Attribute(ast.Name("torch"), name) if isinstance(
            vars(torch).get(name), (torch.dtype, torch.layout, torch.memory_format)
        ):
            return vars(torch)[name]
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.List(items):
            return list(map(_value, items))
        case ast.Dict(keys, items) if all(isinstance(key, ast.Constant) for key in keys):
            return {
                str(getattr(key, "value", "")): _value(item) for key, item in zip(keys, items, strict=True)
            }
        case ast.Call(ast.Attribute(ast.Name("torch"), "device")):
            return Device()
        case ast.Call(ast.Name("T"), items, named):
            try:
                return _tensor(*map(_value, items), **{str(each.arg): _value(each.value) for each in named})
            except TypeError:
                raise ValueError("a tensor is written T(shape, dtype) or T(shape, dtype, stride)") from None
    raise ValueError(f"`{ast.unparse(node)[:60] if node else '**'}` is not part of the notation")


def parse(text: str) -> Arguments:
    """Raises `ValueError` for what is not a pair of a tuple and a dict."""
    try:
        pair = _value(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError as error:
        raise ValueError(error.msg) from None
    except (RecursionError, MemoryError):
        raise ValueError("it is nested too deeply") from None
    match pair:
        case (tuple(args) | list(args), dict(kwargs)):
            return tuple(args), kwargs
    raise ValueError("the arguments must be a pair, as in ((T([8], f32),), {})")


def _lines(file: Path) -> Iterator[tuple[str, str, str]]:
    operator = None
    for number, raw in enumerate(file.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1):
        line, where = raw.strip(), f"{file}, line {number}"
        if line.startswith("Operator:"):
            operator = line.removeprefix("Operator:").strip()
        elif (call := _CALL.fullmatch(line)) and operator:
            yield where, operator, call[2].strip()
        elif line:
            wanted = "`Operator: aten.NAME`" + (" or `cnt: N, (args, kwargs)`" if operator else "")
            raise exc.InvalidOperatorFile(f"{where}: expected {wanted}, not {line[:60]!r}")


def _rows(file: Path, only_overhead: bool) -> Iterator[tuple[str, str, str]]:
    try:
        import pyarrow.parquet  # type: ignore[import-untyped,import-not-found,unused-ignore]
    except ImportError:
        raise exc.MissingDependency("parquet files need pyarrow.", "Install ferrion[parquet].") from None
    try:
        rows = pyarrow.parquet.read_table(file).to_pylist()
    except pyarrow.ArrowException as error:
        raise exc.InvalidOperatorFile(f"{file} is not a parquet table: {error}") from None
    for number, row in enumerate(rows, 1):
        if not all(isinstance(row.get(column), str) for column in ("op_name", "args")):
            raise exc.InvalidOperatorFile(
                f"{file}, row {number}: the columns op_name and args must hold text"
            )
        if row.get("included_in_benchmark", True) and (not only_overhead or row.get(_OVERHEAD)):
            yield f"{file}, row {number}", row["op_name"], row["args"]


def read_trace(path: Path, only_overhead: bool = False) -> list[TracedCall]:
    """The distinct calls of a text or parquet trace, or of a directory of them. Operators outside aten, or
    retired from it, have no kernel to test and are left out.
    """
    if not path.exists():
        raise exc.InvalidOperatorFile(f"there is no trace at {path}")
    files = sorted([*path.rglob("*.txt"), *path.rglob("*.parquet")]) if path.is_dir() else [path]
    calls: dict[tuple[str, str], TracedCall] = {}
    names: dict[str, str | None] = {}
    for file in files:
        is_table = file.suffix == ".parquet"
        if only_overhead and not is_table:
            raise exc.InvalidOperatorFile(f"{file} is text, and only a table has the column {_OVERHEAD}.")
        for where, operator, text in _rows(file, only_overhead) if is_table else _lines(file):
            try:
                arguments = parse(text)
            except ValueError as error:
                raise exc.InvalidOperatorFile(f"{where}: {error}") from None
            if operator not in names:
                names[operator] = _known(operator, where)
            if name := names[operator]:
                calls.setdefault((name, text), TracedCall(name, text, arguments))
    return list(calls.values())


def _known(operator: str, where: str) -> str | None:
    try:
        return canonical(_RENAMED.get(operator, operator))
    except exc.UnknownOperator as error:
        print(f"{where}: skipped, as {error.cause} {error.remedy}", file=sys.stderr)
        return None
