"""Sets our figures beside the peer's and beside their limits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from engine_bench.cases import HEADLINE, Case
from engine_bench.measure import Results
from engine_bench.sides import ATTENTION
from engine_bench.tables import amount, spread, table

START_LIMITS = (0.5, 0.5)
# For the busiest step, with Triton's attention and with the vendor's, which must be re-bound.
COUNT_LIMITS = {"launches": (3, 3), "re-bindings": (0, math.inf), "uploads": (1, 1)}


@dataclass(frozen=True)
class Timing:
    name: str
    unit: str
    samples: Mapping[str, Sequence[float]]  # by side; those of one round have the same index
    limits: tuple[float, float] | None  # None: only reported

    def ratios(self, side: str) -> list[float]:
        return [a / b for a, b in zip(self.samples[side], self.samples["peer"], strict=True)]


@dataclass(frozen=True)
class Verdict:
    what: str
    figure: float
    limit: float

    @property
    def missed(self) -> bool:
        return self.figure > self.limit

    @property
    def excess(self) -> float:
        return self.figure / self.limit if self.limit else math.inf if self.missed else 0

    def __str__(self) -> str:
        return f"{self.what} is {amount(self.figure)}, limit {self.limit:g}"


def step_timings(cases: Sequence[Case], results: Results) -> list[Timing]:
    return [
        Timing(c.name, "ms/step", {s: r.milliseconds for s, r in results[c.name].items()}, c.limits)
        for c in cases
    ]


def start_timings(
    starts: Mapping[str, Sequence[Sequence[Mapping[str, float]]]], clock: str
) -> Iterator[Timing]:
    """`starts` has, for each side and round, the cold start's seconds and the warm one's."""
    for place, state in enumerate(("cold", "warm")):
        for name, part, limits in (("start", clock, START_LIMITS), ("compile", "compile", None)):
            samples = {side: [pair[place][part] for pair in starts[side]] for side in starts}
            yield Timing(f"{name}-{state}", "s", samples, limits)
    imports = {side: [warm["imports"] for _, warm in starts[side]] for side in starts}
    yield Timing("imports", "s", imports, None)


def verdicts(timings: Sequence[Timing], results: Results) -> list[Verdict]:
    """The worst comes last."""
    found = []
    for place, side in enumerate(ATTENTION):
        for timing in timings:
            if timing.limits:
                what = f"{timing.name}, {side}: time over the peer's"
                found.append(Verdict(what, median(timing.ratios(side)), timing.limits[place]))
        for name in (case.name for case in HEADLINE if case.name in results):
            for count, limits in COUNT_LIMITS.items():
                what = f"{name}, {side}: the count of {count} in the busiest step"
                found.append(Verdict(what, results[name][side].busiest[count], limits[place]))
    return sorted(found, key=lambda verdict: verdict.excess)


def timings_table(timings: Sequence[Timing]) -> str:
    header = ["case", "unit", "peer", *ATTENTION, *(f"{s} / peer" for s in ATTENTION), "limit"]
    rows = []
    for timing in timings:
        times = [spread(timing.samples[side]) for side in ("peer", *ATTENTION)]
        ratios = [spread(timing.ratios(side)) for side in ATTENTION]
        limit = " / ".join(f"{limit:g}" for limit in dict.fromkeys(timing.limits or ()))
        rows.append([timing.name, timing.unit, *times, *ratios, limit])
    return table(header, rows)
