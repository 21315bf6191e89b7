"""Drafts without a model: whatever followed the last time that the text ended like this."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState

from ascend_platform.runner_kernels.drafts import look_up_drafts


class LookupDrafter(BaseSpeculator):
    def __init__(self, config: VllmConfig, device: torch.device, states: RequestState) -> None:
        self.config, self.states = config.speculative_config, states

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """It is one launch, which a steady step has in its sampling graph."""

    def capture(self) -> None:
        pass

    def propose(self, input_batch: InputBatch, *_: Any, dummy_run: bool = False, **__: Any) -> Any:
        if dummy_run:
            return None
        self.take(input_batch, input_batch.idx_mapping)
        return self.states.draft_tokens[input_batch.idx_mapping]

    def take(self, batch: InputBatch, rows: Tensor, *_: Any) -> None:
        states = self.states
        look_up_drafts[(len(rows),)](
            states.draft_tokens,
            rows,
            states.all_token_ids.gpu,
            states.all_token_ids.gpu.stride(0),
            states.total_len.gpu,
            DRAFTS=self.config.num_speculative_tokens,
            SHORTEST=self.config.prompt_lookup_min,
            LONGEST=self.config.prompt_lookup_max,
        )

    def draft(self, *_: Any) -> None:
        """`take` has left nothing to do."""
