"""The Python state that a kernel can reach apart from its arguments: globals, captured variables, and what
they hold under the names that its code mentions.

A graph is made once and the kernel runs later, so the graph must be guarded on that state, and making it
must leave the state alone.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dis
import enum
import functools
import inspect
import keyword
import os
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import torch

from .._kernel import Kernel
from .._trace.libraries import is_library

_ABSENT: Any = object()
_COMPARED = (int, float, str, torch.dtype, torch.device)
_MOST_ITEMS = 64
"""Of a longer container, only the length is guarded."""
_MOST_BYTES = 1 << 12
"""Of a larger array, only the shape is guarded."""
_DEEPEST = 6


class _Probe:
    """Tests of what one function can reach, as Python's text."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.tests: list[str] = []
        self._constants: list[object] = []

    def constant(self, value: object) -> str:
        if type(value) in (int, float, str):  # Dynamo would make a symbol of a number that it looked up.
            return repr(value).replace("inf", "1e999") if type(value) is float else repr(value)
        self._constants.append(value)
        return f"_ferrion_constants[{len(self._constants) - 1}]"

    def watch(self, text: str, describe: Callable[[Any], object]) -> None:
        """For what Dynamo cannot trace. Its guard on a module's attribute asks the module at every call."""
        find = self.compiled(text)

        def read(name: str) -> str:
            if name != "now":
                raise AttributeError(name)
            try:
                return repr(describe(find()))
            except Exception:  # It has become something else.
                return ""

        vars(module := ModuleType("<a kernel's state>"))["__getattr__"] = read
        self.tests.append(f"{self.constant(module)}.now == {read('now')!r}")

    def compiled(self, body: str) -> Callable[[], Any]:
        """It shares the function's globals and cells, as a function defined beside that would."""
        cells = dict(zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True))
        text = f"lambda {', '.join(cells)}: lambda _ferrion_constants: {body}"
        code = compile(text, "<the state of a kernel>", "eval")
        for _ in range(2):
            code = next(each for each in code.co_consts if isinstance(each, CodeType))
        closure = tuple(cells[name] for name in code.co_freevars)
        return FunctionType(code, self.function.__globals__, "probe", (tuple(self._constants),), closure)


