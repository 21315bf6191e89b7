"""A unit of device work, and the detection of two that touch the same bytes in no fixed order."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch

from ascend_sim import shim
from ascend_sim.errors import SimulationError
from ascend_sim.memory import Operand
from ascend_sim.shim import Memory

Clock = dict["Timeline", int]  # How many of each stream's tasks are known to have finished.
_REMEMBERED = 4096
# As a prefix, torch's folder also matches torch_npu's.
_PLUMBING = (os.path.dirname(torch.__file__), os.path.dirname(__file__) + os.sep)


class Task:
    """`sparse` operands are those of which the task touches only some elements, by index."""

    __slots__ = (
        *("code", "collective", "late", "offset", "name"),
        *("reads", "run", "sparse", "unmappings", "writes"),
    )

    def __init__(
        self,
        name: str,
        run: Callable[[], object],
        reads: Sequence[Operand] = (),
        writes: Sequence[Operand] = (),
        sparse: Sequence[Operand] = (),
        collective: bool = False,
    ) -> None:
        self.name, self.run, self.collective = name, run, collective
        self.reads, self.writes, self.sparse = reads, writes, sparse
        self.unmappings = shim.state.unmappings
        self.late = False
        for operand in (*reads, *writes):
            if operand.kind > Memory.DEVICE:
                self.late = True
        self._note_caller(2)

    def again(self) -> "Task":
        """The same work, launched from here."""
        task = Task.__new__(Task)
        task.name, task.run, task.collective = self.name, self.run, self.collective
        task.reads, task.writes, task.sparse = self.reads, self.writes, self.sparse
        task.unmappings, task.late = self.unmappings, self.late
        task._note_caller(3)
        return task

    def _note_caller(self, depth: int) -> None:
        frame = sys._getframe(depth)
        while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
            frame = frame.f_back
        self.code, self.offset = frame.f_code, frame.f_lasti

    def __str__(self) -> str:
        line = next(line for _, end, line in self.code.co_lines() if self.offset < end)
        return f"{self.name} (launched at {self.code.co_filename}:{line})"

    def execute(self) -> None:
        if self.unmappings != shim.state.unmappings:
            if not all(o.is_mapped() for o in (*self.reads, *self.writes) if o.kind):
                raise SimulationError(f"{self} uses memory that has since been freed or unmapped.")
            self.unmappings = shim.state.unmappings
        try:
            self.run()
        except Exception as error:
            error.add_note(f"The simulated device was running {self}.")
            raise

    def overwrites(self, other: "Task") -> bool:
        """Whether this certainly writes bytes that the other reads or writes."""
        for mine in self.writes:
            for theirs in (*other.reads, *other.writes):
                if mine.start >= theirs.end or theirs.start >= mine.end:
                    continue
                if mine in self.sparse:
                    certain = theirs not in other.sparse and theirs.covers(mine)
                elif theirs in other.sparse:
                    certain = mine.covers(theirs)
                else:
                    certain = mine.shares_bytes(theirs)
                if certain:
                    return True
        return False


class Timeline:
    """One stream's finished tasks, and a vector clock of what they are ordered after."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.clock: Clock = {self: 0}
        self.recent: deque[Task] = deque(maxlen=_REMEMBERED)

    def add(self, task: Task, others: Iterable["Timeline"]) -> None:
        """Append a task, and raise if it races with one on another stream."""
        self.clock[self] += 1
        self.recent.append(task)
        for other in others:
            unordered = other.clock[other] - self.clock.get(other, 0)
            if not unordered:
                continue
            for _, earlier in zip(range(unordered), reversed(other.recent), strict=False):
                if task.overwrites(earlier) or earlier.overwrites(task):
                    self.clock = join(self.clock, other.clock)  # So that it is reported once.
                    raise SimulationError(
                        f"{task} on {self.name} races with {earlier} on {other.name}: one writes "
                        "what the other uses, and neither waits. Order them with wait_stream or "
                        "an event, and call record_stream on a tensor that another stream uses."
                    )


def join(first: Clock, second: Clock) -> Clock:
    return first | {line: done for line, done in second.items() if done > first.get(line, 0)}
