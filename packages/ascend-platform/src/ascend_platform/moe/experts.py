"""Runs this rank's experts: sort the tokens by expert, two grouped products, and unsort."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch_npu
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod

from ascend_core import current_chip
from ascend_platform.quantisation.packing import to_nz
from ascend_platform.settings import Settings

_MOST_EXPERTS = 1024  # in one grouped product


class Sorted(NamedTuple):
    """Rows in the order of their experts. Those past the last expert's hold garbage."""

    x: Tensor
    scale: Tensor | None  # of each int8 row
    groups: Tensor  # int64, for each of this rank's experts
    groups_type: int  # 1 if `groups` counts the rows, 0 if it has their ends

    def times(self, weight: Tensor, **quantisation: Any) -> Tensor:
        """`weight` is [experts, inputs, outputs]."""
        return torch_npu.npu_grouped_matmul(
            [self.x],
            [weight],
            group_list=self.groups,
            group_list_type=self.groups_type,
            split_item=2,
            group_type=0,
            **quantisation,
        )[0]


class Experts(FusedMoEMethodBase):
    """A subclass holds the weights and multiplies by them."""

    takes_int8 = False

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        chip, local = current_chip(), moe.num_local_experts
        self.first = moe.ep_rank * (moe.num_experts // moe.ep_size) + min(
            moe.ep_rank, moe.num_experts % moe.ep_size
        )
        can_count = chip.has("npu_moe_init_routing_v2 with counts and ranges")
        self.groups_type = int(can_count and local > 1)
        self.can_finalise = chip.has("npu_moe_finalize_routing")
        if moe.ep_size > 1 and not can_count:
            raise ValueError(
                f"This chip ({chip.name}) cannot run --enable-expert-parallel. Without the flag, "
                "ranks divide each expert."
            )
        if not moe.ep_size <= moe.num_experts <= _MOST_EXPERTS * moe.ep_size:
            raise ValueError(
                f"{moe.num_experts} experts cannot be spread over {moe.ep_size} expert-parallel "
                f"ranks: each takes 1 to {_MOST_EXPERTS}. Change the parallel sizes."
            )

    def maybe_roundup_sizes(self, hidden: int, inner: int, *args: Any) -> tuple[int, int]:
        return hidden, inner

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def mlp(self, layer: Any, rows: Sorted) -> Tensor:
        raise NotImplementedError

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kw: Any
    ) -> Tensor:
        """For the runners that some models bring."""
        return self.run(layer, x, topk_weights, topk_ids.int())

    def run(
        self,
        layer: Any,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        shared: Callable[[], Tensor | None] = lambda: None,
    ) -> Tensor:
        """The weighted sum over the experts on this rank, plus what `shared` gives."""
        moe, (tokens, top_k) = self.moe, ids.shape
        rows, places, groups, scale = torch_npu.npu_moe_init_routing_v2(
            x,
            ids,
            expert_num=moe.num_experts,
            expert_tokens_num_type=self.groups_type,
            expert_tokens_num_flag=True,
            quant_mode=1 if self.takes_int8 else -1,
            active_expert_range=[self.first, self.first + moe.num_local_experts],
        )
        y = self.mlp(layer, Sorted(rows, scale, groups.long(), self.groups_type))
        weights, added = weights.to(y.dtype), shared()
        if not self.can_finalise:
            y = (y.index_select(0, places).view(tokens, top_k, -1) * weights[..., None]).sum(1)
            return y if added is None else y + added
        # Mode 3 skips the places of -1, which are other ranks' experts, and wants three axes.
        y, mode = (y.view(top_k, tokens, -1), 3) if moe.ep_size > 1 else (y, 2)
        return torch_npu.npu_moe_finalize_routing(y, added, None, None, weights, places, None, mode)


@UnquantizedFusedMoEMethod.register_oot
class FloatExperts(Experts, UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        self.nz = Settings.of(get_current_vllm_config()).tiles_float_weights

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        refuse_unsupported(layer)
        super().create_weights(layer, **sizes)

    def process_weights_after_loading(self, layer: Any) -> None:
        """The checkpoint's layout stays, so there is nothing that a reload could do twice."""
        if self.nz:
            for weight in (layer.w13_weight, layer.w2_weight):
                weight.data = to_nz(weight.data)

    def mlp(self, layer: Any, rows: Sorted) -> Tensor:
        x = torch_npu.npu_swiglu(rows.times(layer.w13_weight.mT))
        return rows._replace(x=x).times(layer.w2_weight.mT)


def refuse_unsupported(layer: Any) -> None:
    moe = layer.moe_config
    unsupported = {
        f"the activation {moe.activation.value}": moe.activation.value != "silu",
        "a clamped or shifted SwiGLU": moe.swiglu_limit or moe.swiglu_alpha or moe.swiglu_beta,
        "biases": moe.has_bias,
        "routing weights on their input": layer.apply_router_weight_on_input,
    }
    if used := [name for name, is_used in unsupported.items() if is_used]:
        raise ValueError(f"Ascend cannot run this model: its experts use {', '.join(used)}.")
    if moe.is_lora_enabled:
        raise ValueError(
            "Ascend cannot apply LoRA to experts; list other layers in --lora-target-modules."
        )
    if moe.ep_size > 1 and layer.expert_placement_strategy != "linear":
        raise ValueError("Ascend places experts in order; leave --expert-placement-strategy out.")
