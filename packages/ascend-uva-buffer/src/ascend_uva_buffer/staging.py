"""Pinned snapshots that stay untouched until the copies that read them are done."""

from collections import deque

import torch

from ascend_uva_buffer.devices import Timeline, host_bytes

# Small slots come in banks that share an event, which spreads its cost over many uploads.
BANK_BYTES = 1 << 19
BANK_SLOTS = 16
# A host that gets this far ahead of the device waits, where it would otherwise pin without bound.
MAX_PENDING_BYTES = 1 << 28
MIN_PENDING_BANKS = 4


class Slot:
    """`tensor` and `array` are the same bytes. They are kept, as slicing a tensor is slow."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory
        self._array = memory.numpy()
        self.resize(len(memory))

    def resize(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.tensor = self._memory[:nbytes]
        self.array = self._array[:nbytes]


class Bank:
    def __init__(self, slot_bytes: int, count: int, timeline: Timeline) -> None:
        memory = host_bytes(slot_bytes * count, timeline.device)
        self.slots = [Slot(part) for part in memory.split(slot_bytes)]
        self.done = timeline.new_event()


class Staging:
    """Slots of one capacity. Queue the copy from a slot before taking the next."""

    def __init__(self, slot_bytes: int, timeline: Timeline) -> None:
        self._timeline = timeline
        self._slot_bytes = slot_bytes
        self._count = max(1, min(BANK_SLOTS, BANK_BYTES // slot_bytes))
        self._limit = max(MIN_PENDING_BANKS, MAX_PENDING_BYTES // (slot_bytes * self._count))
        self._bank = self._new_bank()
        self._free = self._bank.slots.copy()
        # Oldest first. With a spare from the start, a device that keeps up never needs another.
        self._pending = deque([self._new_bank()])

    def take(self, nbytes: int) -> Slot:
        if not self._free:
            self._next_bank()
        slot = self._free.pop()
        if slot.nbytes != nbytes:
            slot.resize(nbytes)
        return slot

    def _next_bank(self) -> None:
        if self._pending[0].done.query():
            bank = self._pending.popleft()
        elif len(self._pending) < self._limit:
            bank = self._new_bank()
        else:
            self._pending[0].done.synchronize()
            bank = self._pending.popleft()
        self._bank.done.record(self._timeline.stream)
        self._pending.append(self._bank)
        self._bank, self._free = bank, bank.slots.copy()

    def _new_bank(self) -> Bank:
        return Bank(self._slot_bytes, self._count, self._timeline)
