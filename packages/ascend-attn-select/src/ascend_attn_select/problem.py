"""Everything about an attention call except its numbers, and the bucket that it falls in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_attn_select.structure import NO_MASK, Piece, Structure

Run = Callable[[Tensor, Tensor, Tensor, Any], Tensor]  # query, key, value, mask or None


class MaskForm(NamedTuple):
    shape: tuple[int, ...]  # 4 sizes, each 1 or that of [B, N, queries, keys]
    dtype: torch.dtype
    dims: int = 4  # of the caller's tensor, which may leave leading axes out


@dataclass(frozen=True)
class Problem:
    """It has a `mask` tensor, a `structure` that hides something, or neither."""

    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_size: int
    value_size: int
    scale: float
    layout: str = "BNSD"  # the order of the tensors' axes
    q_order: str = "BNSD"  # their order in memory: BNSD or BSND
    kv_order: str = "BNSD"
    aligned: bool = True  # each head's row is dense, and strides are multiples of 8
    mask: MaskForm | None = None
    structure: Structure = NO_MASK

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to compute, so that the result is all zeros."""
        sizes = (self.batch, self.heads, self.q_len, self.kv_len, self.value_size)
        return 0 in sizes or not self.pieces

    @cached_property
    def pieces(self) -> list[Piece]:
        return self.structure.pieces(self.batch, self.q_len, self.kv_len)

    @cached_property
    def has_empty_rows(self) -> bool:
        """Whether the structure leaves a query without keys."""
        rows = sum(_size(piece.batch) * _size(piece.rows) for piece in self.pieces)
        return rows < self.batch * self.q_len

    @cached_property
    def key(self) -> str:
        """The table's key. It is made of values only, so it is the same in every process."""
        return (
            f"{dtype_name(self.dtype)} batch={bucket(self.batch)} "
            f"heads={self.heads}/{self.kv_heads} size={self.head_size}/{self.value_size} "
            f"q={bucket(self.q_len)} kv={bucket(self.kv_len)} "
            f"{self.layout}:{self.q_order}/{self.kv_order}{'' if self.aligned else ':unaligned'} "
            f"mask={self.mask_label}"
        )

    @property
    def mask_label(self) -> str:
        if self.mask is not None:
            axes = ("1" if n == 1 else x for n, x in zip(self.mask.shape, "BNQK", strict=True))
            return f"{dtype_name(self.mask.dtype)}[{''.join(axes)}]"
        if self.structure == NO_MASK:
            return "none"
        keys, offsets = self.structure.keys or (), self.structure.offsets
        traits = {
            "window": self.structure.first is not None,
            "causal": self.structure.last is not None,
            f"packed{bucket(len(offsets[0]) - 1) if offsets else 0}": offsets is not None,
            "ragged": len(keys) > 1,
            "left-padded": any(spans[0][0] for spans in keys if spans),
            "right-padded": any(spans[-1][1] < self.kv_len for spans in keys if spans),
            "gaps": any(len(spans) > 1 for spans in keys),
            "empty-rows": self.has_empty_rows,
        }
        seen = sum(map(_cells, self.pieces))
        sparsity = self.batch * self.q_len * self.kv_len * 1.2 / max(seen, 1)
        # The factor keeps full and causal masks away from a bucket's edge.
        share = f"1/{1 << int(sparsity).bit_length() - 1}"
        return ",".join([*(name for name, holds in traits.items() if holds), share])


def bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _size(span: tuple[int, int]) -> int:
    return span[1] - span[0]


def _cells(piece: Piece) -> int:
    rows, keys = _size(piece.rows), sum(map(_size, piece.keys))
    hidden = 0
    if piece.last is not None:
        hidden += int(np.maximum(keys - 1 - piece.last - np.arange(rows), 0).sum())
    if piece.first is not None:
        hidden += int(np.maximum(piece.first + np.arange(rows), 0).sum())
    return _size(piece.batch) * (rows * keys - hidden)
