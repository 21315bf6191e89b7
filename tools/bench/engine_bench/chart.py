"""Draws our time as a share of the peer's."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from engine_bench.sides import ATTENTION
from engine_bench.targets import Timing

_BARS = {"triton": ("Triton attention", "#1f6fb2"), "vendor": ("vendor attention", "#e69f00")}
_THICKNESS = 0.38


def draw(timings: Sequence[Timing], peer: str, path: Path) -> None:
    timings = [timing for timing in timings if timing.limits]
    figure = Figure(figsize=(8, 1.6 + 0.42 * len(timings)), layout="constrained")
    axes = figure.subplots()
    for place, side in enumerate(ATTENTION):
        rows = [row + (place - 0.5) * _THICKNESS for row in range(len(timings))]
        ratios = [timing.ratios(side) for timing in timings]
        whiskers = [[median(r) - min(r) for r in ratios], [max(r) - median(r) for r in ratios]]
        label, colour = _BARS[side]
        medians = list(map(median, ratios))
        bars = axes.barh(rows, medians, _THICKNESS, xerr=whiskers, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label=peer)
    axes.set_yticks(range(len(timings)), [timing.name for timing in timings])
    axes.set_ylim(len(timings) - 0.4, -0.6)
    axes.set_xlabel(f"Host time as a share of {peer}'s: median and range, lower is better")
    axes.set_title("Host work on a simulated NPU. This is not the speed of an NPU.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Text stays text, and equal figures give an equal file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
