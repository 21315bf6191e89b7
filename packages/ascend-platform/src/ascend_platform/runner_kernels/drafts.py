"""Our Triton kernels for speculation, each with its reference."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ascend_core import Launch, kernel
from ascend_core.language import tl
from ascend_platform.runner_kernels.indexing import count_to, store
from ascend_platform.runner_kernels.scene import REQUESTS, scene


def _accept(
    grid: tuple[int],
    tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    sampled: Tensor,
    logit_starts: Tensor,
    input_ids: Tensor,
    starts: Tensor,
    WIDTH: int,
) -> None:
    size, place = grid[0], count_to(WIDTH, tokens)
    drafts, end = logit_starts[: size + 1].diff()[:, None] - 1, starts[1 : size + 1, None]
    tokens[:size] = sampled[logit_starts[:size, None] + torch.minimum(place, drafts)]
    offered = input_ids[torch.minimum(end - drafts + place, end - 1)]
    stands = (offered == tokens[:size]) & (place < drafts)
    accepted = torch.where(stands, WIDTH, place).amin(1).int() * num_sampled[:size]
    num_rejected[:size] -= accepted
    num_sampled[:size] += accepted


def _accept_samples() -> Iterator[Launch]:
    # The first request's two drafts are both right, both wrong, or one of them is.
    for right in ([0, 1], [], [0], [1]):
        s = scene()
        sampled = s["token_ids"].long()
        s["input_ids"][1:3][right] = s["token_ids"][right]
        counts = torch.tensor([[1, 1, 1, 0], [2, 0, 0, 0]], dtype=torch.int32)
        batch = s["cu_num_logits"], s["input_ids"], s["query_start_loc"]
        outputs = s["sampled_tokens"], *(row.clone() for row in counts)
        yield Launch((REQUESTS,), (*outputs, sampled, *batch), {"WIDTH": 3})


@kernel(_accept, _accept_samples)
def accept_drafts(
    tokens: tl.tensor,  # [requests, WIDTH]: each request's part of `sampled`
    num_sampled: tl.tensor,  # [requests]: 1, or 0 within a prompt; accepted drafts are added
    num_rejected: tl.tensor,  # [requests]: all the drafts; accepted ones are taken off
    sampled: tl.tensor,  # [logits]
    logit_starts: tl.tensor,  # [requests + 1]
    input_ids: tl.tensor,  # each request's end with its drafts
    starts: tl.tensor,  # [requests + 1]
    WIDTH: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    first = tl.load(logit_starts + request)
    drafts = tl.load(logit_starts + request + 1) - first - 1
    end = tl.load(starts + request + 1)
    sampling = tl.load(num_sampled + request)
    standing = sampling
    accepted = sampling * 0
    for place in tl.static_range(WIDTH):
        token = tl.load(sampled + first + tl.minimum(place, drafts))
        tl.store(tokens + request * WIDTH + place, token)
        offered = tl.load(input_ids + tl.minimum(end - drafts + place, end - 1))
        standing = tl.where((offered == token) & (place < drafts), standing, 0)
        accepted += standing
    tl.store(num_sampled + request, sampling + accepted)
    tl.store(num_rejected + request, tl.load(num_rejected + request) - accepted)


def _start(
    grid: tuple[int],
    input_ids: Tensor,
    padded_rows: Tensor,
    newest: Tensor,
    rejected: Tensor,
    rows: Tensor,
    starts: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_in_prompt: Tensor,
    requests: int,
) -> None:
    rows = rows[:requests]
    live = rows >= 0
    padded_rows.fill_(-1)[:requests] = rows
    rejected.zero_()[:requests] = num_rejected[:requests] * live
    newest.zero_()[:requests] = (starts[1 : requests + 1] - 1 - rejected[:requests]) * live
    row = rows * live
    token = torch.where(num_sampled[:requests] > 0, last_sampled[row, 0], next_in_prompt[0, row])
    store(input_ids, (newest[:requests],), token, live)


def _start_samples() -> Iterator[Launch]:
    s = scene()
    outputs = s["input_ids"], *(torch.full((6,), 7) for _ in range(3))
    batch = s["masked_idx_mapping"], s["query_start_loc"], s["num_sampled"], s["num_rejected"]
    state = s["last_sampled_tokens"], s["next_prefill_tokens"]
    yield Launch((6,), (*outputs, *batch, *state, REQUESTS))


@kernel(_start, _start_samples, do_not_specialize=["requests"])
def start_drafting(
    input_ids: tl.tensor,  # the drafter's
    padded_rows: tl.tensor,  # [programs]: `rows`, and then -1
    newest: tl.tensor,  # [programs]: where in `input_ids` the request's last token that stands is
    rejected: tl.tensor,  # [programs]: `num_rejected`, and then 0
    rows: tl.tensor,  # [requests]: state row, or -1
    starts: tl.tensor,  # [requests + 1]
    num_sampled: tl.tensor,
    num_rejected: tl.tensor,
    last_sampled: tl.tensor,  # by state row, like `next_in_prompt`
    next_in_prompt: tl.tensor,
    requests: tl.tensor,
) -> None:
    """Ends each request's input with the token that the target has not read yet."""
    request = tl.program_id(0)
    row = tl.load(rows + request, mask=request < requests, other=-1)
    live = row >= 0
    count = tl.load(num_rejected + request, mask=live, other=0)
    place = tl.load(starts + request + 1, mask=live, other=1) - 1 - count
    token = tl.where(
        tl.load(num_sampled + request, mask=live, other=0) > 0,
        tl.load(last_sampled + row, mask=live, other=0).to(tl.int32),
        tl.load(next_in_prompt + row, mask=live, other=0),
    )
    tl.store(input_ids + place, token, mask=live)
    tl.store(padded_rows + request, row)
    tl.store(newest + request, place)
    tl.store(rejected + request, count)


