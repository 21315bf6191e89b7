"""One small step, as named values from which the runner kernels' sample launches are drawn.

Four requests sit in state rows 5, 0, 3 and 2: a decode with two drafts, a plain decode, the last
chunk of a prompt, and a middle chunk.
"""

from typing import Any

import torch

REQUESTS = 4
LOGITS = 6  # rows of logits: three for the drafted request, one for each other
VOCAB = 9000  # more than one block of 8192, and not a multiple of 32
_ROWS = 6
_LENGTH = 1200


def scene() -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)

    def ints(*values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype)

    def longs(*values: int) -> torch.Tensor:
        return ints(*values, dtype=torch.int64)

    def drawn(high: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.randint(high, shape, generator=generator, dtype=dtype)

    def distinct(columns: int) -> torch.Tensor:
        return torch.rand(_ROWS, VOCAB, generator=generator).argsort()[:, :columns].int().clone()

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    history = drawn(VOCAB, _ROWS, _LENGTH)
    tokens = drawn(VOCAB, LOGITS)
    # Per row: the last token then 7 (which matches), 8 alone, and 1 2 9 (which does not).
    words = ints(0, 7, 8, 1, 2, 9).repeat(_ROWS, 1)
    words[0, 0], words[5, 0] = history[0, 130], tokens[1]
    return {
        # The batch.
        "idx_mapping": longs(5, 0, 3, 2),
        "masked_idx_mapping": longs(5, -1, 3, 2),
        "query_start_loc": ints(0, 3, 4, 1104, 1110),
        "seq_lens": ints(23, 131, 1150, 16, 9, 9),
        "cu_num_logits": ints(0, 3, 4, 5, 6),
        "expanded_idx_mapping": longs(5, 5, 5, 0, 3, 2),
        "expanded_local_pos": ints(0, 1, 2, 0, 0, 0),
        "pos": longs(20, 21, 22, 130, 1149, 15),
        "token_ids": tokens,
        "input_ids": drawn(VOCAB, _LENGTH),
        "positions": drawn(256, _LENGTH, dtype=torch.int64),
        "logits_indices": drawn(9, LOGITS, dtype=torch.int64),
        "num_sampled": ints(2, 1, 1, 0),
        "num_rejected": ints(1, 0, 0, 0),
        "sampled_tokens": drawn(VOCAB, REQUESTS, 3, dtype=torch.int64),
        "logits": normal(LOGITS, VOCAB) * 3,
        "block_scores": normal(LOGITS, -(-VOCAB // 1024)),
        "block_winners": drawn(VOCAB, LOGITS, -(-VOCAB // 1024), dtype=torch.int64),
        "draft_logits": normal(_ROWS, 3, VOCAB),
        "top_ids": drawn(VOCAB, LOGITS, 5, dtype=torch.int64),
        "top_scores": normal(LOGITS, 5),
        "top_valid": torch.zeros(LOGITS, 5, dtype=torch.bool),
        "vocab_size": VOCAB,
        "max_num_reqs": _ROWS,
        # Request state, by row.
        "all_token_ids": history,
        "num_computed_tokens": ints(130, 0, 10, 50, 0, 20),
        "prompt_len": ints(100, 1, 40, 1100, 1, 12),
        "prefill_len": ints(100, 1, 40, 1150, 1, 15),
        "total_len": ints(131, 1, 40, 1150, 1, 21),
        "last_sampled_tokens": drawn(VOCAB, _ROWS, 1, dtype=torch.int64),
        "draft_tokens": drawn(VOCAB, _ROWS, 2, dtype=torch.int64),
        "old_draft_tokens": drawn(VOCAB, _ROWS, 2, dtype=torch.int64),
        "new_draft_tokens": drawn(VOCAB, REQUESTS, 2, dtype=torch.int64),
        "next_prefill_tokens": drawn(VOCAB, 2, _ROWS),
        "block_table": drawn(1000, _ROWS, 10),
        # Sampling state, by row.
        "temperature": torch.tensor([0.0, 1.0, 1.0, 0.5, 1.0, 1.7]),
        "seeds": longs(1, 2, -3, 2**40 + 5, 5, -(2**62)),
        "min_p": torch.tensor([0.0, 0.0, 0.5, 0.01, 0.0, 0.1]),
        "repetition_penalty": torch.tensor([1.0, 1.0, 1.0, 0.8, 1.0, 1.5]),
        "frequency_penalty": torch.tensor([0.0, 0.0, 0.3, 0.0, 0.0, -0.5]),
        "presence_penalty": torch.tensor([0.0, 0.0, 0.0, 1.0, 0.0, 0.7]),
        "prompt_bin_mask": drawn(2**32, _ROWS, -(-VOCAB // 32), dtype=torch.int64).int(),
        "output_bin_counts": drawn(3, _ROWS, VOCAB),
        "cleared_bin_mask": torch.zeros(_ROWS, -(-VOCAB // 32), dtype=torch.int32),
        "num_allowed_token_ids": ints(0, 0, 1, 9, 0, 0),
        "allowed_token_ids": (allowed := distinct(16)),
        "num_logit_bias": ints(3, 0, 0, 0, 0, 16),
        "bias_token_ids": distinct(16),
        "bias": normal(_ROWS, 16),
        "min_lens": ints(0, 0, 50, 0, 0, 23),
        "num_stop_token_ids": ints(2, 0, 2, 0, 0, 4),
        "stop_token_ids": allowed[:, :8].clone(),
        "restore_when_all_masked": ints(0, 0, 1, 0, 0, 1),
        "bad_word_token_ids": words,
        "bad_word_offsets": ints(0, 2, 3, 6).repeat(_ROWS, 1),
        "num_bad_words": ints(3, 0, 0, 2, 0, 3),
        "BLOCK_SIZE": 1024,
    }
