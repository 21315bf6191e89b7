"""Values that cross between host and device at fixed addresses, which graphs can use."""

import itertools

import numpy as np
import torch
from torch_npu import npu
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from ascend_uva_buffer import UvaBuffer


class Downloads:
    """Copies `source` to the host without waiting. A copy lasts until `depth` more have started."""

    def __init__(self, source: torch.Tensor, depth: int, stream: npu.Stream) -> None:
        self.source, self.stream = source, stream
        hosts = [torch.zeros_like(source, device="cpu").pin_memory() for _ in range(depth)]
        self.landings = itertools.cycle([(host, host.numpy(), npu.Event()) for host in hosts])

    def start(self) -> tuple[np.ndarray, npu.Event]:
        """The array holds the values once the event has passed."""
        host, values, arrived = next(self.landings)
        host.copy_(self.source, non_blocking=True)
        arrived.record(self.stream)
        return values, arrived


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
