"""Gives vLLM's per-request values a fixed device address, so that graphs can read them."""

import numpy as np
import torch
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from ascend_uva_buffer import UvaBuffer


class _FixedPool:
    """Takes the place of vLLM's rotating pool. A mirror's upload is a snapshot, so one will do."""

    def __init__(self, like: torch.Tensor) -> None:
        self.buffer = UvaBuffer(like.shape, like.dtype, zero_copy=False)

    def copy_to_uva(self, values: np.ndarray) -> torch.Tensor:
        # Each new request sends about twenty of these, and changes few of them.
        held = self.buffer.np[: len(values)]
        if held.tobytes() != values.tobytes():
            held[...] = values
            self.buffer.uva()
        return self.buffer.gpu


def fix_addresses(*owners: object) -> None:
    """Applies to every UvaBackedTensor that is an attribute of one of `owners`."""
    for owner in owners:
        for value in vars(owner).values():
            if isinstance(value, UvaBackedTensor) and not isinstance(value.pool, _FixedPool):
                value.pool = _FixedPool(value.cpu)
                value.copy_to_uva()
