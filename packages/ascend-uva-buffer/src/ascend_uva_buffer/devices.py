"""Which device a buffer lives on, and the stream that orders its uploads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Device = torch.device | str | None


def resolve(device: Device) -> torch.device:
    """Fix the index now, so that a later `set_device` cannot move the buffer."""
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type not in ("npu", "cuda"):
        raise ValueError(f"A buffer cannot live on {device}. Choose npu, cuda or cpu.")
    if device.index is None:
        return torch.device(device.type, torch.get_device_module(device).current_device())
    return device


def host_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """Uninitialised host memory that `device` can copy from without blocking."""
    if device.type == "cpu":
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    with torch.accelerator.device_index(device.index):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class Timeline:
    """Keeps one buffer's work in order while its caller moves between streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._current: Callable[[], torch.Stream]
        self._capturing: Callable[[], bool]
        self.new_event: Callable[[], Any]
        if device.type == "cpu":
            only = torch.Stream(device)
            self._current, self._capturing = lambda: only, lambda: False
            self.new_event = torch.cpu.Event
        else:
            self._current = partial(torch.accelerator.current_stream, device.index)
            self._capturing = torch.get_device_module(device).is_current_stream_capturing
            self.new_event = partial(torch.Event, device)
        self.stream = self._current()
        self.follow()

    def follow(self) -> None:
        """Move to the current stream, behind everything queued on the previous one."""
        if self._capturing():
            raise RuntimeError(
                "A buffer cannot be created or uploaded during graph capture: replays would repeat "
                "stale data. Read its `.gpu` inside the graph, and upload before each replay."
            )
        stream = self._current()
        if stream != self.stream:
            stream.wait_stream(self.stream)
            self.stream = stream