def _look_up(
    grid: tuple[int],
    drafts: Tensor,
    rows: Tensor,
    texts: Tensor,
    stride: int,
    lengths: Tensor,
    DRAFTS: int,
    SHORTEST: int,
    LONGEST: int,
) -> None:
    live = rows[: grid[0], None] >= 0
    row = rows[: grid[0], None] * live
    text, length = texts[row[:, 0]], lengths[row].clamp(min=1)
    end = count_to(text.shape[1], text).int()
    same, matched = end < length - 1, torch.zeros_like(text)
    for back in range(LONGEST):
        wanted = text.gather(1, (length - 1 - back).clamp(min=0).long())
        same &= (text.roll(back, 1) == wanted) & (end >= back)
        matched += same
    best = ((matched * stride + end) * (matched >= SHORTEST)).amax(1, keepdim=True)
    start = torch.where(best > 0, best % stride + 1, length - 1)
    place = count_to(DRAFTS, text)
    store(drafts, (row, place), text.gather(1, start + place % (length - start)), live)


def _look_up_samples() -> Iterator[Launch]:
    for shortest, longest in ((1, 1), (2, 7), (4, 4)):
        s = scene()
        state = s["all_token_ids"] % 3, 1200, s["total_len"]
        options = {"DRAFTS": 2, "SHORTEST": shortest, "LONGEST": longest}
        yield Launch((5,), (s["draft_tokens"], torch.tensor([5, -1, 3, 1, 0]), *state), options)


@kernel(_look_up, _look_up_samples)
def look_up_drafts(
    drafts: tl.tensor,  # [state rows, DRAFTS]
    rows: tl.tensor,  # [requests]: state row, or -1
    texts: tl.tensor,  # [state rows, stride]
    stride: tl.tensor,
    lengths: tl.tensor,  # [state rows]
    DRAFTS: tl.constexpr,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    """Drafts what followed the longest earlier match of the text's end, the latest among equals.

    Where that reaches the text's end it starts again. With no match it is the last token.
    """
    row = tl.load(rows + tl.program_id(0))
    if row >= 0:
        text = texts + row * stride
        length = tl.load(lengths + row)
        best = length * 0
        for first in range(0, length - 1, 1024):
            end = first + tl.arange(0, 1024)
            same = (end < length - 1).to(tl.int32)
            matched = tl.zeros((1024,), tl.int32)
            for back in range(LONGEST):
                wanted = tl.load(text + tl.maximum(length - 1 - back, 0))
                token = tl.load(text + end - back, mask=(end >= back) & (end < length), other=-1)
                same = tl.where(token == wanted, same, 0)
                matched += same
            scores = tl.where(matched >= SHORTEST, matched * stride + end, 0)
            best = tl.maximum(best, tl.max(scores, 0))
        start = tl.where(best > 0, best % stride + 1, length - 1)
        for place in tl.static_range(DRAFTS):
            tl.store(
                drafts + row * DRAFTS + place, tl.load(text + start + place % (length - start))
            )
