"""Numbers in generated code that hold only in one process: devices and Triton's side tables.

They are cut out of keys and cache entries, and filled in from the graph being compiled. That is how
ranks share entries, and how a graph that launches a Triton kernel is cached.
"""

import re

_NUMBER = re.compile(
    r"(?P<before>device\(type='npu', index=|'npu:|\b(?P<table>kernel_idx|constant_args_idx) ?= ?)"
    r"(?P<number>\d+)"
)
_GAP = re.compile(r"@ascend(\d+)@")


class Bindings:
    """The numbers in a description of a graph, in order of appearance."""

    def __init__(self, description: str) -> None:
        self.values = list(dict.fromkeys(map(_value, _NUMBER.finditer(description))))

    def covers(self, text: str) -> bool:
        return all(_value(found) in self.values for found in _NUMBER.finditer(text))

    def cut(self, text: str) -> str:
        def gap(found: re.Match[str]) -> str:
            if _value(found) not in self.values:
                return found[0]
            return f"{found['before']}@ascend{self.values.index(_value(found))}@"

        return _NUMBER.sub(gap, text)

    def fill(self, text: str) -> str:
        return _GAP.sub(lambda found: self.values[int(found[1])][1], text)


def _value(found: re.Match[str]) -> tuple[str, str]:
    return found["table"] or "device", found["number"]
