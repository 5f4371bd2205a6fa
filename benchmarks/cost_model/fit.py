"""Fits the constants of the GPU's cost model to the timings that `collect.py` wrote. It needs no GPU.

    cd benchmarks && python -m cost_model.fit cost_model/timings.jsonl [--write] [--folds 4]

It reports two errors: how far a predicted time is from the measured one, and the speed of the config that the
model ranks first as a share of the fastest measured. With `--folds`, each kernel is judged by a fit that has
seen no size of it. `--write` puts the fit to all kernels into the Rust source, which must then be built.
"""

from __future__ import annotations

import argparse
import collections
import json
import re
from pathlib import Path

import numpy as np
import torch
from ferrion import _debug, _native

from .collect import VERSION
from .problems import problems

SOURCE = Path(__file__).parents[2] / "crates/ferrion-codegen/src/gpu/space/constants.rs"
CONSTANT = re.compile(r"^(    (\w+): ([\d.]+) => )([\d.]+),$", re.MULTILINE)
MEMORY_RATES = {"H100": 3.35, "H200": 4.8}
"""In TB/s, from the data sheets. The cases are an H100's, so another card's rates are scaled."""
UNMODELLED = ("gpu_cluster", "gpu_store_buffers", "gpu_skew", "gpu_ping_pong")

OFFSET_FORGIVEN = 0.6
"""Only the order of a problem's configs decides, so an error that all of them share counts less."""
CHOICE_WEIGHT, CHOICE_BLUR = 6.0, 0.03
"""Of the time lost by choosing as the model does, when its times are blurred by this share."""
PRIOR_WEIGHT = 0.25
OUTLIER = 0.15
"""Beyond this, an error counts in proportion and not by its square."""


class Timings:
    def __init__(self, paths: list[Path], names: list[str]) -> None:
        self._scaled = [names.index("read_rate"), names.index("write_rate")]
        self._cases = {card: _native.CostCases() for card in MEMORY_RATES}
        self.names, self.kernels, self.configs, self.spans, times = [], [], [], [], []
        lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
        for card, line in [(card, line) for card in MEMORY_RATES for line in lines if card in line["device"]]:
            if line["version"] != VERSION:
                raise SystemExit(
                    f"the timings have version {line['version']}, and this script reads {VERSION}"
                )
            kept = [each for each in line["times"] if not each[0].keys() & UNMODELLED]
            problem = problems()[line["name"]]
            (trace,) = _debug.traces(problem.kernel(), [_on_meta(each) for each in line["arguments"]])
            self._cases[card].add(trace.kernel, [json.dumps(config) for config, _ in kept])
            self.names.append(line["name"])
            self.kernels.append(problem.function.__name__)
            self.spans.append(slice(len(times), len(times) + len(kept)))
            self.configs += [config for config, _ in kept]
            times += [us for _, us in kept]
        self.measured = np.log(np.array(times) * 1e-6)

    def predicted(self, logs: np.ndarray) -> np.ndarray:
        """The logarithm of each time, from those of the constants."""
        seconds = []
        for card, cases in self._cases.items():
            constants = np.exp(logs)
            constants[self._scaled] *= MEMORY_RATES[card] / MEMORY_RATES["H100"]
            seconds += cases.seconds(constants.tolist())
        return np.log(seconds)

    def residuals(self, predicted: np.ndarray, chosen: list[int]) -> np.ndarray:
        """For each column of `predicted`. Fast configs count most, and so do kernels that have few sizes."""
        sizes, found = collections.Counter(self.kernels), []
        for problem in chosen:
            own, measured = predicted[self.spans[problem]], self.measured[self.spans[problem], None]
            lost, error = measured - measured.min(), own - measured
            weights = np.exp(-lost) / np.sqrt(np.exp(-2 * lost).sum())
            error = error - OFFSET_FORGIVEN * (weights**2 * error).sum(0)
            error = error / (1 + (error / OUTLIER) ** 2) ** 0.25
            odds = np.exp((own.min(0) - own) / CHOICE_BLUR)
            choice = (odds * lost).sum(0, keepdims=True) / odds.sum(0)
            choice = choice / (1 + (choice / OUTLIER) ** 2) ** 0.25
            both = np.concatenate([2 * weights * error, CHOICE_WEIGHT**0.5 * choice])
            found.append(both * sizes[self.kernels[problem]] ** -0.2)
        return np.concatenate(found)

    def choice(self, predicted: np.ndarray, problem: int) -> int:
        return self.spans[problem].start + int(predicted[self.spans[problem]].argmin())

    def speed(self, predicted: np.ndarray, problem: int) -> float:
        return np.exp(
            self.measured[self.spans[problem]].min() - self.measured[self.choice(predicted, problem)]
        )


