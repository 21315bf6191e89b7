"""A host buffer that may be written in any way."""

from functools import lru_cache, partial

import numpy as np
import torch

from ascend_uva_buffer.devices import Device
from ascend_uva_buffer.layout import Layout, Size
from ascend_uva_buffer.memory import DIRECT_BYTES, Memory


class UvaBuffer:
    """Zeroed pinned memory, seen as the tensor `cpu`, the array `np` and the device tensor `gpu`.

    Writes to real arrays cannot be tracked, so a mirror uploads all the rows asked for every time.
    For a large table with few changes, use `UvaTable`.
    """

    # Tensors made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def __init__(
        self,
        size: Size,
        dtype: torch.dtype,
        device: Device = None,
        *,
        zero_copy: bool | None = None,
    ) -> None:
        layout = Layout(size, dtype)
        self._memory = memory = Memory(layout.nbytes, device, zero_copy)
        self.device = memory.device
        self.mode = memory.mode
        self.cpu = layout.tensor(memory.cpu)
        self.np = layout.array(memory.array)
        self.gpu = layout.tensor(memory.gpu)
        self._prefix = lru_cache(1024, typed=True)(partial(_prefix, memory, layout, self.gpu))

    def uva(self, n: int | None = None) -> torch.Tensor:
        """The first `n` rows on the device, as the host has them now, for the current stream."""
        view, target, source, nbytes = self._prefix(n)
        memory = self._memory
        with memory.lock:
            memory.timeline.follow()
            if nbytes >= DIRECT_BYTES and memory.lend(0, nbytes):
                memory.reclaim()
            elif nbytes:
                memory.send(target, source)
        return view


def _prefix(
    memory: Memory, layout: Layout, gpu: torch.Tensor, n: int | None
) -> tuple[torch.Tensor, torch.Tensor, np.ndarray, int]:
    """The view of `n` rows, then the device bytes, host bytes and size of their upload."""
    nbytes = layout.prefix_bytes(n)
    if memory.mode.zero_copy:
        nbytes = 0
    return gpu if n is None else gpu[:n], memory.gpu[:nbytes], memory.array[:nbytes], nbytes
