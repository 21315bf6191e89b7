"""Q/K RMSNorm, rotary embedding and the KV-cache write in one launch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compiler.kernels.launching import TILE, contiguous, dense_rows, grid, padded
from ascend_core import Launch, kernel
from ascend_core.language import tl

MAX_HEAD_SIZE = 512


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    positions: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_eps: float,
    k_eps: float,
    head_size: int,
    rotary_size: int,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """Rotates q and k, [tokens, heads * head_size], into new [tokens, heads, head_size] tensors.

    With `positions`, `cos` is vLLM's table: each row holds cosines, then sines. Otherwise `cos` and
    `sin` hold a row per token, repeated over the batch, of `rotary_size` values or half as many.
    """
    settings = (q_weight, k_weight, q_eps, k_eps, head_size, rotary_size, interleaved)
    return _run(q, k, cos, sin, positions, *settings, None, None, None, None)


def rope_and_cache(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    positions: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_eps: float,
    k_eps: float,
    head_size: int,
    rotary_size: int,
    interleaved: bool,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
) -> tuple[Tensor, Tensor]:
    """`rope`, also writing k and v to row `slots[token]` of two contiguous caches.

    Tokens with a negative slot, or past the end of `slots`, are padding and are not written.
    """
    settings = (q_weight, k_weight, q_eps, k_eps, head_size, rotary_size, interleaved)
    cached = (dense_rows(v), key_cache, value_cache, slots.contiguous())
    return _run(q, k, cos, sin, positions, *settings, *cached)


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    launch = _launch(*args)
    if launch.grid[0]:
        tuning = {"num_warps": 1} if args[0].is_cuda else {}  # sums a head without barriers
        rope_kernel[launch.grid](*launch.args, **tuning)
    return launch.args[2], launch.args[3]


def _launch(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    positions: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_eps: float,
    k_eps: float,
    head_size: int,
    rotary_size: int,
    interleaved: bool,
    v: Tensor | None,
    key_cache: Tensor | None,
    value_cache: Tensor | None,
    slots: Tensor | None,
) -> Launch:
    q, k = dense_rows(q), dense_rows(k)
    tokens, q_width = q.shape
    q_heads, k_heads = q_width // head_size, k.shape[1] // head_size
    cos, sin, positions, q_weight, k_weight = contiguous(cos, sin, positions, q_weight, k_weight)
    heads_in_tile = TILE // 2 // padded(head_size)
    # fmt: off
    return Launch(grid(q.device, tokens), (
        q, k, q.new_empty((tokens, q_heads, head_size)), k.new_empty((tokens, k_heads, head_size)),
        cos, sin, positions, q_weight, k_weight, v, key_cache, value_cache, slots,
        q_eps, k_eps, tokens, cos.shape[0], 0 if slots is None else slots.shape[0],
        q.stride(0), k.stride(0), 0 if v is None else v.stride(0),
        q_heads, k_heads, head_size, rotary_size // 2, cos.shape[1], 0 if v is None else v.shape[1],
        interleaved, min(padded(q_heads), heads_in_tile), min(padded(k_heads), heads_in_tile),
        padded(rotary_size // 2), padded(head_size - rotary_size),
        1 if v is None else min(padded(v.shape[1]), TILE),
    ))
    # fmt: on


def _reference(_grid: tuple[int, ...], *args: Any) -> None:
    q, k, q_out, k_out, cos, sin, positions, q_weight, k_weight, v, *rest = args
    key_cache, value_cache, slots, q_eps, k_eps = rest[:5]
    half, interleaved = args[24], args[27]
    if positions is None:
        cos, sin = (x.repeat(len(q) // len(x), 1) for x in (cos, sin))
    else:
        cos, sin = cos[positions[: len(q)].long()].chunk(2, -1)
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    for x, out, weight, eps in ((q, q_out, q_weight, q_eps), (k, k_out, k_weight, k_eps)):
        x = x.float().reshape(out.shape)
        if weight is not None:
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()
        out.copy_(x)
        out[..., first] = x[..., first] * cos[..., :half] - x[..., second] * sin[..., :half]
        out[..., second] = x[..., second] * cos[..., -half:] + x[..., first] * sin[..., -half:]
    if slots is not None:
        live = (slots[: len(q)] >= 0).nonzero()[:, 0]
        for cache, rows in ((key_cache, k_out.flatten(1)), (value_cache, v)):
            cache.view(-1, rows.shape[1])[slots[live].long()] = rows[live]


def _samples() -> Iterator[Launch]:
    for dtype, heads, head, rotary, normed, table, interleaved, cached in (
        (torch.bfloat16, (40, 8), 128, 128, True, True, False, True),
        (torch.float16, (9, 3), 64, 64, False, False, False, True),
        (torch.float32, (4, 2), 96, 32, True, True, True, False),
    ):
        widths = [n * head for n in (*heads, heads[1])]
        q, k, v = torch.randn(7, sum(widths)).to(dtype).split(widths, -1)
        cos, sin = torch.rand(2, 7, rotary).to(dtype)
        angles = (cos, None, torch.randperm(7)) if table else (cos, sin, None)
        weights = torch.randn(2, head).to(dtype) if normed else (None, None)
        caches = torch.zeros(2, 3, 4, widths[1], dtype=dtype)
        slots = torch.tensor([5, -1, 0, 11, 7, 2])
        write = (v, *caches, slots) if cached else (None,) * 4
        args: list[Any] = [q, k, *angles, *weights, 1e-6, 0.1, head, rotary, interleaved, *write]
        yield Launch((3,), _launch(*args).args)


# fmt: off
@kernel(_reference, _samples, do_not_specialize=["tokens", "angle_rows", "slot_count"])
def rope_kernel(
    q: tl.tensor, k: tl.tensor, q_out: tl.tensor, k_out: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, positions: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    v: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor, slots: tl.tensor,
    q_eps: tl.tensor, k_eps: tl.tensor,
    tokens: tl.tensor, angle_rows: tl.tensor, slot_count: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr,
    ANGLES: tl.constexpr, V_WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr,
    Q_TILE: tl.constexpr, K_TILE: tl.constexpr, HALF_TILE: tl.constexpr, REST_TILE: tl.constexpr,
    V_TILE: tl.constexpr,
) -> None:
    # fmt: on
    pair = tl.arange(0, HALF_TILE)[None, :]
    both = tl.arange(0, 2 * HALF_TILE)[None, :]
    rest = 2 * HALF + tl.arange(0, REST_TILE)[None, :]  # channels that are not rotated
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        if positions is not None:
            cos_row = cos + tl.load(positions + token).to(tl.int64) * ANGLES + pair
            cos1 = tl.load(cos_row, pair < HALF, 0).to(tl.float32)
            sin1 = tl.load(cos_row + HALF, pair < HALF, 0).to(tl.float32)
            cos2, sin2 = cos1, sin1
        else:
            angle = token % angle_rows * ANGLES + pair
            cos1 = tl.load(cos + angle, pair < HALF, 0).to(tl.float32)
            sin1 = tl.load(sin + angle, pair < HALF, 0).to(tl.float32)
            cos2 = tl.load(cos + angle + (ANGLES - HALF), pair < HALF, 0).to(tl.float32)
            sin2 = tl.load(sin + angle + (ANGLES - HALF), pair < HALF, 0).to(tl.float32)
        if slots is not None:
            slot = tl.load(slots + token, token < slot_count, -1).to(tl.int64)

        for is_k in tl.static_range(2):
            source = k + token * k_stride if is_k else q + token * q_stride
            for start in range(0, K_HEADS if is_k else Q_HEADS, K_TILE if is_k else Q_TILE):
                head = start + tl.arange(0, K_TILE if is_k else Q_TILE)[:, None]
                live = head < (K_HEADS if is_k else Q_HEADS)
                at = head * HEAD
                if INTERLEAVED:
                    x = tl.load(source + at + both, live & (both < 2 * HALF), 0).to(tl.float32)
                    x1, x2 = tl.split(tl.reshape(x, (K_TILE if is_k else Q_TILE, HALF_TILE, 2)))
                else:
                    x1 = tl.load(source + at + pair, live & (pair < HALF), 0).to(tl.float32)
                    x2 = tl.load(source + at + HALF + pair, live & (pair < HALF), 0).to(tl.float32)
                if 2 * HALF < HEAD:
                    x3 = tl.load(source + at + rest, live & (rest < HEAD), 0).to(tl.float32)

                if q_weight is not None:
                    weight = k_weight if is_k else q_weight
                    squares = tl.sum(x1 * x1 + x2 * x2, 1)
                    if 2 * HALF < HEAD:
                        squares += tl.sum(x3 * x3, 1)
                    scale = tl.rsqrt(squares / HEAD + (k_eps if is_k else q_eps))[:, None]
                    if INTERLEAVED:
                        w = tl.load(weight + both, both < 2 * HALF, 0).to(tl.float32)
                        w1, w2 = tl.split(tl.reshape(w, (1, HALF_TILE, 2)))
                    else:
                        w1 = tl.load(weight + pair, pair < HALF, 0).to(tl.float32)
                        w2 = tl.load(weight + HALF + pair, pair < HALF, 0).to(tl.float32)
                    x1, x2 = x1 * scale * w1, x2 * scale * w2
                    if 2 * HALF < HEAD:
                        x3 = x3 * scale * tl.load(weight + rest, rest < HEAD, 0).to(tl.float32)

                y1, y2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
                for to_cache in tl.static_range(2 if is_k and slots is not None else 1):
                    if to_cache:
                        out, wanted = key_cache + slot * (K_HEADS * HEAD) + at, slot >= 0
                    elif is_k:
                        out, wanted = k_out + token * (K_HEADS * HEAD) + at, True
                    else:
                        out, wanted = q_out + token * (Q_HEADS * HEAD) + at, True
                    if wanted:
                        if INTERLEAVED:
                            tl.store(out + both, tl.interleave(y1, y2), live & (both < 2 * HALF))
                        else:
                            tl.store(out + pair, y1, live & (pair < HALF))
                            tl.store(out + HALF + pair, y2, live & (pair < HALF))
                        if 2 * HALF < HEAD:
                            tl.store(out + rest, x3, live & (rest < HEAD))

        if slots is not None:  # noqa: SIM102 - the first test is made at compile time
            if slot >= 0:
                for first in range(0, V_WIDTH, V_TILE):
                    column = first + tl.arange(0, V_TILE)
                    values = tl.load(v + token * v_stride + column, column < V_WIDTH)
                    tl.store(value_cache + slot * V_WIDTH + column, values, column < V_WIDTH)
