"""MindIE-SD's `attention_forward`, so that its users change one import."""

import os
from typing import Any

import torch
from torch import Tensor

from ascend_attn_select.devices import capture_test
from ascend_attn_select.dispatch import Mask
from ascend_attn_select.entry import attend
from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.plans import REFERENCE
from ascend_attn_select.selector import MODES, selector


def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Mask = None,
    scale: float | None = None,
    fused: bool = True,
    head_first: bool = False,
    *,
    fused_preprocess: bool = False,
    opt_mode: str | None = None,
    op_type: str | None = None,
    layout: str | None = None,
    use_env_override: bool = True,
    **kwargs: Any,
) -> Tensor:
    """Attention on BSND tensors, or BNSD with `head_first`. In the mask, True or 1 attends.

    fused             False runs the reference
    opt_mode          "runtime" times new shapes, "static" reads the table, "manual" obeys op_type
    op_type, layout   the kernel and its layout; MINDIE_SD_FA_TYPE overrides op_type
    fused_preprocess  accepted; laser attention's inputs are always prepared by torch
    """
    if fused is not True:
        if fused is not False:
            raise ParametersInvalid(f"fused must be a bool, not {fused!r}")
        policy = REFERENCE
    elif opt_mode == "manual":
        name = (use_env_override and os.environ.get("MINDIE_SD_FA_TYPE")) or op_type or ""
        policy = name if name == REFERENCE else f"{name}/{layout or 'BNSD'}"
    elif opt_mode is None or opt_mode in MODES:
        policy = opt_mode or ""
        if op_type or layout:
            _warn("attention_forward reads op_type and layout only with opt_mode='manual'.")
    else:
        raise ParametersInvalid(f"opt_mode is {opt_mode!r}; use runtime, static or manual")
    if kwargs:
        _warn(f"attention_forward ignores the unknown arguments {', '.join(kwargs)}.")
    if (
        attn_mask is not None
        and isinstance(attn_mask, Tensor)
        and attn_mask.dtype is not torch.bool
    ):
        attn_mask = _as_torch_means_it(attn_mask, query.dtype)
    return attend(query, key, value, attn_mask, scale, "BNSD" if head_first else "BSND", policy)


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        selector().warn_once(message)


def _as_torch_means_it(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """MindIE-SD casts every mask to bool, which turns an additive one inside out."""
    if not mask.is_floating_point():
        return mask != 0
    if not (torch.compiler.is_compiling() or capture_test(mask.device.type)()):
        negative, positive, other = torch.stack(
            [(mask < 0).any(), (mask > 0).any(), ((mask != 0) & (mask != 1)).any()]
        ).tolist()
        if negative or not positive:
            return mask if mask.dtype == dtype else mask.float()
        if not other:
            return mask != 0
    raise ParametersInvalid(
        "Cannot tell whether this floating mask marks keys or is added to the scores. Pass "
        "mask.bool(), or give an additive mask to ascend_attn_select.scaled_dot_product_attention"
    )
