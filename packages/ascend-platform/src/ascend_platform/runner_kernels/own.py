"""The runner's Triton kernels that are ours, each with its reference."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ascend_core import Launch, kernel
from ascend_core.language import tl
from ascend_platform.runner_kernels.indexing import count_to, owners
from ascend_platform.runner_kernels.scene import REQUESTS, scene


def _map_slots(
    grid: tuple[int],
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    table: Tensor,
    table_stride: int,
    tokens: int,
    BLOCK_SIZE: int,
) -> None:
    request, _, inside = owners(starts, grid[0] - 1, tokens)
    live = inside & (rows[request] >= 0)
    position = positions[count_to(tokens, slots) * live] * live
    block = table[rows[request] * live, position // BLOCK_SIZE].long()
    slots[:tokens] = (block * BLOCK_SIZE + position % BLOCK_SIZE).masked_fill(~live, -1)


def _map_slots_samples() -> Iterator[Launch]:
    s = scene()
    inputs = s["masked_idx_mapping"], s["query_start_loc"], s["positions"], s["block_table"]
    yield Launch((REQUESTS + 1,), (torch.zeros(1200, dtype=torch.int64), *inputs, 10, 1150, 128))


@kernel(_map_slots, _map_slots_samples, do_not_specialize=["table_stride", "tokens"])
def map_slots(
    slots: tl.tensor,  # [tokens]: where each token's key and value go, or -1 for padding
    rows: tl.tensor,  # [requests]: state row, or -1
    starts: tl.tensor,  # [requests + 1]
    positions: tl.tensor,
    table: tl.tensor,  # [state rows, blocks]
    table_stride: tl.tensor,
    tokens: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program per request, and one more for the padding after them."""
    request = tl.program_id(0)
    is_request = request < tl.num_programs(0) - 1
    row = tl.load(rows + request, mask=is_request, other=-1)
    start = tl.load(starts + request)
    end = tl.where(is_request, tl.load(starts + request + 1, mask=is_request, other=0), tokens)
    for first in range(start, end, 1024):
        token = first + tl.arange(0, 1024)
        live = (token < end) & (row >= 0)
        position = tl.load(positions + token, mask=live, other=0).to(tl.int32)
        block = tl.load(table + row * table_stride + position // BLOCK_SIZE, mask=live, other=0)
        slot = block * BLOCK_SIZE + position % BLOCK_SIZE
        tl.store(slots + token, tl.where(live, slot, -1), mask=token < end)


def _start_decode(
    grid: tuple[int],
    rows: Tensor,
    ends: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    seq_lens: Tensor,
    starts: Tensor,
    is_padding: Tensor,
) -> None:
    size = grid[0]
    live = rows[:size] >= 0
    row = rows[:size] * live
    input_ids[:size] = last_sampled[row, 0] * live
    positions[:size] = num_computed[row] * live
    seq_lens[:size] = positions[:size] + live
    starts[1 : size + 1] = ends[:size]
    is_padding[:size] = ~live


def _start_decode_samples() -> Iterator[Launch]:
    s = scene()
    batch = torch.tensor([5, 0, 3, -1]), torch.tensor([1, 2, 3, 3])
    state = s["num_computed_tokens"], s["last_sampled_tokens"]
    outputs = s["input_ids"], s["positions"], s["seq_lens"], s["query_start_loc"]
    yield Launch((REQUESTS,), (*batch, *state, *outputs, torch.ones(6, dtype=torch.bool)))


@kernel(_start_decode, _start_decode_samples)
def start_decode(
    rows: tl.tensor,  # [requests]: state row, or -1 for padding
    ends: tl.tensor,  # [requests]: live requests up to and including this one
    num_computed: tl.tensor,
    last_sampled: tl.tensor,
    input_ids: tl.tensor,
    positions: tl.tensor,
    seq_lens: tl.tensor,
    starts: tl.tensor,
    is_padding: tl.tensor,
) -> None:
    """Fills the model's inputs for one new token per request, from state on the device."""
    request = tl.program_id(0)
    row = tl.load(rows + request)
    live = row >= 0
    position = tl.load(num_computed + row, mask=live, other=0)
    tl.store(input_ids + request, tl.load(last_sampled + row, mask=live, other=0))
    tl.store(positions + request, position)
    tl.store(seq_lens + request, tl.where(live, position + 1, 0))
    tl.store(starts + request + 1, tl.load(ends + request))
    tl.store(is_padding + request, row < 0)
