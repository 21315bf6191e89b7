"""The three faces of one buffer."""

from typing import Any

import numpy
import torch

from ascend_uva_buffer.layout import Layout
from ascend_uva_buffer.memory import Memory


class Views:
    """The tensor `cpu` and the array `np` are the same host bytes; `gpu` is the device's view."""

    def __init__(self, memory: Memory, layout: Layout, start: int = 0) -> None:
        self.cpu: torch.Tensor = layout.tensor(memory.cpu[start:])
        self.np: numpy.ndarray = layout.array(memory.array[start:])
        self.gpu: torch.Tensor = layout.tensor(memory.gpu[start:])

    def __setattr__(self, name: str, value: Any) -> None:
        # `views.np += 1` assigns the same object back. Another object would never be uploaded.
        if name in ("cpu", "np", "gpu") and getattr(self, name, value) is not value:
            raise AttributeError(f"`.{name}` cannot be replaced. Write `.{name}[...] = value`.")
        super().__setattr__(name, value)
