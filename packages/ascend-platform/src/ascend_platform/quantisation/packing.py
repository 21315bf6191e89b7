"""The packed forms in which checkpoints and operators hold integers."""

import torch
import torch_npu
from torch import Tensor

_ND, _FRACTAL_NZ = 2, 29


def to_nz(weight: Tensor) -> Tensor:
    """The tiled format that the matrix unit reads without rearranging."""
    torch_npu.npu.config.allow_internal_format = True  # or the cast only warns
    return torch_npu.npu_format_cast(weight.contiguous(), _FRACTAL_NZ)


def from_nz(weight: Tensor) -> Tensor:
    return torch_npu.npu_format_cast(weight, _ND)


def unpack(packed: Tensor, bits: int, signed: bool = False) -> Tensor:
    """int8 values along the last axis, lowest bits first. Unsigned ones are centred on zero."""
    raw = packed.contiguous().view(torch.int8)
    if bits == 8:
        return raw if signed else raw ^ -128
    if not signed:
        raw = raw ^ -120  # 0x88, the sign bit of each half
    low = ((raw & 15) ^ 8) - 8
    return torch.stack((low, raw.div(16, rounding_mode="floor")), -1).flatten(-2)


def pack_int4(values: Tensor) -> Tensor:
    """Two signed values to a byte along the last axis. Operators take the bytes as int32."""
    low, high = values.unflatten(-1, (-1, 2)).unbind(-1)
    return ((low & 15) + high * 16).contiguous()
