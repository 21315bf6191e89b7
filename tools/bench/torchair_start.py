"""Times a cold and then a warm start of Qwen3-0.6B in Graph Engine mode, on the simulator.

    uv run python tools/bench/torchair_start.py

Graph Engine's own compilation, which a warm start on an NPU also skips, is in neither figure.
"""

import argparse

from engine_bench.cases import SMALL
from engine_bench.measure import time_start
from engine_bench.sides import ours


def main() -> None:
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args()
    options = {"additional_config": {"torchair_graph_config": {"enabled": True}}}
    cold, warm = time_start(SMALL.with_options(options), ours("vendor"))
    for clock in cold:
        share = warm[clock] / cold[clock]
        print(f"{clock}: cold {cold[clock]:.1f} s, warm {warm[clock]:.1f} s ({share:.0%})")


if __name__ == "__main__":
    main()
