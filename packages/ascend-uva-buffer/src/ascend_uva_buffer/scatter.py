"""Sends scattered blocks as one packet of indices and values, which one kernel spreads out."""

from dataclasses import dataclass

import numpy as np
import torch

from ascend_uva_buffer.marks import INDEX_BYTES
from ascend_uva_buffer.memory import Memory

MAX_PACKETS = 1024


@dataclass(frozen=True)
class Packet:
    """The views for one number and size of blocks, kept because making them is slow."""

    nbytes: int
    split: int  # where the values start
    landing: torch.Tensor  # [nbytes] on the device
    indices: torch.Tensor  # [count], in `landing`
    values: torch.Tensor  # [count, words], in `landing`
    gpu_blocks: torch.Tensor  # [blocks, words], the table
    host_blocks: np.ndarray  # the same on the host

    def parts_of(self, snapshot: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `indices` and `values`, in the bytes that will be sent."""
        indices = snapshot[: len(self.indices) * INDEX_BYTES].view(np.int64)
        return indices, snapshot[self.split :].view(self.host_blocks.dtype).reshape(
            self.values.shape
        )


class Scatter:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # One landing area is enough: the next packet queues up behind the kernel that reads it.
        self._landing = memory.gpu[:0]
        self._packets: dict[tuple[int, int], Packet] = {}

    def send(self, indices: np.ndarray, block_bytes: int) -> None:
        """Indices may repeat: each copy of a block carries the host's present bytes."""
        count, staging = len(indices), self._memory.staging
        packet = self._packets.get((count, block_bytes)) or self._new_packet(count, block_bytes)
        slot = staging.ready
        if slot is None or slot.nbytes != packet.nbytes:
            slot = staging.select(packet.nbytes)
        if slot.parts is None or slot.parts[0] is not packet:
            slot.parts = packet, *packet.parts_of(slot.array)
        _, places, values = slot.parts
        places[...] = indices
        # Under the default mode, NumPy would gather into a temporary first.
        packet.host_blocks.take(indices, 0, values, "clip")
        packet.landing.copy_(slot.tensor, True)
        packet.gpu_blocks.index_copy_(0, packet.indices, packet.values)
        staging.advance()

    @torch.inference_mode(False)
    def _new_packet(self, count: int, block_bytes: int) -> Packet:
        memory = self._memory
        index_bytes = count * INDEX_BYTES
        split = index_bytes + -index_bytes % 32  # NPU vector units move 32 bytes at a time
        nbytes = split + count * block_bytes
        if nbytes > len(self._landing):
            self._landing = memory.gpu.new_empty(1 << (nbytes - 1).bit_length())
            self._packets.clear()
        if len(self._packets) >= MAX_PACKETS:
            self._packets.clear()

        word = next(
            w for w in (torch.int32, torch.int16, torch.int8) if not block_bytes % w.itemsize
        )
        # Without a second axis, the kernel is quicker to launch.
        shape = (-1, block_bytes // word.itemsize) if block_bytes > word.itemsize else (-1,)
        usable = len(memory.array) // block_bytes * block_bytes
        landing = self._landing[:nbytes]
        packet = self._packets[count, block_bytes] = Packet(
            nbytes,
            split,
            landing,
            landing[:index_bytes].view(torch.int64),
            landing[split:].view(word).view(shape),
            memory.gpu[:usable].view(word).view(shape),
            memory.array[:usable].view(f"i{word.itemsize}").reshape(shape),
        )
        return packet
