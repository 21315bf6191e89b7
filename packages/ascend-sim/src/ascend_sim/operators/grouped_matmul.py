"""One matrix product per expert, over rows sorted by expert."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_sim.operators.activation import swish_gate
from ascend_sim.operators.contract import BF16, F16, F32, FLOAT, HALF, I8, I32, I64, Call, poison
from ascend_sim.operators.groups import group_sizes, pad_undefined
from ascend_sim.operators.matmul import dequantised_product, product, restore_weight
from ascend_sim.operators.packing import unpack_scale, unpacked_shape
from ascend_sim.operators.quantise import dtype_argument, per_token
from ascend_sim.operators.registry import A2_ONWARD, EVERY_CHIP, Compute, operator

# (expert, its rows) -> their product
Expert = Callable[[int, slice], Tensor]


def _only(call: Call, name: str) -> Tensor:
    """The single tensor of a list argument, or None for an absent one."""
    tensors = call.arguments[name] or [None]
    call.models(len(tensors) == 1, name, "lists of several tensors")
    return tensors[0]


def _check_groups(call: Call, x: Tensor, weight: Tensor) -> tuple[int, int, int]:
    call.rank("x", 2)
    call.models(weight.ndim != 5, "weight", "weights tiled by hand; use npu_format_cast")
    call.rank("weight", 3)
    experts, (inner, columns) = len(weight), unpacked_shape(weight)
    call.shape("x", (None, inner))
    call.size("weight", "an expert count", experts, 1, 1024)
    call.given("group_list", "to group rows")
    call.models(isinstance(call.arguments["group_list"], Tensor), "group_list", "a host list")
    call.models(call.arguments["group_list_type"] != 2, "group_list_type", "sparse group lists")
    call.among("group_list_type", (None, 0, 1))
    call.dtype("group_list", I64)
    call.shape("group_list", (experts,))
    return experts, inner, columns


def _live_rows(call: Call, rows: int, expert: Expert) -> Tensor:
    sizes = group_sizes(call, "group_list", not call.arguments["group_list_type"], rows)
    spans = zip(sizes.tolist(), sizes.cumsum(0).tolist(), strict=True)
    parts = [expert(n, slice(end - size, end)) for n, (size, end) in enumerate(spans) if size]
    return torch.cat(parts) if parts else expert(0, slice(0, 0))


def _int4_product(x: Tensor, weight: Tensor, scale: Tensor, correction: Tensor) -> Tensor:
    """The chip multiplies x - 8; `correction` must hold 8 times the weight's column sums."""
    scale = unpack_scale(scale)[0].view(-1, scale.shape[-1])
    restored = restore_weight(weight, scale, None, x.shape[1] // len(scale))
    return product(x.float() - 8, restored, correction)


@operator(
    "npu_grouped_matmul",
    EVERY_CHIP,
    also="x weight bias scale antiquant_scale antiquant_offset per_token_scale group_list "
    "group_list_type output_dtype tuning_config",
    nz="weight",
)
def grouped_matmul(call: Call, split_item: int | None, group_type: int | None) -> Compute:
    x, weight, bias = (_only(call, name) for name in ("x", "weight", "bias"))
    call.models(split_item in (2, 3), "split_item", "a separate result for each group")
    call.models(group_type in (None, 0), "group_type", "grouping other than by rows")
    experts, inner, columns = _check_groups(call, x, weight)
    call.among("group_type", (0,))
    call.require(x.stride(1) == 1 or 1 in x.shape, "x", "must not be transposed")
    call.size("x", "K", inner, 1, 65535)
    call.size("weight", "N", columns, 1, 65535, 16 if call.chip == "duo" else 1)
    call.shape("bias", (experts, columns))
    if call.arguments["group_list_type"] == 1:
        call.size("group_list", "a length (for counts)", experts, 2)
    if call.chip == "duo":
        call.dtype("x weight", F16)
    dtype = dtype_argument(call, "output_dtype", x.dtype)
    if x.dtype == I8:
        expert = _quantised(call, x, weight, bias, dtype)
    else:
        call.absent("scale per_token_scale tuning_config", "for floating `x`")
        call.require(dtype == x.dtype, "output_dtype", f"must be {x.dtype}", dtype)
        expert = _floating(call, x, weight, bias)

    def compute() -> Tensor:
        y = pad_undefined(_live_rows(call, len(x), expert).to(dtype), len(x))
        if (x.dtype, weight.dtype) == (I8, I32):
            poison(x)  # The chip splits it into halves in place.
        return y

    return compute


def _at(tensor: Tensor | None, index: int | slice) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _floating(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Expert:
    call.dtype("x", *FLOAT)
    call.dtype("bias", F16 if x.dtype == F16 else F32)
    if weight.is_floating_point():
        call.dtype("weight", x.dtype)
        call.absent("antiquant_scale antiquant_offset", "for a floating weight")
        return lambda n, rows: product(x[rows], weight[n], _at(bias, n))
    call.dtype("x", *HALF)
    call.dtype("weight", I8, I32)
    call.given("antiquant_scale antiquant_offset", "for an integer weight")
    call.dtype("antiquant_scale antiquant_offset", x.dtype)
    scale, offset = _only(call, "antiquant_scale"), _only(call, "antiquant_offset")
    experts, (inner, columns) = len(weight), unpacked_shape(weight)
    by_group = [(experts, None, columns)] if weight.dtype == I32 else []
    call.shape("antiquant_scale", (experts, columns), *by_group)
    call.shape("antiquant_offset", scale.shape)
    group = inner // scale.shape[1] if scale.ndim == 3 else 0
    call.require(not group or inner % scale.shape[1] == 0, "antiquant_scale", "must divide K")
    return lambda n, rows: product(
        x[rows], restore_weight(weight[n], scale[n], offset[n], group), _at(bias, n)
    )


def _quantised(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Expert:
    call.dtype("weight", I8, I32)
    call.absent("antiquant_scale antiquant_offset", "for int8 `x`")
    call.dtype("per_token_scale", F32)
    call.shape("per_token_scale", (len(x),), *([(len(x), 1)] if weight.dtype == I32 else []))
    scale, token_scale = _only(call, "scale"), _only(call, "per_token_scale")
    experts, (_, columns) = len(weight), unpacked_shape(weight)
    if weight.dtype == I32:
        call.given("scale bias per_token_scale", "for an int4 weight")
        call.require(dtype in HALF, "output_dtype", "must be float16 or bfloat16", dtype)
        call.dtype("scale", I64)
        call.dtype("bias", F32)
        call.shape("scale", (experts, None, columns))
        call.size("x", "K (a multiple of the scale's groups)", x.shape[1], step=scale.shape[1])
        correction = _only(call, "bias")
        return lambda n, rows: (
            _int4_product(x[rows], weight[n], scale[n], correction[n])
            * token_scale[rows].view(-1, 1)
        )
    call.dtype("bias", I32)
    if dtype in (I8, I32):
        call.absent("per_token_scale", f"for {dtype} results")
    if dtype == I32:
        call.absent("scale", "for int32 results")
        scale = torch.ones(experts)
    else:
        call.given("scale", f"for {dtype} results")
        call.require(dtype != F32, "output_dtype", "must not be float32")
        call.dtype("scale", {I8: I64, BF16: BF16, F16: F32}[dtype])
        call.shape("scale", (experts, columns))
    return lambda n, rows: dequantised_product(
        x[rows], weight[n], scale[n], _at(token_scale, rows), _at(bias, n), dtype
    )


@operator(
    "npu_grouped_matmul_swiglu_quant_v2",
    A2_ONWARD,
    also="weight weight_scale weight_assist_matrix group_list group_list_type tuning_config",
    nz="weight",
)
def grouped_matmul_swiglu_quant(
    call: Call, x: Tensor, x_scale: Tensor, dequant_mode: int | None
) -> Compute:
    weight, scale = _only(call, "weight"), _only(call, "weight_scale")
    correction = _only(call, "weight_assist_matrix")
    call.models(x.dtype in (I8, *FLOAT), "x", f"products of {x.dtype}")
    call.dtype("x", I8)
    call.dtype("weight", *((I8,) if call.chip == "a5" else (I8, I32)))
    call.dtype("x_scale weight_assist_matrix", F32)
    experts, inner, columns = _check_groups(call, x, weight)
    call.shape("x_scale", x.shape[:1])
    call.not_empty("x")
    call.size("weight", "N", columns, 2, 2**31 if call.chip == "a5" else 10240, 2)
    call.size("x", "K", inner, 1, 65535 if weight.dtype == I8 else 19999)
    call.among("dequant_mode", (None, 0) if weight.dtype == I8 else (None, 0, 1))
    call.shape("weight_scale", (experts, None, columns) if dequant_mode else (experts, columns))
    if weight.dtype == I32:
        call.dtype("weight_scale", I64)
        call.given("weight_assist_matrix", "for an int4 weight")
        call.shape("weight_assist_matrix", (experts, columns))
    else:
        call.dtype("weight_scale", *FLOAT)
        call.absent("weight_assist_matrix", "for an int8 weight")
        needed = "ND" if call.chip == "a5" else "FRACTAL_NZ"
        right = call.is_nz("weight") == (needed != "ND")
        call.require(right, "weight", f"must be in {needed} format when int8")

    def expert(n: int, rows: slice) -> Tensor:
        if weight.dtype == I32:
            return _int4_product(x[rows], weight[n], scale[n], correction[n])
        return product(x[rows], weight[n]) * scale[n]

    def compute() -> list[Tensor]:
        y = _live_rows(call, len(x), expert)
        results = per_token(swish_gate(y * x_scale[: len(y), None]))
        return [pad_undefined(result, len(x)) for result in results]

    return compute
