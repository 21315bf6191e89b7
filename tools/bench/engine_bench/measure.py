"""Counts, times and profiles cases, with the sides taking turns."""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine_bench.cases import Case, Engine
from engine_bench.load import BenchError
from engine_bench.server import ServerSession
from engine_bench.sessions import DriverSession, Session
from engine_bench.sides import Side


@dataclass(frozen=True)
class Method:
    rounds: int
    cpu_time: bool = False  # of all the engine's processes, in place of wall time
    profile: bool = False


@dataclass
class Result:
    """One side in one case. Everything is for one step."""

    milliseconds: list[float] = field(default_factory=list)  # one for each round
    counts: dict[str, float] = field(default_factory=dict)  # the mean
    busiest: dict[str, float] = field(default_factory=dict)
    launched: dict[str, float] = field(default_factory=dict)  # by kernel, outside graphs
    replayed: dict[str, float] = field(default_factory=dict)  # by kernel, inside them
    profile: str = ""


Results = dict[str, dict[str, Result]]  # by case, then side


def measure(cases: Sequence[Case], sides: Sequence[Side], method: Method) -> tuple[Results, bool]:
    """Also says whether all cases ran. An engine that fails is reported, and loses only its own."""
    results: Results = {}
    engines = [case.engine for case in cases]
    for engine in (e for place, e in enumerate(engines) if engines.index(e) == place):
        group = [case for case in cases if case.engine == engine]
        print(f"Measuring {', '.join(case.name for case in group)}", file=sys.stderr)
        try:
            with _started(engine, sides) as sessions:
                for case in group:
                    results[case.name] = _measure_case(case, sessions, method)
        except BenchError as error:
            print(error, file=sys.stderr)
    return results, len(results) == len(cases)


def time_start(engine: Engine, side: Side) -> list[dict[str, float]]:
    """Seconds with empty caches, then with those that the first start left."""
    print(f"Starting the {side.name} side cold, then warm", file=sys.stderr)
    starts = []
    with tempfile.TemporaryDirectory(prefix="engine-bench-") as home:
        for _ in ("cold", "warm"):
            with closing(DriverSession(side, engine, Path(home))) as session:
                session.ready()
                starts.append(session.start_seconds)
    return starts


def in_turn(contenders: Sequence[Any], number: int) -> list[Any]:
    """Each round begins with another contender."""
    first = number % len(contenders)
    return [*contenders[first:], *contenders[:first]]


@contextmanager
def _started(engine: Engine, sides: Sequence[Side]) -> Iterator[list[Session]]:
    kind = ServerSession if engine.served else DriverSession
    with ExitStack() as stack:
        sessions: list[Session] = [stack.enter_context(closing(kind(s, engine))) for s in sides]
        for session in sessions:
            session.ready()
        yield sessions


def _measure_case(case: Case, sessions: Sequence[Session], method: Method) -> dict[str, Result]:
    results = {session.side.name: _count(case, session) for session in sessions}
    for number in range(method.rounds):
        for session in in_turn(sessions, number):
            with session.running(case, seed=number + 1):
                clocks = session.cpu_clocks() if method.cpu_time else [time.CLOCK_MONOTONIC]
                begun = sum(map(time.clock_gettime, clocks))
                steps = session.advance(case.steps) / case.batch
                seconds = sum(map(time.clock_gettime, clocks)) - begun
            results[session.side.name].milliseconds.append(1000 * seconds / steps)
    for session in sessions if method.profile else ():
        with session.running(case, seed=-1):
            session.probe("begin_host_profile")
            session.advance(case.steps)
            results[session.side.name].profile = session.probe("end_host_profile")
    return results


def _count(case: Case, session: Session) -> Result:
    """An untimed window, which also warms the engine up. A server's steps cannot be told apart."""
    stretches: list[tuple[float, Mapping[str, Any]]] = []
    with session.running(case, seed=0):
        if not session.side.chip:
            session.advance(case.steps)
            return Result()
        while sum(steps for steps, _ in stretches) < case.steps:
            session.probe("begin_count")
            steps = session.advance(case.steps if case.engine.served else 1) / case.batch
            stretches.append((steps, session.probe("end_count")))
    return summarise(stretches)


def summarise(stretches: Sequence[tuple[float, Mapping[str, Any]]]) -> Result:
    """From the simulator's counts for stretches of so many steps."""
    result, total = Result(), sum(steps for steps, _ in stretches)
    sums: Counter[str] = Counter()
    launched: Counter[str] = Counter()
    replayed: Counter[str] = Counter()
    for steps, counts in stretches:
        figures = {
            "launches": sum(counts["launches"].values()),
            "replays": counts["replays"],
            "re-bindings": counts["task_updates"],
            "uploads": counts["copies"].get("host_to_device", 0),
            "downloads": counts["copies"].get("device_to_host", 0),
            "device copies": counts["copies"].get("device_to_device", 0),
            "syncs": sum(counts["synchronisations"].values()),
        }
        sums.update(figures)
        launched.update(counts["launches"])
        replayed.update(counts["replayed"])
        for name, figure in figures.items():
            result.busiest[name] = max(result.busiest.get(name, 0), figure / steps)
    result.counts, result.launched, result.replayed = (
        {name: calls / total for name, calls in counter.items()}
        for counter in (sums, launched, replayed)
    )
    return result
