"""Runs a case on an engine and compares all of its memory with the reference's."""

import math
import os
import random
import re
from dataclasses import dataclass

import ferrion
import ferrion.language as hl
import torch
from ferrion import _debug, exc

from . import reference

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
ENGINES = ["interpreter", "native", "sm_80", "sm_90"] if DEVICE == "cpu" else ["native"]
MISFITS = (exc.InvalidConfig, exc.LimitExceeded)
MOST_STEPS = 128
"""How many times more tiles than the default's a random config may make."""
_latest_program = {}


@dataclass
class Failure:
    engine: str
    config: dict | None
    message: str

    @property
    def kind(self):
        """What failures with one cause have in common."""
        words = re.sub(r"\[.*?\]|`.*?`|\w*\d[\w.]*", "", self.message.splitlines()[0])
        return " ".join(words.split()[:12])


def kernel_of(case, config=None):
    function = case.function({"hl": hl}, reference=False)
    settings = {
        key: getattr(torch, value) if key == "index_dtype" else value for key, value in case.settings.items()
    }
    kernel = ferrion.kernel(function, config=config, autotune_effort="none", **settings)
    # Rewriting the function costs as much as simulating it, so it is done once for all configs and engines.
    if (key := (case.seed, case.source(), repr(case.settings))) not in _latest_program:
        _latest_program.clear()
        _latest_program[key] = kernel._started()
    kernel._program = _latest_program[key]
    return kernel


def random_config(default, rng, has_dot):
    sizes = [max(1, size * 2 >> rng.choice([0, 1, 1, 2, 3, 4, 9])) for size in default.get("block_sizes", [])]
    # With every size tiny at once, the simulator would take minutes.
    while math.prod(default.get("block_sizes", [])) > MOST_STEPS * math.prod(sizes):
        sizes[sizes.index(min(sizes))] *= 2
    if has_dot and len(sizes) <= 3 and rng.random() < 0.7:
        sizes = [rng.choice([16, 32, 64, 64, 64, 128, 128]) for _ in sizes]
    choices = {
        "num_warps": [1, 2, 4, 4, 4, 8, 8, 16],
        "num_stages": [1, 2, 3, 4],
        "reduction_loops": [[rng.choice([None, 2, 8, 16, 64]) for _ in range(rng.randint(1, 3))]],
        "pid_type": ["flat", "persistent_blocked", "persistent_interleaved"],
        "l2_groupings": [[2], [3], [8]],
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


def choose_config(case, engine):
    """The default, one of the back end's own candidates or their neighbours, or one made up."""
    rng = random.Random(f"{case.seed} {engine}")
    way = rng.choice(["default", "candidate", "neighbour", "neighbour", "random", "random", "random"])
    if way == "default":
        return None
    kernel, arguments = kernel_of(case), case.arguments(DEVICE)[0]
    candidates = _debug.candidates(kernel, arguments)
    if way == "random":
        return random_config(candidates[0], rng, "hl.dot" in case.source())
    config = rng.choice(candidates)
    for _ in range(rng.randint(1, 3) * (way == "neighbour")):
        config = rng.choice(_debug.neighbours(kernel, arguments, config) or [config])
    return dict(config)


def mismatch(case, kernel, expected):
    arguments, storages = case.arguments(DEVICE)
    kernel(*arguments)
    tolerances = {spec.name: spec.tolerance for spec in case.tensors}
    for name, storage in storages.items():
        found, wanted = storage.cpu().double(), expected[name].double()
        if len(wrong := (~((found - wanted).abs() <= tolerances[name])).nonzero()):
            at = int(wrong[0])
            return f"wrong result\n{len(wrong)} in {name}'s storage: [{at}] is {found[at]}, not {wanted[at]}"
    return None


def mode_of(engine, seed):
    """Most simulated GPUs are small, so that the cost model picks large tiles and a block gets several."""
    if engine == "simulator":
        engine = "sm_80" if seed % 5 < 2 else "sm_90"
    return engine + ["", "/2", "/3", "/4"][seed % 4] if engine.startswith("sm_") else engine


def check(case, engine, expected, config="choose"):
    """The failure, if there is one. A config that does not fit gives way to the default, which must."""
    with _debug.engine(mode_of(engine, case.seed)):
        try:
            if config == "choose":
                config = None
                config = choose_config(case, engine)
            message = mismatch(case, kernel := kernel_of(case, config), expected)
            if not message and case.seed % 7 == 0:
                # The second call must not take code that relies on facts of the first.
                message = mismatch(case.shifted(), kernel, reference.run(case.shifted()))
        except Exception as error:
            if config is not None and isinstance(error, MISFITS):
                return check(case, engine, expected, None)
            message = f"{type(error).__name__}: {error}"
    return message and Failure(engine, config, message)
