"""Twins of the kernels that edit logits in place before sampling."""

import math

import torch
from torch import Tensor

from ascend_platform.runner_kernels.indexing import count_to, spread, store, unpack_bits
from ascend_platform.runner_kernels.scene import LOGITS, REQUESTS
from ascend_platform.runner_kernels.twin import twin

_WIDE = {"BLOCK_SIZE": 8192}
RETILED = {"BLOCK_SIZE": 4096}  # With vLLM's 8192, penalties overflow an A2's on-chip buffer.


@twin("sample.gumbel._temperature_kernel", _WIDE, grid=(LOGITS, 2))
def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    divisor = temperature[expanded_idx_mapping]
    logits.div_(divisor.masked_fill(divisor == 0, 1)[:, None])


@twin("sample.min_p._min_p_kernel", grid=(LOGITS,))
def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    floor = logits.amax(1) + min_p[expanded_idx_mapping].log()
    logits.masked_fill_(logits < floor[:, None], -math.inf)


@twin("sample.penalties._penalties_kernel", RETILED, grid=(LOGITS, 3))
def apply_penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    row, vocab = expanded_idx_mapping, logits.shape[1]
    # A logits row also counts the drafts up to it, which are the inputs of the rows before it.
    own = count_to(len(row), row)
    drafted = (own <= own[:, None]) & (own > (own - expanded_local_pos)[:, None])
    counts = output_bin_counts[row] + spread(token_ids.expand_as(drafted), drafted.int(), vocab)
    generated = counts > 0
    seen = generated | unpack_bits(prompt_bin_mask[row], vocab)
    factor = repetition_penalty[row][:, None]
    logits.copy_(torch.where(seen, logits * torch.where(logits > 0, 1 / factor, factor), logits))
    logits.sub_(frequency_penalty[row][:, None] * counts)
    logits.sub_(presence_penalty[row][:, None] * generated)


@twin(
    "sample.penalties._bincount_kernel",
    {"expanded_idx_mapping": "idx_mapping", "prompt_bin_mask": "cleared_bin_mask"},
    grid=(REQUESTS, 2),
)
def count_tokens(
    grid: tuple[int, int],
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    BLOCK_SIZE: int,
) -> None:
    row, words = expanded_idx_mapping, prompt_bin_mask.shape[1]
    tokens = all_token_ids[:, : grid[1] * BLOCK_SIZE][row]
    place = count_to(tokens.shape[1], row)
    in_prompt = place < prompt_len[row][:, None]
    in_output = ~in_prompt & (place < prefill_len[row][:, None])
    output_bin_counts[row] += spread(tokens, in_output.int(), output_bin_counts.shape[1])
    seen = spread(tokens, in_prompt.int(), words * 32).clamp(max=1).view(-1, words, 32)
    prompt_bin_mask[row] |= (seen << count_to(32, row).int()).sum(2).int()


@twin(
    "sample.logit_bias._bias_kernel",
    {"BLOCK_SIZE": 16, "LOGITS_BLOCK_SIZE": 8192, "CHECK_ALL_MASKED_ROWS": False},
    {"BLOCK_SIZE": 16, "LOGITS_BLOCK_SIZE": 8192, "CHECK_ALL_MASKED_ROWS": True},
    grid=(LOGITS,),
)
def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    bias_token_ids: Tensor,
    bias: Tensor,
    pos: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    CHECK_ALL_MASKED_ROWS: bool,
) -> None:
    row, vocab = expanded_idx_mapping, logits.shape[1]

    def in_use(ids: Tensor, count: Tensor) -> Tensor:
        return count_to(ids.shape[1], row) < count[row][:, None]

    def listed(ids: Tensor, count: Tensor) -> Tensor:
        return spread(ids[row], in_use(ids, count).int(), vocab) > 0

    limited = num_allowed_token_ids[row][:, None] > 0
    logits.masked_fill_(limited & ~listed(allowed_token_ids, num_allowed_token_ids), -math.inf)
    amounts = bias[row].masked_fill(~in_use(bias, num_logit_bias), 0)
    logits.add_(spread(bias_token_ids[row], amounts, vocab))

    early = listed(stop_token_ids, num_stop_token_ids) & (pos + 1 < min_lens[row])[:, None]
    if CHECK_ALL_MASKED_ROWS:
        # A grammar may leave nothing but stop tokens; then they must stay.
        stuck = logits.masked_fill(early, -math.inf).amax(1) == -math.inf
        early &= ~(stuck & (restore_when_all_masked[row] != 0))[:, None]
    logits.masked_fill_(early, -math.inf)


@twin("sample.bad_words._bad_words_kernel", {"input_ids": "token_ids"}, grid=(LOGITS, 3))
def apply_bad_words(
    grid: tuple[int, int],
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
) -> None:
    row, words = expanded_idx_mapping, grid[1]
    letters = bad_word_token_ids[row]  # [rows, capacity]: each row's words, end to end
    real = count_to(words, row) < num_bad_words[row][:, None]  # [rows, words]
    ends = bad_word_offsets[row][:, 1 : words + 1].long().masked_fill(~real, letters.shape[1] + 1)
    place = count_to(letters.shape[1], row).expand_as(letters).contiguous()
    word = torch.searchsorted(ends, place, right=True).clamp(max=words - 1)
    # The token that is `back` places before a word's last must equal the history that far back.
    back = ends.gather(1, word) - 1 - place
    drafts, length = expanded_local_pos[:, None], total_len[row][:, None]
    at = length + drafts - back
    stored = all_token_ids[row[:, None], at.clamp(0, all_token_ids.shape[1] - 1)]
    drafted = input_ids[(count_to(len(row), row)[:, None] + 1 - back).clamp(0, len(row) - 1)]
    history = torch.where(at >= length, drafted, stored)
    differs = (back > 0) & ((at < prompt_len[row][:, None]) | (history != letters))
    matched = real & (spread(word, differs.int(), words) == 0)
    last = letters.gather(1, (ends - 1) * real)
    logits.masked_fill_(spread(last, matched.int(), logits.shape[1]) > 0, -math.inf)


@twin(
    "structured_outputs._apply_grammar_bitmask_kernel",
    {
        "logits_indices": torch.tensor([0, 1, 2, 6, 7, 8], dtype=torch.int32),
        "bitmask": "prompt_bin_mask",
        "MASK_STRIDE": 3,
        **_WIDE,
    },
    grid=(6, 2),
)
def apply_grammar_bitmask(
    logits: Tensor, logits_indices: Tensor, cu_num_logits: Tensor, bitmask: Tensor, MASK_STRIDE: int
) -> None:
    request = (logits_indices // MASK_STRIDE).long()
    target = cu_num_logits[request] + logits_indices % MASK_STRIDE
    active = target < cu_num_logits[request + 1]
    allowed = bitmask.new_full((len(logits), bitmask.shape[1]), -1)
    store(allowed, (target[:, None], count_to(bitmask.shape[1], target)), bitmask, active[:, None])
    logits.masked_fill_(~unpack_bits(allowed, logits.shape[1]), -math.inf)
