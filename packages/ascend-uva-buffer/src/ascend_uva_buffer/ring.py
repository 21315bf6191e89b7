"""Buffers that take turns, so that the host never writes what a queued kernel reads."""

import torch

from ascend_uva_buffer.buffer import UvaBuffer
from ascend_uva_buffer.devices import Device, Timeline
from ascend_uva_buffer.layout import Size


class UvaRing:
    """`depth` buffers for one thread. Queue a buffer's readers before taking the next."""

    def __init__(
        self,
        size: Size,
        dtype: torch.dtype,
        device: Device = None,
        *,
        depth: int = 2,
        zero_copy: bool | None = None,
    ) -> None:
        if depth < 1:
            raise ValueError(f"A ring needs a depth of at least 1, not {depth}.")
        self._buffers = [UvaBuffer(size, dtype, device, zero_copy=zero_copy) for _ in range(depth)]
        self._timeline = Timeline(self._buffers[0].device)
        self._read = [self._timeline.new_event() for _ in range(depth)]
        self._turn = -1

    def next(self) -> UvaBuffer:
        """A buffer that is safe to write. It holds what was written `depth` turns ago."""
        self._timeline.follow()
        last, turn = self._turn, (self._turn + 1) % len(self._buffers)
        # A mirror's uploads queue up behind its readers, so only zero-copy has to wait.
        if last >= 0 and self._buffers[last].mode.zero_copy:
            self._read[last].record(self._timeline.stream)
        if not self._read[turn].query():
            self._read[turn].synchronize()
        self._turn = turn
        return self._buffers[turn]
