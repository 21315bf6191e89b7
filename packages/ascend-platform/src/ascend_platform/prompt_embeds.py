"""Prompts given as embeddings. vLLM's own class hands a kernel tables of host addresses."""

from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch


class PromptEmbeds:
    """They stay on the host, and each step uploads the rows that it reads."""

    def __init__(self, *unused: Any, **options: Any) -> None:
        self.requests: dict[str, NewRequestData] = {}

    def add_request(self, req_index: int, request: NewRequestData) -> None:
        self.remove_request(request.req_id)
        if request.prompt_embeds is not None:
            self.requests[request.req_id] = request

    def remove_request(self, req_id: str) -> None:
        self.requests.pop(req_id, None)

    def apply_staged_writes(self) -> None:
        """Nothing is staged."""

    def apply(self, batch: InputBatch, unused: torch.Tensor, inputs: torch.Tensor) -> None:
        for place, req_id in enumerate(batch.req_ids if self.requests else ()):
            if (request := self.requests.get(req_id)) is None:
                continue
            first = batch.num_computed_tokens_np[place] - request.prompt_embeds_offset
            rows = slice(first, first + batch.num_scheduled_tokens[place])
            if not len(given := request.prompt_embeds[rows]):
                continue
            target = inputs[batch.query_start_loc_np[place] :][: len(given)]
            given = async_tensor_h2d(given.to(inputs.dtype), device=inputs.device)
            if (is_token := request.prompt_is_token_ids) is not None:
                keep = async_tensor_h2d(is_token[rows], dtype=torch.bool, device=inputs.device)
                given = torch.where(keep[:, None], target, given)
            target.copy_(given)
