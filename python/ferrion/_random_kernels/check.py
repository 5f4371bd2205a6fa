"""Runs a case on an engine and compares all of its memory with the reference's."""

from __future__ import annotations

import logging
import math
import os
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _debug, exc
from .. import language as hl
from .._kernel import kernel as make_kernel
from .._settings import RefMode
from . import gradients, reference
from .case import Case, World

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
ENGINES = ["interpreter", "native", "sm_80", "sm_90", "eager"] if DEVICE == "cpu" else ["native", "eager"]
MISFITS = (exc.InvalidConfig, exc.LimitExceeded)
MOST_STEPS = 128
"""How many times more tiles than the default's a random config may make. The eager mode, which runs Python
for each, gets twice.
"""
TUNE = "tune"
"""In place of a config: a real, short search."""
TUNED_SHARE = 0.03


@dataclass
class Failure:
    engine: str
    config: dict[str, Any] | str | None
    message: str

    @property
    def kind(self) -> str:
        """What failures with one cause have in common."""
        words = re.sub(r"\[.*?\]|`.*?`|\w*\d[\w.]*", "", self.message.splitlines()[0])
        return " ".join(words.split()[:12])


def expectation(case: Case) -> Sequence[Any]:
    return gradients.run(case) if case.gradients else reference.run(case)


def kernel_of(case: Case, config: Any = None, is_eager: bool = False) -> tuple[Callable[..., Any], World]:
    """The kernel, and the world that it lives in."""
    function, world = case.function({"hl": hl}, reference=False)
    settings: dict[str, Any] = {
        key: getattr(torch, value) if key == "index_dtype" else value for key, value in case.settings.items()
    }
    if is_eager:
        settings["ref_mode"] = RefMode.EAGER
    if config == TUNE:
        settings |= {
            "autotune_effort": "quick",
            "autotune_budget_seconds": 0.5,
            "autotune_progress_bar": False,
        }
        return make_kernel(function, autotune_log_level=logging.WARNING, **settings), world
    return make_kernel(function, config=config, autotune_effort="none", **settings), world


def random_config(
    default: Mapping[str, Any], rng: random.Random, has_dot: bool, most_steps: int
) -> dict[str, Any]:
    sizes = [max(1, size * 2 >> rng.choice([0, 1, 1, 2, 3, 4, 9])) for size in default.get("block_sizes", [])]
    # With every size tiny at once, the simulator would take minutes.
    while math.prod(default.get("block_sizes", [])) > most_steps * math.prod(sizes):
        sizes[sizes.index(min(sizes))] *= 2
    if has_dot and len(sizes) <= 4 and rng.random() < 0.7:
        matrices = [rng.choice([1, 2, 2])] * (len(sizes) == 4)
        sizes = matrices + [rng.choice([16, 32, 64, 64, 64, 128, 128]) for _ in sizes[len(matrices) :]]
    choices: dict[str, list[Any]] = {
        "num_warps": [1, 2, 4, 4, 4, 8, 8, 16],
        "num_stages": [1, 2, 3, 4],
        "reduction_loops": [[rng.choice([None, 2, 8, 16, 64]) for _ in range(rng.randint(1, 3))]],
        "loop_parts": [1, 2, 3, 5, 16],
        "whole_programs": [0, 1, 2, 5],
        "pid_type": ["flat", "persistent_blocked", "persistent_interleaved"],
        "l2_groupings": [[2], [3], [8]],
        "gpu_blocks_per_program": [1, 1, 1, 2, 4],
        "gpu_early_start": [0, 1, 1],
        "gpu_more_rows": [0, 0, 16, 32, 64],
        "gpu_more_columns": [0, 16, 32, 64],
        "gpu_repack": [0, 1, 1],
        "gpu_cluster": [1, 2],
        "gpu_skew": [0, 1],
        "gpu_ping_pong": [0, 1],
        "gpu_store_buffers": [0, 1, 2, 4],
        "gpu_wgmma": [0, 1, 1, 1],
        "gpu_tma": [0, 1, 1, 1],
    }
    return {"block_sizes": sizes} | {
        key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5
    }


