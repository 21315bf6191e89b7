"""Twins of the kernels that report log-probabilities."""

import torch
from torch import Tensor

from ascend_platform.runner_kernels.indexing import count_to, owners
from ascend_platform.runner_kernels.scene import LOGITS
from ascend_platform.runner_kernels.twin import twin


@twin(
    "sample.logprob._topk_log_softmax_kernel",
    {"output": "top_scores", "topk_ids": "top_ids", "topk": 5, "TOPK_BLOCK_SIZE": 8},
    grid=(LOGITS,),
)
def score_tokens(output: Tensor, logits: Tensor, topk_ids: Tensor) -> None:
    output.copy_(logits.float().log_softmax(1).gather(1, topk_ids))


@twin(
    "sample.logprob._ranks_kernel", {"output": "logits_indices", "BLOCK_SIZE": 8192}, grid=(LOGITS,)
)
def rank_tokens(output: Tensor, logits: Tensor, token_ids: Tensor) -> None:
    output.copy_((logits >= logits.gather(1, token_ids.long().view(-1, 1))).sum(1))


@twin(
    "sample.logprob._fill_logprob_token_ids_kernel",
    {
        "out_token_ids": "top_ids",
        "out_valid_mask": "top_valid",
        "sampled_token_ids": "logits_indices",
        "topk_indices": "bias_token_ids",
        "num_per_req_token_ids": "num_stop_token_ids",
        "per_req_token_ids": "stop_token_ids",
        "NUM_TOPK": 3,
        "PADDED_COLS": 4,
    },
    grid=(LOGITS,),
)
def choose_scored_tokens(
    out_token_ids: Tensor,
    out_valid_mask: Tensor,
    sampled_token_ids: Tensor,
    topk_indices: Tensor,
    expanded_idx_mapping: Tensor,
    num_per_req_token_ids: Tensor,
    per_req_token_ids: Tensor,
    NUM_TOPK: int,
) -> None:
    """Column 0 is the sampled token; then the request's own list if it has one, else the top k."""
    row = expanded_idx_mapping
    column = count_to(out_token_ids.shape[1] - 1, row)
    asked = num_per_req_token_ids[row][:, None]
    ids = per_req_token_ids[row][:, column.clamp(max=per_req_token_ids.shape[1] - 1)]
    if NUM_TOPK:
        ids = torch.where(asked > 0, ids, topk_indices[:, column.clamp(max=NUM_TOPK - 1)])
    valid = column < asked.masked_fill(asked == 0, NUM_TOPK)
    out_token_ids[:, 0] = sampled_token_ids
    out_token_ids[:, 1:] = torch.where(valid, ids, out_token_ids[:, 1:])
    out_valid_mask[:, 0].fill_(True)
    out_valid_mask[:, 1:] = valid


@twin(
    "sample.prompt_logprob._prompt_logprobs_token_ids_kernel",
    {"prompt_logprobs_token_ids": "positions"},
)
def next_prompt_tokens(
    prompt_logprobs_token_ids: Tensor,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> None:
    output = prompt_logprobs_token_ids
    request, offset, inside = owners(query_start_loc, len(idx_mapping), len(output))
    row = idx_mapping[request]
    place = (num_computed_tokens[row] + offset + 1).clamp(max=all_token_ids.shape[1] - 1)
    output.copy_(torch.where(inside, all_token_ids[row, place], output))
