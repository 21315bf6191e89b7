"""Masked and ragged indexing with fixed shapes, so that the host never waits for the device."""

import torch
from torch import Tensor


def count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, device=like.device)


def store(target: Tensor, index: tuple[Tensor, ...], values: Tensor, mask: Tensor) -> None:
    """`target[index] = values` where `mask`, for integers. Masked indices may be out of range."""
    *places, mask = torch.broadcast_tensors(*index, mask)
    safe = tuple(place.long() * mask for place in places)
    # Adding the difference makes a masked write add 0, so it cannot undo a live one.
    target.index_put_(safe, ((values - target[safe]) * mask).to(target.dtype), accumulate=True)


def owners(starts: Tensor, runs: int, items: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each of `items`: its run, its offset in that run, and whether it is in any run.

    `starts` is [runs + 1] or longer, and cumulative.
    """
    item = count_to(items, starts)
    run = torch.searchsorted(starts[1 : runs + 1].long(), item, right=True)
    inside = run < runs
    run = run.clamp(max=runs - 1)
    return run, item - starts[run], inside


def spread(ids: Tensor, values: Tensor, width: int) -> Tensor:
    """[rows, width] sums of `values` at `ids`, both [rows, n]. A value of 0 may have any id."""
    sums = values.new_zeros(ids.shape[0], width)
    return sums.scatter_add_(1, ids.long() * (values != 0), values)


def unpack_bits(words: Tensor, width: int) -> Tensor:
    """int32 [rows, ceil(width / 32)] -> bool [rows, width], lowest bit first."""
    bits = torch.ones(32, dtype=torch.int32, device=words.device) << count_to(32, words).int()
    return (words[:, :, None] & bits).flatten(1)[:, :width] != 0
