"""Switches transformers and diffusers models over. Neither is imported until asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.functional import scaled_dot_product_attention
from ascend_attn_select.kernels.pytorch import torch_attention
from ascend_attn_select.structure import CAUSAL

# With "sdpa" in the name, transformers refuses the models that need more than torch's function.
_IMPLEMENTATION = "ascend_sdpa"


def register_with_transformers() -> str:
    """Returns the name to pass as `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_IMPLEMENTATION, _transformers_attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    return _IMPLEMENTATION


def _transformers_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None:
        raise ParametersInvalid("Soft caps and attention sinks need attn_implementation='eager'")
    mask, causal = attention_mask, False
    # transformers leaves the mask out where the causal flag can stand for it.
    if mask is None and query.shape[2] > 1:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if position_bias is not None:
        if causal:
            mask, causal = CAUSAL.to_mask(query.shape[2], key.shape[2], query.device), False
        if mask is None:
            mask = position_bias
        elif mask.dtype == torch.bool:
            mask = torch.where(mask, position_bias, -torch.inf)
        else:
            mask = mask + position_bias
    grouped = query.shape[1] != key.shape[1]
    out = scaled_dot_product_attention(query, key, value, mask, dropout, causal, scaling, grouped)
    return out.transpose(1, 2).contiguous(), None


def use_in_diffusers(model: nn.Module, enabled: bool = True) -> None:
    """Switch one model's attention layers over, or back. Their processors stay as they are.

    It takes the place of torch's function, so leave the model on its default, native backend.
    """
    if not isinstance(model, nn.Module):
        raise ParametersInvalid("Pass the model, such as pipeline.transformer or pipeline.unet")
    layers = [each for each in model.modules() if hasattr(each, "set_processor")]
    if not layers:
        raise ParametersInvalid(f"{type(model).__name__} has no diffusers attention layer")
    for layer in layers:
        # A flag, because offloading hooks may since have wrapped `forward` in their turn.
        if not hasattr(layer, "_selects_attention"):
            layer.forward = _SwitchedForward(layer, layer.forward)
        vars(layer)["_selects_attention"] = enabled


class _SwitchedForward:
    def __init__(self, layer: nn.Module, forward: Callable[..., Any]) -> None:
        self._layer = layer
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._layer._selects_attention:
            return self.__wrapped__(*args, **kwargs)
        with _Redirect():
            return self.__wrapped__(*args, **kwargs)


class _Redirect(TorchFunctionMode):
    """diffusers has no registry open to others, and many of its processors call torch directly."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        target = scaled_dot_product_attention if func is torch_attention else func
        return target(*args, **(kwargs or {}))
