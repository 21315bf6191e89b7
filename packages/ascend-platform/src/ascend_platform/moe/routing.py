"""Chooses each token's experts and their weights."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

from ascend_core import current_chip


class Router(BaseRouter):
    """Softmax or sigmoid scores, and optionally a choice among the best groups of experts."""

    def __init__(
        self,
        experts: int,
        top_k: int,
        *,
        sigmoid: bool,
        renormalise: bool,
        scale: float = 1.0,
        groups: int = 1,
        best_groups: int = 1,
        bias: Tensor | None = None,  # it sways the choice and not the weights
    ) -> None:
        super().__init__(top_k, experts)
        self.sigmoid, self.renormalise, self.scale = sigmoid, renormalise, float(scale)
        self.groups, self.best_groups = (groups, best_groups) if best_groups < groups else (1, 1)
        self.e_score_correction_bias = bias  # vLLM's reload knows to leave this name alone
        chip, size = current_chip(), experts // self.groups
        self.plain = (
            chip.has("npu_moe_gating_top_k_softmax")
            and not (sigmoid or self.groups > 1 or bias is not None)
            and self.scale == 1
        )
        self.grouped = (
            chip.has("npu_moe_gating_top_k")
            and size > 2
            and -(-size // 32) * 32 * self.groups <= 2048
            and (renormalise or not sigmoid)  # It always renormalises sigmoids.
        )

    @property
    def routing_method_type(self) -> RoutingMethodType:
        return RoutingMethodType.Unspecified

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self.choose(router_logits)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Weights and int32 experts, each [tokens, top_k]."""
        bias, renormalise, scale = self.e_score_correction_bias, self.renormalise, self.scale
        if bias is not None:
            logits = logits.to(bias.dtype)  # float32: 16 bits would round the bias away
        if self.plain:
            weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, k=self.top_k)
        elif self.grouped:
            finishes = self.sigmoid or not renormalise
            weights, ids, _ = torch_npu.npu_moe_gating_top_k(
                logits,
                self.top_k,
                bias=bias,
                k_group=self.best_groups,
                group_count=self.groups,
                group_select_mode=int(bias is not None),  # the best two of a group, or the best
                norm_type=int(self.sigmoid),
                routed_scaling_factor=scale if finishes else 1.0,
            )
            if finishes:
                return weights, ids
        else:
            weights, ids = self._choose_unfused(logits.float())
        if renormalise:
            weights = weights / weights.sum(1, keepdim=True)
        return weights if scale == 1 else weights * scale, ids

    def _choose_unfused(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        bias = self.e_score_correction_bias
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(1)
        ranks = scores if bias is None else scores + bias
        if self.groups > 1:
            members = ranks.unflatten(1, (self.groups, -1))
            merit = members.amax(2) if bias is None else members.topk(2).values.sum(2)
            best = merit.topk(self.best_groups).indices
            penalty = torch.full_like(merit, -torch.inf).scatter(1, best, 0.0)
            ranks = (members + penalty[..., None]).flatten(1)
        ids = ranks.topk(self.top_k).indices
        return scores.gather(1, ids), ids.int()
