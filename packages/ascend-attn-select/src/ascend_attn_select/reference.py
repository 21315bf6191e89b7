"""The definition of attention, and the last resort. Its memory is linear in the lengths."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_attn_select.layouts import allocate, convert
from ascend_attn_select.problem import Problem
from ascend_attn_select.structure import NO_MASK

_SCORES = 2**24  # elements held at a time


def reference(
    problem: Problem,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rows: Tensor | None = None,
) -> Tensor:
    """Attention in float32 or wider. With `rows`, only those queries, and not rounded."""
    p = problem
    wide = torch.promote_types(p.dtype, torch.float32)
    query, key, value = (convert(x, p.layout, "BNSD", p.batch, 0) for x in (query, key, value))
    dtype = p.dtype if rows is None else wide
    if rows is None:
        rows = torch.arange(p.q_len, dtype=torch.int32, device=p.device)
    shape = (p.batch, p.heads, len(rows), p.value_size)
    out = allocate(lambda size: query.new_zeros(size, dtype=dtype), shape, "BNSD", p.q_order)
    if not p.is_empty:
        mask_of = _mask_rows(p, mask)
        key, value = key.to(wide).mT, value.to(wide)
        at_once = max(1, _SCORES // (p.batch * p.heads * p.kv_len))
        for start in range(0, len(rows), at_once):
            some = rows[start : start + at_once]
            part = query.index_select(2, some).to(wide) * p.scale
            out[:, :, start : start + at_once] = attend_rows(part, key, value, mask_of(some))
    return convert(out, "BNSD", p.layout, p.batch, 0)


def _mask_rows(p: Problem, mask: Tensor | None) -> Callable[[Tensor], Tensor | None]:
    if p.structure != NO_MASK:
        return p.structure.painter(p.kv_len, p.device)
    if p.mask is None or mask is None or p.mask.shape[2] == 1:
        return lambda rows: None if p.mask is None else mask
    return lambda rows: mask.index_select(-2, rows)


def attend_rows(query: Tensor, key_columns: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """On scaled BNSD queries and transposed keys."""
    batch, heads, rows, _ = query.shape
    # The queries that share a KV head become rows of one matrix, so keys are never repeated.
    grouped = (batch, value.shape[1], heads // value.shape[1] * rows, -1)
    scores = (query.reshape(grouped) @ key_columns).view(batch, heads, rows, -1)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        hiding = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, -torch.inf) if hiding else scores + mask
        weights = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -torch.inf, 0)
    return (weights.reshape(grouped) @ value).view(batch, heads, rows, -1)
