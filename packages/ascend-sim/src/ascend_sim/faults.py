"""Faults on request."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ascend_sim.errors import SimulationError
from ascend_sim.settings import check_fault, require_simulator

if TYPE_CHECKING:
    from ascend_sim.tasks import Task

kernels: dict[str, str] = {}  # From an operator's or Triton kernel's name to "fail" or "wrong".
deaths: dict[int, int] = {}  # From a rank to the number of the collective that kills it.
held: list[None] = []


@contextmanager
def inject(fault: str) -> Iterator[None]:
    """Cause a fault in this process while the block runs.

    `oom:N`: the driver refuses its Nth allocation and all later ones. `fail:KERNEL`: launching it
    raises. `wrong:KERNEL`: its results are wrong. `die:RANK:N`: that rank is killed as it enters
    its Nth collective.
    """
    undo = start(fault)
    try:
        yield
    finally:
        undo()


@contextmanager
def busy() -> Iterator[None]:
    """While the block runs, polling gets nowhere: pending copies end only when the host waits."""
    require_simulator()
    held.append(None)
    try:
        yield
    finally:
        held.pop()


def start(fault: str) -> Callable[[], object]:
    """Returns the function that ends the fault."""
    check_fault(fault, require_simulator().timing)
    from ascend_sim import shim

    kind, _, subject = fault.partition(":")
    if kind == "oom":
        shim.state.allocations_left = int(subject) - 1
        return lambda: setattr(shim.state, "allocations_left", -1)
    if kind == "die":
        rank, number = map(int, subject.split(":"))
        deaths[rank] = number
        return lambda: deaths.pop(rank)
    kernels[_bare(subject)] = kind
    return lambda: kernels.pop(_bare(subject), None)


def sabotage(task: "Task") -> None:
    """Apply the fault, if any, that was asked for on a kernel that is being launched."""
    kind, run = kernels.get(_bare(task.name)), task.run
    if kind == "fail":
        raise SimulationError(f"{task.name} failed, as the fault fail:{_bare(task.name)} asked.")

    def run_wrongly() -> None:
        run()
        for view in (written.view for written in task.writes):
            if view.is_floating_point():
                view.copy_(view.float() * 1.5 + 1)
            else:
                view.bitwise_not_()

    if kind == "wrong":
        task.run = run_wrongly


def enter_collective(rank: int) -> None:
    if rank in deaths:
        deaths[rank] -= 1
        if not deaths[rank]:
            os.kill(os.getpid(), signal.SIGKILL)


def _bare(name: str) -> str:
    return name.rpartition("::")[2].partition(".")[0]
