"""Reads the layouts, length lists and sparse modes that the attention operators share."""

from functools import cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ascend_sim.operators.attend import CAUSAL, UNLIMITED, Band
from ascend_sim.operators.contract import Call

COMPRESSED = 2048
Spans = tuple[tuple[int, ...], tuple[int, ...]]  # starts, lengths


def to_bsnd(call: Call, name: str, layout: str, heads: int) -> Tensor:
    """View an argument as (B, S, N, D). Packed layouts have B = 1."""
    tensor = call.arguments[name]
    call.rank(name, len(layout))
    if "H" in layout:
        call.size(name, f"a hidden size (for {heads} heads)", tensor.shape[-1], 0, step=heads)
        tensor, layout = tensor.unflatten(-1, (heads, -1)), layout.replace("H", "ND")
    if "T" in layout:
        tensor, layout = tensor[None], "B" + layout.replace("T", "S")
    tensor = tensor.permute(*map(layout.index, "BSND"))
    call.require(tensor.shape[2] == heads, name, f"must have {heads} heads", tensor.shape[2])
    return tensor


def from_bsnd(tensor: Tensor, layout: str) -> Tensor:
    axes = layout.replace("H", "ND")
    if "T" in layout:
        return tensor[0].permute(*map("TND".index, axes))
    tensor = tensor.permute(*map("BSND".index, axes))
    return tensor.flatten(-2) if "H" in layout else tensor


def check_heads(call: Call, heads: int, kv_heads: int, most_shared: int = 64) -> None:
    call.size("heads", "a head count", heads, 1, 256)
    limit = f"must divide the {heads} query heads, at most {most_shared} to one"
    shares = kv_heads > 0 and heads % kv_heads == 0 and heads // kv_heads <= most_shared
    call.require(shares, "kv_heads", limit, kv_heads)


def packed_spans(call: Call, name: str, ends: list[int] | None, tokens: int, most: int) -> Spans:
    """Split `tokens` rows at running totals."""
    if not ends:
        call.fail(name, "is required with a packed layout")
    call.size(name, "a length", len(ends), 1, most)
    lengths = tuple(end - start for start, end in pairwise([0, *ends]))
    limit = f"must be running totals that end at the {tokens} tokens given"
    call.require(min(lengths) >= 0 and ends[-1] == tokens, name, limit, ends)
    return (0, *ends[:-1]), lengths


def running_spans(lengths: list[int]) -> Spans:
    return tuple(accumulate(lengths[:-1], initial=0)), tuple(lengths)


def padded_lengths(
    call: Call, name: str, lengths: list[int] | None, batch: int, longest: int
) -> tuple[int, ...]:
    if not lengths:
        return (longest,) * batch
    limit = f"must have one entry or at least {batch}"
    call.require(len(lengths) == 1 or len(lengths) >= batch, name, limit, len(lengths))
    lengths = (lengths * batch if len(lengths) == 1 else lengths)[:batch]
    limit = f"must hold lengths from 0 to {longest}"
    call.require(min(lengths) >= 0 and max(lengths) <= longest, name, limit, lengths)
    return tuple(lengths)


def band_of(sparse_mode: int, has_mask: bool, before: int, after: int) -> Band:
    if not has_mask or sparse_mode == 1:
        return Band()
    if sparse_mode in (2, 3):
        return CAUSAL if sparse_mode == 3 else Band(UNLIMITED, 0)
    return Band(before, after, from_end=sparse_mode == 4)


def check_compressed_shape(call: Call, name: str) -> None:
    call.given(name, "with sparse_mode 2, 3 or 4")
    call.shape(name, *((1,) * ones + (COMPRESSED, COMPRESSED) for ones in range(3)))


def check_compressed_values(call: Call, name: str, mask: Tensor) -> None:
    places, hidden = _samples()
    limit = "must hide (be non-zero at) exactly the positions above the diagonal"
    call.require(torch.equal(mask.take(places) != 0, hidden), name, limit)


@cache
def _samples() -> tuple[Tensor, Tensor]:
    # Reading all four million entries in every layer would cost more than the attention.
    lines = torch.tensor([0, 1, 2, 127, 128, 511, 512, 1023, 1024, 1500, 2046, 2047])
    rows, columns = torch.cartesian_prod(lines, lines).unbind(1)
    return rows * COMPRESSED + columns, columns > rows
