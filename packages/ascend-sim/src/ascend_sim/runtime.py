"""The Python half of CANN's runtime: what the C library passes on about streams and graphs."""

import atexit
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import torch

from ascend_sim import faults, memory, shim, streams
from ascend_sim.errors import SimulationError
from ascend_sim.graphs import Graph, Update
from ascend_sim.streams import Flag, Mark, Stream, Wait, device
from ascend_sim.tasks import Task


class Runtime:
    """One method for each `TELL` in csrc/. The arguments are C's handles and addresses."""

    def __init__(self) -> None:
        self.events: dict[int, Mark] = {}
        self.graphs: dict[int, Graph] = {}

    def read_journal(self) -> None:
        """Catch up with the event records and queries that C could not report at the time."""
        with streams.lock:
            while shim.state.notes:
                note = (ctypes.c_int64 * 3)()
                shim.library.sim_take_notes(note, 1)
                event, stream, serial = note
                if stream:
                    self.events[event] = device.stream(stream).mark(partial(_set, event, serial))
                elif event in self.events:
                    streams.observe(self.events[event])

    def launch_outside_operator(self, stream: int, slot: int, tensors: int, *_: int) -> None:
        name = shim.slot_names[slot]
        if name != "aclnnConstantPadNd":
            raise SimulationError(
                f"{name} was launched outside any PyTorch operator that the simulator knows, so "
                "there is no arithmetic for it. It can still be counted, with --timing."
            )
        # ProcessGroupHCCL pads the one row of all_gather's input itself.
        row, padded = sorted((shim.Tensor * 2).from_address(tensors), key=lambda t: t.shape[1])
        self.fill(stream, padded.start(), 0, padded.shape[1] * padded.item_size())
        self.copy(stream, padded.start(), row.start(), row.shape[1] * row.item_size())

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        move = partial(ctypes.memmove, target, source, size)
        reads, writes = memory.raw(source, size), memory.raw(target, size)
        device.stream(stream).submit(Task("aclrtMemcpyAsync", move, [reads], [writes]))
        if not (reads.kind and writes.kind) and not device.stream(stream).recorder:
            self.synchronise_stream(stream)  # CANN finishes with pageable memory before it returns.

    def fill(self, stream: int, target: int, value: int, size: int) -> None:
        write = partial(ctypes.memset, target, value, size)
        device.stream(stream).submit(
            Task("aclrtMemsetAsync", write, (), [memory.raw(target, size)])
        )

    def call_host(self, stream: int, function: int, argument: int, *_: int) -> None:
        call = partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), argument)
        device.stream(stream).submit(Task("a host function", call, collective=True))

    def synchronise_stream(self, stream: int, *_: int) -> None:
        streams.wait_for(device.stream(stream).mark())

    def synchronise_device(self, index: int, *_: int) -> None:
        for stream in list(device.streams.values()):
            if stream.device == index and not stream.recorder:
                streams.wait_for(stream.mark())

    def synchronise_event(self, event: int, *_: int) -> None:
        streams.wait_for(self.events[event])

    def query_stream(self, stream: int, busy: int, *_: int) -> None:
        queue = device.stream(stream).queue
        # The first query says "busy". A program that asks again is polling, and must get through.
        polling = bool(queue) and isinstance(queue[-1], Mark) and queue[-1].on_reach is None
        mark = device.stream(stream).mark()
        if polling and not faults.held:
            streams.reach(mark)
        streams.observe(mark)
        ctypes.c_int.from_address(busy).value = mark.clock is None

    def query_event(self, event: int, polling: int, *_: int) -> None:
        if polling and not faults.held:
            streams.reach(self.events[event])

    def wait_event(self, stream: int, event: int, *_: int) -> None:
        device.stream(stream).submit(Wait(self.events[event]))

    def wait_flag(self, stream: int, flag: int, value: int, *_: int) -> None:
        device.stream(stream).submit(Flag(flag, value, True, Task("ExternalEvent.wait", bool)))

    def write_flag(self, stream: int, flag: int, value: int, *_: int) -> None:
        device.stream(stream).submit(Flag(flag, value, False, Task("ExternalEvent.record", bool)))
        for waiting in list(device.streams.values()):
            waiting.advance()
        streams.lock.notify_all()

    def join_capture(self, stream: int, graph: int, *_: int) -> None:
        self.graphs.setdefault(graph, Graph()).admit(device.stream(stream))

    def end_capture(self, stream: int, graph: int, *_: int) -> None:
        self.graphs[graph].finish(device.stream(stream))

    def replay(self, stream: int, graph: int, *_: int) -> None:
        self.graphs[graph].replay(device.stream(stream))

    def destroy_graph(self, graph: int, *_: int) -> None:
        self.graphs.pop(graph, None)

    def begin_group(self, stream: int, *_: int) -> None:
        device.stream(stream).recorder.begin_group(device.stream(stream))

    def end_group(self, stream: int, group: int, *_: int) -> None:
        device.stream(stream).recorder.end_group(device.stream(stream), group)

    def begin_update(self, stream: int, group: int, *_: int) -> None:
        owner = next((graph for graph in self.graphs.values() if group in graph.groups), None)
        if owner is None:
            raise SimulationError("This task group's graph no longer exists.")
        device.stream(stream).recorder = Update(owner.groups[group])

    def end_update(self, stream: int, *_: int) -> None:
        update, device.stream(stream).recorder = device.stream(stream).recorder, None
        if not isinstance(update, Update):
            raise SimulationError("graph_task_update_end was called with no update begun.")
        device.stream(stream).submit(update.as_task())


runtime = Runtime()


def connect() -> None:
    """Turn arithmetic on."""
    shim.state.python = shim.callback(_hear)
    # C++ destructors call CANN after Python has gone. torch_npu registers its shutdown later, so
    # that runs first, and finishes the pending work.
    atexit.register(setattr, shim.state, "python", None)


def stream_for(handle: int) -> Stream:
    """The stream to submit to, once every earlier call has reached it."""
    if shim.state.notes:
        runtime.read_journal()
    return device.stream(handle)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Keep the program's default device, autocast and tracing modes away from the arithmetic."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._InferenceMode(True),
    ):
        yield


def _hear(call: Annotated[bytes, ctypes.c_char_p], a: int, b: int, c: int, d: int) -> None:
    with streams.lock, plain_torch():
        runtime.read_journal()
        getattr(runtime, call.decode())(a, b, c, d)


def _set(event: int, serial: int) -> None:
    completed = ctypes.c_int64.from_address(event)
    completed.value = max(completed.value, serial)
