"""Draws the README's chart of the wide suite, from the rows that `compare.py --json` wrote.

python chart.py rows.json ../docs/speed.svg
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib
import wide
from compare import speed
from matplotlib.figure import Figure

LABELS = {"tuned": "ferrion", "untuned": "untuned"}
BAR = 0.4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("svg", type=Path)
    parser.add_argument("--title", default="Ferrion's speed over the best peer's, on an H100")
    options = parser.parse_args()
    rows = {row["name"]: row for row in json.loads(options.rows.read_bytes())}
    rows = {name: rows[name] for name in wide.load(["wide"]) if name in rows}

    figure = Figure((7.5, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for number, (label, own) in enumerate(LABELS.items()):
        ratios = [speed(row, own) for row in rows.values()]
        places = [row + (number - 0.5) * BAR for row in range(len(rows))]
        axes.bar_label(axes.barh(places, ratios, BAR, label=label), fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linestyle="--", linewidth=0.8)
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.set_title(options.title)
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(options.svg, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


if __name__ == "__main__":
    main()
