"""What a campaign's child processes do."""

from __future__ import annotations

import faulthandler
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from . import generate
from .case import Case
from .check import DEVICE, ENGINES, Failure, check, expectation
from .gradients import Uncompared
from .shrink import shrink

HANG_SECONDS = 180


@contextmanager
def watched(seconds: float) -> Iterator[None]:
    """Ends the process, with a traceback, if it takes longer."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def failures(case: Case, engines: list[str]) -> list[Failure]:
    """A failure of the interpreter hides the others, which most likely share its cause."""
    expected, found = expectation(case), []
    if engines == ["any"]:
        engines = [random.Random(case.seed).choice(ENGINES)]
    for engine in engines:
        if failure := check(case, engine, expected):
            found.append(failure)
            if engine == "interpreter":
                break
    return found


def save(case: Case, failure: Failure, folder: Path) -> None:
    text = case.to_text(engine=failure.engine, config=failure.config, message=failure.message)
    (folder / f"{case.seed}-{failure.engine}.txt").write_text(text, encoding="utf-8")


def run_seed(seed: int, gradients: bool, engines: list[str], folder: Path) -> list[Failure] | str:
    """Its failures, or why it has no gradient to compare."""
    torch.set_num_threads(1 + seed % 2)
    with watched(HANG_SECONDS):
        try:
            found = failures(case := generate(seed, gradients), engines)
        except Uncompared as reason:
            return str(reason)
    for failure in found:
        save(case, failure, folder)
    return found


def shrink_seed(seed: int, gradients: bool, failure: Failure, seconds: float, folder: Path) -> None:
    with watched(seconds + HANG_SECONDS):
        save(*shrink(generate(seed, gradients), failure, seconds), folder)


def replay(file: Path) -> bool:
    """Whether a saved failure now passes."""
    case, header = Case.from_text(file.read_text(encoding="utf-8-sig"))
    engine = header["engine"] if DEVICE == "cpu" else "native"
    failure = check(case, engine, expectation(case), header["config"])
    print(f"{file}: {failure.message if failure else 'passes'}")
    return not failure
