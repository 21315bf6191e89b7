"""Finds the structure of a mask tensor: guessed from a few rows, then proved on every cell."""

import numpy as np
import torch
from torch import Tensor

from ascend_attn_select.devices import capture_test
from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.structure import Span, Structure

# An additive value this low gives a key no weight at any meaningful score. -10000 does not:
# float16 inputs of 100 already score 80000. Such masks are simply added.
_HIDDEN = -1e9
_MAX_SPANS = 4
_SAMPLED_ROWS = 16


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
    # One column may stand for any number of keys, which spans cannot say.
    if mask.shape[-1:] in ((), (1,)) or not mask.numel():
        return None
    mask = without_repeats(mask.detach())[(None,) * (4 - mask.dim())]
    keep = mask if mask.dtype == torch.bool else mask == 0
    guess = _guess(keep[:, 0])
    if guess is None or (keep is mask and mask.shape[1] == mask.shape[2] == 1):
        return guess

    painted = guess.to_mask(*mask.shape[2:], mask.device)
    wrong = (painted != keep).any()
    if keep is not mask:
        # A row that is very low everywhere still has a softmax, unless all of it is -inf.
        peak = mask.amax(-1)
        hidden = mask <= (-torch.inf if mask.dtype == torch.float16 else _HIDDEN)
        wrong = wrong | ((peak < 0) & (peak > -torch.inf)).any() | ~(keep | hidden).all()
    return None if wrong.item() else guess


def without_repeats(mask: Tensor) -> Tensor:
    """Undoes `expand`, except along the keys."""
    for axis, stride in enumerate(mask.stride()[:-1]):
        if stride == 0:
            mask = mask.narrow(axis, 0, 1)
    return mask


def as_words(mask: Tensor) -> Tensor:
    """A large mask as fewer, wider elements, which compare several times faster."""
    size = mask.itemsize
    large = mask.nbytes > 1 << 20 and mask.is_contiguous()
    if large and mask.nbytes % 4 == mask.storage_offset() * size % 4 == 0:
        return mask.view(-1).view(torch.int32)
    return mask


def _guess(keep: Tensor) -> Structure | None:
    batch, q_len, kv_len = keep.shape
    if q_len == 1:
        keys = _spans(keep.cpu().numpy()[:, 0])
        return None if keys is None else Structure(keys).fitted(batch, 1, kv_len)

    step = max(1, q_len // _SAMPLED_ROWS)
    sample = torch.cat([keep[:, ::step], keep[:, -1:], keep.any(1, keepdim=True)], 1).cpu().numpy()
    keys = _spans(sample[:, -1])
    rows, numbers = sample[:, :-1], np.array([*range(0, q_len, step), q_len - 1])
    if keys is None:
        return None
    if (rows == sample[:, -1:]).all():
        return Structure(keys).fitted(batch, q_len, kv_len)
    filled = rows.any(-1)
    if max(map(len, keys)) > 1 or not filled.any():
        return None
    first = (rows.argmax(-1) - numbers)[filled].min()
    last = (kv_len - 1 - rows[..., ::-1].argmax(-1) - numbers)[filled].max()
    return Structure(keys, int(first), int(last)).fitted(batch, q_len, kv_len)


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
