"""Whether a mask tensor equals a structure in every cell, worked out on the device."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from ascend_attn_select.devices import upload
from ascend_attn_select.structure import FAR, Structure
from ascend_core import Launch, kernel, launching_on
from ascend_core.language import tl

# An additive value this low gives a key no weight at any meaningful score. -10000 does not:
# float16 inputs of 100 already score 80000. Such masks are simply added.
_HIDDEN = -1e9
_MAX_PROGRAMS = 65535


class Proof:
    """Calling it with a 4-D mask sets the int32 `flag` if a cell differs. It does not wait."""

    def __init__(self, structure: Structure, mask: Tensor) -> None:
        self._structure = structure
        self._grid, self._sizes = _geometry(structure, mask.shape)
        self._table = None
        if torch.Size(self._grid).numel() <= _MAX_PROGRAMS and find_difference.usable(mask.device):
            self._table = upload(_table(structure, mask.shape), mask.device)

    def __call__(self, mask: Tensor, flag: Tensor) -> None:
        if self._table is None:
            differs = _differs(
                mask, self._structure.to_mask(mask.size(2), mask.size(3), mask.device)
            )
            flag.copy_(differs.int(), non_blocking=True)
            return
        # Only CUDA is sure to let a kernel write to the pinned flag.
        target = flag if mask.is_cuda else flag.new_zeros((), device=mask.device)
        with launching_on(mask.device):
            find_difference.jit[self._grid](
                mask, self._table, target, *mask.shape[1:], *mask.stride(), **self._sizes
            )
        if target is not flag:
            flag.copy_(target, non_blocking=True)


def _differs(mask: Tensor, expected: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return (mask != expected).any()
    # A row that is very low everywhere still has a softmax, unless all of it is -inf.
    finite_hides = expected.any(-1, keepdim=True) & (mask.dtype != torch.float16)
    hidden = (mask == -torch.inf) | (
        finite_hides & (mask <= max(_HIDDEN, torch.finfo(mask.dtype).min))
    )
    return ~((expected & (mask == 0)) | (~expected & hidden)).all()


def _geometry(s: Structure, shape: torch.Size) -> tuple[tuple[int, ...], dict[str, int]]:
    rows = 4 if shape[2] > 1 else 1
    sizes = {"SPANS": len(s.edges(shape[3])[0]) // 2, "ROWS": rows, "TILE": 4096 // rows}
    return (-(-shape[2] // rows), shape[0] * shape[1]), sizes


def _table(s: Structure, shape: torch.Size) -> list[int]:
    """The band, then the edges of each sequence's spans."""
    edges = s.edges(shape[3])
    band = (-FAR if s.first is None else s.first), (FAR if s.last is None else s.last)
    return [*band, *chain(*edges * (shape[0] // len(edges)))]


def _reference(
    grid: tuple[int, ...], mask: Tensor, table: Tensor, flag: Tensor, *_: int, **sizes: int
) -> None:
    spans = table[2:].view(len(mask), -1, 2).tolist()
    structure = Structure(tuple(tuple(map(tuple, each)) for each in spans), *table[:2].tolist())
    flag |= _differs(mask, structure.to_mask(mask.size(2), mask.size(3), mask.device))


def _samples() -> Iterator[Launch]:
    structure = Structure.of(key_lengths=[1100, 30], key_starts=[0, 1070], causal=True, offset=1060)
    right = structure.to_mask(41, 1100)
    additive = torch.zeros(right.shape).masked_fill(~right, -torch.inf).bfloat16()
    for original, cell, value in (
        (right, (0, 0, 0, 0), 1),
        (right, (1, 0, 40, 1099), 0),
        (right, (0, 0, 38, 1099), 1),
        (additive, (0, 0, 0, 1061), -1e30),
        (additive, (1, 0, 0, 0), -1e30),
        (additive, (0, 0, 0, 1061), -1e4),
        (additive, (0, 0, 5, 5), torch.nan),
    ):
        mask = original.clone()
        mask[cell] = value
        grid, sizes = _geometry(structure, mask.shape)
        table = torch.tensor(_table(structure, mask.shape), dtype=torch.int32)
        flag = torch.zeros((), dtype=torch.int32)
        yield Launch(grid, (mask, table, flag, *mask.shape[1:], *mask.stride()), sizes)


@kernel(_reference, _samples, do_not_specialize=["heads", "q_len"])
def find_difference(
    mask: tl.tensor,
    table: tl.tensor,
    flag: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    key_stride: tl.tensor,
    SPANS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    batch, head = (tl.program_id(1) // heads).to(tl.int64), (tl.program_id(1) % heads).to(tl.int64)
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), q_len - 1)[:, None]
    mask += batch * batch_stride + head * head_stride + row.to(tl.int64) * row_stride
    lowest, highest = row + tl.load(table), row + tl.load(table + 1) + 1
    edges = table + 2 + batch * 2 * SPANS
    step = tl.arange(0, TILE)[None, :]
    wrong = tl.zeros([ROWS, TILE], tl.int32)
    for at in range(0, kv_len, TILE):
        expected = tl.zeros([ROWS, TILE], tl.int1)
        filled = tl.zeros([ROWS, 1], tl.int1)
        for span in tl.static_range(SPANS):
            start = tl.maximum(tl.load(edges + 2 * span), lowest) - at
            stop = tl.minimum(tl.load(edges + 2 * span + 1), highest) - at
            expected |= (step >= start) & (step < stop)
            filled |= start < stop
        # Cells past the last key read as hidden, which is what is expected of them.
        cells = mask + (at + step).to(tl.int64) * key_stride
        if mask.dtype.element_ty.is_floating():
            values = tl.load(cells, at + step < kv_len, float("-inf")).to(tl.float32)
            hidden = values <= tl.where(filled, -1e9, float("-inf"))  # as in _differs
            wrong |= (~((expected & (values == 0)) | (~expected & hidden))).to(tl.int32)
        else:
            seen = tl.load(cells, at + step < kv_len, 0)
            wrong |= seen.to(tl.int32) ^ expected.to(tl.int32)
    if tl.max((wrong != 0).to(tl.int32)) > 0:
        tl.store(flag, 1)
