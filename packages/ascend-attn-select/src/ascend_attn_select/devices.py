"""Graph capture, and small device tensors that are made once and are safe to capture."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

DEVICE_TYPES = ("cpu", "cuda", "npu")
_KEPT_BYTES = 64 << 20
_KEPT_COUNT = 256


@cache
def capture_test(device_type: str) -> Callable[[], bool]:
    """A function that says whether the current stream is being captured."""
    if device_type not in ("cuda", "npu"):
        return bool
    return torch.get_device_module(device_type).is_current_stream_capturing


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def upload(values: Sequence[int], device: torch.device) -> Tensor:
    """An int32 vector. A graph cannot copy from pageable memory, so there it is filled instead."""
    if capture_test(device.type)():
        return torch.cat([torch.full((1,), n, dtype=torch.int32, device=device) for n in values])
    return torch.tensor(values, dtype=torch.int32).to(device)


class Constant:
    """Calling it gives `make()`, made again only if newer constants have pushed it out."""

    def __init__(self, device: torch.device, make: Callable[[], Any]) -> None:
        self._device = device
        self._make = make
        self._capturing = capture_test(device.type)
        self._value: Any = None

    def __call__(self) -> Any:
        value = self._value
        if self._capturing():
            if value is None:
                # It has no content until the graph is replayed, so nothing else may use it.
                return self._make()
            _captured[id(value)] = value
        elif value is None:
            value = self._value = self._make()
            # Other streams may be about to read this one, or still reading those that go.
            synchronize(self._device)
            with _lock:
                _made[self] = sum(each.nbytes for each in tree_leaves(value))
                while len(_made) > _KEPT_COUNT or (
                    len(_made) > 2 and sum(_made.values()) > _KEPT_BYTES
                ):
                    next(iter(_made))._release()
        return value

    def _release(self) -> None:
        self._value = None
        del _made[self]


def release_large_constants() -> None:
    """After timing, the masks that only the losers read would otherwise stay."""
    with _lock:
        for each in [each for each, size in _made.items() if size > _KEPT_BYTES // 8]:
            synchronize(each._device)
            each._release()


_lock = threading.Lock()
_made: dict[Constant, int] = {}  # with their sizes, oldest first
_captured: dict[int, Any] = {}  # a graph holds their addresses for as long as it lives
