"""Twins of the kernels that end a model's reasoning once `thinking_token_budget` is spent."""

import torch
from torch import Tensor

from ascend_platform.runner_kernels.indexing import count_to, spread, store
from ascend_platform.runner_kernels.scene import LOGITS
from ascend_platform.runner_kernels.twin import twin

_FORCED = 1e9  # the logit that vLLM gives the token that must come next


def _ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


# Reasoning starts with 1 2, may end with 3 4, and is ended with 6 3 4. Row 0 has just begun to end
# it, row 2 has ended it, row 3 has no budget, and row 5 starts it in its drafts.
_HISTORY = torch.zeros(6, 1200, dtype=torch.int32)
_HISTORY[:, 5:7], _HISTORY[0, 130], _HISTORY[5, 20] = _ints(1, 2), 6, 1
_HISTORY[2, 30:32] = _HISTORY[5, 9:11] = _ints(3, 4)
_THINKING = {
    "all_token_ids": _HISTORY,
    "input_ids": _ints(1, 2, 7, 6, 0, 0),
    "thinking_token_budget": _ints(50, 0, 3, -1, 0, 1),
    "reasoning_start_token_ids": _ints(1, 2),
    "natural_reasoning_end_token_ids": _ints(3, 4),
    "reasoning_end_token_ids": _ints(6, 3, 4),
    "START_LEN": 2,
    "NATURAL_END_LEN": 2,
    "END_LEN": 3,
}


def _last_match(tokens: Tensor, lengths: Tensor, marker: Tensor) -> Tensor:
    """Where `marker` last begins within the first `lengths` of each row of `tokens`, or -1."""
    place = count_to(tokens.shape[1], tokens)
    found = place + len(marker) <= lengths[:, None]
    for offset, token in enumerate(marker):
        found &= tokens.roll(-offset, 1) == token
    return torch.where(found, place, -1).amax(1)


@twin(
    "sample.thinking_budget._update_committed_marker_cache_kernel",
    _THINKING
    | {
        "req_ids": "idx_mapping",
        "cached_last_start": torch.full((6,), -1, dtype=torch.int32),
        "cached_last_end": torch.full((6,), -1, dtype=torch.int32),
        "cached_scan_pos": _ints(0, 0, 4, 0, 0, 0),
        "MAX_LEN": 2,
        "BLOCK": 1024,
    },
)
def find_markers(
    req_ids: Tensor,
    thinking_token_budget: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    cached_last_start: Tensor,
    cached_last_end: Tensor,
    cached_scan_pos: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    MAX_LEN: int,
) -> None:
    tokens, lengths = all_token_ids[req_ids], total_len[req_ids]
    for cache, value in (
        (cached_last_start, _last_match(tokens, lengths, reasoning_start_token_ids)),
        (cached_last_end, _last_match(tokens, lengths, natural_reasoning_end_token_ids)),
        (cached_scan_pos, (lengths - MAX_LEN + 1).clamp(min=0)),
    ):
        store(cache, (req_ids,), value, thinking_token_budget[req_ids] >= 0)


@twin(
    "sample.thinking_budget._thinking_budget_kernel",
    _THINKING
    | {
        "cached_last_start": _ints(5, -1, 5, -1, -1, 5),
        "cached_last_end": _ints(-1, -1, 30, -1, -1, 9),
    },
    grid=(LOGITS,),
)
def end_reasoning(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    thinking_token_budget: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    reasoning_end_token_ids: Tensor,
) -> None:
    row, ending = expanded_idx_mapping, reasoning_end_token_ids
    budget, lengths = thinking_token_budget[row], total_len[row] + expanded_local_pos
    # A logits row also follows the drafts up to it, which are the inputs of the rows before it.
    place = count_to(all_token_ids.shape[1], row)
    source = count_to(len(row), row)[:, None] + 1 + place - lengths[:, None]
    drafted = input_ids[source.clamp(0, len(row) - 1)]
    tokens = torch.where(place < total_len[row][:, None], all_token_ids[row], drafted)

    start = _last_match(tokens, lengths, reasoning_start_token_ids)
    reasoning = start > _last_match(tokens, lengths, natural_reasoning_end_token_ids)
    spent = lengths - start - len(reasoning_start_token_ids) >= budget
    written = torch.zeros_like(start)  # how much of the ending is there already
    for count in range(1, len(ending)):
        begun = _last_match(tokens, lengths, ending[:count])
        written = torch.where((begun >= 0) & (begun == lengths - count), count, written)
    force = (reasoning & spent & (budget >= 0)).int()[:, None]
    logits.masked_fill_(spread(ending[written][:, None], force, logits.shape[1]) > 0, _FORCED)
