"""The masks that this thread analysed last, each with a copy to tell whether it has changed.

Only contents are believed. A tensor's version counter is absent under inference_mode, and misses
writes through `.data`, NumPy, collectives, Triton kernels and graph replays.
"""

import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ascend_attn_select.analysis import analyse_mask, as_words, without_repeats

_KEPT = 4
_SMALL_BYTES = 128 << 10
_LARGE_BYTES = 1 << 20
T = TypeVar("T")


class Snapshot:
    def __init__(self, mask: Tensor) -> None:
        self.form = (mask.shape, mask.dtype, mask.device)
        self.structure = analyse_mask(mask)
        self.follow(mask)
        if self.structure is None:
            return
        compact = without_repeats(mask)
        self._compact_form = (compact.shape, compact.dtype)
        words = as_words(compact)
        # A small mask is compared on the host: one copy costs less than two kernels and a copy.
        self._on_host = not mask.is_cpu and words.nbytes <= _SMALL_BYTES
        self._copy = words.new_empty(0) if self._on_host else words.clone()
        if not mask.is_cpu:
            self._module = torch.get_device_module(mask.device)
            self._arrived = self._module.Event()
            expected = words if self._on_host else torch.zeros((), dtype=torch.bool, device="cpu")
            with torch.inference_mode(False):
                self._inbox = torch.empty(
                    expected.shape, dtype=expected.dtype, device="cpu", pin_memory=True
                )
            self._inbox_bytes = self._inbox.view(-1).view(torch.uint8).numpy()
            self._inbox.copy_(expected)
            self._expected = self._inbox_bytes.tobytes()
            self._module.current_stream(mask.device).synchronize()  # other streams may compare

    def follow(self, mask: Tensor) -> None:
        """Expect this tensor again. A large copy goes when the tensor does."""
        recent, this = _local.recent, weakref.ref(self)

        def drop(_: object) -> None:
            recent[:] = [each for each in recent if each is not this()]

        self.source = weakref.ref(mask, drop if mask.nbytes > _LARGE_BYTES else None)

    def if_equal(self, mask: Tensor, compute: Callable[[], T]) -> T | None:
        """`compute()`, or None if the mask differs.

        The computation is launched before the answer is awaited, so the device does not idle.
        """
        compact = without_repeats(mask)
        words = as_words(compact)
        if (compact.shape, compact.dtype) != self._compact_form or words.dtype != self._copy.dtype:
            return None
        if mask.is_cpu:
            return compute() if torch.equal(words, self._copy) else None
        evidence = words if self._on_host else torch.ne(words, self._copy).any()
        self._inbox.copy_(evidence, non_blocking=True)
        self._arrived.record(self._module.current_stream(mask.device))
        try:
            out = compute()
        finally:
            self._arrived.synchronize()
        return out if self._inbox_bytes.tobytes() == self._expected else None


class _Local(threading.local):
    def __init__(self) -> None:
        self.recent: list[Snapshot] = []  # newest first


_local = _Local()


def recall(mask: Tensor) -> Snapshot | None:
    """What this very tensor held when it was last looked at. It may have changed since."""
    for snapshot in _local.recent:
        if snapshot.source() is mask:
            return snapshot if snapshot.form[0] == mask.shape else None
    return None


def look_up(mask: Tensor) -> Snapshot | None:
    """The newest snapshot of this shape, if it is equal: some models rebuild the mask per layer."""
    form = (mask.shape, mask.dtype, mask.device)
    for snapshot in _local.recent:
        if snapshot.form == form and snapshot.structure is not None:
            if not snapshot.if_equal(mask, lambda: True):
                break
            snapshot.follow(mask)
            return snapshot
    return None


def take(mask: Tensor) -> Snapshot:
    snapshot = Snapshot(mask)
    _local.recent[:] = [snapshot, *_local.recent[: _KEPT - 1]]
    return snapshot


def forget(snapshot: Snapshot | None = None) -> None:
    """One snapshot, or all of this thread's."""
    _local.recent[:] = [each for each in _local.recent if snapshot not in (each, None)]
