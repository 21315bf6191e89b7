"""Simulated Ascend NPUs under the unmodified torch_npu."""

from ascend_sim.child import run
from ascend_sim.counts import Counts, count
from ascend_sim.errors import NotSimulatedError, SimulationError
from ascend_sim.faults import busy, inject
from ascend_sim.settings import environment

__all__ = [
    "Counts",
    "NotSimulatedError",
    "SimulationError",
    "busy",
    "count",
    "environment",
    "inject",
    "run",
]
