"""Counts what a program asks of the device."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ascend_sim.settings import require_simulator

ON_STREAM, IN_GRAPH, IN_UPDATE, IN_REPLAY = range(4)


@dataclass
class Counts:
    """Kernels go by CANN's names ("aclnnRmsNorm", "HcclAllReduce") or their Triton function's."""

    launches: Counter[str] = field(default_factory=Counter)  # Outside graphs and task updates.
    captured: Counter[str] = field(default_factory=Counter)  # Into graphs, copies included.
    updated: Counter[str] = field(default_factory=Counter)  # Issued again in task updates.
    replayed: Counter[str] = field(default_factory=Counter)  # What the replays ran.
    replays: int = 0
    task_updates: int = 0
    copies: Counter[str] = field(default_factory=Counter)  # By direction: "host_to_device", ...
    copied_bytes: Counter[str] = field(default_factory=Counter)
    synchronisations: Counter[str] = field(default_factory=Counter)  # "stream", "event", "device".

    def add(self, name: str, place: int, calls: int, size: int) -> None:
        kind, _, which = name.partition(" ")
        if kind == "update":
            self.task_updates += calls
        elif kind == "replay":
            self.replays += calls
        elif kind == "synchronise":
            self.synchronisations[which] += calls
        elif place != ON_STREAM:
            (self.captured, self.updated, self.replayed)[place - IN_GRAPH][name] += calls
        elif kind == "copy":
            self.copies[which] += calls
            self.copied_bytes[which] += size
        else:
            self.launches[name] += calls


@contextmanager
def count() -> Iterator[Counts]:
    """Count the calls of every thread of this process. The result is filled as the block ends."""
    require_simulator()
    import numpy as np

    from ascend_sim import shim

    counts = Counts()
    calls, copied = np.asarray(shim.calls), np.asarray(shim.copied)
    calls_before, copied_before = calls.copy(), copied.copy()
    try:
        yield counts
    finally:
        calls, copied = calls - calls_before, copied - copied_before
        for place, slot in np.argwhere(calls).tolist():
            size = int(copied[place, slot])
            counts.add(shim.slot_names[slot], place, int(calls[place, slot]), size)
