"""vLLM's model runner, on an NPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch_npu import npu
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

import ascend_platform.mla.layer  # Importing these two registers their layers.
import ascend_platform.moe.runner  # noqa: F401
from ascend_platform import lora, patches
from ascend_platform.engine_config import compiler
from ascend_platform.steady import SteadyDecode, can_run_steadily
from ascend_platform.weight_format import tile_weights

# Users' logs show 0.45 GiB for 1,900 pieces, their shared pool included.
_BYTES_PER_GRAPH = 256 << 10
# The attention mask and block tables are made with the KV cache, in segments of 20 MiB.
_BYTES_BESIDE_CACHE = 40 << 20


class AscendRunner(GPUModelRunner):
    steady_class = SteadyDecode

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        self._until_shutdown = ExitStack()
        self._until_shutdown.enter_context(patches.running_without_triton())
        with patches.building_runner():
            super().__init__(vllm_config, device)
        # Outputs are small, and on a second stream the memory of those that nobody waits for
        # (warm-up, other ranks) would be reused while it is being read.
        self.output_copy_stream = self.main_stream
        self.steady: SteadyDecode | None = None

    @cached_property
    def main_stream(self) -> npu.Stream:
        return npu.current_stream(self.device)

    def load_model(self, *args: Any, weights_allocation_context: Any = None, **kwargs: Any) -> None:
        @contextmanager
        def weights() -> Iterator[None]:
            # Sleep mode frees only what is allocated in this context.
            with weights_allocation_context or nullcontext():
                yield
                tile_weights(self.model, self.vllm_config)
                lora.prepare(self.model)

        with patches.building_runner():
            super().load_model(*args, weights_allocation_context=weights(), **kwargs)
        if (adapter := compiler()) is not None:
            adapter.prepare(self.get_model())

    def load_lora_model(self, model: Any, *args: Any) -> Any:
        lora.name_fused_projections(model)
        return super().load_lora_model(model, *args)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        with patches.building_runner():
            super().initialize_kv_cache(*args, **kwargs)

    def profile_cudagraph_memory(self) -> int:
        return super().profile_cudagraph_memory() + _BYTES_BESIDE_CACHE

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        self.steady = None
        left_out = self._sample_pieces() if profile_only else 0
        with patches.capturing_graphs():
            used = super().capture_model(profile_only=profile_only) + left_out * _BYTES_PER_GRAPH
        if not (self.cudagraph_manager.graphs and can_run_steadily(self)):
            return used
        free_before = npu.mem_get_info()[0]
        steady = self.steady_class(self)
        steady.capture()
        npu.empty_cache()
        if not profile_only:
            self.steady = steady
        return used + free_before - npu.mem_get_info()[0]

    def _sample_pieces(self) -> int:
        """Keep only the largest piecewise size, whose memory the others reuse. Counts the rest."""
        sizes = self.cudagraph_manager._capture_descs.get(CUDAGraphMode.PIECEWISE, [])
        left_out = len(sizes[1:]) * (len(self.get_kv_cache_layer_configs()) + 1)
        del sizes[1:]
        return left_out

    def gather_batch_req_state(self, *args: Any, **kwargs: Any) -> tuple[Any, int | None]:
        state, uniform_tokens = super().gather_batch_req_state(*args, **kwargs)
        if self.supports_mm_inputs and state is not None and state.has_prefill:
            # vLLM would replay a decode graph for one token of a prompt, but that may be part of
            # an image, whose features the Python around the decoder must hand over and clear.
            return state._replace(decode_graph_eligible=False), None
        return state, uniform_tokens

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if self.steady is not None and self.steady.start(scheduler_output):
            return None
        return super().execute_model(scheduler_output, *args, **kwargs)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        if self.steady is not None and self.steady.started:
            return self.steady.finish()
        return super().sample_tokens(grammar_output)

    def shutdown(self) -> None:
        self.steady = None
        super().shutdown()
        self._until_shutdown.close()
