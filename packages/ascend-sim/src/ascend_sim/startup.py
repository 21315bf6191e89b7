"""Puts the stand-ins beneath torch_npu when it is imported. Until then nothing is loaded."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType

from ascend_sim.errors import SimulationError
from ascend_sim.import_hooks import around_import
from ascend_sim.settings import Settings, announce, from_environment

_AFTER_IMPORT = {
    "triton": "triton_driver:activate",
    "torchair.core._backend": "graph_engine:replace_native_calls",
    "torchair._ge_concrete_graph.fx2ge_converter": "graph_engine:compute_from_fx",
}


@cache
def install() -> None:
    if "torch_npu" in sys.modules:
        raise SimulationError("torch_npu is already imported. Start the program with ascend-sim.")
    settings = from_environment()
    around_import("torch_npu", lambda module: _beneath_torch_npu(module, settings))
    for module, hook in _AFTER_IMPORT.items():
        around_import(module, partial(_call_afterwards, hook))


@contextmanager
def _call_afterwards(hook: str, module: ModuleType) -> Iterator[None]:
    yield
    from pkgutil import resolve_name

    resolve_name(f"ascend_sim.{hook}")(module)


@contextmanager
def _beneath_torch_npu(module: ModuleType, settings: Settings) -> Iterator[None]:
    from unittest import mock

    announce(settings)
    # With torch_npu's queue on, launches would happen on a thread that Python cannot follow.
    if not settings.timing and os.environ.get("TASK_QUEUE_ENABLE", "0") != "0":
        print("ascend-sim: TASK_QUEUE_ENABLE has an effect only with --timing", file=sys.stderr)
        del os.environ["TASK_QUEUE_ENABLE"]
    os.environ.setdefault("TASK_QUEUE_ENABLE", "0")

    with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
        import torch

    from ascend_sim import faults, libraries, runtime, shim

    shim.configure(settings)
    if not settings.timing:
        runtime.connect()
    libraries.load(Path(module.__path__[0]), settings)
    _forget_cuda_allocator_options(Path(torch.__file__).parent)
    # NPU users have a CPU build of torch, which does not keep searching for a GPU.
    torch.cuda._is_compiled = lambda: False
    accelerator = torch._C._get_accelerator

    def none_the_first_time(*args: bool) -> torch.device:
        # torch_npu refuses a CUDA build of torch, even on a machine with no GPU.
        torch._C._get_accelerator = accelerator
        return torch.device("cpu")

    torch._C._get_accelerator = none_the_first_time  # type: ignore[assignment]
    yield
    if not settings.timing:
        from ascend_sim import dispatch

        dispatch.add_arithmetic()
    for fault in settings.faults:
        faults.start(fault)


def _forget_cuda_allocator_options(torch_folder: Path) -> None:
    """CUDA's and torch_npu's allocators share option names, and a duplicate aborts the process."""
    if not (torch_folder / "lib/libc10_cuda.so").exists():
        return
    c10 = ctypes.CDLL(str(torch_folder / "lib/libc10.so"))
    shared_by_all_devices = (torch_folder / "lib/libc10.so").read_bytes().split(b"\0")
    get_keys = c10["_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"]
    get_keys.restype = ctypes.POINTER(ctypes.c_size_t)
    # A libstdc++ unordered_set<string>: its third word starts a list of (next, text, length).
    node = get_keys()[2]
    while node:
        node, text, length = (ctypes.c_size_t * 3).from_address(node)
        if ctypes.string_at(text, length) not in shared_by_all_devices:
            ctypes.memset(text, ord("#"), 1)