def choose_config(case: Case, engine: str, device: str) -> Any:
    """The default, one of the back end's own candidates or their neighbours, one made up, or a search."""
    rng = random.Random(f"{case.seed} {engine}")
    way = rng.choice(["default", "candidate", "neighbour", "neighbour", "random", "random", "random"])
    if engine == "native" and rng.random() < TUNED_SHARE:
        return TUNE
    if way == "default":
        return None
    kernel, arguments = kernel_of(case)[0], case.arguments(device)[0]
    try:
        candidates = _debug.candidates(kernel, arguments)
    except exc.IndexOutOfRange:
        return None
    if way == "random":
        return random_config(
            candidates[0], rng, "hl.dot" in case.source(), 2 if engine == "eager" else MOST_STEPS
        )
    config = rng.choice(candidates)
    for _ in range(rng.randint(1, 3) * (way == "neighbour")):
        config = rng.choice(_debug.neighbours(kernel, arguments, config) or [config])
    return dict(config)


def difference(name: str, found: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> str | None:
    found, wanted = found.cpu().double().flatten(), wanted.double().flatten()
    if len(wrong := (~((found - wanted).abs() <= tolerance)).nonzero()):
        at = int(wrong[0])
        return f"wrong result\n{len(wrong)} in {name}: [{at}] is {found[at]}, not {wanted[at]}"
    return None


def mismatch(call: Case, kernel: Callable[..., Any], world: World, expected: Any, device: str) -> str | None:
    call.enter(world)
    arguments, storages = call.arguments(device)
    try:
        result, raised = kernel(*arguments), False
    except exc.IndexOutOfRange:
        if not expected.raises:
            raise
        result, raised = None, True
    if expected.raises != raised:
        return "wrong result\nan index was out of range, and nothing was raised"
    if world.history() != expected.history:
        return f"wrong result\nhost code's effects are {world.history()[0]}, not {expected.history[0]}"
    # After an error only the memory around the tensors is settled.
    compared = call.padding() if raised else dict.fromkeys(storages, slice(None))
    tolerances = {spec.name: spec.tolerance for spec in call.tensors}
    pairs = [
        (
            f"{name}'s storage",
            storages[name].double()[part],
            expected.storages[name].double()[part],
            tolerances[name],
        )
        for name, part in compared.items()
    ]
    if expected.result is not None:
        pairs.append(("the result", result, expected.result, max(tolerances.values())))
    return next(filter(None, (difference(*pair) for pair in pairs)), None)


def mode_of(engine: str, seed: int) -> str:
    """Most simulated GPUs are small, so that the cost model picks large tiles and a block gets several."""
    if engine == "eager":
        return "interpreter"
    if engine == "simulator":
        engine = "sm_80" if seed % 5 < 2 else "sm_90"
    return engine + ["", "/2", "/3", "/4"][seed % 4] if engine.startswith("sm_") else engine


def check(case: Case, engine: str, expected: Any, config: Any = "choose") -> Failure | None:
    """The failure, if there is one. A config that does not fit gives way to the default, which must."""
    # On a GPU an assertion ends the process.
    device, mode = DEVICE, mode_of(engine, case.seed)
    if device != "cpu" and any(outcome.raises for outcome in expected):
        device, mode = "cpu", mode_of("simulator", case.seed)
    with _debug.engine(mode):
        try:
            if config == "choose":
                config = None
                config = choose_config(case, engine, device)
            kernel, world = kernel_of(case, config, is_eager=engine == "eager")
            calls = zip(case.calls(), expected, strict=True)
            compare = gradients.mismatch if case.gradients else mismatch
            message = next(
                filter(None, (compare(call, kernel, world, it, device) for call, it in calls)), None
            )
        except gradients.Uncompared:
            raise
        except Exception as error:
            if config not in (None, TUNE) and isinstance(error, MISFITS):
                return check(case, engine, expected, None)
            message = f"{type(error).__name__}: {error}"
    return Failure(engine, config, message) if message else None
