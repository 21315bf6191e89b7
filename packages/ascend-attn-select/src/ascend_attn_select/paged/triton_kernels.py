"""Paged decode attention in Triton, with the torch references that define it.

The grid depends on shapes only. Each program reads its request's length on the device and takes an
equal share of that request's tiles, so a captured graph needs nothing from the host.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ascend_core import Launch, kernel
from ascend_core.language import tl

MAX_SPLITS = 32
NO_WINDOW = 2**30
_GATHERED = 2**24  # cache elements that the reference holds at a time


def attend_launch(
    query: Tensor,  # [tokens, heads, size]
    key_cache: Tensor,  # [blocks, block_size, kv_heads * size]
    value_cache: Tensor,
    block_table: Tensor,  # [requests, max_blocks]
    lengths: Tensor,  # [requests]
    out: Tensor,  # [tokens, heads, size], or with `log_sums` [splits, tokens, heads, size]
    log_sums: Tensor | None,  # [splits, tokens, heads]
    scale: float,
    window: int,
) -> Launch:
    tokens, heads, size = query.shape
    requests, block_size = block_table.shape[0], key_cache.shape[1]
    kv_heads = key_cache.shape[2] // size
    # The queries that share a KV head form the rows of one matrix, which needs 16 at least.
    rows = tokens // requests * (heads // kv_heads)
    width = max(16, 1 << (size - 1).bit_length())
    # These sizes fit the A2's 192 KiB of on-chip memory.
    row_tile = min(max(16, 1 << (rows - 1).bit_length()), 64 if width <= 128 else 32)
    tile = min(block_size & -block_size, 128, 32768 // (width * query.element_size()))
    splits = 1 if log_sums is None else log_sums.shape[0]
    return Launch(
        (requests * kv_heads, -(-rows // row_tile), splits),
        (
            *(query, key_cache, value_cache, block_table, lengths, out),
            out if log_sums is None else log_sums,
            *(scale, window, query.stride(0), block_table.stride(0)),
        ),
        {
            "QUERIES": tokens // requests,
            "HEADS": heads,
            "KV_HEADS": kv_heads,
            "SIZE": size,
            "BLOCK": block_size,
            "WIDTH": width,
            "ROWS": row_tile,
            "TILE": tile,
            "SPLIT": log_sums is not None,
        },
    )


def merge_launch(parts: Tensor, log_sums: Tensor, out: Tensor) -> Launch:
    splits, tokens, heads, size = parts.shape
    sizes = {"SIZE": size, "WIDTH": 1 << (size - 1).bit_length(), "SPLITS": MAX_SPLITS}
    return Launch((tokens * heads,), (parts, log_sums, out, splits), sizes)


def _attend_reference(
    grid: tuple[int, ...],
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    window: int,
    *_strides: int,
    **sizes: int,
) -> None:
    queries, kv_heads, size = sizes["QUERIES"], sizes["KV_HEADS"], sizes["SIZE"]
    block, tile, splits, device = sizes["BLOCK"], sizes["TILE"], grid[2], query.device
    requests = block_table.shape[0]
    length = lengths.long().view(-1, 1, 1)
    oldest = (length - queries + 1 - window).clamp(min=0)
    begin = oldest // tile * tile
    share = (length - begin + splits * tile - 1) // (splits * tile) * tile
    # Reading the lengths would synchronise a device, so there the whole table is covered.
    longest = max(1, int(torch.minimum(share, length).max())) if length.is_cpu else 0
    longest = longest or -(-block_table.shape[1] * block // (splits * tile)) * tile

    step = torch.arange(longest, device=device)
    position = begin + torch.arange(splits, device=device).view(-1, 1) * share + step
    own = length - queries + torch.arange(queries, device=device).view(-1, 1)
    behind = own[:, None] - position[:, :, None]  # [requests, splits, queries, longest]
    hidden = (behind < 0) | (behind >= window) | (step >= share[:, None])
    # Unused slots may hold NaN, so positions out of range read a neighbour that is in use.
    position = torch.minimum(position, length - 1).clamp(min=oldest).flatten(1)
    blocks = block_table.gather(1, position // block).long() * (length[:, 0] > 0)
    slots = blocks * block + position % block

    # [requests, 1, kv_heads, queries * group, size]
    rows = query.reshape(requests, 1, queries, kv_heads, -1, size).transpose(2, 3).flatten(3, 4)
    outs = out.view(splits, requests, queries, kv_heads, -1, size)
    at_once = max(1, _GATHERED // (splits * longest * kv_heads * size))
    for first in range(0, requests, at_once):
        some = slice(first, first + at_once)
        keys, values = (
            cache.flatten(0, 1)
            .index_select(0, slots[some].flatten())
            .view(-1, splits, longest, kv_heads, size)
            .transpose(2, 3)
            .to(torch.float32, memory_format=torch.contiguous_format)
            for cache in (key_cache, value_cache)
        )
        scores = (rows[some].float() * scale @ keys.mT).unflatten(3, (queries, -1))
        scores.masked_fill_(hidden[some, :, None, :, None], -torch.inf)
        result = (scores.softmax(-1).flatten(3, 4) @ values).unflatten(3, (queries, -1))
        result.masked_fill_(hidden[some].all(-1)[:, :, None, :, None, None], 0)
        outs[:, some] = result.permute(1, 0, 3, 2, 4, 5)
        if sizes["SPLIT"]:
            log_sums.view(outs.shape[:-1])[:, some] = scores.logsumexp(-1).permute(1, 0, 3, 2, 4)


def _merge_reference(
    grid: tuple[int, ...], parts: Tensor, log_sums: Tensor, out: Tensor, splits: int, **sizes: int
) -> None:
    weights = log_sums.softmax(0).masked_fill(log_sums == -torch.inf, 0)
    out.copy_((parts * weights[..., None]).sum(0))


def _attend_samples() -> Iterator[Launch]:
    lengths = torch.tensor([300, 0, 128, 3], dtype=torch.int32)
    table = torch.tensor([[5, 1, 3], [0, 0, 0], [2, 0, 0], [4, 0, 0]], dtype=torch.int32)
    for dtype, queries, window, splits in (
        (torch.bfloat16, 1, NO_WINDOW, 1),
        (torch.float16, 3, 150, 3),
    ):
        query = torch.randn(4 * queries, 12, 128).to(dtype)[:, :8]
        keys, values = (torch.randn(6, 128, 2 * 128).to(dtype) for _ in range(2))
        for cache in (keys, values):
            cache[0] = cache[3, 44:] = cache[4, 3:] = torch.nan
        # Parts in the query's dtype, so that they are held to the precision of the arithmetic.
        out = torch.zeros(splits, *query.shape, dtype=dtype)
        log_sums = torch.zeros(out.shape[:-1], dtype=dtype) if splits > 1 else None
        yield attend_launch(query, keys, values, table, lengths, out, log_sums, 0.09, window)


def _merge_samples() -> Iterator[Launch]:
    log_sums = 3 * torch.randn(5, 3, 4)
    log_sums[2:, 1] = log_sums[:, 2] = -torch.inf
    yield merge_launch(torch.randn(5, 3, 4, 128), log_sums, torch.zeros(3, 4, 128).bfloat16())


@kernel(_attend_reference, _attend_samples, do_not_specialize=["window", "table_stride"])
def attend_pages(
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    block_table: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    request = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    length = tl.load(lengths + request).to(tl.int32)
    oldest = tl.maximum(length - QUERIES + 1 - window, 0)
    tiles = (length + TILE - 1) // TILE
    share = (tiles - oldest // TILE + tl.num_programs(2) - 1) // tl.num_programs(2)
    first_tile = oldest // TILE + tl.program_id(2) * share

    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH)
    step = tl.arange(0, TILE)
    token = request * QUERIES + row // GROUP
    head = kv_head * GROUP + row % GROUP
    own = length - QUERIES + row // GROUP
    real = (row < QUERIES * GROUP)[:, None] & (column < SIZE)[None, :]
    start = token * query_stride + head * SIZE
    rows = tl.load(query + start[:, None] + column[None, :], mask=real, other=0.0)

    # A finite floor, so that a row which has seen no key yet does not compute inf - inf.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, WIDTH], tl.float32)
    inside = step[:, None] * (KV_HEADS * SIZE) + column[None, :]
    for tile in range(first_tile, tl.minimum(first_tile + share, tiles)):
        block = tl.load(block_table + request * table_stride + tile * TILE // BLOCK)
        slot = block.to(tl.int64) * BLOCK + tile * TILE % BLOCK
        base = (slot * KV_HEADS + kv_head) * SIZE
        position = tile * TILE + step
        used = ((position >= oldest) & (position < length))[:, None] & (column < SIZE)[None, :]
        keys = tl.load(key_cache + base + inside, mask=used, other=0.0)
        values = tl.load(value_cache + base + inside, mask=used, other=0.0)
        scores = tl.dot(rows, tl.trans(keys), input_precision="ieee") * scale
        behind = own[:, None] - position[None, :]
        scores = tl.where((behind >= 0) & (behind < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        fade = tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        update = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        result = result * fade[:, None] + update
        peak = new_peak

    divisor = tl.where(total == 0, 1.0, total)
    tokens = tl.num_programs(0) // KV_HEADS * QUERIES
    target = (tl.program_id(2) * tokens + token) * HEADS + head
    result = (result / divisor[:, None]).to(out.dtype.element_ty)
    tl.store(out + target[:, None] * SIZE + column[None, :], result, mask=real)
    if SPLIT:
        log_sum = tl.where(total == 0, float("-inf"), peak + tl.log(divisor))
        tl.store(log_sums + target, log_sum, mask=row < QUERIES * GROUP)


@kernel(_merge_reference, _merge_samples, do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    split = tl.arange(0, SPLITS)
    column = tl.arange(0, WIDTH)
    source = split * tl.num_programs(0) + tl.program_id(0)
    log_sum = tl.load(log_sums + source, mask=split < splits, other=float("-inf"))
    weights = tl.exp(log_sum - tl.maximum(tl.max(log_sum, 0), -1e30))
    real = (split < splits)[:, None] & (column < SIZE)[None, :]
    part = tl.load(parts + source[:, None] * SIZE + column[None, :], mask=real, other=0.0)
    result = tl.sum(part * weights[:, None], 0) / tl.maximum(tl.sum(weights, 0), 1.0)
    target = out + tl.program_id(0) * SIZE + column
    tl.store(target, result.to(out.dtype.element_ty), mask=column < SIZE)
