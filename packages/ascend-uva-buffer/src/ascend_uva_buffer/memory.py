"""Untyped host bytes, their device counterpart, and the copies between them."""

import threading

import numpy as np
import torch

from ascend_uva_buffer.devices import Device, Timeline, host_bytes, resolve
from ascend_uva_buffer.mapping import NotMappedError, device_view
from ascend_uva_buffer.modes import Mode, choose
from ascend_uva_buffer.staging import Staging

# From this size on, the transfer itself takes no longer than a snapshot by the CPU.
DIRECT_BYTES = 1 << 18

# Some bytes: their number, on the device, on the host, and as a host tensor if they are many.
Span = tuple[int, torch.Tensor, np.ndarray, torch.Tensor | None]


class Memory:
    """Everything moves as bytes, because NPU kernels refuse some dtypes, such as uint64.

    Hold `lock` and call `timeline.follow()` before any copy.
    """

    def __init__(self, nbytes: int, device: Device, zero_copy: bool | None) -> None:
        self.device = resolve(device)
        self.timeline = Timeline(self.device)
        self.mode = choose(self.device, zero_copy)
        self.lock = threading.Lock()
        self.cpu = host_bytes(max(nbytes, 1), self.device).zero_()
        self.array = self.cpu.numpy()
        if self.mode.zero_copy:
            try:
                self.gpu = device_view(self.cpu, self.device)
            except NotMappedError as error:
                # One block can lack an address though others have one; a mirror is always right.
                if zero_copy:
                    raise
                self.mode = Mode(False, str(error))
        if not self.mode.zero_copy:
            self.gpu = torch.zeros_like(self.cpu, device=self.device)
        self.staging = Staging(self.timeline)
        self._returned = self.timeline.new_event()
        self.lent = False

    def span(self, start: int, stop: int) -> Span:
        """Worth keeping: slicing a tensor costs as much as all of `send`'s own work."""
        direct = self.cpu[start:stop] if stop - start >= DIRECT_BYTES else None
        return stop - start, self.gpu[start:stop], self.array[start:stop], direct

    def send(self, span: Span, lend: bool = False) -> None:
        """Queue one copy of these bytes as they are now.

        With `lend`, a large copy with no kernel ahead of it skips the snapshot and sets `lent`:
        the host bytes must then not change before `reclaim`.
        """
        nbytes, target, source, direct = span
        if lend and direct is not None and self.timeline.stream.query():
            target.copy_(direct, True)
            self._returned.record(self.timeline.stream)
            self.lent = True
        elif nbytes:
            staging = self.staging
            slot = staging.ready
            if slot is None or slot.nbytes != nbytes:
                slot = staging.select(nbytes)
            slot.array[:] = source
            target.copy_(slot.tensor, True)
            staging.advance()

    def reclaim(self) -> None:
        if not self._returned.query():
            self._returned.synchronize()
        self.lent = False
