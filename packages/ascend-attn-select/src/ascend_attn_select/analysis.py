"""Finds the structure of a mask tensor: guessed from a few rows, then proved on every cell."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ascend_attn_select.devices import capture_test
from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.proof import Proof
from ascend_attn_select.structure import Span, Structure

T = TypeVar("T")
_MAX_SPANS = 4
_SAMPLED_ROWS = 8
_SMALL_BYTES = 32 << 10


def analyse_mask(mask: Tensor) -> Structure | None:
    """What a bool or additive mask equals right now, or None if it has no known structure.

    It waits for the device. The result may be passed as `attn_mask` in place of the tensor.
    """
    if mask.dim() > 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ParametersInvalid(
            f"A mask must be bool or floating, of up to 4 dimensions; got {mask.dtype} {mask.shape}"
        )
    if capture_test(mask.device.type)():
        raise ParametersInvalid("A mask cannot be analysed during graph capture; do it before")
    return Analysis(mask).structure


class Analysis:
    """A mask's structure, and the means to tell cheaply whether a tensor still equals it.

    Only contents are believed. A tensor's version counter is absent under inference_mode, and
    misses writes through `.data`, NumPy, collectives, Triton kernels and graph replays.
    """

    def __init__(self, mask: Tensor) -> None:
        self.structure: Structure | None = None
        # One column may stand for any number of keys, which spans cannot say.
        if mask.shape[-1:] in ((), (1,)) or not mask.numel():
            return
        mask = _compact(mask.detach())
        self._form = (mask.shape, mask.dtype, mask.device)
        self._arrived = None if mask.is_cpu else torch.Event(mask.device)
        self._proof: Proof | None = None
        if mask.nbytes <= _SMALL_BYTES and not mask.is_cpu:
            # One copy to the host costs less than a kernel, now and at every comparison.
            self._make_inbox(mask.shape, mask.dtype)
            self._inbox.copy_(mask)
            self._expected = self._inbox_bytes.tobytes()
            self.structure = Analysis(self._inbox).structure
            return

        self._make_inbox((), torch.int32)
        self._expected = bytes(4)
        guess = _guess(mask, thorough=False)
        if guess is not None and mask.dtype == torch.bool and mask.shape[1:3] == (1, 1):
            self.structure, self._proof = guess, Proof(guess, mask)  # all of it has been read
        elif guess is not None and not self._prove(guess, mask):
            second = _guess(mask, thorough=True)
            if second not in (None, guess):
                self._prove(second, mask)

    def _make_inbox(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        pinned = self._arrived is not None
        with torch.inference_mode(False):
            self._inbox = torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=pinned)
        self._inbox_bytes = self._inbox.view(-1).view(torch.uint8).numpy()

    def _prove(self, guess: Structure, mask: Tensor) -> bool:
        self._proof = Proof(guess, mask)
        self.structure = self.if_equal(mask, lambda: guess)
        return self.structure is not None

    def if_equal(self, mask: Tensor, compute: Callable[[], T]) -> T | None:
        """`compute()`, or None if the mask differs from the one analysed.

        The computation is launched before the answer is awaited, so the device does not idle.
        """
        mask = _compact(mask)
        if (mask.shape, mask.dtype, mask.device) != self._form:
            return None
        if self._proof is None:
            self._inbox.copy_(mask, non_blocking=True)
        else:
            self._inbox_bytes[:] = 0
            self._proof(mask, self._inbox)
        if self._arrived is None:
            return compute() if self._inbox_bytes.tobytes() == self._expected else None
        self._arrived.record(torch.accelerator.current_stream(mask.get_device()))
        try:
            out = compute()
        finally:
            self._arrived.synchronize()
        return out if self._inbox_bytes.tobytes() == self._expected else None


def _compact(mask: Tensor) -> Tensor:
    """In 4 dimensions, with `expand` undone except along the keys."""
    if mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    if 0 in (strides := mask.stride()[:3]):
        mask = mask[tuple(slice(None if stride else 1) for stride in strides)]
    return mask


def _guess(mask: Tensor, *, thorough: bool) -> Structure | None:
    """The sampled rows may miss where padding ends under a window; `thorough` reads all for it."""
    batch, _, q_len, kv_len = mask.shape
    step = max(1, q_len // _SAMPLED_ROWS)
    sample = mask[:, 0] if q_len == 1 else torch.cat([mask[:, 0, ::step], mask[:, 0, -1:]], 1)
    rows = _visible(sample.cpu()).numpy()
    if q_len == 1 or (not thorough and (rows == rows[:, :1]).all()):
        keys = _spans(rows[:, 0])
        return None if keys is None else Structure(keys).fitted(batch, q_len, kv_len)

    filled = rows.any(-1)
    starts, stops = rows.argmax(-1), kv_len - rows[..., ::-1].argmax(-1)
    if not filled.any() or (np.count_nonzero(rows, -1) != stops - starts)[filled].any():
        return None
    if thorough:
        keys = _spans(_visible(mask[:, 0]).any(1).cpu().numpy())
        if keys is None or max(map(len, keys)) > 1:
            return None
    else:
        lows, highs = np.where(filled, starts, kv_len).min(1), np.where(filled, stops, 0).max(1)
        keys = tuple(((min(a, b), b),) for a, b in zip(lows.tolist(), highs.tolist(), strict=True))
    numbers = np.array([*range(0, q_len, step), q_len - 1])
    first, last = (starts - numbers)[filled].min(), (stops - 1 - numbers)[filled].max()
    return Structure(keys, int(first), int(last)).fitted(batch, q_len, kv_len)


def _visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask == 0


def _spans(seen: np.ndarray) -> tuple[tuple[Span, ...], ...] | None:
    """The runs of True in each row, or None if there are too many."""
    batch, kv_len = seen.shape
    framed = np.zeros((batch, kv_len + 2), bool)
    framed[:, 1:-1] = seen
    edges = np.flatnonzero(framed[:, 1:] != framed[:, :-1])
    if len(edges) > 2 * _MAX_SPANS * batch:
        return None
    spans: list[list[Span]] = [[] for _ in range(batch)]
    for start, stop in edges.reshape(-1, 2).tolist():
        spans[start // (kv_len + 1)].append((start % (kv_len + 1), stop % (kv_len + 1)))
    return tuple(map(tuple, spans)) if max(map(len, spans)) <= _MAX_SPANS else None
