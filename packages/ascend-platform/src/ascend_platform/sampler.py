"""vLLM's sampler, with the NPU's top-k and top-p and no noise for greedy batches."""

from enum import IntEnum
from typing import Any

import numpy as np
import torch_npu
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample import sampler

from ascend_core import current_chip
from ascend_platform.host_buffers import fix_addresses

_FUSED_TOP_K = 1024  # the largest k that npu_top_k_top_p takes


class Work(IntEnum):
    """What sampling a batch takes. Each but the last can be captured in a graph."""

    ARGMAX = 0
    DRAW = 1  # bias, penalties, temperature, min-p and noise
    FUSED_CUT = 2  # and top-k with top-p in one operator
    SORTED_CUT = 3  # and top-k or top-p of any size
    VARYING = 4  # launches or outputs whose shapes depend on the requests


_EDITS = {"temperature": 0.5, "min_p": 0.1, "presence_penalty": 0.5, "logit_bias": {0: 1.0}}
# A request that takes every branch that any batch of that kind can need.
EXAMPLES = {
    Work.ARGMAX: SamplingParams(temperature=0),
    Work.DRAW: SamplingParams(**_EDITS),
    Work.FUSED_CUT: SamplingParams(**_EDITS, top_p=0.5, top_k=2),
    Work.SORTED_CUT: SamplingParams(**_EDITS, top_p=0.5),
}


class Sampler(sampler.Sampler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.varying = np.zeros_like(self.needs_logits_processing)
        self.custom = bool(kwargs.get("custom_logits_processors"))
        # Greedy rows get a k that fits too, which only processed logprobs would show.
        self.can_fuse = current_chip().has("npu_top_k_top_p") and "raw" in self.logprobs_mode
        fix_addresses(
            self.req_states,
            self.sampling_states,
            self.logprob_token_ids_state,
            *self.logits_processors,
        )

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        self.varying[req_idx] = (
            sampling_params.num_logprobs is not None
            or bool(sampling_params.bad_words_token_ids)
            or sampling_params.thinking_token_budget is not None
            or sampling_params.structured_outputs is not None
        )

    def work(self, rows: np.ndarray) -> Work:
        extras = self.compute_nans or self.return_sampling_mask or self.trace_replay_state
        return (
            Work.VARYING if extras or self.custom or self.varying[rows].any() else self._work(rows)
        )

    def _work(self, rows: np.ndarray) -> Work:
        states = self.sampling_states
        random = rows[states.temperature.np[rows] != 0]
        if not len(random):
            return Work.DRAW if self.needs_logits_processing[rows].any() else Work.ARGMAX
        top_k = states.top_k.np[random]
        if (top_k == states.vocab_size).all() and (states.top_p.np[random] == 1).all():
            return Work.DRAW
        limit = min(_FUSED_TOP_K, states.vocab_size - 1)
        return Work.FUSED_CUT if self.can_fuse and top_k.max() <= limit else Work.SORTED_CUT

    def apply_sampling_params(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        *args: Any,
        skip_top_k_top_p: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        rows = expanded_idx_mapping, idx_mapping, idx_mapping_np
        logits = super().apply_sampling_params(
            logits, *rows, *args, **kwargs, skip_top_k_top_p=True
        )
        return (
            logits if skip_top_k_top_p else self._cut(logits, expanded_idx_mapping, idx_mapping_np)
        )

    def sample(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        pos: Tensor,
        *args: Any,
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        rows = expanded_idx_mapping, idx_mapping, idx_mapping_np
        logits = self.apply_sampling_params(logits, *rows, pos, *args)
        if not self.sampling_states.temperature.np[idx_mapping_np].any():
            return logits.argmax(-1), logits
        return self._sample_random(
            logits, expanded_idx_mapping, idx_mapping_np, pos, None, None, use_fused_sampler=False
        )

    def _cut(self, logits: Tensor, rows: Tensor, host_rows: np.ndarray) -> Tensor:
        work, states = self._work(host_rows), self.sampling_states
        if work < Work.FUSED_CUT:
            return logits
        top_k, top_p = states.top_k.gpu[rows], states.top_p.gpu[rows]
        if work == Work.SORTED_CUT:
            return apply_top_k_top_p_pytorch(logits, top_k, top_p)
        limit = min(_FUSED_TOP_K, logits.shape[1])
        return torch_npu.npu_top_k_top_p(logits, top_p, top_k.clamp(max=limit))
