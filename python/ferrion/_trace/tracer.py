"""Traces one root loop: runs its rewritten code on stand-ins for the host's values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from .. import exc
from .._guards import Trace
from .._native import Builder
from .._tensors import find
from .context import current
from .control import Control
from .errors import explain
from .inputs import Inputs
from .parameters import Parameters
from .ranks import Ranks
from .root import CONTROL, SCOPE, Generality, Lessons, Options, Retrace, Root
from .scopes import Scope
from .seeds import Seeds
from .torch_settings import TorchSettings
from .updates import check_updates_were_read
from .values import building


def trace(root: Root, values: Sequence[Any], options: Options, history: dict[object, object]) -> Trace:
    device = next((each.device for each in values if isinstance(each, torch.Tensor)), torch.device("cpu"))
    lessons = Lessons(options.index_dtype == torch.int64, device)
    # Each failed attempt adds a lesson, and there are only so many to learn.
    while True:
        try:
            traced = _attempt(root, values, options, history, lessons)
        except Retrace:
            continue
        if traced.device in (None, lessons.device) or lessons.device != device:
            return dataclasses.replace(traced, lessons=lessons)
        lessons.device = traced.device or device


def new_builder(
    options: Options, lessons: Lessons, settings: TorchSettings, location: exc.Location
) -> Builder:
    builder = Builder(
        options.name,
        index_dtype="i64" if lessons.wide else "i32",
        dot_precision=settings.dot_precision,
        fast_math=options.fast_math,
        few_capacities=options.generality > Generality.EXACT,
        rounded_lengths=options.rounded_lengths,
        wide_quotients=options.wide_quotients,
    )
    settings.apply_to(builder)
    builder.locate(*location)
    return builder


def _attempt(
    root: Root, values: Sequence[Any], options: Options, history: dict[object, object], lessons: Lessons
) -> Trace:
    settings = TorchSettings(options)
    builder = new_builder(options, lessons, settings, root.location)
    lessons.loops.clear()
    parameters = Parameters(builder, options, lessons, root.location)
    inputs = Inputs(parameters, history, root.helper_code)
    variables: dict[str, Any] = {"__builtins__": inputs.builtins, "__name__": "<device code>", **root.fixed}
    control = inputs.builtins[CONTROL] = Control(root.code, lessons)
    variables[SCOPE] = Scope(variables, 0)
    device = next((each.device for each in find(torch.Tensor, values)), lessons.device)
    seeds = Seeds(parameters, lessons, device, control.path)
    try:
        with building(builder, lessons.device, _refuse_tensor):
            with torch._C.DisableTorchFunction():
                variables.update(inputs.variables(root, values[: len(root.inputs)]))
            context = current()
            context.seed, context.finder, context.namespace = seeds.next, inputs, root.namespace
            context.skips_breakpoints = options.is_eager
            ranks = context.ranks = None if root.copies is None else Ranks(parameters, values, root.copies)
            exec(root.code, variables)
            check_updates_were_read()
            inputs.check_unchanged()
        return seeds.added_to(settings.guarded((ranks or parameters).finish(), builder))
    except Exception as error:
        if control.learn_from(error) or parameters.learn_from(error) or control.settle_all():
            raise Retrace from None
        explained = explain(error, root.location)
        if explained is error:
            raise
        if control.is_in_branch() and not explained.remedy:
            explained.remedy = "Both arms of a run-time `if` are compiled. To fail at run time, use `assert`."
        raise explained from error
    finally:
        inputs.release()


def _refuse_tensor(tensor: torch.Tensor) -> NoReturn:
    cause = (
        f"device code reaches a tensor of shape {list(tensor.shape)} that a later call could not find again"
    )
    raise exc.UnsupportedPythonType(cause, "Pass it as an argument, or bind it to a name before the loop.")
