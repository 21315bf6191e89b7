"""What the compiler did."""

from collections import Counter
from dataclasses import dataclass, field, replace


@dataclass
class Report:
    """Totals over graphs. Kernels are counted as operators that compute or copy."""

    fired: Counter[str] = field(default_factory=Counter)
    kernels_before: int = 0
    kernels_after: int = 0
    compiled: int = 0
    loaded: int = 0  # from the cache
    reused: int = 0  # equal to an earlier graph of the same model

    def add(self, other: "Report") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def __str__(self) -> str:
        lines = [
            f"Graphs: {self.compiled} compiled, {self.loaded} loaded, {self.reused} reused",
            f"Kernels: {self.kernels_before} before, {self.kernels_after} after",
            *(f"{count:6d}  {name}" for name, count in self.fired.most_common()),
        ]
        return "\n".join(lines)


_total = Report()


def record(graph: Report) -> None:
    _total.add(graph)


def report(*, reset: bool = False) -> Report:
    """Everything compiled in this process since it started, or since the last reset."""
    global _total
    snapshot = replace(_total, fired=_total.fired.copy())
    if reset:
        _total = Report()
    return snapshot
