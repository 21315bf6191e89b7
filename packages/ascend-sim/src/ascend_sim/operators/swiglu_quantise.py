"""SwiGLU fused with quantisation."""

import torch
from torch import Tensor

from ascend_sim.operators.activation import swish_gate
from ascend_sim.operators.contract import F32, FLOAT, HALF, I8, I32, I64, Call
from ascend_sim.operators.groups import group_sizes, pad_undefined
from ascend_sim.operators.quantise import check_int8_target, per_token, to_int8
from ascend_sim.operators.registry import A2_ONWARD, Compute, operator


def _rows_by_group(call: Call, rows: int, cumulative: bool) -> Tensor:
    """The group of each live row."""
    if call.arguments["group_index"] is None:
        return torch.zeros(rows, dtype=I64)
    return torch.repeat_interleave(group_sizes(call, "group_index", cumulative, rows))


def _by_row(table: Tensor | None, groups: int, group: Tensor) -> Tensor | None:
    return None if table is None else table.reshape(groups, -1)[group]


@operator("npu_swiglu_quant", A2_ONWARD, also="dst_type")
def swiglu_quant(
    call: Call,
    x: Tensor,
    smooth_scales: Tensor | None,
    offsets: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    group_list_type: int,
) -> Compute:
    call.dtype("x", *FLOAT)
    call.dtype("smooth_scales offsets", F32)
    call.dtype("group_index", I32)
    call.rank("x", 2, 8)
    call.rank("group_index", 1)
    call.size("x", "a last axis", x.shape[-1], 2, 8192, 2)
    call.models(call.arguments["dst_type"] in (None, 1, I8), "dst_type", "int4 results")
    groups, rows = 1 if group_index is None else len(group_index), x.shape[:-1].numel()
    call.shape("smooth_scales offsets", (groups, x.shape[-1] // 2), (groups,))
    if quant_mode == 0:
        call.given("smooth_scales offsets", "for static quantisation, which is the default")

    def compute() -> tuple[Tensor, Tensor | None]:
        group = _rows_by_group(call, rows, cumulative=group_list_type == 0)
        y = swish_gate(x.flatten(0, -2)[: len(group)], left=activate_left)
        if (smooth := _by_row(smooth_scales, groups, group)) is not None:
            y *= smooth
        shape = (*x.shape[:-1], y.shape[1])
        if quant_mode == 0:
            return pad_undefined(to_int8(y, _by_row(offsets, groups, group)), rows).view(
                shape
            ), None
        y, scale = per_token(y)
        # Unlike every sibling, it returns the multiplier that was applied: 127 / max.
        return pad_undefined(y, rows).view(shape), pad_undefined(1 / scale, rows).view(shape[:-1])

    return compute


@operator("npu_dequant_swiglu_quant", A2_ONWARD, also="dst_type")
def dequant_swiglu_quant(
    call: Call,
    x: Tensor,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> Compute:
    call.dtype("x", I32, *HALF)
    call.dtype("weight_scale activation_scale", F32)
    call.dtype("bias", I32)
    call.dtype("quant_scale quant_offset", *(FLOAT if quant_mode else (F32,)))
    call.dtype("group_index", I64)
    call.rank("x", 2)
    call.rank("group_index", 1)
    call.size("x", "a last axis", x.shape[1], 2, step=2)
    call.among("swiglu_mode", range(3))
    check_int8_target(call, "dst_type")
    (rows, width), groups = x.shape, 1 if group_index is None else len(group_index)
    call.shape("weight_scale bias", (groups, width), *([(width,)] if groups == 1 else []))
    call.shape("activation_scale", (rows, 1), (rows,))
    flat = [(width // 2,)] if groups == 1 else []
    call.shape("quant_scale quant_offset", (groups, width // 2), *flat, (groups,))
    if x.dtype == I32:
        call.given("weight_scale", "for int32 input")
    else:
        call.absent("activation_scale bias", "for floating input")
        call.models(weight_scale is None, "weight_scale", "a weight scale on floating input")
    if quant_mode == 0:
        call.given("quant_scale", "for static quantisation, which is the default")
    if group_index is not None:
        call.absent("bias quant_offset", "with `group_index`")
        call.size("x", "a half-width (with `group_index`)", width // 2, 64, 10496, 64)

    def compute() -> tuple[Tensor, Tensor | None]:
        group = _rows_by_group(call, rows, cumulative=False)
        y = (x if bias is None else x + bias)[: len(group)].float()
        if (restore := _by_row(weight_scale, groups, group)) is not None:
            y = y * restore
        if activation_scale is not None:
            y = y * activation_scale.reshape(-1, 1)[: len(group)]
        if swiglu_mode == 0:
            y = swish_gate(y, left=activate_left)
        else:
            halves = y.chunk(2, 1)[:: 1 if activate_left else -1]
            gate, linear = (y[:, ::2], y[:, 1::2]) if swiglu_mode == 1 else halves
            gate, linear = gate.clamp(max=clamp_limit), linear.clamp(-clamp_limit, clamp_limit)
            y = gate * (glu_alpha * gate).sigmoid() * (linear + glu_bias)
        smooth = _by_row(quant_scale, groups, group)
        if quant_mode == 0 and smooth is not None:
            return pad_undefined(
                to_int8(y / smooth, _by_row(quant_offset, groups, group)), rows
            ), None
        y, scale = per_token(y, smooth)
        return pad_undefined(y, rows), pad_undefined(scale, rows)

    return compute
