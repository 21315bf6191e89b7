"""The path of every call: from tensors to their plan in one dictionary lookup."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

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
_KNOWN_SHAPES = 512
# From shapes and options to the variants seen of them: a test of the tensors, and their plan.
_known: dict[tuple[Any, ...], list[tuple[Callable[..., bool], Plan | Router]]] = {}
_router_for = lru_cache(_KNOWN_SHAPES)(Router)
_lock = threading.Lock()
on_change += [_known.clear, _router_for.cache_clear]


def run_if_known(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scale: float | None,
    layout: str,
    policy: str,
) -> Tensor | None:
    """The whole cost of a settled call. None if `dispatch` has not seen its like."""
    plain = mask is None or type(mask) is Structure
    try:
        variants = _known[
            query.shape, key.shape, mask if plain else mask.shape, scale, layout, policy
        ]
    except (KeyError, AttributeError, TypeError):
        return None
    for matches, plan in variants:
        if matches(query, key, value) if plain else matches(query, key, value, mask):
            run = plan.captured if plan.capturing() else plan.run
            return run(query, key, value, None if plain else mask)
    return None


def dispatch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float | None,
    layout: str,
    policy: str,
) -> Tensor:
    """Attention without gradients or autocast. KV heads may be fewer."""
    # Only such calls become known, so one that does need either never matches them.
    query, key, value, mask = map(_detached, (query, key, value, mask))
    with torch._C._DisableAutocast():
        out = run_if_known(query, key, value, mask, scale, layout, policy)
        if out is not None:
            return out
        plan = _plan(describe(query, key, value, mask, scale, layout), policy)
        tensor_mask = mask if isinstance(mask, Tensor) else None
        tensors = [each for each in (query, key, value, tensor_mask) if each is not None]
        # torch.compile's own test of type, device, dtype, sizes, strides, gradients and autocast.
        # In Python these would cost more than all the rest of a call.
        sizes: list[Any] = [list(each.shape) for each in tensors]
        strides: list[Any] = [list(each.stride()) for each in tensors]
        guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        form = mask if tensor_mask is None else tensor_mask.shape
        with _lock:
            if len(_known) >= _KNOWN_SHAPES:
                del _known[next(iter(_known))]
            variants = _known.setdefault((query.shape, key.shape, form, scale, layout, policy), [])
            variants[:] = [(guards.check, plan), *variants[:7]]
        return (plan.captured if plan.capturing() else plan.run)(query, key, value, tensor_mask)


def _detached(argument: Any) -> Any:
    return argument.detach() if getattr(argument, "requires_grad", False) else argument


def _plan(p: Problem, policy: str) -> Plan | Router:
    if p.device.type not in DEVICE_TYPES:  # meta tensors, and devices that we cannot time
        return plan_for(p, REFERENCE)
    if policy in ("", *MODES):
        policy = selector().kernel or policy or selector().mode
    plan = plan_for(p, policy)
    if p.mask is None or plan.policy not in MODES or p.is_empty:
        return plan
    untuned = plan.policy == "static" and not selector().table.get(p.device, p.key)
    return plan if untuned else _router_for(plan)


def describe(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float | None, layout: str
) -> Problem:
    """Refuses what is not an attention problem."""
    q_shape, k_shape, v_shape, dtype = query.shape, key.shape, value.shape, query.dtype
    for tensor in (key, value, mask):
        if isinstance(tensor, Tensor) and tensor.device != query.device:
            raise ParametersInvalid(f"The query is on {query.device}, another on {tensor.device}")
    if not isinstance(scale, float | int | None):
        raise ParametersInvalid(f"scale must be a number, not {type(scale)}")
    shapes = f"query {list(q_shape)}, key {list(k_shape)} and value {list(v_shape)}"
    if not len(q_shape) == len(k_shape) == len(v_shape) == len(layout):
        raise ParametersInvalid(f"The tensors must be laid out as {layout}; got {shapes}")
    if dtype not in _FLOATS or not dtype == key.dtype == value.dtype:
        raise ParametersInvalid(
            "Query, key and value need one floating dtype, "
            f"not {dtype}, {key.dtype} and {value.dtype}; convert or dequantise them"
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
            MaskForm((*[1] * (4 - len(mask.shape)), *mask.shape), mask.dtype, len(mask.shape)),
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
    strides = (query.stride(), key.stride(), value.stride())
    return Problem(
        *(query.device, dtype, batch, heads, kv_heads, q_len, kv_len, size, v_shape[-1]),
        scale=size**-0.5 if scale is None else float(scale),
        layout=layout,
        q_order="BSND" if layout == "TND" else memory_order(strides[0], layout),
        kv_order=memory_order(strides[1], layout),
        aligned=all(each[-1] == 1 and not any(n % 8 for n in each[:-1]) for each in strides),
        mask=form,
        structure=structure,
    )
