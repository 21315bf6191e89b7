"""Turns the lines that the C library logs, one for each call, into a summary and a trace."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ascend_sim.counts import IN_GRAPH, Counts

VERSION = 1
_PLACES = ("stream", "graph capture", "task update", "Graph Engine")


class Call(NamedTuple):
    name: str
    process: int
    nanoseconds: int
    device: int
    stream: int  # -1 for a call that blocks the host and names no stream.
    place: int
    graph: int
    size: int


def write_summary(log: Path, target: Path) -> None:
    total = Counts()
    processes: dict[int, Counts] = defaultdict(Counts)
    graphs: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    for call in _read(log):
        for counts in (total, processes[call.process]):
            counts.add(call.name, call.place, 1, call.size)
            if call.name == "replay graph":
                counts.replayed.update(graphs[call.process, call.graph])
        if call.place == IN_GRAPH:
            graphs[call.process, call.graph][call.name] += 1
    summary = {
        "version": VERSION,
        **vars(total),
        "graphs": [{"process": p, "id": g, "contents": held} for (p, g), held in graphs.items()],
        "processes": {process: vars(counts) for process, counts in processes.items()},
    }
    target.write_text(json.dumps(summary, indent=2) + "\n")


def write_trace(log: Path, target: Path) -> None:
    """Chrome's trace format: a track for each stream, a slice for each call as the host made it."""
    with target.open("w") as file:
        file.write('{"traceEvents": [')
        for index, event in enumerate(_events(log)):
            file.write((",\n" if index else "\n") + json.dumps(event))
        file.write(f'\n], "otherData": {{"version": {VERSION}}}}}\n')


def _events(log: Path) -> Iterator[dict[str, Any]]:
    named = set()
    for call in _read(log):
        track = {"pid": call.process, "tid": call.stream + 2}
        if (call.process, call.stream) not in named:
            named.add((call.process, call.stream))
            name = f"npu:{call.device} stream {call.stream}" if call.stream >= 0 else "host"
            yield {"ph": "M", "name": "thread_name", "args": {"name": name}, **track}
        yield {
            "ph": "X",
            "name": call.name,
            "cat": _PLACES[call.place],
            "ts": call.nanoseconds / 1000,
            "dur": 0.1,
            "args": {"bytes": call.size, "graph": call.graph},
            **track,
        }


def _read(log: Path) -> Iterator[Call]:
    with log.open() as lines:
        for line in lines:
            *numbers, name = line.rstrip().split(maxsplit=7)
            yield Call(name, *map(int, numbers))
