"""Measures a decode step of this stack, through a whole vLLM engine with random weights.

    uv run ascend-sim --timing python tools/bench/decode.py    host time and counts, no NPU needed
    uv run python tools/bench/decode.py                        real throughput, on an Ascend host

With no case named, it runs steady decode at three batch sizes. '*' runs every case.
"""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine_bench.arguments import Parser
from engine_bench.cases import COMPARED, HEADLINE, OURS_ONLY, Case
from engine_bench.measure import Method, Result, Results, measure
from engine_bench.sides import ATTENTION, ours
from engine_bench.tables import amount, conditions, counts_table, per_layer, spread, table

from ascend_sim import settings


def main() -> None:
    parser = Parser(__doc__, [*COMPARED, *OURS_ONLY])
    parser.set_defaults(names=[case.name for case in HEADLINE])
    parser.add_argument("--attention", choices=[*ATTENTION, "auto"], help="default: each in turn")
    parser.add_argument("--kernels", action="store_true", help="list each step's kernels by name")
    parser.add_argument(
        "--engine", type=json_object, default={}, metavar="JSON", help="more arguments of vllm.LLM"
    )
    options, cases = parser.parse()
    cases = [replace(case, engine=case.engine.with_options(options.engine)) for case in cases]
    simulated = settings.from_environment() if settings.VARIABLE in os.environ else None
    if simulated and not simulated.timing:
        parser.error("the simulator's arithmetic would be timed too: use ascend-sim --timing")
    if simulated and options.attention == "auto":
        parser.error("only a real NPU can time the kernels: choose --attention triton or vendor")

    choices = [options.attention] if options.attention else ATTENTION
    sides = [ours(choice, simulated.chip if simulated else None) for choice in choices]
    method = Method(options.rounds, options.cpu_time, options.profile)
    results: Results = {}
    complete = True
    # An engine takes all of a real NPU's memory, so there the sides cannot take turns.
    for together in [sides] if simulated else [[side] for side in sides]:
        measured, all_ran = measure(cases, together, method)
        complete &= all_ran
        for name, by_side in measured.items():
            results.setdefault(name, {}).update(by_side)
    if not results:
        sys.exit(
            "No case ran." + ("" if simulated else " Without an NPU, use ascend-sim --timing.")
        )

    cases = [case for case in cases if case.name in results]
    rows = []
    for case in cases:
        for side, result in results[case.name].items():
            print_details(case, side, result, options.kernels)
            rates = [1000 * case.batch / step for step in result.milliseconds]
            rows.append([case.name, side, spread(result.milliseconds), spread(rates)])
    if simulated:
        print(counts_table(cases, results), end="\n\n")
        print(table(["case", "side", "host ms per step"], [row[:3] for row in rows]))
        print(f"\nHost work on a simulated {simulated.chip}, without CANN's; not an NPU's speed.")
    else:
        print(table(["case", "side", "ms per step", "tokens/s"], rows), end="\n\n")
    print(conditions(method))
    sys.exit(not complete)


def json_object(text: str) -> dict[str, Any]:
    return {**json.loads(text)}


def print_details(case: Case, side: str, result: Result, kernels: bool) -> None:
    if result.profile:
        print(f"{case.name}, {side}: {case.steps} steps under cProfile\n{result.profile}")
    if kernels:
        print(f"{case.name}, {side}")
        print(f"  outside graphs: {listed(result.launched)}")
        print(f"  in graphs:      {listed(result.replayed)}")
        print(f"  in each layer:  {listed(per_layer(result.replayed, case.engine.layers))}\n")


def listed(kernels: Mapping[str, float]) -> str:
    return ", ".join(f"{amount(calls)} {name}" for name, calls in sorted(kernels.items())) or "none"


if __name__ == "__main__":
    main()
