"""The path of every call: from tensors to their plan in one dictionary lookup."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ascend_attn_select.devices import DEVICE_TYPES
from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.layouts import batch_heads_length_size, memory_order
from ascend_attn_select.plans import REFERENCE, Plan, plan_for
from ascend_attn_select.problem import MaskForm, Problem
from ascend_attn_select.routing import Router
from ascend_attn_select.selector import MODES, on_change, selector
from ascend_attn_select.structure import NO_MASK, Structure

Mask = Tensor | Structure | None
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def dispatch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float | None,
    layout: str,
    policy: str,
) -> Tensor:
    """Attention without gradients. KV heads may be fewer."""
    form: Any
    if mask is None or isinstance(mask, Structure):
        form, mask = mask, None
    else:
        form = (mask.shape, mask.dtype)
    plan = _find(
        query.shape,
        key.shape,
        value.shape,
        query.stride(),
        key.stride(),
        value.stride(),
        query.dtype,
        key.dtype,
        value.dtype,
        query.device,
        form,
        scale,
        layout,
        policy,
    )
    if plan.capturing():
        return plan.captured(query, key, value, mask)
    return plan.run(query, key, value, mask)


@lru_cache(512)
def _find(*signature: Any) -> Plan | Router:
    problem = describe(*signature[:-1])
    policy = signature[-1] or selector().kernel or selector().mode
    # On meta tensors, and on devices that we do not know how to time.
    plan = plan_for(problem, policy if problem.device.type in DEVICE_TYPES else REFERENCE)
    if problem.mask is None or plan.policy not in MODES or problem.is_empty:
        return plan
    return Router(plan)


on_change.append(_find.cache_clear)


def describe(
    q_shape: torch.Size,
    k_shape: torch.Size,
    v_shape: torch.Size,
    q_strides: tuple[int, ...],
    k_strides: tuple[int, ...],
    v_strides: tuple[int, ...],
    dtype: torch.dtype,
    k_dtype: torch.dtype,
    v_dtype: torch.dtype,
    device: torch.device,
    mask: tuple[torch.Size, torch.dtype] | Structure | None,
    scale: float | None,
    layout: str,
) -> Problem:
    """Refuses what is not an attention problem."""
    shapes = f"query {list(q_shape)}, key {list(k_shape)} and value {list(v_shape)}"
    if not len(q_shape) == len(k_shape) == len(v_shape) == len(layout):
        raise ParametersInvalid(f"The tensors must be laid out as {layout}; got {shapes}")
    if dtype not in _FLOATS or not dtype == k_dtype == v_dtype:
        raise ParametersInvalid(
            f"Query, key and value need one floating dtype, not {dtype}, {k_dtype} and {v_dtype}; "
            "convert or dequantise them"
        )
    batch, heads, q_len, size = batch_heads_length_size(q_shape, layout)
    kv_batch, kv_heads, kv_len, key_size = batch_heads_length_size(k_shape, layout)
    if (batch, size) != (kv_batch, key_size) or k_shape[:-1] != v_shape[:-1] or not size:
        raise ParametersInvalid(f"In the {layout} layout, {shapes} do not fit together")
    if heads != kv_heads and (not kv_heads or heads % kv_heads):
        raise ParametersInvalid(f"{kv_heads} KV heads do not divide {heads} heads; got {shapes}")

    form, structure = None, NO_MASK
    if isinstance(mask, Structure):
        structure = mask.fitted(batch, q_len, kv_len)
    elif mask is not None:
        form, full = (
            MaskForm((*[1] * (4 - len(mask[0])), *mask[0]), mask[1], len(mask[0])),
            (batch, heads, q_len, kv_len),
        )
        if form.dtype not in (torch.bool, torch.float32, dtype):
            raise ParametersInvalid(f"The mask must be bool, float32 or {dtype}, not {form.dtype}")
        if len(form.shape) != 4 or any(
            n not in (1, m) for n, m in zip(form.shape, full, strict=True)
        ):
            raise ParametersInvalid(
                f"A mask of {list(form.shape)} does not broadcast to "
                f"[batch, heads, queries, keys] = {list(full)}"
            )
    strides = (q_strides, k_strides, v_strides)
    return Problem(
        *(device, dtype, batch, heads, kv_heads, q_len, kv_len, size, v_shape[-1]),
        scale=size**-0.5 if scale is None else float(scale),
        layout=layout,
        q_order="BSND" if layout == "TND" else memory_order(q_strides, layout),
        kv_order=memory_order(k_strides, layout),
        aligned=all(each[-1] == 1 and not any(n % 8 for n in each[:-1]) for each in strides),
        mask=form,
        structure=structure,
    )
