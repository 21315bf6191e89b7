"""Rotary position embeddings."""

import torch
from torch import Tensor

from ascend_sim.operators.contract import FLOAT, I32, I64, Call
from ascend_sim.operators.registry import A2_ONWARD, EVERY_CHIP, Compute, operator

_SECTIONS = ([16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16])


def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Rotate, in float32, as much of the last axis as `cos` covers."""
    head, tail = x.float().tensor_split([cos.shape[-1]], -1)
    shape, axis = {"half": ((2, -1), -2), "quarter": ((2, 2, -1), -2)}.get(mode, ((-1, 2), -1))
    first, second = head.unflatten(-1, shape).unbind(axis)
    turned = head * cos + torch.stack([-second, first], axis).view(head.shape) * sin
    return torch.cat([turned, tail], -1) if tail.shape[-1] else turned


@operator("npu_rotary_mul", EVERY_CHIP)
def rotary_mul(call: Call, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Compute:
    call.dtype("input", *FLOAT)
    call.dtype("r1 r2", input.dtype)
    call.rank("input", 3, 4)
    call.among("rotary_mode", ("half",) if call.chip == "duo" else ("half", "interleave"))
    call.size("input", "a head size", input.shape[-1], 2, 894, 2)
    if call.chip == "duo":
        call.shape("input", (None, None, None, 128))
    call.shape("r2", r1.shape)
    # The layout is not passed, so the call is legal if it is legal in any.
    fits = []
    for layout in ("TND",) if input.ndim == 3 else ("BNSD", "BSND", "SBND"):
        size = dict(zip(layout, input.shape, strict=True))
        batch, heads = size.get("B", 1), size["N"]
        half = rotary_mode == "half"
        if (max(batch, heads) if half else batch * heads) < 1000:
            shared = ("BN", "N", "") if half and call.chip != "duo" else ("BN",)
            fits += [tuple(1 if a in axes else size[a] for a in layout) for axes in shared]
    call.require(fits, "input", "needs batch and heads below 1000 (their product, to interleave)")
    call.shape("r1", *dict.fromkeys(fits))
    return lambda: rotate(input, r1, r2, rotary_mode).to(input.dtype)


@operator(
    "npu_apply_rotary_pos_emb",
    EVERY_CHIP,
    source="op-plugin torch_npu-apply_rotary_pos_emb.md",
    writes="query key",
)
def apply_rotary_pos_emb(
    call: Call, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str
) -> Compute:
    wide = call.chip == "a5"
    call.among("layout", ("BSND", "TND", "SBND", "BNSD") if wide else ("BSND", "TND"))
    call.among("rotary_mode", ("half", "interleave", "quarter") if wide else ("half",))
    call.dtype("query", *FLOAT)
    call.dtype("key cos sin", query.dtype)
    call.rank("query", len(layout))

    def like_query(**changed: int | None) -> list[int | None]:
        return [changed.get(axis, size) for axis, size in zip(layout, query.shape, strict=True)]

    call.shape("key", like_query(N=None))
    call.shape("sin", cos.shape)
    if wide:
        step = 4 if rotary_mode == "quarter" else 2
        call.shape("cos", like_query(N=1, D=None), like_query(B=1, N=1, D=None))
        call.size("query", "a head size", query.shape[-1], step, 1024, step)
        call.size("cos", "a last axis", cos.shape[-1], step, query.shape[-1], step)
    else:
        call.not_empty("query key")
        call.shape("query", like_query(D=64), like_query(D=128))
        call.shape("cos", like_query(N=1))
    return lambda: [x.copy_(rotate(x, cos, sin, rotary_mode)) for x in (query, key)]


@operator("npu_mrope", A2_ONWARD)
def mrope(
    call: Call,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: list[int] | None,
    rotary_mode: str | None,
    cache_mode: str | None,
) -> Compute:
    call.dtype("positions", I32, I64)
    call.dtype("query", *FLOAT)
    call.dtype("key cos_sin_cache", query.dtype)
    call.rank("query key cos_sin_cache", 2)
    call.shape("key", (len(query), None))
    call.among("rotary_mode", (None, "half", "interleave"))
    step, half = 64 // query.element_size(), cos_sin_cache.shape[1] // 2
    call.size("head_size", "a value", head_size, step=step)
    call.size("cos_sin_cache", "a rotary size", cos_sin_cache.shape[1], step, head_size, step)
    call.size("query", "a width", query.shape[1], step=head_size)
    call.size("key", "a width", key.shape[1], step=head_size)
    sections = mrope_section if mrope_section and any(mrope_section) else []
    call.among("cache_mode", (None, "default", *(["interleave"] if len(sections) == 3 else [])))
    if sections:
        call.among("mrope_section", _SECTIONS)
        call.require(sum(sections) == half, "mrope_section", f"must add up to {half}", sections)
    call.shape("positions", (len(sections), len(query)) if sections else (len(query),))

    def compute() -> list[Tensor]:
        call.indices("positions", positions, 0, len(cos_sin_cache))
        table = cos_sin_cache[positions].unflatten(-1, (2, half))
        if sections:
            column = torch.arange(half)
            if cache_mode == "interleave":
                row = torch.where(column < 3 * sections[1], column % 3, 0)
            else:
                row = torch.repeat_interleave(torch.tensor(sections))
            table = table.permute(1, 2, 0, 3)[..., row, column]
        mode = rotary_mode or "half"
        table = table.repeat(1, 1, 2) if mode == "half" else table.repeat_interleave(2, -1)
        cos, sin = table.split(1, 1)
        return [
            rotate(x.unflatten(1, (-1, head_size)), cos, sin, mode).flatten(1).to(x.dtype)
            for x in (query, key)
        ]

    return compute
