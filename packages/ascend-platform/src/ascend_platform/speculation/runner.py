"""The model runner for speculation. It knows exact lengths, where vLLM's has only upper bounds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from ascend_platform.host_buffers import Downloads
from ascend_platform.runner import AscendRunner
from ascend_platform.speculation import has_draft_model
from ascend_platform.speculation.drafter import ModelDrafter
from ascend_platform.speculation.lookup import LookupDrafter
from ascend_platform.speculation.steady import SteadySpeculation, drafted_batch


def new_drafter(config: VllmConfig, device: torch.device, states: RequestState) -> Any:
    """Takes the place of vLLM's `init_speculator`."""
    return (ModelDrafter if has_draft_model(config) else LookupDrafter)(config, device, states)


class SpeculativeRunner(AscendRunner):
    steady_class = SteadySpeculation
    # Waits for the latest step's verdict, and gives the computed tokens of each state row.
    progress: Callable[[], np.ndarray]

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        # One is being read while the next is on its way.
        self._computed = Downloads(self.req_states.num_computed_tokens.gpu, 2, self.main_stream)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """Where vLLM had to lay caches out block by block, each is read as two planes instead."""
        super().initialize_kv_cache(*args, **kwargs)
        for layer in self.compilation_config.static_forward_context.values():
            cache = getattr(layer, "kv_cache", None)
            if isinstance(cache, Tensor) and cache.dim() == 4 and cache.is_contiguous():
                blocks, planes, *rest = cache.shape
                layer.kv_cache = cache.view(planes, blocks, *rest).transpose(0, 1)

    def download_progress(self) -> None:
        computed, arrived = self._computed.start()

        def progress() -> np.ndarray:
            arrived.synchronize()
            return computed

        self.progress = progress

    def record_sampled(self, *args: Any) -> None:
        """The part of `postprocess_sampled` that a graph can hold."""
        super().postprocess_sampled(*args)

    def postprocess_sampled(self, *args: Any) -> None:
        self.record_sampled(*args)
        self.download_progress()

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        batch = super().prepare_inputs(*args, **kwargs)
        # A request that reads its prompt has no drafts in flight, and may be newer than a download.
        if len(decoding := np.flatnonzero(~batch.is_prefilling_np)):
            computed = self.progress()[batch.idx_mapping_np[decoding]]
            lengths = batch.seq_lens_cpu_upper_bound.numpy()
            lengths[decoding] = computed + batch.num_scheduled_tokens[decoding]
        return batch

    def _get_num_drafted_and_verified(self, input_batch: InputBatch) -> tuple[None, None]:
        """Every scheduled draft is verified, so the scheduler needs no counts from the device."""
        return None, None

    def _dummy_run(self, num_tokens: int, *args: Any, **options: Any) -> Any:
        """Start-up ends with one token for each request, which would be reported as graphless."""
        width = self.decode_query_len
        if num_tokens <= self.max_num_reqs and not options.keys() & {
            "uniform_decode",
            "is_profile",
        }:
            num_tokens = min(num_tokens, self.max_num_tokens // width) * width
            options["uniform_decode"] = True
        return super()._dummy_run(num_tokens, *args, **options)

    @torch.inference_mode()
    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        """vLLM would leave the logits of the drafts out of its memory profile."""
        super()._dummy_sampler_run(hidden_states)
        size = min(self.max_num_reqs, self.max_num_tokens // self.decode_query_len)
        batch = drafted_batch(self, size)
        self.sample(hidden_states[:1].expand(batch.num_tokens, -1), batch, None)
