"""Quantisation to int8, alone and fused with RMS normalisation."""

import torch
from torch import Tensor

from ascend_sim.operators.contract import BF16, F32, FLOAT, HALF, I8, I32, Call
from ascend_sim.operators.norm import check_residual, normalise
from ascend_sim.operators.packing import pack_int4
from ascend_sim.operators.registry import A2_ONWARD, EVERY_CHIP, Compute, operator

# c10::ScalarType, as schemas that take a dtype as an int receive it.
_DTYPES = {1: I8, 3: I32, 5: torch.float16, 6: F32, 12: I8, 15: BF16}
_QUINT4X2 = 16


def dtype_argument(call: Call, name: str, default: torch.dtype) -> torch.dtype:
    code = call.arguments[name]
    call.models(code is None or code in _DTYPES, name, f"dtype number {code}")
    return default if code is None else _DTYPES[code]


def check_int8_target(call: Call, name: str) -> None:
    call.models(dtype_argument(call, name, I8) == I8, name, "results other than int8")


def to_int8(x: Tensor, offset: Tensor | None = None) -> Tensor:
    x = x if offset is None else x + offset
    return x.round().nan_to_num_(0).clamp_(-128, 127).to(I8)


def per_token(x: Tensor, smooth: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Symmetric int8 rows, and the float32 scale that restores each."""
    x = x.float() if smooth is None else x.float() * smooth
    scale = x.abs().amax(-1) / 127
    return to_int8(x / scale[..., None]), scale


@operator("npu_dynamic_quant", A2_ONWARD, also="dst_type")
def dynamic_quant(call: Call, input: Tensor, smooth_scales: Tensor | None) -> Compute:
    call.dtype("input", *HALF)
    call.dtype("smooth_scales", input.dtype)
    call.rank("input", 2, 8)
    call.shape("smooth_scales", input.shape[-1:])
    check_int8_target(call, "dst_type")
    return lambda: per_token(input, smooth_scales)


@operator("npu_quantize", EVERY_CHIP, also="dtype")
def quantize(
    call: Call, input: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, div_mode: bool
) -> Compute:
    call.dtype("input", *FLOAT)
    int4 = call.arguments["dtype"] == _QUINT4X2
    if int4:
        call.require(not div_mode and call.chip != "duo", "dtype", "cannot be int4 here")
        call.size("input", "a last axis", input.shape[-1], step=8)
    else:
        check_int8_target(call, "dtype")
    if div_mode:
        call.size("axis", "a value", axis, -input.ndim, input.ndim - 1)
        call.dtype("scales", F32, BF16)
        call.dtype("zero_points", I8, torch.uint8, I32, BF16)
    else:
        call.size("axis", "a value", axis, -1 if call.chip == "duo" else -2, input.ndim - 1)
        call.dtype("scales zero_points", input.dtype)
        axis = min(axis, -1)
    along = [size if n == axis % input.ndim else 1 for n, size in enumerate(input.shape)]
    call.shape(
        "scales", (1,), (input.shape[axis],), *([] if div_mode else [along, [1] * input.ndim])
    )
    call.shape("zero_points", scales.shape)
    shape = along if scales.numel() > 1 else []

    def compute() -> Tensor:
        factor = scales.reshape(shape)
        scaled = input.float() / factor if div_mode else input.float() * factor
        y = to_int8(scaled, None if zero_points is None else zero_points.reshape(shape))
        return pack_int4(y.clamp(-8, 7)) if int4 else y

    return compute


def _shifted_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensor:
    y = normalise(x, gamma, epsilon)[0]
    return y if beta is None else y + beta


@operator("npu_rms_norm_quant", EVERY_CHIP, also="dst_dtype")
def rms_norm_quant(
    call: Call,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    epsilon: float,
) -> Compute:
    wide = call.chip == "a5"
    call.dtype("x", *(FLOAT if wide else HALF))
    call.dtype("gamma beta", x.dtype)
    call.dtype("scale", *((x.dtype, F32) if wide else (x.dtype,)))
    call.dtype("offset", *((I8, I32, scale.dtype) if wide else (I8,)))
    call.not_empty("x")
    call.shape("gamma beta", x.shape[-1:], (1, x.shape[-1]))
    call.shape("scale offset", (1,))
    call.size("x", "a last axis", x.shape[-1], 32 if call.chip == "duo" else 1)
    check_int8_target(call, "dst_dtype")
    # The page says that it multiplies. CANN's kernel and op-plugin's test both divide.
    return lambda: to_int8(
        _shifted_norm(x, gamma.flatten(), beta.flatten(), epsilon) / scale, offset
    )


@operator("npu_add_rms_norm_quant", EVERY_CHIP, also="dst_type")
def add_rms_norm_quant(
    call: Call,
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    scales1: Tensor,
    zero_points1: Tensor | None,
    scales2: Tensor | None,
    zero_points2: Tensor | None,
    epsilon: float,
    div_mode: bool,
) -> Compute:
    call.dtype("x1", *HALF)
    check_residual(call, x1, gamma)
    call.dtype("beta", x1.dtype)
    call.dtype("scales1 scales2", BF16 if x1.dtype == BF16 else F32)
    call.dtype("zero_points1 zero_points2", BF16 if x1.dtype == BF16 else I32)
    call.shape("beta scales1 zero_points1 scales2 zero_points2", gamma.shape)
    call.size("x1", "a last axis", x1.shape[-1], 32 if call.chip == "duo" else 1)
    if scales2 is None:
        call.absent("zero_points2", "without `scales2`")
    check_int8_target(call, "dst_type")

    def compute() -> tuple[Tensor | None, ...]:
        total = x1 + x2
        y = _shifted_norm(total, gamma, beta, epsilon)
        first, second = (
            None if scale is None else to_int8(y / scale if div_mode else y * scale, zero)
            for scale, zero in [(scales1, zero_points1), (scales2, zero_points2)]
        )
        return first, second, total

    return compute


@operator("npu_add_rms_norm_dynamic_quant", A2_ONWARD, also="y_dtype")
def add_rms_norm_dynamic_quant(
    call: Call,
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    smooth_scale1: Tensor | None,
    smooth_scale2: Tensor | None,
    epsilon: float,
    output_mask: list[bool] | None,
) -> Compute:
    call.dtype("x1", *HALF)
    call.rank("x1", 2, 8)
    check_residual(call, x1, gamma)
    call.dtype("beta smooth_scale1 smooth_scale2", x1.dtype)
    call.shape("gamma beta smooth_scale1 smooth_scale2", x1.shape[-1:])
    check_int8_target(call, "y_dtype")
    smooths = (smooth_scale1, smooth_scale2)
    wanted = output_mask or [True, smooth_scale1 is not None and smooth_scale2 is not None]
    call.require(any(wanted), "output_mask", "must select an output")
    for number, want in enumerate(wanted, 1):
        if not want:
            call.absent(f"smooth_scale{number}", "when its output is not selected")

    def compute() -> tuple[Tensor | None, ...]:
        total = x1 + x2
        y = _shifted_norm(total, gamma, beta, epsilon)
        (y1, scale1), (y2, scale2) = (
            per_token(y, smooth) if want else (None, None)
            for smooth, want in zip(smooths, wanted, strict=True)
        )
        return y1, y2, total, scale1, scale2

    return compute
