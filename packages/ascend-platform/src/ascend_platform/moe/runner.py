"""vLLM's MoE layer on our router, experts and exchange. Importing this file registers it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch_npu import npu
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ascend_platform.moe.exchange import Exchange
from ascend_platform.moe.routing import Router
from ascend_platform.settings import Settings

_BY_SCORE = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


@cache
def _side_stream(device: int) -> npu.Stream:
    return npu.Stream(device)


@MoERunner.register_oot
class AscendMoE(MoERunner):
    """vLLM sees no shared experts and no scale: they are folded into the routed experts' sum."""

    router: Any

    def __init__(
        self, *, shared_experts: Any = None, routed_scaling_factor: float = 1.0, **others: Any
    ) -> None:
        super().__init__(**others)
        moe, layer = self.moe_config, self.routed_experts
        self._refuse_unsupported()
        self.shared, self.shared_scale, self.scale = shared_experts, 1.0, routed_scaling_factor
        guarded = self.routed_scale_mode is RoutedScaleMode.OUTPUT_FP16_GUARD
        if guarded and moe.in_dtype == torch.float16:
            # Such a model keeps its activations divided by the scale, lest they overflow.
            self.shared_scale, self.scale = 1 / self.scale, 1.0
        if type(self.router).__name__ in _BY_SCORE:
            grouped = layer.use_grouped_topk
            self.router = Router(
                moe.num_experts,
                moe.experts_per_token,
                sigmoid=layer.scoring_func == "sigmoid",
                renormalise=layer.renormalize,
                scale=self.scale * layer.routed_scaling_factor,
                groups=layer.num_expert_group if grouped else 1,
                best_groups=layer.topk_group if grouped else 1,
                bias=layer.e_score_correction_bias,
            )
            self.scale = 1.0
        self.exchange = Exchange(moe) if moe.dp_size > 1 else None
        overlap = Settings.of(get_current_vllm_config()).multistream_overlap_shared_expert
        self.stream = _side_stream(npu.current_device()) if overlap else None

    def _refuse_unsupported(self) -> None:
        moe, layer, router = self.moe_config, self.routed_experts, type(self.router).__name__
        unsupported = {
            router: router not in (*_BY_SCORE, "CustomRoutingRouter"),
            f"{layer.scoring_func} scores": layer.scoring_func not in ("softmax", "sigmoid"),
            "hashed routing": moe.has_hash_routing,
            "a latent projection": self.routed_input_transform or self.routed_output_transform,
            "a merged shared gate": self._fse_fuse_gate,
            "substituted experts": moe.require_partial_expert_execution,
        }
        if used := [name for name, is_used in unsupported.items() if is_used]:
            raise ValueError(f"Ascend cannot run this model: its experts use {', '.join(used)}.")

    def _forward_impl(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None = None,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        x, layer = hidden_states, self.routed_experts
        shared = self._start_shared(x if shared_experts_input is None else shared_experts_input)
        logits = router_logits if self.gate is None else self.gate(x)[0]
        weights, ids = self.router.select_experts(x, logits, torch.int32, input_ids=input_ids)
        if self.scale != 1:
            weights = weights * self.scale
        if self.exchange is None:
            return layer.quant_method.run(layer, x, weights, ids, shared)
        batches = get_forward_context().dp_metadata.num_tokens_across_dp_cpu.tolist()
        most = -(-max(batches) // self.moe_config.sp_size)
        return self.exchange.run(layer, x, weights, ids, shared, most)

    def shared_output(self, x: Tensor) -> Tensor | None:
        if self.shared is None:
            return None
        return self.shared(x) if self.shared_scale == 1 else self.shared(x) * self.shared_scale

    def _start_shared(self, x: Tensor) -> Callable[[], Tensor | None]:
        """Call the result where the shared experts' output is needed."""
        if self.shared is None or (side := self.stream) is None:
            return partial(self.shared_output, x)
        main = npu.current_stream()
        side.wait_stream(main)
        with npu.stream(side):
            y = self.shared_output(x)

        def join() -> Tensor | None:
            main.wait_stream(side)
            return y

        return join
