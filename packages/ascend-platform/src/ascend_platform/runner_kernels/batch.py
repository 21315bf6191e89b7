"""Twins of the kernels that build a step's inputs and record its results."""

import torch
from torch import Tensor

from ascend_platform.runner_kernels.indexing import count_to, owners, store
from ascend_platform.runner_kernels.scene import REQUESTS
from ascend_platform.runner_kernels.twin import twin

Grid = tuple[int, ...]


@twin(
    "buffer_utils._apply_write_kernel",
    {
        "output": "all_token_ids",
        "write_indices": torch.tensor([4, 1], dtype=torch.int32),
        "write_starts": torch.tensor([7, 0], dtype=torch.int32),
        "write_cu_lens": torch.tensor([3, 1200], dtype=torch.int32),
        "write_contents": "input_ids",
        "write_group_ids": None,
        "MULTI_GROUP": False,
    },
    grid=(2, 2),
)
def apply_write(
    output: Tensor,
    output_stride: int,
    write_indices: Tensor,
    write_starts: Tensor,
    write_contents: Tensor,
    write_cu_lens: Tensor,
) -> None:
    starts = torch.cat([write_cu_lens.new_zeros(1), write_cu_lens])
    write, offset, _ = owners(starts, len(write_cu_lens), len(write_contents))
    cells = write_indices[write].long() * output_stride + write_starts[write] + offset
    output.view(-1)[cells] = write_contents


@twin(
    "input_batch._prepare_prefill_inputs_kernel",
    {"prefill_lens": "prefill_len", "num_lookahead": 2, "LOOKAHEAD_BLOCK": 2},
)
def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    requests = len(idx_mapping)
    computed, prompt_end = num_computed_tokens[idx_mapping], prefill_lens[idx_mapping]
    prefilling = computed < prompt_end
    last = all_token_ids.shape[1] - 1
    request, offset, inside = owners(query_start_loc, requests, len(input_ids))
    tokens = all_token_ids[idx_mapping[request], (computed[request] + offset).clamp(max=last)]
    input_ids.copy_(torch.where(inside & prefilling[request], tokens, input_ids))

    step = count_to(len(next_prefill_tokens), input_ids)[:, None]
    ahead = computed + query_start_loc[: requests + 1].diff() + step  # [lookahead, requests]
    tokens = all_token_ids[idx_mapping, ahead.clamp(max=last)] * (ahead < prompt_end)
    store(next_prefill_tokens, (step, idx_mapping), tokens, prefilling)


@twin("input_batch._prepare_pos_seq_lens_kernel", {"pos": "positions"}, grid=(REQUESTS + 1,))
def prepare_pos_seq_lens(
    pos: Tensor,
    seq_lens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    requests = len(idx_mapping)
    computed = num_computed_tokens[idx_mapping]
    seq_lens.zero_()[:requests] = computed + query_start_loc[: requests + 1].diff()
    request, offset, inside = owners(query_start_loc, requests, len(pos))
    pos.copy_(torch.where(inside, computed[request] + offset, pos))


@twin(
    "input_batch._combine_sampled_and_draft_tokens_kernel",
    {"BLOCK_SIZE": 4, "NUM_NEW_SAMPLED_TOKENS": 1},
)
def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    logits_indices: Tensor,
    NUM_NEW_SAMPLED_TOKENS: int = 1,
) -> None:
    request, offset, inside = owners(cu_num_logits, len(idx_mapping), len(logits_indices))
    row = idx_mapping[request]
    count = cu_num_logits[request + 1] - cu_num_logits[request]
    place = query_start_loc[request + 1] - count + offset
    logits_indices.copy_(torch.where(inside, place, logits_indices))

    # Column 0 is the last sampled token, and the drafts follow.
    tokens = torch.cat([last_sampled_tokens, draft_tokens], dim=1)
    column = (offset + 1 - NUM_NEW_SAMPLED_TOKENS) * inside
    generated = seq_lens[request] - prefill_len[row]
    wanted = inside & (generated > 0) & ((column > 0) | (generated >= count))
    store(input_ids, (place,), tokens[row, column], wanted)


@twin(
    "input_batch._get_num_sampled_and_rejected_kernel",
    {"IS_SINGLE_TOKEN": True},
    {"IS_SINGLE_TOKEN": False, "num_rejected": "token_ids"},
)
def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    num_rejected: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    IS_SINGLE_TOKEN: bool,
) -> None:
    requests = len(idx_mapping)
    sampling = seq_lens[:requests] >= prefill_len[idx_mapping]
    num_sampled[:requests] = sampling if IS_SINGLE_TOKEN else num_sampled[:requests] * sampling
    offered = cu_num_logits[: requests + 1].diff()
    num_rejected[:requests] = (offered - num_sampled[:requests]) * sampling


@twin(
    "input_batch._post_update_kernel",
    {
        "idx_mapping": "masked_idx_mapping",
        "draft_tokens": None,
        "draft_tokens_out": None,
        "num_draft_tokens": 0,
    },
    {
        "output_bin_counts": None,
        "query_start_loc": None,
        "draft_tokens": "new_draft_tokens",
        "draft_tokens_out": "old_draft_tokens",
        "num_draft_tokens": 2,
    },
)
def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None,
    draft_tokens_out: Tensor,
) -> None:
    requests = len(idx_mapping)
    live = idx_mapping >= 0
    row = idx_mapping.long() * live
    if draft_tokens is not None:
        columns = count_to(draft_tokens.shape[1], row)
        store(draft_tokens_out, (row[:, None], columns), draft_tokens[:requests], live[:, None])

    tokens = sampled_tokens[:requests]
    count = num_sampled[:requests] * live
    step = count_to(tokens.shape[1], row)
    kept = step < count[:, None]  # [requests, tokens]
    newest = tokens.gather(1, (count - 1).clamp(min=0).long()[:, None])[:, 0]
    store(last_sampled_tokens.view(-1), (row,), newest, count > 0)
    place = total_len[row][:, None] + step
    store(all_token_ids, (row[:, None], place), tokens, kept & (place < all_token_ids.shape[1]))
    total_len.index_add_(0, row, count.int())
    if output_bin_counts is not None:
        output_bin_counts.index_put_((row[:, None], tokens * kept), kept.int(), accumulate=True)

    advance = -num_rejected[:requests]
    if query_start_loc is not None:
        advance = advance + query_start_loc[: requests + 1].diff()
    num_computed_tokens.index_add_(0, row, (advance * live).int())


@twin("input_batch._post_update_num_computed_tokens_kernel")
def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    num_computed_tokens.index_add_(0, idx_mapping, query_start_loc[: len(idx_mapping) + 1].diff())


@twin(
    "input_batch._expand_idx_mapping_kernel",
    {"expanded_idx_mapping": "logits_indices", "expanded_local_pos": "token_ids", "BLOCK_SIZE": 4},
)
def expand_idx_mapping(
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    cu_num_logits: Tensor,
) -> None:
    request, offset, _ = owners(cu_num_logits, len(idx_mapping), len(expanded_idx_mapping))
    expanded_idx_mapping.copy_(idx_mapping[request])
    expanded_local_pos.copy_(offset)
