"""Attention under any `Structure` in one Triton launch, which skips the tiles that are hidden.

It is for the masks that other kernels take badly or not at all, such as padding on the left under
a causal mask. The structure is a table on the device, so new lengths need no new compilation.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, pairwise

import torch
from torch import Tensor

from ascend_attn_select.devices import Constant, upload
from ascend_attn_select.errors import require
from ascend_attn_select.kernels.base import Kernel
from ascend_attn_select.problem import Problem, Run, bucket
from ascend_attn_select.reference import attend_rows
from ascend_attn_select.structure import FAR
from ascend_core import Launch, kernel, launching_on
from ascend_core.language import tl

_MAX_PROGRAMS = 65535


def _table(p: Problem) -> list[list[int]]:
    """For each sequence: batch, first row, row after its last, band, and the edges of its spans."""
    s = p.structure
    first, last = (-FAR if s.first is None else s.first), (FAR if s.last is None else s.last)
    if s.offsets is not None:
        return [
            [0, *rows, first + keys[1] - rows[1], last + keys[1] - rows[1], *keys]
            for rows, keys in zip(*map(pairwise, s.offsets), strict=True)
        ]
    edges = s.edges(p.kv_len)
    edges *= p.batch // len(edges)
    return [[batch, 0, p.q_len, first, last, *each] for batch, each in enumerate(edges)]


def _geometry(
    table: list[list[int]], heads: int, kv_heads: int, size: int
) -> tuple[tuple[int, ...], dict[str, int]]:
    """The grid and the compile-time arguments."""
    width, group = max(16, bucket(size)), heads // kv_heads
    rows = max(bottom - top for _, top, bottom, *_ in table) * group
    sizes = {"GROUP": group, "SIZE": size, "WIDTH": width, "SPANS": len(table[0]) // 2 - 2}
    if rows <= 16:
        sizes |= {"ROWS": 16, "TILE": 128 if width <= 128 else 64}
    else:
        sizes |= {"ROWS": 64 if width <= 128 else 32, "TILE": 64}
    return (-(-rows // sizes["ROWS"]), kv_heads, len(table)), sizes


def _numbers(table: list[list[int]], strides: Iterable[tuple[int, ...]]) -> list[int]:
    """What the kernel reads. Strides are in it, since each argument adds to a launch's host time.

    They count in eights, which tells the compiler that rows are aligned.
    """
    longest_first = sorted(table, key=lambda row: sum(row[5::2]) - sum(row[6::2]))
    return [*(n >> 3 for each in strides for n in each[:3]), *chain(*longest_first)]


def _bind(p: Problem) -> Run:
    s = p.structure
    require(s.keys or s.offsets or s.banded, "it is for masks with a structure")
    require(p.aligned and p.head_size % 8 == 0, "head size and strides must be multiples of 8")
    require(p.head_size == p.value_size <= 256, "head sizes must be equal, and 256 at most")
    require(p.scale > 0, "the scale must be positive")
    table = _table(p)
    grid, sizes = _geometry(table, p.heads, p.kv_heads, p.head_size)
    programs = torch.Size(grid).numel() if p.device.type == "npu" else max(grid[1:])
    require(programs <= _MAX_PROGRAMS, f"it would need over {_MAX_PROGRAMS} programs")
    require(attend_spans.usable(p.device), "Triton is not available, or it failed its check")
    launch, scale = attend_spans.jit[grid], p.scale

    @cache
    def numbers(*strides: tuple[int, ...]) -> Constant:
        return Constant(p.device, lambda: upload(_numbers(table, strides), p.device))

    def run(query: Tensor, key: Tensor, value: Tensor, _: None) -> Tensor:
        out = torch.empty_like(query)
        on_device = numbers(query.stride(), key.stride(), value.stride(), out.stride())()
        with launching_on(p.device):
            launch(query, key, value, out, on_device, scale, **sizes)
        return out

    return run


def _reference(
    grid: tuple[int, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    table: Tensor,
    scale: float,
    **_sizes: int,
) -> None:
    column = torch.arange(key.shape[2], device=key.device)
    for batch, top, bottom, first, last, *edges in table[12:].view(grid[2], -1).tolist():
        real = torch.zeros_like(column, dtype=torch.bool)
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            real[start:stop] = True
        keys, values = (each[batch, None][:, :, real].float() for each in (key, value))
        ahead = column[real] - torch.arange(top, bottom, device=key.device)[:, None]
        rows = query[batch, None, :, top:bottom].float() * scale
        mask = (ahead >= first) & (ahead <= last)
        out[batch, None, :, top:bottom] = (
            attend_rows(rows, keys.mT, values, mask) if mask.numel() else 0
        )


def _samples() -> Iterator[Launch]:
    windowed = [[0, 0, 150, -40, 50, 70, 200], [1, 0, 150, -FAR, 50, 0, 190]]
    with_gaps = [[0, 0, 1, -FAR, FAR, 3, 9, 20, 200], [1, 0, 1, -FAR, FAR, 0, 0, 0, 0]]
    for dtype, table in ((torch.bfloat16, windowed), (torch.float16, with_gaps)):
        query = torch.randn(2, table[0][2], 4, 128).to(dtype).transpose(1, 2)
        key, value = torch.randn(2, 2, 2, 200, 128).to(dtype)
        tensors = (query, key, value, torch.zeros_like(query))
        grid, sizes = _geometry(table, 4, 2, 128)
        numbers = torch.tensor(_numbers(table, [each.stride() for each in tensors])).int()
        yield Launch(grid, (*tensors, numbers, 0.09), sizes)


@kernel(_reference, _samples)
def attend_spans(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPANS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    q_batch, q_head, q_token = tl.load(table), tl.load(table + 1), tl.load(table + 2)
    k_batch, k_head, k_token = tl.load(table + 3), tl.load(table + 4), tl.load(table + 5)
    v_batch, v_head, v_token = tl.load(table + 6), tl.load(table + 7), tl.load(table + 8)
    o_batch, o_head, o_token = tl.load(table + 9), tl.load(table + 10), tl.load(table + 11)
    table += 12 + tl.program_id(2) * (5 + 2 * SPANS)
    batch, top, bottom = tl.load(table).to(tl.int64), tl.load(table + 1), tl.load(table + 2)
    first, last = tl.load(table + 3), tl.load(table + 4)
    kv_head = tl.program_id(1).to(tl.int64)
    # The last rows see most under a causal mask, so they start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    row = first_row + tl.arange(0, ROWS)  # a token's heads that share the keys are adjacent rows
    token, head = top + row // GROUP, kv_head * GROUP + row % GROUP
    first_token = top + first_row // GROUP
    last_token = tl.minimum(top + (first_row + ROWS - 1) // GROUP, bottom - 1)
    column, step = tl.arange(0, WIDTH), tl.arange(0, TILE)
    in_head = (column < SIZE)[None, :]
    real = (token < bottom)[:, None] & in_head
    start = (batch * q_batch + head * q_head + token.to(tl.int64) * q_token) * 8
    rows = tl.load(query + start[:, None] + column[None, :], mask=real, other=0.0)
    key += (batch * k_batch + kv_head * k_head) * 8
    value += (batch * v_batch + kv_head * v_head) * 8
    in_keys = step[:, None] * k_token * 8 + column[None, :]
    in_values = step[:, None] * v_token * 8 + column[None, :]

    scale *= 1.4426950408889634  # for exp2
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, WIDTH], tl.float32)
    for span in tl.static_range(SPANS):
        low = tl.maximum(tl.load(table + 5 + 2 * span), first_token + first)
        high = tl.minimum(tl.load(table + 6 + 2 * span), last_token + last + 1)
        tiles = tl.where(first_token < bottom, tl.cdiv(tl.maximum(high - low, 0), TILE), 0)
        leading = tl.minimum(tl.cdiv(tl.maximum(last_token + first - low, 0), TILE), tiles)
        whole = tl.maximum(tl.minimum(high, first_token + last + 1) - low, 0) // TILE
        whole = tl.maximum(tl.minimum(whole, tiles) - leading, 0)
        # First the tiles that every row sees whole, then those at both edges, under a mask.
        for edges in tl.static_range(2):
            for n in range(tiles - whole if edges else whole):
                if edges:
                    at = low + tl.where(n < leading, n, n + whole) * TILE
                    used = (at + step < high)[:, None] & in_head
                else:
                    at = low + (leading + n) * TILE
                    used = in_head
                keys = tl.load(key + at.to(tl.int64) * k_token * 8 + in_keys, used, 0.0)
                scores = tl.dot(rows, tl.trans(keys))
                if edges:
                    position = (at + step)[None, :]
                    stop = tl.minimum(token + last + 1, high)
                    seen = (position >= (token + first)[:, None]) & (position < stop[:, None])
                    scores = tl.where(seen, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
                weights = tl.exp2(scores * scale - new_peak[:, None])
                fade = tl.exp2(peak - new_peak)
                total = total * fade + tl.sum(weights, 1)
                values = tl.load(value + at.to(tl.int64) * v_token * 8 + in_values, used, 0.0)
                result = tl.dot(weights.to(values.dtype), values, result * fade[:, None])
                peak = new_peak

    result = result / tl.where(total == 0, 1.0, total)[:, None]
    start = (batch * o_batch + head * o_head + token.to(tl.int64) * o_token) * 8
    tl.store(out + start[:, None] + column[None, :], result.to(out.dtype.element_ty), mask=real)


TRITON_SPANS = Kernel(
    "triton_spans",
    _bind,
    lambda device: device.type != "cpu",
    structures=True,
    grouped=True,
    zeros_empty_rows=True,
    strided=True,
)
