"""Checks and times rivals, and says which one wins."""

import logging
import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

from ascend_attn_select.errors import summary
from ascend_attn_select.table import Entry
from ascend_core import is_passing

logger = logging.getLogger(__name__)

_ROUNDS = 5
_MARGIN = 0.98  # a rival must be this much quicker than the default: less is noise
_HOPELESS = 3  # times the best at first sight


def race(
    device: torch.device,
    rivals: Mapping[str, Callable[[], object]],
    fault_of: Callable[[str], str | None] = lambda name: None,
) -> tuple[Entry, bool]:
    """The result, and whether it will hold: it does not if a rival ran out of memory.

    The first rival is the default. A lone one is checked but not timed.
    """
    rejected: dict[str, str] = {}
    passing = []

    def attempt(name: str, action: Callable[[str], object]) -> None:
        if name not in rejected:
            try:
                action(name)
            except Exception as error:
                passing.append(is_passing(error))
                rejected[name] = f"it failed: {summary(error)}"

    def check(name: str) -> None:
        if fault := fault_of(name):
            rejected[name] = f"wrong result: {fault}"

    def clock(name: str) -> None:
        samples[name].append(_microseconds(device, rivals[name], repeats))

    for name in rivals:
        attempt(name, check)
    samples: dict[str, list[float]] = {name: [] for name in rivals if name not in rejected}
    if len(samples) > 1:
        repeats = 1
        for name in samples:  # two warm-ups, of which the second gives a first sight
            attempt(name, lambda name: rivals[name]())
            attempt(name, clock)
        sight = {name: times[0] for name, times in samples.items() if times}
        best = min(sight.values(), default=0.0)
        close = [name for name in sight if sight[name] < _HOPELESS * best + 200]
        # Short calls are timed back to back, as a model makes them, so that host time counts.
        repeats = max(1, min(10, int(2000 / max(best, 1))))
        for _ in range(_ROUNDS):  # interleaved, so that a drifting clock favours none
            for name in close:
                attempt(name, clock)

    times = {
        name: round(median(each[1:] or each), 1) if each else None
        for name, each in samples.items()
        if name not in rejected
    }
    winner = next(iter(times), None)
    timed = {name: each for name, each in times.items() if each is not None}
    if winner in timed and min(timed.values()) < _MARGIN * timed[winner]:
        winner = min(timed, key=timed.__getitem__)
    for name, reason in rejected.items():
        logger.warning("Not using attention candidate %s: %s", name, reason)
    # When all raised, the device is a likelier cause than the kernels.
    return Entry(winner, times, rejected), not any(passing) and (bool(times) or not passing)


def _microseconds(device: torch.device, run: Callable[[], object], repeats: int) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - began) * 1e6 / repeats
    module = torch.get_device_module(device)
    stream = module.current_stream(device)
    start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
    stream.synchronize()
    start.record(stream)
    for _ in range(repeats):
        run()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / repeats
