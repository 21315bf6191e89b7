"""The arithmetic shared by every attention operator. It reads live keys and values only."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_sim.operators.contract import Call

UNLIMITED = 2**31 - 1
# Queries are taken this many at a time, and requests together up to this many scores per head.
_QUERY_TILE, _SCORES = 256, 2**20
# A window is skipped in whole tiles, so values just outside it are still read.
_KEY_TILE = 512

# (request, query position, key position), broadcasting to (G, Sq, Skv) -> (G, Sq, Skv, N or 1):
# True for hidden, or a number to add to the scaled score.
Mask = Callable[[Tensor, Tensor, Tensor], Tensor]


class Band(NamedTuple):
    """Query i sees keys i - before to i + after, counted from the start or from the end."""

    before: int = UNLIMITED
    after: int = UNLIMITED
    from_end: bool = False


CAUSAL = Band(UNLIMITED, 0, from_end=True)


@dataclass(frozen=True)
class Batch:
    """Each request's first row and length in the flat queries and in its keys."""

    query_starts: tuple[int, ...]
    query_lengths: tuple[int, ...]
    key_starts: tuple[int, ...]
    key_lengths: tuple[int, ...]
    band: Band


class Attended(NamedTuple):
    """Float32 results by flat query row. Rows of no request, or that see nothing, hold NaN."""

    out: Tensor  # (T, N, Dv)
    peak: Tensor  # (T, N, 1), the largest score
    total: Tensor  # (T, N, 1), the sum of exp(score - peak)


def attend(
    call: Call,
    query: Tensor,
    keys: Sequence[Tensor],
    value: Tensor,
    table: Tensor | None,
    batch: Batch,
    kv_heads: int,
    scale: float,
    masks: Sequence[Mask] = (),
    sink: Tensor | None = None,
    zero_blind_rows: bool = False,
) -> Attended:
    """Attend from `query` (T, N, D) over pages shaped (page, position, ...).

    `keys` are joined along the head size. `table` maps a request's pages; without one,
    request b reads page b, or all read the only page.
    """
    (tokens, heads, _), parts = query.shape, []
    tiles = _tiles(batch, value.shape[1] if table is not None else 0)
    for tile in tiles:
        count, length = tile.rows.shape
        *key_parts, values = (  # (G * Nkv, Skv, D)
            rows.reshape(count, tile.width, kv_heads, -1)
            .transpose(1, 2)
            .to(torch.float32, memory_format=torch.contiguous_format)
            .flatten(0, 1)
            for rows in _gather(call, (*keys, value), table, tile)
        )
        key = key_parts[0] if len(key_parts) == 1 else torch.cat(key_parts, -1)
        rows = (query if tile.every_row == tokens else query[tile.rows]).float()
        if length > 1:
            rows = rows.reshape(count, length, heads, -1).transpose(1, 2)
        grouped = torch.bmm(rows.reshape(len(key), -1, key.shape[2]), key.mT).mul_(scale)
        scores = grouped.view(count, heads, length, -1)
        for mask in masks:
            term = mask(tile.request[..., None], tile.query_at, tile.key_at).permute(0, 3, 1, 2)
            if term.dtype == torch.bool:
                scores.masked_fill_(term, -torch.inf)
            else:
                scores += term
        if tile.visible is not None:
            first, last, rank = tile.visible
            scores.masked_fill_((rank < first) | (rank > last), -torch.inf)
        peak = scores.amax(-1, keepdim=True)
        total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
        if sink is not None:
            total += (sink.float().view(-1, 1, 1) - peak).exp()
        out = torch.bmm(grouped, values).view(count, heads, length, -1).div_(total)
        if zero_blind_rows:
            out.masked_fill_(peak == -torch.inf, 0)
        parts.append([part.transpose(1, 2).flatten(0, 1) for part in (out, peak, total)])
    if tiles and tiles[0].every_row == tokens:
        return Attended(*parts[0])
    sizes = value.shape[2:].numel() // kv_heads, 1, 1
    result = Attended(*(torch.full((tokens, heads, size), torch.nan) for size in sizes))
    for tile, computed in zip(tiles, parts, strict=True):
        for whole, part in zip(result, computed, strict=True):
            whole.index_copy_(0, tile.rows.flatten(), part)
    return result


