"""Decides which drafts stand.

The target samples a token after every draft, just as it would without drafts, and a draft stands
if it is that token. Drafts are the drafter's first choice, so this accepts as often as rejection
sampling does. The noise depends only on seed and position, so even random text stays the same.
"""

from typing import Any

from torch import Tensor
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from ascend_platform.runner_kernels.drafts import accept_drafts


class Verifier:
    """Takes the place of vLLM's RejectionSampler."""

    enable_adaptive_verification = False

    def __init__(self, sampler: Any, config: SpeculativeConfig, *_: Any, **__: Any) -> None:
        self.sampler, self.width = sampler, config.num_speculative_tokens + 1

    def __call__(self, logits: Tensor, batch: InputBatch, draft_logits: None = None) -> Any:
        output: SamplerOutput = self.sampler(logits, batch)
        sampled = output.sampled_token_ids.view(-1)
        output.sampled_token_ids = sampled.new_empty(batch.num_reqs, self.width)
        accept_drafts[(batch.num_reqs,)](
            output.sampled_token_ids,
            output.num_sampled,
            output.num_rejected,
            sampled,
            batch.cu_num_logits,
            batch.input_ids,
            batch.query_start_loc,
            WIDTH=self.width,
        )
        return output
