"""A host buffer that may be written in any way."""

from functools import lru_cache, partial

import torch

from ascend_uva_buffer.devices import Device
from ascend_uva_buffer.layout import Layout, Size
from ascend_uva_buffer.memory import Memory, Span
from ascend_uva_buffer.views import Views


class UvaBuffer(Views):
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
        super().__init__(memory, layout)
        self._prefix = lru_cache(256, typed=True)(partial(_prefix, memory, layout, self.gpu))

    def uva(self, n: int | None = None) -> torch.Tensor:
        """The first `n` rows on the device, as the host has them now, for the current stream."""
        view, span = self._prefix(n)
        memory = self._memory
        with memory.lock:
            memory.timeline.follow()
            memory.send(span, True)
            if memory.lent:
                memory.reclaim()
        return view


def _prefix(
    memory: Memory, layout: Layout, gpu: torch.Tensor, n: int | None
) -> tuple[torch.Tensor, Span]:
    nbytes = layout.prefix_bytes(n)
    return gpu if n is None else gpu[:n], memory.span(0, 0 if memory.mode.zero_copy else nbytes)
