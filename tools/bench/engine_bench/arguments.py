"""The command-line options that decode.py and versus.py share."""

import argparse
import signal
from collections.abc import Sequence
from dataclasses import replace

from engine_bench.cases import Case, matching


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None, cases: Sequence[Case], *others: str) -> None:
        """`others` are names that can be chosen like cases."""
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self.cases, self.names = cases, [*(case.name for case in cases), *others]
        add = self.add_argument
        add("names", nargs="*", metavar="CASE", help=f"or a pattern: {', '.join(self.names)}")
        add("--rounds", type=positive, default=5, help="timed windows of each case; default: 5")
        add("--layers", type=positive, help="give every model this many, for a quick look")
        add("--cpu-time", action="store_true", help="steadier than wall time on a busy machine")
        add("--profile", action="store_true", help="print where the host time goes")

    def parse(self) -> tuple[argparse.Namespace, list[Case]]:
        options = self.parse_intermixed_args()
        # Engines have their own process groups, and are closed only if Python unwinds.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            options.names = matching(self.names, options.names)
        except ValueError as error:
            self.error(str(error))
        cases = [case for case in self.cases if case.name in options.names]
        if options.layers:
            cases = [replace(c, engine=c.engine.with_layers(options.layers)) for c in cases]
        return options, cases
