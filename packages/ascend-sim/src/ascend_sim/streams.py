"""Runs each stream's work, in a legal order chosen to expose mistakes.

Work on device memory runs at once. A task that touches pinned memory waits, with all that follows
it, until the host asks for the result. So an upload reads its source, and a download writes its
target, as late as the program allows.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ascend_sim.errors import SimulationError
from ascend_sim.tasks import Clock, Task, Timeline, join

_QUEUE_LIMIT = 8192  # A real queue is bounded too, and a launch into a full one blocks.
_THREAD_PATIENCE_SECONDS = 3

lock = threading.Condition(threading.RLock())


@dataclass(eq=False)
class Mark:
    """A point in a stream, such as a recorded event. It has a clock once it is reached."""

    stream: "Stream"
    on_reach: Callable[[], None] | None = None
    clock: Clock | None = None


@dataclass(frozen=True)
class Wait:
    mark: Mark


@dataclass(frozen=True)
class Flag:
    """A word of device memory that a stream sets or waits for: torch_npu's ExternalEvent."""

    address: int
    value: int
    waits: bool
    task: Task


@dataclass(eq=False)
class Group:
    """Tasks in a graph that an update may replace. `use` lets the two be checked for a race."""

    use: Task
    steps: list["Step"] = field(default_factory=list)


Step = Task | Mark | Wait | Flag | Group | Clock


class Stream:
    def __init__(self, handle: int) -> None:
        number, self.device = (ctypes.c_int64 * 2).from_address(handle)
        self.timeline = Timeline(f"stream {number}")
        self.queue: deque[Step] = deque()
        self.recorder: Any = None  # Takes the steps instead, during a capture or a task update.
        self._collectives = 0
        self._host_clock: Clock = {}
        self._running = False

    def submit(self, step: Step) -> None:
        with lock:
            if self.recorder:
                self.recorder.record(self, step)
            elif type(step) is Task and not step.late and self.is_idle():
                step.execute()  # The common case, kept short.
                self.timeline.add(step, device.timelines)
            else:
                self.extend((step,), type(step) is Task and step.collective)

    def is_idle(self) -> bool:
        """Whether a task could run now, with nothing to note first."""
        unchanged = self._host_clock is device.host_clock and device.last_stream is self
        return unchanged and not self.queue

    def extend(self, steps: Iterable[Step], collectives: int) -> None:
        if self._host_clock is not device.host_clock:
            self._host_clock = device.host_clock
            self.queue.append(device.host_clock)
        if device.last_stream is not self:
            device.last_stream = self
            device.switches += 1
        self.queue.extend(steps)
        self._collectives += collectives
        self.advance(lambda: len(self.queue) > _QUEUE_LIMIT)

    def mark(self, on_reach: Callable[[], None] | None = None) -> Mark:
        mark = Mark(self, on_reach)
        self.submit(mark)
        return mark

    def advance(self, needed: Callable[[], bool] = bool) -> None:
        """Run what is ready, and late tasks too while `needed()` or other ranks are waiting."""
        if self._running:
            return
        self._running, queue = True, self.queue
        try:
            while queue:
                step = queue[0]
                if type(step) is not Task:
                    if not self._pass(step, self._collectives > 0 or needed()):
                        return
                elif step.late and not self._collectives and not needed():
                    return
                else:
                    queue.popleft()
                    self._collectives -= step.collective
                    step.execute()
                    self.timeline.add(step, device.timelines)
        finally:
            self._running = False

    def _pass(self, step: Step, hurry: bool) -> bool:
        """Deal with a step that only orders tasks, unless it has to wait."""
        after: Clock = {}
        if isinstance(step, Wait):
            if hurry:
                reach(step.mark)
            if step.mark.clock is None:
                return False
            after = step.mark.clock
        elif isinstance(step, Flag) and step.waits:
            if hurry:
                _raise_flag(step)
            if _word(step).value != step.value:
                return False
            after = device.flag_clocks.get(step.address, {})
        elif isinstance(step, dict):
            after = step
        self.queue.popleft()
        if after:
            self.timeline.clock = join(self.timeline.clock, after)
        if isinstance(step, Mark):
            step.clock = dict(self.timeline.clock)
            if step.on_reach:
                step.on_reach()
        elif isinstance(step, Flag) and not step.waits:
            _word(step).value = step.value
            device.flag_clocks[step.address] = dict(self.timeline.clock)
        elif isinstance(step, Group):
            self.queue.extendleft(reversed((step.use, *step.steps)))
            self._collectives += count_collectives(step.steps)
        return True


class Device:
    """What the streams of this process share."""

    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.timelines: list[Timeline] = []
        self.flag_clocks: dict[int, Clock] = {}
        self.host_clock: Clock = {}  # Replaced and never changed, since queues hold it.
        self.last_stream: Stream | None = None
        self.switches = 0  # How often work went to another stream than the last.

    def stream(self, handle: int) -> Stream:
        if handle not in self.streams:
            with lock:
                self.timelines.append(self.streams.setdefault(handle, Stream(handle)).timeline)
        return self.streams[handle]


device = Device()


def count_collectives(steps: Iterable[Step]) -> int:
    return sum(step.collective for step in steps if isinstance(step, Task))


def reach(mark: Mark) -> None:
    mark.stream.advance(lambda: mark.clock is None)


def observe(mark: Mark) -> None:
    """The host has seen that a mark was reached, so all that it launches now comes after."""
    if mark.clock:
        device.host_clock = join(device.host_clock, mark.clock)


def wait_for(mark: Mark) -> None:
    """Block the host until a mark is reached."""
    with lock:
        reach(mark)
        while mark.clock is None:
            # Some programs issue task updates from a second thread.
            if threading.active_count() == 1 or not lock.wait(_THREAD_PATIENCE_SECONDS):
                _report_deadlock(mark)
            reach(mark)
        observe(mark)


def _word(flag: Flag) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(flag.address)


def _raise_flag(wait: Flag) -> None:
    """Hurry the stream that is going to set a flag, and no other."""
    word = _word(wait)
    for stream in list(device.streams.values()):
        if word.value != wait.value and any(
            isinstance(step, Flag) and not step.waits and step.address == wait.address
            for step in (() if stream._running else stream.queue)
        ):
            stream.advance(lambda: word.value != wait.value)


def _report_deadlock(mark: Mark) -> None:
    stream = mark.stream
    while isinstance(stream.queue[0], Wait):
        stream = stream.queue[0].mark.stream
    flag = stream.queue[0]
    assert isinstance(flag, Flag)
    following = (s.steps[0] if isinstance(s, Group) and s.steps else s for s in stream.queue)
    blocked = next((step for step in following if isinstance(step, Task)), "its end")
    # The stuck work is dropped, so that the process can go on and exit.
    stream.queue = deque(step for step in stream.queue if isinstance(step, Mark))
    stream._collectives = 0
    raise SimulationError(
        f"The host would wait for {mark.stream.timeline.name} for ever: {stream.timeline.name} is "
        f"stopped before {blocked} by {flag.task}, and nobody records that ExternalEvent. "
        "Each replay needs a task update, then a record of the event on another stream."
    )
