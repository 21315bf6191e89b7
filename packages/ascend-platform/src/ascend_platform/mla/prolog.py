"""All that comes before absorbed attention in one launch: projections, norms, rotary, KV write."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.utils import refill_derived

from ascend_core import current_chip
from ascend_platform.mla import LATENT, ROPE
from ascend_platform.quantisation.matmuls import DynamicInt8
from ascend_platform.quantisation.packing import from_nz, to_nz

# Whether the first and the second projection are int8 -> the operator's `weight_quant_mode`.
_MODES = {(False, False): 0, (False, True): 1, (True, True): 2}


def takes_int8(projection: Any) -> bool:
    """Whether it can be given rows that are already quantised, each with its scale."""
    return isinstance(getattr(projection.quant_method, "matmul", None), DynamicInt8)


def sizes_fit(layer: Any) -> bool:
    return (
        current_chip().has("npu_mla_prolog_v3")
        and layer.q_lora_rank in (1536, 2048)
        and layer.dtype == torch.bfloat16
        and layer.fused_qkv_a_proj.input_size in (*range(1024, 8193, 1024), 7680)
        and (layer.kv_lora_rank, layer.rope_size, layer.in_pairs) == (LATENT, ROPE, True)
        and layer.mla_attn.key_size in (128, 192)
        and layer.mla_attn.num_heads in (1, 2, 4, 8, 16, 32, 64, 128)
    )


def weights_fit(layer: Any) -> bool:
    projections = layer.fused_qkv_a_proj, layer.q_b_proj
    norms = layer.q_a_layernorm, layer.kv_a_layernorm
    return (
        all(takes_int8(p) or type(p.quant_method) is UnquantizedLinearMethod for p in projections)
        and tuple(map(takes_int8, projections)) in _MODES
        and all(getattr(module, "bias", None) is None for module in (*projections, *norms))
    )


class Prolog:
    down_query: Tensor
    down_kv: Tensor
    up_query: Tensor

    def load(self, layer: Any) -> None:
        """The operator wants [inputs, outputs] in NZ. A reload refills the same tensors."""
        down, up, rank = layer.fused_qkv_a_proj, layer.q_b_proj, layer.q_lora_rank
        self.mode = _MODES[takes_int8(down), takes_int8(up)]
        merged = from_nz(down.weight.data) if takes_int8(down) else from_nz(down.weight.data).T
        refill_derived(self, "down_query", to_nz(merged[:, :rank]))
        refill_derived(self, "down_kv", to_nz(merged[:, rank:]))
        self.scales = {}
        if takes_int8(up):
            self.up_query = up.weight.data  # already as wanted
            self.scales["dequant_scale_w_uq_qr"] = up.scale.data[None]
        else:
            refill_derived(self, "up_query", to_nz(from_nz(up.weight.data).T))
        if takes_int8(down):
            self.scales["dequant_scale_w_dq"] = down.scale.data[None, :rank]
            self.scales["dequant_scale_w_dkv_kr"] = down.scale.data[None, rank:]

    def run(
        self, layer: Any, x: Tensor, x_scale: Tensor | None, angles: Tensor, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The absorbed queries and their rotary parts."""
        query_norm, kv_norm, (cos, sin) = layer.q_a_layernorm, layer.kv_a_layernorm, angles
        return torch_npu.npu_mla_prolog_v3(
            x,
            self.down_query,
            self.up_query,
            layer.mla_attn.key_up,
            self.down_kv,
            query_norm.weight,
            kv_norm.weight,
            sin,
            cos,
            *(plane.unsqueeze(2) for plane in layer.mla_attn.planes()),
            cache_index=slots,
            dequant_scale_x=None if x_scale is None else x_scale[:, None],
            rmsnorm_epsilon_cq=query_norm.variance_epsilon,
            rmsnorm_epsilon_ckv=kv_norm.variance_epsilon,
            weight_quant_mode=self.mode,
            **self.scales,
        )[:2]
