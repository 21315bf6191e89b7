"""Compares this stack's host time and launch counts with vllm-ascend's, on the simulator.

    uv run python tools/bench/versus.py

The first run installs the peer's wheel in the cache folder. The tables it prints are Markdown.
docs/benchmarks.md has the method.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from engine_bench import peer
from engine_bench.arguments import Parser, positive
from engine_bench.cases import COMPARED, SMALL, Engine
from engine_bench.chart import draw
from engine_bench.folders import CHECKOUT, bench_root
from engine_bench.load import BenchError
from engine_bench.measure import Method, in_turn, measure, time_start
from engine_bench.sides import ATTENTION, Side, ours
from engine_bench.tables import conditions, counts_table
from engine_bench.targets import Timing, start_timings, step_timings, timings_table, verdicts

PAGE = CHECKOUT / "docs/benchmarks.md"


def main() -> None:
    parser = Parser(__doc__, COMPARED, "start-up")
    add = parser.add_argument
    add("--starts", type=positive, default=1, help="rounds of the start-up case; default: 1")
    add("--check", action="store_true", help="fail if a target is missed; the worst comes last")
    add("--update-docs", action="store_true", help="put the tables and the chart in the manual")
    options, cases = parser.parse()
    if options.update_docs and (options.layers or options.names != parser.names):
        parser.error("--update-docs needs a full run: name no cases and leave out --layers")

    sides = [peer.install_peer(), *map(ours, ATTENTION)]
    method = Method(options.rounds, options.cpu_time, options.profile)
    results, complete = measure(cases, sides, method)
    cases = [case for case in cases if case.name in results]
    timings = step_timings(cases, results)
    if "start-up" in options.names:
        try:
            engine = SMALL.with_layers(options.layers or SMALL.layers)
            timings += time_starts(engine, sides, options.starts, options.cpu_time)
        except BenchError as error:
            print(error, file=sys.stderr)
            complete = False
    if not timings:
        sys.exit("No case ran.")

    for name, by_side in results.items() if options.profile else ():
        for side, result in by_side.items():
            print(f"{name}, {side}: one window under cProfile\n{result.profile}")
    sections = {"times": f"{timings_table(timings)}\n\n{conditions(method)}"}
    if cases:
        sections = {"counts": counts_table(cases, results)} | sections
    print(*sections.values(), sep="\n\n")
    print("Host work on a simulated a2, without CANN's; not an NPU's speed.")
    publish = options.update_docs and complete
    chart = PAGE.with_suffix(".svg") if publish else bench_root() / "versus.svg"
    draw(timings, f"vllm-ascend {peer.VERSION}", chart)
    print(f"The chart is in {chart}\n")
    if publish:
        update_page(PAGE, sections)

    judged = verdicts(timings, results)
    missed = [f"MISSED: {verdict}" for verdict in judged if verdict.missed]
    print(f"{len(judged) - len(missed)} of {len(judged)} limits are met.", *missed, sep="\n")
    if not complete:
        sys.exit("Some cases did not run; their errors are above.")
    sys.exit(options.check and bool(missed))


def time_starts(engine: Engine, sides: Sequence[Side], rounds: int, cpu: bool) -> list[Timing]:
    starts: dict[str, list[list[dict[str, float]]]] = {side.name: [] for side in sides}
    for number in range(rounds):
        for side in in_turn(sides, number):
            starts[side.name].append(time_start(engine, side))
    return list(start_timings(starts, "cpu" if cpu else "wall"))


def update_page(page: Path, sections: dict[str, str]) -> None:
    """Replace what lies between `<!-- NAME -->` and `<!-- end -->`."""
    text = page.read_text(encoding="utf-8")
    for name, content in sections.items():
        found = re.search(f"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if found is None:
            raise ValueError(f"{page} lacks the markers <!-- {name} --> and <!-- end -->")
        text = f"{text[: found.start(1)]}{content}\n{text[found.end(1) :]}"
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
