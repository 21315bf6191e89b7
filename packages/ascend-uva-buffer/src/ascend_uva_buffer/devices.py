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


def _handle_of_current_stream(device: torch.device) -> Callable[[], int]:
    """Several times quicker than making a stream object."""
    if device.type == "cuda":
        return partial(torch._C._cuda_getCurrentRawStream, device.index)
    import torch_npu

    # The other form would wait for torch_npu's queue of launches.
    return partial(torch_npu._C._npu_getCurrentRawStreamNoWait, device.index)


class Timeline:
    """Keeps one buffer's work in order while its caller moves between streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._module = torch.get_device_module(device)
        self._current: Callable[[], torch.Stream]
        self.new_event: Callable[[], Any]
        if device.type == "cpu":
            default = torch.Stream(device)
            self._current = lambda: default
            self.new_event = torch.cpu.Event
            self._handle: Callable[[], int] = int
        else:
            default = self._module.default_stream(device)
            self._current = partial(torch.accelerator.current_stream, device.index)
            self.new_event = partial(torch.Event, device)
            self._handle = _handle_of_current_stream(device)
        self._settled: int | None = None  # the default stream's handle, while that is `stream`
        self._default_id = default.stream_id
        self.stream = self._current()
        self.follow()

    def follow(self) -> None:
        """Move to the current stream, behind everything queued on the previous one."""
        if self._handle() == self._settled:
            return
        stream = self._current()
        is_default = stream.stream_id == self._default_id  # which cannot capture
        if not is_default and self._module.is_current_stream_capturing():
            raise RuntimeError(
                "A buffer cannot be created or uploaded during graph capture: replays would repeat "
                "stale data. Read its `.gpu` inside the graph, and upload before each replay."
            )
        if stream != self.stream:
            stream.wait_stream(self.stream)
            self.stream = stream
        self._settled = self._handle() if is_default else None
