"""What all interfaces share: gradients, autocast and torch.compile are dealt with here."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.compiler import is_compiling

from ascend_attn_select.dispatch import Mask, dispatch, run_if_known
from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.kernels.pytorch import torch_attention
from ascend_attn_select.layouts import (
    allocate,
    batch_heads_length_size,
    convert,
    in_order,
    memory_order,
)
from ascend_attn_select.structure import CAUSAL, Structure

_NONE = 2**62  # an unlimited side, in an operator's list of integers


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scale: float | None,
    layout: str,
    policy: str,
) -> Tensor:
    """`policy` is "" for the process's settings, a mode, or a candidate's name."""
    if not is_compiling():
        out = run_if_known(query, key, value, mask, scale, layout, policy)
        if out is not None:
            return out
    if not (mask is None or isinstance(mask, Tensor | Structure)):
        raise ParametersInvalid(f"The mask must be a tensor or a Structure, not {type(mask)}")
    if isinstance(scale, np.number) or (isinstance(scale, Tensor) and not scale.requires_grad):
        scale = float(scale)  # torch takes these too
    tensors = [query, key, value, *([mask] if isinstance(mask, Tensor) else [])]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ParametersInvalid(f"Query, key and value must be tensors, not {type(tensor)}")
    if (
        (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        or any(type(each) not in (Tensor, torch.nn.Parameter) for each in tensors)
        or _are_functorch_transforms_active()
    ):
        return by_torch(query, key, value, mask, 0.0, scale, layout)
    if not query.is_meta and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        cast = [x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x for x in tensors]
        query, key, value = cast[:3]
        mask = cast[3] if isinstance(mask, Tensor) else mask
    if not is_compiling():
        return dispatch(query, key, value, mask, scale, layout, policy)
    numbers = _encode(mask) if isinstance(mask, Structure) else []
    tensor_mask = mask if isinstance(mask, Tensor) else None
    return _operator(query, key, value, tensor_mask, numbers, scale, layout, policy)


def by_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    dropout_p: float,
    scale: float | None,
    layout: str,
) -> Tensor:
    """For dropout, gradients, tensor subclasses and function transforms."""
    query, key, value = (convert(each, layout, "BNSD", 1, 0) for each in (query, key, value))
    causal = mask is CAUSAL
    if isinstance(mask, Structure) and not causal:
        batch, _, q_len, _ = query.shape
        mask = mask.fitted(batch, q_len, key.shape[2]).to_mask(q_len, key.shape[2], query.device)
    out = torch_attention(
        query,
        key,
        value,
        None if isinstance(mask, Structure) else mask,
        dropout_p,
        causal,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return convert(out, "BNSD", layout, 1, 0)


# Opaque to the compiler, so that the choice is made when real tensors arrive.
@torch.library.custom_op("ascend_attn_select::attention", mutates_args=())
def _operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    structure: list[int],
    scale: float | None,
    layout: str,
    policy: str,
) -> Tensor:
    out = dispatch(
        query, key, value, _decode(structure) if structure else mask, scale, layout, policy
    )
    return in_order(out, layout, _out_order(query, layout))


@_operator.register_fake
def _(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    structure: list[int],
    scale: float | None,
    layout: str,
    policy: str,
) -> Tensor:
    shape = (*batch_heads_length_size(query.shape, layout)[:3], value.shape[-1])
    return allocate(query.new_empty, shape, layout, _out_order(query, layout))


def _out_order(query: Tensor, layout: str) -> str:
    return "BSND" if layout == "TND" else memory_order(query.stride(), layout)


def _encode(s: Structure) -> list[int]:
    """first, last, whether packed; then each list of edges, after its length."""
    numbers = [_NONE if side is None else side for side in (s.first, s.last)]
    numbers.append(int(s.offsets is not None))
    for edges in s.offsets or [[n for span in spans for n in span] for spans in s.keys or ()]:
        numbers += [len(edges), *edges]
    return numbers


def _decode(numbers: list[int]) -> Structure:
    first, last = (None if side == _NONE else side for side in numbers[:2])
    lists, at = [], 3
    while at < len(numbers):
        lists.append(tuple(numbers[at + 1 : at + 1 + numbers[at]]))
        at += 1 + numbers[at]
    if numbers[2]:
        return Structure(None, first, last, (lists[0], lists[1]))
    keys = tuple(tuple(zip(edges[::2], edges[1::2], strict=True)) for edges in lists)
    return Structure(keys or None, first, last)
