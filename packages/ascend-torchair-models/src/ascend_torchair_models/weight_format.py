"""Casts experts' weights to a storage format. The 300I Duo multiplies only by FRACTAL_NZ."""

import torch
import torch_npu
from vllm.model_executor.layers.fused_moe import RoutedExperts


def cast_experts(model: torch.nn.Module, acl_format: int) -> int:
    """Returns how many weights were not yet in that format."""
    layers = (layer for layer in model.modules() if isinstance(layer, RoutedExperts))
    weights = [weight for layer in layers for weight in (layer.w13_weight, layer.w2_weight)]
    others = [weight for weight in weights if torch_npu.get_npu_format(weight) != acl_format]
    for weight in others:
        torch_npu.npu.config.allow_internal_format = True  # or the cast only warns
        weight.data = torch_npu.npu_format_cast(weight.data, acl_format)
    return len(others)
