"""Python's view of the C library in csrc/."""

import ctypes
import inspect
import os
import threading
from collections.abc import Callable
from ctypes import c_char, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from ascend_sim.errors import NotSimulatedError, SimulationError
from ascend_sim.settings import CHIPS, Settings

SLOTS = 8192
INTERNAL_ERROR = 500000
COPIES = ("host_to_host", "host_to_device", "device_to_host", "device_to_device")
SYNCHRONISATIONS = ("stream", "event", "device")
NOT_KERNELS = (
    *(f"copy {direction}" for direction in COPIES),
    *(f"synchronise {what}" for what in SYNCHRONISATIONS),
    "replay graph",
    "update task",
)


class Memory(IntEnum):
    UNKNOWN = 0
    DEVICE = 1
    PINNED = 2
    MAPPED = 3


def _integers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int64) for name in names.split()]


class State(ctypes.Structure):
    _fields_ = (
        *_integers("devices memory cube_cores vector_cores graph_streams_left"),
        *_integers("allocations_left unmappings notes trace_file"),
        *((name, c_char * 32) for name in ("soc", "cann_version", "driver_version")),
        *((name, c_void_p) for name in ("python", "holds_gil", "python_thread")),
    )


class Thread(ctypes.Structure):
    _fields_ = _integers("inside worked synchronised stream device capturing relaxed replaying")


class Tensor(ctypes.Structure):
    _fields_ = (*_integers("storage offset dtype rank"), ("shape", c_int64 * 10))

    def item_size(self) -> int:
        """By aclDataType."""
        return {0: 4, 1: 2, 3: 4, 6: 2, 7: 2, 8: 4, 9: 8, 10: 8, 11: 8, 16: 8, 27: 2}.get(
            self.dtype, 1
        )

    def start(self) -> int:
        return self.storage + self.offset * self.item_size()


PATH = Path(__file__).with_name("libcann.so")
if not PATH.exists():
    raise SimulationError(f"{PATH} is missing. Run: uv sync --reinstall-package ascend-sim")
# PyDLL keeps the GIL, which is faster, and none of these calls blocks.
library = ctypes.PyDLL(str(PATH))
library.sim_thread.restype = c_void_p
library.sim_count.argtypes = (c_int, c_void_p, c_int64)
library.sim_fill.argtypes = (c_void_p, c_size_t, c_int)
library.sim_memory_kind.argtypes = (c_void_p,)
library.sim_take_notes.argtypes = (c_void_p, c_int64)
state = State.in_dll(library, "sim_state")
calls = (c_int64 * SLOTS * 4).in_dll(library, "sim_calls")
copied = (c_int64 * SLOTS * 4).in_dll(library, "sim_bytes")
slot_names: list[str] = []
_c_slot_names = (c_char_p * SLOTS).in_dll(library, "sim_slot_names")
_callbacks: list[Any] = []
_settings: Settings | None = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = Thread.from_address(library.sim_thread())
        self.error: BaseException | None = None


local = _Local()


def configure(chosen: Settings) -> None:
    global _settings
    _settings, chip = chosen, CHIPS[chosen.chip]
    state.devices, state.memory = chosen.devices, chosen.memory
    state.soc = chip.soc.encode()
    state.cube_cores, state.vector_cores = chip.cube_cores, chip.vector_cores
    state.graph_streams_left, state.allocations_left = chosen.graph_streams, -1
    # No release has these versions, so nothing cached here is reused on a chip or across modes.
    state.cann_version = b"9.1.91" if chosen.timing else b"9.1.90"
    state.driver_version = b"26.1.90"
    state.holds_gil = address(ctypes.pythonapi.PyGILState_Check)
    state.python_thread = address(ctypes.pythonapi.PyGILState_GetThisThreadState)
    if chosen.trace:
        state.trace_file = os.open(chosen.trace, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    for name in (*NOT_KERNELS, "aclrtMemsetAsync", "aclop", "atb"):
        slot(name)


def settings() -> Settings:
    if _settings is None:
        raise NotSimulatedError(
            "ASCEND_SIM is set, but the simulator's folder is not on PYTHONPATH."
        )
    return _settings


@cache
def slot(name: str) -> int:
    """The counter for a kernel of this name."""
    index = len(slot_names)
    if index == SLOTS:
        raise SimulationError(f"The simulator can count at most {SLOTS} different kernels.")
    _c_slot_names[index] = name.encode()
    slot_names.append(name)
    return index


def address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def callback(function: Callable[..., None]) -> int:
    """The address of a C function that calls `function`, and returns CANN's error code.

    A parameter without a ctypes annotation is taken as a pointer or a 64-bit count.
    """

    def guarded(*args: Any) -> int:
        try:
            function(*args)
        except (
            BaseException
        ) as error:  # It cannot cross C; torch_npu raises it again from the text.
            local.error = error
            text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
            return library.sim_fail(INTERNAL_ERROR, text.encode())
        return 0

    parameters = inspect.signature(function).parameters.values()
    types = [getattr(p.annotation, "__metadata__", [c_uint64])[0] for p in parameters]
    _callbacks.append(ctypes.CFUNCTYPE(c_int, *types)(hide_from_dynamo(guarded)))
    return address(_callbacks[-1])


def hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile traces every Python frame that it sees, and the device is not one."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
