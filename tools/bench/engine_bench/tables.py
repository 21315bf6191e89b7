"""Aligned Markdown tables, which also read well in a terminal."""

import os
from collections.abc import Mapping, Sequence
from statistics import median

import cpuinfo

from engine_bench.cases import Case
from engine_bench.measure import Method, Result, Results


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def spread(samples: Sequence[float]) -> str:
    """The median, with the range if there is more than one sample."""
    digits = 2 if median(samples) < 10 else 1
    middle, low, high = (f"{pick(samples):.{digits}f}" for pick in (median, min, max))
    return middle if len(samples) == 1 else f"{middle} ({low}-{high})"


def amount(count: float) -> str:
    return f"{round(count, 2 if count < 10 else 1):g}"


def per_layer(replayed: Mapping[str, float], layers: int) -> dict[str, int]:
    """Rounding each kernel's share drops the few that run before and after the layers."""
    shares = {name: round(calls / layers) for name, calls in replayed.items()}
    return {name: share for name, share in shares.items() if share}


def counts_table(cases: Sequence[Case], results: Results) -> str:
    """The mean for one step, then the busiest step's figure where that is higher."""
    rows, names = [], []
    for case in cases:
        for side, result in results[case.name].items():
            names = list(result.counts)
            in_layer = sum(per_layer(result.replayed, case.engine.layers).values())
            inside = [amount(sum(result.replayed.values())), str(in_layer)]
            rows.append([case.name, side, *(_count(result, name) for name in names), *inside])
    return table(["case", "side", *names, "kernels in graphs", "per layer"], rows)


def conditions(method: Method) -> str:
    clock = "CPU" if method.cpu_time else "Wall"
    processor = cpuinfo.get_cpu_info()["brand_raw"]
    return (
        f"{clock} time; median (range) of {method.rounds} rounds; "
        f"{len(os.sched_getaffinity(0))} cores of {processor}; "
        f"load average {os.getloadavg()[1]:.1f}, this run included."
    )


def _count(result: Result, name: str) -> str:
    mean, most = amount(result.counts[name]), amount(result.busiest[name])
    return mean if mean == most else f"{mean} ({most})"