def _on_meta(argument: object) -> object:
    if not isinstance(argument, list):
        return argument
    return torch.empty_strided(argument[1], argument[2], dtype=getattr(torch, argument[0]), device="meta")


def fitted(
    timings: Timings, chosen: list[int], prior: np.ndarray, start: np.ndarray, rounds: int
) -> np.ndarray:
    """By Levenberg and Marquardt's method, on the constants' logarithms."""

    def residuals(predicted: np.ndarray, logs: np.ndarray) -> np.ndarray:
        return np.concatenate([timings.residuals(predicted, chosen), PRIOR_WEIGHT * (logs - prior[:, None])])

    def loss(logs: np.ndarray) -> float:
        return np.square(residuals(timings.predicted(logs)[:, None], logs[:, None])).sum()

    logs, steps = start, 0.01 * np.eye(len(start), len(start) + 1, 1)
    for _ in range(rounds):
        around = logs[:, None] + steps
        found = residuals(np.stack([timings.predicted(each) for each in around.T], 1), around)
        slopes = (found[:, 1:] - found[:, :1]) / 0.01
        curvature, gradient = slopes.T @ slopes, slopes.T @ found[:, 0]
        tried = [
            logs - np.linalg.solve(curvature + damping * np.eye(len(logs)), gradient)
            for damping in (0.1, 1, 10, 100)
        ]
        logs = min([logs, *tried], key=loss)
    return logs


def report(title: str, timings: Timings, predicted: np.ndarray, in_full: bool = False) -> None:
    speeds = [timings.speed(predicted, problem) for problem in range(len(timings.names))]
    by_kernel = collections.defaultdict(list)
    for kernel, speed in zip(timings.kernels, speeds, strict=True):
        by_kernel[kernel].append(np.log(speed))
    error = np.exp(np.median(np.abs(predicted - timings.measured))) - 1
    over_kernels = np.exp(np.mean([np.mean(each) for each in by_kernel.values()]))
    print(f"{title}: the median time is off by {error:.0%}. The first choice's speed is", end=" ")
    print(f"{np.exp(np.log(speeds).mean()):.3f} over {len(speeds)} problems,", end=" ")
    print(f"and {over_kernels:.3f} over {len(by_kernel)} kernels.")
    for problem in np.argsort(speeds)[: 30 * in_full]:
        span = timings.spans[problem]
        print(f"  {timings.names[problem]}: {speeds[problem]:.2f}")
        for at in (timings.choice(predicted, problem), span.start + timings.measured[span].argmin()):
            times = np.exp([timings.measured[at], predicted[at]]) * 1e6
            print(f"    {times[0]:8.1f} us, predicted {times[1]:8.1f}: {json.dumps(timings.configs[at])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--folds", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--worst", action="store_true", help="list the problems on which it chooses worst")
    options = parser.parse_args()
    _, names, prior, stored = zip(*CONSTANT.findall(SOURCE.read_text()), strict=True)
    timings, (prior, stored) = Timings(options.paths, list(names)), np.log(np.array([prior, stored], float))
    everything = list(range(len(timings.names)))
    report("As stored", timings, timings.predicted(stored))
    logs = fitted(timings, everything, prior, stored, options.rounds)
    report("Fitted to all", timings, timings.predicted(logs), options.worst)
    if options.write:
        texts = [np.format_float_positional(each, 4, fractional=False, trim="0") for each in np.exp(logs)]
        values = dict(zip(names, texts, strict=True))
        SOURCE.write_text(CONSTANT.sub(lambda line: f"{line[1]}{values[line[2]]},", SOURCE.read_text()))
    if options.folds:
        kernels, predicted = sorted(set(timings.kernels)), np.zeros_like(timings.measured)
        for fold in range(options.folds):
            seen = [
                each for each in everything if timings.kernels[each] not in kernels[fold :: options.folds]
            ]
            own = timings.predicted(fitted(timings, seen, prior, prior, options.rounds))
            for problem in set(everything) - set(seen):
                predicted[timings.spans[problem]] = own[timings.spans[problem]]
        report("Left out of the fit", timings, predicted)


if __name__ == "__main__":
    main()
