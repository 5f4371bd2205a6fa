"""What the user sees of a search: a progress bar, a last line, and on request a log and a plot."""

from __future__ import annotations

import contextlib
import csv
import html
import itertools
import logging
import math
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._config import Config
from .._settings import Settings

_BAR_WIDTH = 24
_PLOT_WIDTH, _PLOT_HEIGHT, _MARGIN = 720, 360, 70


class Trial(NamedTuple):
    at: float
    config: str
    seconds: float | None
    problem: str | None


def duration(seconds: float) -> str:
    scale, unit = next((each for each in [(1, "s"), (1e-3, "ms")] if seconds >= each[0]), (1e-6, "us"))
    return f"{seconds / scale:.4g} {unit}"


def say(text: str, end: str = "\n") -> None:
    """A closed or missing standard error must not cost the user a result."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(text, end=end, file=sys.stderr, flush=True)


class Report:
    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings = name, settings
        self._speaks = settings.autotune_log_level <= logging.INFO
        self._bar = ""

    def progress(self, done: int, planned: int, best: float | None, elapsed: float) -> None:
        if not (self._speaks and self._settings.autotune_progress_bar and _is_terminal()):
            return
        filled = _BAR_WIDTH * done // max(planned, done, 1)
        bar = f"tuning {self._name[:20]} [{'#' * filled:<{_BAR_WIDTH}}] {done}/{planned} {elapsed:.1f} s"
        bar += f", best {duration(best)}" if best else ""
        if bar != self._bar:
            say(f"\r{bar}\033[K", end="")
        self._bar = bar

    def close(self) -> None:
        if self._bar:
            say("\r\033[K", end="")

    def finish(self, config: Config, seconds: float, elapsed: float, trials: Sequence[Trial]) -> None:
        if self._speaks:
            timed = sum(trial.seconds is not None for trial in trials)
            summary = f"{duration(seconds)}, the best of {timed} in {elapsed:.1f} s"
            say(f"ferrion: tuned {self._name} ({summary}): config={config!r}")
        if self._settings.autotune_log:
            stem = os.fspath(self._settings.autotune_log).removesuffix(".csv")
            try:
                Path(stem).parent.mkdir(parents=True, exist_ok=True)
                _append_log(Path(f"{stem}.csv"), self._name, trials)
                Path(f"{stem}.svg").write_text(_plot(self._name, trials), encoding="utf-8")
            except OSError as error:
                warnings.warn(f"the tuning log was not written: {error}", stacklevel=1)


def _is_terminal() -> bool:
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


def _plot(name: str, trials: Sequence[Trial]) -> str:
    """Each config's time against when it was tried, with a line for the best so far."""
    timed = [(trial.at, trial.seconds, trial.config) for trial in trials if trial.seconds]
    times = [seconds for _, seconds, _ in timed]
    last, low, high = max(trials[-1].at, 1e-3), min(times) / 1.05, max(times) * 1.05
    left, right, top, bottom = _MARGIN, _PLOT_WIDTH - 20, 40, _PLOT_HEIGHT - 40

    def x(at: float) -> str:
        return f"{left + (right - left) * at / last:.1f}"

    def y(seconds: float) -> str:
        return f"{bottom - (bottom - top) * math.log(seconds / low) / math.log(high / low):.1f}"

    best = zip(timed, itertools.accumulate(times, min), strict=True)
    steps = "".join(f"H{x(at)}V{y(seconds)}" for (at, _, _), seconds in best)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_PLOT_WIDTH} {_PLOT_HEIGHT}" font-size="12" '
        'font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="22">{html.escape(name)}: the time of each config, and the best so far</text>',
        f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="gray"/>',
        f'<path d="M{x(timed[0][0])} {y(times[0])}{steps}H{right}" fill="none" stroke="darkorange"/>',
        f'<text x="{right}" y="{bottom + 20}" text-anchor="end">{last:.1f} s of tuning</text>',
    ]
    for seconds in (min(times), max(times)):
        parts.append(f'<text x="{left - 6}" y="{y(seconds)}" text-anchor="end">{duration(seconds)}</text>')
    for at, seconds, config in timed:
        title = f"<title>{html.escape(config)}</title>"
        parts.append(f'<circle cx="{x(at)}" cy="{y(seconds)}" r="3" fill="steelblue">{title}</circle>')
    return "\n".join([*parts, "</svg>\n"])
