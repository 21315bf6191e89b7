"""A large host table that uploads only what was written."""

from functools import lru_cache
from typing import Any

import numpy
import torch

from ascend_uva_buffer.devices import Device
from ascend_uva_buffer.keys import Writer, normalise
from ascend_uva_buffer.layout import Layout, Size
from ascend_uva_buffer.marks import MAX_BLOCK, Marks
from ascend_uva_buffer.memory import Memory
from ascend_uva_buffer.scatter import Scatter

_SCALARS = (int, float, numpy.generic)


class UvaTable:
    """Zeroed pinned memory, written with `table[key] = value` under NumPy's rules.

    `np` and every view that a read returns are read-only, so no write can go unseen.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        size: Size,
        dtype: torch.dtype,
        device: Device = None,
        *,
        zero_copy: bool | None = None,
    ) -> None:
        self._layout = layout = Layout(size, dtype)
        padded = layout.numel + -layout.numel % MAX_BLOCK
        self._memory = memory = Memory(padded * dtype.itemsize, device, zero_copy)
        self.device = memory.device
        self.mode = memory.mode
        self.shape = layout.shape
        self.gpu = layout.tensor(memory.gpu)
        self.np = layout.array(numpy.asarray(memory.array.data.toreadonly()))
        self._write = Writer(layout.array(memory.array)).write
        self._np_dtype, self._tracked = layout.np_dtype, not self.mode.zero_copy
        self._marks = Marks(dtype.itemsize)
        self._span = lru_cache(256)(memory.span)
        self._scatter = Scatter(memory)

    def __len__(self) -> int:
        return len(self.np)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> numpy.ndarray:
        return numpy.asarray(self.np, dtype, copy=copy)

    def __getitem__(self, key: Any) -> Any:
        return self.np[normalise(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        memory = self._memory
        if type(value) is not numpy.ndarray or value.dtype is not self._np_dtype:
            value = self._convert(value)
        with memory.lock:
            if memory.lent:
                memory.reclaim()
            starts, length = self._write(key, value)
            if length > 0 and self._tracked:
                self._marks.add(starts, length)

    def uva(self, n: int | None = None) -> torch.Tensor:
        """Upload every write since the last call, and return the first `n` rows on the device."""
        if n is not None:
            self._layout.prefix_bytes(n)
        memory = self._memory
        with memory.lock:
            memory.timeline.follow()
            plan = self._marks.plan()
            if isinstance(plan, slice):
                memory.send(self._span(plan.start, plan.stop), True)
            elif plan:
                self._scatter.send(*plan)
            self._marks.clear()
        return self.gpu if n is None else self.gpu[:n]

    def _convert(self, value: Any) -> Any:
        """Convert before writing: NumPy stops halfway when a later element is bad."""
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, torch.Tensor):
            raw = value.detach().to("cpu", self._layout.dtype).contiguous()
            raw = raw.as_strided((raw.numel(),), (1,))  # `view` keeps a lone element's stride.
            return raw.view(torch.uint8).numpy().view(self.np.dtype).reshape(value.shape)
        return numpy.asarray(value, self.np.dtype)