class State:
    def __init__(self, kernel: Kernel[Any], passed: Sequence[FunctionType]) -> None:
        """`passed` are the functions among the arguments. What they capture is an argument too."""
        self._names: set[str] = set()
        self._texts: set[str] = set()
        self._package, self._passed = _package(kernel.fn), passed
        known = -1
        # A helper may name an attribute of an object that was met before it.
        while known < len(self._names):
            known = len(self._names)
            self._probes: dict[Callable[..., Any], _Probe] = {}
            self._slots: list[tuple[Any, str, object]] = []
            self._containers: dict[int, tuple[Any, Any]] = {}
            for function in (kernel.fn, *passed):
                self._enter(function)
        if not self._names.isdisjoint(["environ", "getenv"]):
            variables = sorted(
                each for each in self._names | self._texts if each.isupper() or each in os.environ
            )
            probe = self._probes.setdefault(kernel.fn, _Probe(cast("FunctionType", kernel.fn)))
            probe.watch(probe.constant(os.environ), lambda environ: list(map(environ.get, variables)))

    def probes(self) -> list[Callable[[], bool]]:
        """Functions that say whether the state is still as it was. Dynamo guards what it sees them read."""
        return [probe.compiled(" and ".join(probe.tests)) for probe in self._probes.values() if probe.tests]

    def restore(self) -> bool:
        """Undoes any change, and says whether there was one."""
        slots = [(owner, name, old) for owner, name, old in self._slots if _read(owner, name) is not old]
        for owner, name, old in slots:
            _write(owner, name, old)
        containers = [(now, old) for now, old in self._containers.values() if _ids(now) != _ids(old)]
        for now, old in containers:
            now.clear()
            (now.update if isinstance(now, (dict, set)) else now.extend)(old)
        return bool(slots or containers)

    def _enter(self, value: Any) -> None:
        inner = (getattr(value, name, None) for name in ("fn", "__func__", "fget"))
        function = next(filter(None, inner), value)
        if not isinstance(function, FunctionType) or function in self._probes or self._is_foreign(function):
            return
        probe = self._probes[function] = _Probe(function)
        instructions = list(_instructions(function.__code__))
        self._names.update(each.argval for each in instructions if isinstance(each.argval, str))
        captured = () if function in self._passed else function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, captured, strict=False):
            self._add(probe, name, self._slot(cell, "cell_contents"), 0)
        for name in sorted({each.argval for each in instructions if each.opname.endswith("_GLOBAL")}):
            if name.isidentifier():
                self._add(probe, name, self._slot(function.__globals__, name), 0)
        if function not in self._passed:
            self._add_held(
                probe, [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()], 0
            )

    def _is_foreign(self, function: FunctionType) -> bool:
        """The functions of other installed packages keep their state to themselves."""
        is_installed = "site-packages" in function.__code__.co_filename
        return is_library(function) or (is_installed and _package(function) != self._package)

    def _slot(self, owner: object, name: str) -> Any:
        self._slots.append((owner, name, value := _read(owner, name)))
        return value

    def _add(self, probe: _Probe, text: str, value: Any, depth: int) -> None:
        """`text` is the expression that gives `value`."""
        if value is _ABSENT or depth > _DEEPEST or isinstance(value, torch.Tensor):
            return
        if value is None or isinstance(value, (bool, enum.Enum, FunctionType, BuiltinFunctionType)):
            probe.tests.append(f"{text} is {probe.constant(value)}")
            self._enter(value)
            if isinstance(value, FunctionType) and not self._is_foreign(value):
                self._add_attributes(probe, text, value, depth)
        elif type(value) in _COMPARED:
            probe.tests += [f"{text} == {probe.constant(value)}"] * (value == value)
            self._texts.update([value] if isinstance(value, str) and value.isidentifier() else [])
        elif isinstance(value, _COMPARED):
            probe.watch(text, repr)
        elif _is_array(value):
            probe.watch(text, _contents)
        elif isinstance(value, (MethodType, Kernel)):
            self._enter(value)
            self._add_held(probe, [getattr(value, "__self__", None)], depth)
        elif isinstance(value, functools.partial):
            self._enter(value.func)
            self._add_held(probe, [*value.args, *value.keywords.values()], depth)
        elif isinstance(value, (tuple, list, dict, set, collections.deque)):
            self._add_items(probe, text, value, depth)
        elif not is_library(value):
            self._add_attributes(probe, text, value, depth)

    def _add_held(self, probe: _Probe, values: Sequence[Any], depth: int) -> None:
        """These are not replaced, but their insides may change."""
        for value in values:
            if not isinstance(value, (*_COMPARED, type(None), torch.Tensor)):
                self._add(probe, probe.constant(value), value, depth + 1)

    def _add_items(self, probe: _Probe, text: str, value: Any, depth: int) -> None:
        probe.tests.append(f"{probe.constant(len)}({text}) == {len(value)}")
        if not isinstance(value, tuple):
            self._containers[id(value)] = value, copy.copy(value)
        if isinstance(value, set) or len(value) > _MOST_ITEMS:
            return
        keys = list(value if isinstance(value, dict) else range(len(value)))
        # Beside `settings["width"]`, the other settings may change freely.
        for key in [key for key in keys if key in self._names] or keys:
            if type(key) in _COMPARED:
                self._add(probe, f"{text}[{probe.constant(key)}]", value[key], depth + 1)

    def _add_attributes(self, probe: _Probe, text: str, value: Any, depth: int) -> None:
        for name in sorted(self._names | {"__call__", "forward"}):
            if hasattr(value, "__dict__"):
                self._slot(value, name)
            found = inspect.getattr_static(value, name, _ABSENT)
            if inspect.ismemberdescriptor(found) and not name.startswith("__"):
                found = getattr(value, name, _ABSENT)
            if inspect.isgetsetdescriptor(found) and not name.startswith("__"):
                with contextlib.suppress(Exception):
                    if isinstance(getattr(value, name), _COMPARED):
                        probe.watch(f"{text}.{name}", repr)
            elif (hasattr(type(found), "__get__") and _read(value, name) is _ABSENT) or isinstance(
                found, (staticmethod, classmethod, property)
            ):
                self._enter(found)
            elif name.isidentifier() and not name.startswith("__") and not keyword.iskeyword(name):
                self._add(probe, f"{text}.{name}", found, depth + 1)


def _is_array(value: Any) -> bool:
    """NumPy's arrays and numbers are, and so are `array`, `bytearray` and the types of `ctypes`."""
    try:
        memoryview(value).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def _contents(array: Any) -> object:
    with memoryview(array) as view:
        return view.shape, view.format, view.nbytes <= _MOST_BYTES and hash(view.tobytes())


def _package(function: Any) -> str:
    return (function.__module__ or "").partition(".")[0]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _instructions(each)


def _read(owner: Any, name: str) -> Any:
    if isinstance(owner, CellType):
        with contextlib.suppress(ValueError):
            return owner.cell_contents
        return _ABSENT
    return (owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})).get(name, _ABSENT)


def _write(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, (CellType, type)):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    else:
        table = owner if isinstance(owner, dict) else vars(owner)
        table.pop(name) if value is _ABSENT else table.update({name: value})


def _ids(container: Any) -> list[int]:
    items = [*container, *container.values()] if isinstance(container, dict) else container
    return (sorted if isinstance(container, set) else list)(map(id, items))
