"""The platform's graph manager, with Graph Engine's graphs for decode."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture

from ascend_platform.graph_manager import GraphManager
from ascend_torchair_models.graphs import GraphMaker

_ARGUMENTS = ("input_ids", "positions")


class EngineGraphManager(GraphManager):
    def __init__(self, replaced: GraphManager, maker: GraphMaker) -> None:
        config, mode = replaced.vllm_config, replaced.cudagraph_mode
        if not (mode.separate_routine() and mode.decode_mode() == CUDAGraphMode.FULL):
            raise ValueError(
                f"torchair_graph_config needs whole decode graphs, but the mode is {mode.name}: "
                "see the warnings above. Remove torchair_graph_config, or their cause."
            )
        super().__init__(config, replaced.device, mode, replaced.decode_max_reqs)
        self.maker = maker

    def capture(self, *inputs: Any, **options: Any) -> None:
        model, model_state, buffers, _, *attention_inputs = inputs[:7]
        decode = self._capture_descs.pop(CUDAGraphMode.FULL)
        super().capture(*inputs, **options)  # the pieces for prefill
        self._capture_descs[CUDAGraphMode.FULL] = decode
        # Their warm-up ran on another stream, and a graph stays on that of its first run.
        torch.accelerator.synchronize()

        model_config = self.vllm_config.model_config
        shape = decode[0].num_tokens, model_config.get_hidden_size()
        self.hidden_states = torch.zeros(shape, dtype=model_config.dtype, device=self.device)
        for desc in decode:
            tokens = desc.num_tokens
            # All padding, so that the first run writes nothing to the cache.
            attention = prepare_inputs_to_capture(
                *(desc.num_reqs, tokens, model_state, buffers, *attention_inputs),
                full_cudagraph=False,
                max_query_len=desc.uniform_token_count,
            )
            arguments = {name: getattr(buffers, name)[:tokens] for name in _ARGUMENTS}
            if model_config.enable_prompt_embeds:  # A prompt's last row may be a step by itself.
                embeds = model_state.dummy_inputs_embeds(tokens)
                arguments |= {"input_ids": None, "inputs_embeds": embeds}
            outputs = [self.hidden_states[:tokens]]
            self.graphs[desc] = self.maker.make(
                model, model_config.architecture, arguments, attention, outputs
            )
