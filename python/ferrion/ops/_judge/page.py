"""The HTML report: one file, without scripts, that loads nothing."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from pathlib import Path

import jinja2

from .results import OperatorResult, Scores

_PASSED, _FAILED = "#2a7ab0", "#d1495b"
_INCHES_PER_ROW = 0.22


def _chart(results: Sequence[OperatorResult]) -> str:
    """The speedups, or where nothing was timed the tests that pass, as SVG. Empty without matplotlib."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        return ""
    timed = sorted((each for each in results if not math.isnan(each.speedup)), key=lambda each: -each.speedup)
    names = [each.name for each in timed or results]
    figure = Figure((9, 0.8 + _INCHES_PER_ROW * len(names)), layout="constrained")
    axes = figure.subplots()
    if timed:
        colours = [_PASSED if each.verdict == "pass" else _FAILED for each in timed]
        bars = axes.barh(names, [each.speedup - 1 for each in timed], left=1, color=colours)
        axes.bar_label(bars, [f"{each.speedup:.2f}" for each in timed], padding=3)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_title("Speed as a multiple of PyTorch's")
    else:
        passed = [len(each.records) - len(each.failures) for each in results]
        axes.barh(names, passed, color=_PASSED)
        axes.barh(names, [len(each.failures) for each in results], left=passed, color=_FAILED)
        axes.set_title("Tests that pass and fail the strict verdict")
    axes.invert_yaxis()
    axes.tick_params(which="both", bottom=False, left=False)
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "".join(svg.getvalue().partition("<svg")[1:])


def page(results: Sequence[OperatorResult], scores: Scores, command: str) -> str:
    results = sorted(results, key=lambda each: each.verdict == "pass")
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True)
    return str(template.render(results=results, scores=scores, command=command, chart=_chart(results)))
