"""The packed forms of quantised weights and scales."""

import torch
from torch import Tensor

from ascend_sim.operators.contract import F32, I32, I64, Call
from ascend_sim.operators.registry import A2_ONWARD, EVERY_CHIP, Compute, operator

_NIBBLES = torch.arange(0, 32, 4, dtype=I32)
# The matrix unit keeps a scale's sign, exponent and first ten bits of mantissa.
_KEPT = -(1 << 13)


def pack_int4(values: Tensor) -> Tensor:
    return ((values.to(I32).unflatten(-1, (-1, 8)) & 0xF) << _NIBBLES).sum(-1, dtype=I32)


def unpack_int4(packed: Tensor) -> Tensor:
    """Eight signed values from each int32, lowest bits first, along the axis stored last."""
    if packed.stride(-1) != 1 and packed.stride(-2) == 1:
        return unpack_int4(packed.mT).mT
    return (packed[..., None] << (28 - _NIBBLES) >> 28).flatten(-2)


def unpacked_shape(weight: Tensor) -> tuple[int, int]:
    """(K, N) of a weight that may hold packed int4."""
    rows, columns = weight.shape[-2:]
    if weight.dtype != I32:
        return rows, columns
    transposed = weight.stride(-1) != 1 and weight.stride(-2) == 1
    return (rows * 8, columns) if transposed else (rows, columns * 8)


def pack_scale(scale: Tensor, offset: Tensor | None, rounded: bool = False) -> Tensor:
    bits = scale.contiguous().view(I32).long() & 0xFFFFFFFF
    if rounded:
        bits += 0xFFF + (bits >> 13 & 1)
    bits = bits & _KEPT | 1 << 46
    return bits if offset is None else bits | (offset.round().clamp(-256, 255).long() & 0x1FF) << 37


def unpack_scale(scale: Tensor) -> tuple[Tensor, Tensor | None]:
    """A float32 scale and any offset, from either a floating or a packed tensor."""
    if scale.dtype != I64:
        return scale.float(), None
    return (scale.to(I32) & _KEPT).view(F32), scale << 18 >> 55


@operator("npu_trans_quant_param", EVERY_CHIP)
def trans_quant_param(
    call: Call, scale: Tensor, offset: Tensor | None, round_mode: int | None
) -> Compute:
    call.dtype("scale offset", F32)
    call.rank("scale offset", 1, 2)
    call.contiguous("scale offset")
    call.not_empty("scale offset")
    call.among("round_mode", (None, 0, 1))
    return lambda: pack_scale(scale, offset, bool(round_mode))


@operator("npu_convert_weight_to_int4pack", A2_ONWARD)
def convert_weight_to_int4pack(call: Call, weight: Tensor) -> Compute:
    call.dtype("weight", I32)
    call.rank("weight", 2, 3 if call.chip == "a5" else 2)
    call.contiguous("weight")
    call.size("weight", "a last axis", weight.shape[-1], step=8)

    def compute() -> Tensor:
        call.indices("weight", weight, -8, 8)
        return pack_int4(weight)

    return compute
