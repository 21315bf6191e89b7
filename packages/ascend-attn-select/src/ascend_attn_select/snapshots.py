"""The masks that this thread analysed last, each with a copy to tell whether it has changed.

Only contents are believed. A tensor's version counter is absent under inference_mode, and misses
writes through `.data`, NumPy, collectives, Triton kernels and graph replays.
"""

import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ascend_attn_select.analysis import analyse_mask, without_repeats

_KEPT = 4
_LARGE_BYTES = 1 << 20


class Snapshot:
    def __init__(self, mask: Tensor) -> None:
        self.form = (mask.shape, mask.dtype, mask.device)
        self.structure = analyse_mask(mask)
        self.follow(mask)
        if self.structure is not None:
            self._copy = _words(mask).clone()
        if self.structure is not None and not mask.is_cpu:
            self._module = torch.get_device_module(mask.device)
            self._module.current_stream(mask.device).synchronize()  # other streams may compare
            self._compared = self._module.Event()
            with torch.inference_mode(False):
                self._differs = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=True)

    def follow(self, mask: Tensor) -> None:
        """Expect this tensor again. A large copy goes when the tensor does."""
        recent, this = _local.recent, weakref.ref(self)

        def drop(_: object) -> None:
            recent[:] = [each for each in recent if each is not this()]

        self.source = weakref.ref(mask, drop if mask.nbytes > _LARGE_BYTES else None)

    def equals(self, mask: Tensor) -> bool:
        words = _words(mask)
        return self._comparable(words) and torch.equal(words, self._copy)

    def if_equal(self, mask: Tensor, compute: Callable[[], Tensor]) -> Tensor | None:
        """`compute()`, or None if the mask has changed.

        The computation is launched before the answer is awaited, so the device does not idle.
        """
        if mask.is_cpu:
            return compute() if self.equals(mask) else None
        words = _words(mask)
        if not self._comparable(words):
            return None
        self._differs.copy_(torch.ne(words, self._copy).any(), non_blocking=True)
        self._compared.record(self._module.current_stream(mask.device))
        try:
            out = compute()
        finally:
            self._compared.synchronize()
        return None if self._differs.item() else out

    def _comparable(self, words: Tensor) -> bool:
        return words.shape == self._copy.shape and words.dtype == self._copy.dtype


def _words(mask: Tensor) -> Tensor:
    """Fewer, wider elements compare several times faster."""
    mask = without_repeats(mask)
    wide = mask.dtype == torch.bool and mask.numel() > _LARGE_BYTES and mask.is_contiguous()
    if wide and mask.numel() % 4 == mask.storage_offset() % 4 == 0:
        return mask.view(-1).view(torch.int32)
    return mask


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
            if not snapshot.equals(mask):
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
