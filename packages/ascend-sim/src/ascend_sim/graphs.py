"""Records the steps of a graph capture or of a task update."""

from dataclasses import dataclass, field

import torch

from ascend_sim import memory
from ascend_sim.errors import SimulationError
from ascend_sim.random_numbers import Draw, reseed
from ascend_sim.streams import Group, Mark, Step, Stream, Wait, count_collectives
from ascend_sim.tasks import Task, Timeline, join


class Graph:
    """Steps in launch order, which is a legal order however many streams took part."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.groups: dict[int, Group] = {}
        self.draws: list[Draw] = []
        self.collectives = 0
        self._timelines: dict[Stream, Timeline] = {}
        self._open: dict[Stream, Group] = {}

    def admit(self, stream: Stream) -> None:
        stream.recorder = self
        self._timelines[stream] = Timeline(f"captured {stream.timeline.name}")

    def record(self, stream: Stream, step: Step) -> None:
        timeline = self._timelines[stream]
        if isinstance(step, Mark):
            step.clock = dict(timeline.clock)
        elif isinstance(step, Wait):
            timeline.clock = join(timeline.clock, step.mark.clock or {})
        else:
            (self._open[stream].steps if stream in self._open else self.steps).append(step)
            if isinstance(step, Task):
                timeline.add(step, self._timelines.values())

    def begin_group(self, stream: Stream) -> None:
        if stream in self._open:
            raise SimulationError("Task groups cannot be nested.")
        # A byte that stands for the group's arguments: replays read it and updates write it.
        byte = torch.empty(1, dtype=torch.uint8, device=memory.CPU)
        use = Task("a replay of the task group", byte.numel, [memory.operand(byte)])
        self._open[stream] = Group(use)

    def end_group(self, stream: Stream, handle: int) -> None:
        if stream not in self._open:
            raise SimulationError("graph_task_group_end was called with no task group begun.")
        self.groups[handle] = self._open.pop(stream)
        self.steps.append(self.groups[handle])

    def replay(self, stream: Stream) -> None:
        if self.draws:
            stream.submit(reseed(self.draws))
        stream.extend(self.steps, self.collectives)

    def finish(self, origin: Stream) -> None:
        timelines, self._timelines = self._timelines, {}
        self.collectives = count_collectives(self.steps)
        for stream in timelines:
            stream.recorder = None
        for line in timelines.values():
            if timelines[origin].clock.get(line, 0) < line.clock[line]:
                raise SimulationError(
                    f"The capture ended while {line.recent[-1]} on {line.name} had not been "
                    "joined. Make the capturing stream wait for that stream first."
                )


@dataclass
class Update:
    """The launches between graph_task_update_begin and graph_task_update_end."""

    group: Group
    steps: list[Step] = field(default_factory=list)

    def record(self, stream: Stream, step: Step) -> None:
        self.steps.append(step)

    def as_task(self) -> Task:
        captured, given = _names(self.group.steps), _names(self.steps)
        if captured != given:
            raise SimulationError(f"A task group that holds {captured} was updated with {given}.")
        return Task("its task update", self._apply, writes=self.group.use.reads)

    def _apply(self) -> None:
        self.group.steps = self.steps


def _names(steps: list[Step]) -> list[str]:
    return [step.name.partition(".")[0] for step in steps if isinstance(step, Task)]