def _gather(
    call: Call, caches: Sequence[Tensor], table: Tensor | None, tile: "_Tile"
) -> list[Tensor]:
    pages, size = caches[0].shape[:2]
    if table is None:
        if tile.every_key == (pages, size):
            return list(caches)
        page = tile.request.clamp(max=pages - 1)
    else:
        page = table[tile.request, tile.columns]
        call.indices("block_table", page, 0, pages)
    if not all(cache.is_contiguous() for cache in caches):
        return [cache[page, tile.slots] for cache in caches]
    rows = tile.slots.add(page, alpha=size).view(-1)  # Several times faster than two indices.
    return [cache.flatten(0, 1).index_select(0, rows) for cache in caches]


def dense_mask(mask: Tensor, scale: float | None = None) -> Mask:
    """Look up a (B or 1, N or 1, Sq, Skv) mask; with `scale`, one to be added times that."""

    def look_up(request: Tensor, query_at: Tensor, key_at: Tensor) -> Tensor:
        query_at = query_at if mask.shape[2] > 1 else query_at * 0
        found = mask.permute(0, 2, 3, 1)[request.clamp(max=len(mask) - 1), query_at, key_at]
        return found != 0 if scale is None else found.float() * scale

    return look_up


class _Tile(NamedTuple):
    """G runs of Sq queries, each with Skv keys. Padding repeats a run's last live key."""

    request: Tensor  # (G, 1)
    rows: Tensor  # (G, Sq)
    width: int  # Skv
    columns: Tensor  # (G, Skv), in the block table
    slots: Tensor  # (G, Skv), in the page
    query_at: Tensor  # (G, Sq, 1)
    key_at: Tensor  # (G, 1, Skv)
    visible: tuple[Tensor, Tensor, Tensor] | None  # first and last key seen; unclamped key_at
    # Set where nothing need be gathered: the shape of all queries, or of all unpaged keys.
    every_row: int | None
    every_key: tuple[int, int] | None


@lru_cache(maxsize=8)  # Every layer of a step has the same batch.
def _tiles(batch: Batch, page_size: int) -> list[_Tile]:
    before, after, from_end = batch.band
    runs = defaultdict(list)
    for request, (queries, keys) in enumerate(
        zip(batch.query_lengths, batch.key_lengths, strict=True)
    ):
        shift = keys - queries if from_end else 0
        for start in range(0, queries if keys else 0, _QUERY_TILE):
            length = min(_QUERY_TILE, queries - start)
            low = min(max(start + shift - before, 0), keys - 1) // _KEY_TILE * _KEY_TILE
            high = max(min(start + length + shift + after, keys), low + 1)
            starts = batch.query_starts[request], batch.key_starts[request]
            width = max(high - low - 1, 255).bit_length()
            runs[length, width].append((request, start, shift, low, high, *starts))
    tiles = []
    for (length, width), alike in runs.items():
        most = max(_SCORES // (max(length, 64) << width), 1)
        parts = torch.tensor(alike).split(most)
        tiles += [_tile(part, length, batch.band, page_size) for part in parts]
    return tiles


def _tile(runs: Tensor, length: int, band: Band, page_size: int) -> _Tile:
    request, start, shift, low, high, query_start, key_start = runs[..., None].unbind(1)
    count, width = len(runs), int((high - low).max())
    query_at, rank = start + torch.arange(length), low + torch.arange(width)
    key_at = rank.minimum(high - 1)
    first = query_at + shift - band.before
    last = (query_at + shift + band.after).minimum(high - 1)
    sees_all = bool((first <= low).all() and (last >= rank[:, -1:]).all())
    visible = first[:, None, :, None], last[:, None, :, None], rank[:, None, None]
    rows, slots = query_start + query_at, key_start + key_at
    in_order = torch.equal(rows.flatten(), torch.arange(rows.numel()))
    whole = (slots == torch.arange(width)).all() and request[:, 0].equal(torch.arange(count))
    return _Tile(
        request,
        rows,
        width,
        slots // max(page_size, 1),
        slots % page_size if page_size else slots,
        query_at[..., None],
        key_at[:, None],
        None if sees_all else visible,
        rows.numel() if in_order else None,
        (count, width) if whole else None,
    )
