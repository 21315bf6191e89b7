"""MLA's rotary embedding. Rotated vectors have the first of each pair in their first half."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context


def add_angle_table(rotary: Any) -> None:
    """Cosines and sines as [2, positions, size], once for all the layers that share `rotary`."""
    if not hasattr(rotary, "angles"):
        halves = torch.stack(rotary.cos_sin_cache.chunk(2, 1))
        rotary.register_buffer("angles", halves.repeat(1, 1, 2), persistent=False)


def angles_of_step(rotary: Any, positions: Tensor, layer_name: str) -> Tensor:
    """[2, tokens, size]. The first layer of a forward pass looks them up for the rest."""
    shared = get_forward_context().additional_kwargs
    key = f"angles {id(rotary)}"
    if key not in shared or shared[key][0] == layer_name:
        shared[key] = layer_name, rotary.angles.index_select(1, positions)
    return shared[key][1]


def rotate(x: Tensor, angles: Tensor, in_pairs: bool) -> Tensor:
    """[tokens, heads, size], where the operators' limits are not met."""
    first, second = x.unflatten(2, (-1, 2)).unbind(3) if in_pairs else x.chunk(2, 2)
    cos, sin = angles[:, :, None]
    return torch.cat((first, second), 2) * cos + torch.cat((-second, first), 2) * sin
