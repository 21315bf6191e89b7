"""Pinned snapshots that stay untouched until the copies that read them are done."""

from collections import deque
from functools import partial
from typing import Any

import torch

from ascend_uva_buffer.devices import Timeline, host_bytes

# Capacities are the powers of two from here on.
MIN_SLOT_BYTES = 1 << 10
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
        self.parts: Any = None  # for a user's own views of `array`


class Bank:
    def __init__(self, slot_bytes: int, count: int, timeline: Timeline) -> None:
        memory = host_bytes(slot_bytes * count, timeline.device)
        self.slots = [Slot(part) for part in memory.split(slot_bytes)]
        self.done = timeline.new_event()


class Shelf:
    """The slots of one capacity."""

    def __init__(self, slot_bytes: int, timeline: Timeline) -> None:
        self._timeline = timeline
        count = max(1, min(BANK_SLOTS, BANK_BYTES // slot_bytes))
        self._limit = max(MIN_PENDING_BANKS, MAX_PENDING_BYTES // (slot_bytes * count))
        self._new_bank = partial(Bank, slot_bytes, count, timeline)
        self._bank = self._new_bank()
        self.free = self._bank.slots.copy()
        # Oldest first. With a spare from the start, a device that keeps up never needs another.
        self._pending = deque([self._new_bank()])

    def refill(self) -> None:
        if self._pending[0].done.query():
            bank = self._pending.popleft()
        elif len(self._pending) < self._limit:
            bank = self._new_bank()
        else:
            self._pending[0].done.synchronize()
            bank = self._pending.popleft()
        self._bank.done.record(self._timeline.stream)
        self._pending.append(self._bank)
        self._bank, self.free = bank, bank.slots.copy()


class Staging:
    """Fill the slot from `select`, queue the copy from it, then call `advance`."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._shelves: dict[int, Shelf] = {}
        # What `select` would give for the last size, so that a steady caller need not ask.
        self.ready: Slot | None = None

    def select(self, nbytes: int) -> Slot:
        bits = ((nbytes - 1) | (MIN_SLOT_BYTES - 1)).bit_length()
        if bits not in self._shelves:
            self._shelves[bits] = Shelf(1 << bits, self._timeline)
        self._shelf = shelf = self._shelves[bits]
        if not shelf.free:
            shelf.refill()
        self.ready = slot = shelf.free[-1]
        if slot.nbytes != nbytes:
            slot.resize(nbytes)
        return slot

    def advance(self) -> None:
        """Runs while the copy is in flight, so it does not delay the device."""
        free = self._shelf.free
        nbytes = free.pop().nbytes
        self.ready = free[-1] if free and free[-1].nbytes == nbytes else self.select(nbytes)
