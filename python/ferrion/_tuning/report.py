"""What the user sees of a search: a progress bar, a last line, and on request a log and a plot."""

from __future__ import annotations

import contextlib
import csv
import itertools
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from .._config import Config
from .._log import logger
from .._settings import Settings


class Trial(NamedTuple):
    at: float
    config: str
    seconds: float | None
    problem: str | None


def duration(seconds: float) -> str:
    scale, unit = next((each for each in [(1, "s"), (1e-3, "ms")] if seconds >= each[0]), (1e-6, "us"))
    return f"{seconds / scale:.4g} {unit}"


class Report:
    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings = name, settings
        self._speaks = settings.autotune_log_level <= logging.INFO and logger.isEnabledFor(logging.INFO)
        self._bar: Any = None

    def say(self, message: str, *values: object) -> None:
        if self._speaks:
            logger.info(message, *values)

    def progress(self, done: int, planned: int, best: float | None) -> None:
        if not (self._speaks and self._settings.autotune_progress_bar and _is_terminal()):
            return
        if self._bar is None:
            self._bar = tqdm(desc=f"tuning {self._name}", unit="config", leave=False, miniters=0)
        self._bar.total = max(planned, done)
        self._bar.set_postfix_str(f"best {duration(best)}" if best else "", refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def finish(self, config: Config, seconds: float, elapsed: float, trials: Sequence[Trial]) -> None:
        timed = [trial for trial in trials if trial.seconds]
        summary = f"{duration(seconds)}, the best of {len(timed)} in {elapsed:.1f} s"
        self.say("tuned %s (%s): config=%r", self._name, summary, config)
        if self._settings.autotune_log:
            stem = os.fspath(self._settings.autotune_log).removesuffix(".csv")
            try:
                Path(stem).parent.mkdir(parents=True, exist_ok=True)
                _append_log(Path(f"{stem}.csv"), self._name, trials)
                _plot(Path(f"{stem}.svg"), self._name, timed)
            except OSError as error:
                logger.warning("the tuning log was not written: %s", error)
            except ImportError as error:
                logger.warning("the tuning log has no plot (%s). Install ferrion[plot].", error)


def _is_terminal() -> bool:
    """Asking tqdm would make its lock between processes, which a forked child may find taken."""
    with contextlib.suppress(AttributeError, ValueError):
        return sys.stderr.isatty()
    return False


def _append_log(path: Path, name: str, trials: Sequence[Trial]) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        if file.tell() == 0:
            writer.writerow(["kernel", "elapsed_s", "time_us", "dropped_because", "config"])
        for trial in trials:
            time_us = f"{trial.seconds * 1e6:.2f}" if trial.seconds else ""
            writer.writerow([name, f"{trial.at:.3f}", time_us, trial.problem or "", trial.config])


def _plot(path: Path, name: str, timed: Sequence[Trial]) -> None:
    from matplotlib.figure import Figure

    moments, times = [trial.at for trial in timed], [(trial.seconds or 0) * 1e6 for trial in timed]
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds of tuning", ylabel="microseconds", yscale="log")
    axes.set_title(name, parse_math=False)
    axes.plot(moments, times, "o", label="each config", gid="configs")
    axes.step(moments, list(itertools.accumulate(times, min)), where="post", label="the best so far")
    axes.legend()
    figure.savefig(path)
