"""Traces one root loop: runs its rewritten code on stand-ins for the host's values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from .. import exc
from .._guards import Trace
from .._native import Builder
from .context import current
from .control import Control
from .device_builtins import BUILTINS, library_stand_in
from .errors import explain
from .inputs import Inputs
from .parameters import Parameters
from .random import Seeds
from .ranks import Ranks
from .root import CONTROL, Generality, Lessons, Options, Retrace, Root
from .updates import check_updates_were_read
from .values import building


def trace(root: Root, values: Sequence[Any], options: Options, history: dict[object, object]) -> Trace:
    lessons = Lessons(wide=options.index_dtype == torch.int64)
    # Each failed attempt adds a lesson, and there are only so many to learn.
    while True:
        try:
            return _attempt(root, values, options, history, lessons)
        except Retrace:
            continue


def _attempt(
    root: Root, values: Sequence[Any], options: Options, history: dict[object, object], lessons: Lessons
) -> Trace:
    index_dtype = "i64" if lessons.wide else "i32"
    builder = Builder(
        options.name,
        index_dtype=index_dtype,
        dot_precision=options.dot_precision,
        fast_math=options.fast_math,
        few_capacities=options.generality > Generality.EXACT,
        rounded_lengths=options.rounded_lengths,
    )
    builder.locate(*root.location)
    parameters = Parameters(builder, options, lessons)
    variables: dict[str, Any] = {"__builtins__": BUILTINS, "__name__": "<device code>"}
    variables.update((name, library_stand_in(value)) for name, value in root.fixed.items())
    control = variables[CONTROL] = Control(root, variables, lessons)
    device = next((each.device for each in values if isinstance(each, torch.Tensor)), torch.device("cpu"))
    try:
        with building(builder, device, _refuse_tensor):
            with torch._C.DisableTorchFunction():
                inputs = Inputs(parameters, history)
                variables.update(inputs.variables(root, values[: len(root.inputs)]))
            current().seeds = None if inputs.seeds is None else Seeds(inputs.seeds, control.indices)
            ranks = current().ranks = None if root.copies is None else Ranks(parameters, values, root.copies)
            exec(root.code, variables)
            check_updates_were_read()
        return (ranks or parameters).finish()
    except Exception as error:
        if control.learn_from(error) or parameters.learn_from(error):
            raise Retrace from None
        explained = explain(error, root.location)
        if explained is error:
            raise
        raise explained from error


def _refuse_tensor(tensor: torch.Tensor) -> NoReturn:
    cause = (
        f"device code reaches a tensor of shape {list(tensor.shape)} that a later call could not find again"
    )
    raise exc.UnsupportedPythonType(cause, "Pass it as an argument, or bind it to a name before the loop.")
