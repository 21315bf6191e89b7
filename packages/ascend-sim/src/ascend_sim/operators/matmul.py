"""Quantised and transposed matrix products."""

import torch
from torch import Tensor

from ascend_sim.operators.contract import BF16, F16, F32, FLOAT, HALF, I8, I32, I64, Call
from ascend_sim.operators.packing import pack_scale, unpack_int4, unpack_scale, unpacked_shape
from ascend_sim.operators.quantise import dtype_argument, to_int8
from ascend_sim.operators.registry import A2_ONWARD, EVERY_CHIP, Compute, operator


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x.float() @ weight.float()
    return y if bias is None else y + bias


def dequantised_product(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    token_scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """An int8 product. An int32 bias is added before the scales and a floating one after."""
    if dtype == I32:
        exact = (x.double() @ weight.double()).to(I32)
        return exact if bias is None else exact + bias
    early = bias is not None and bias.dtype == I32
    scale, offset = unpack_scale(scale)
    y = product(x, weight, bias if early else None) * scale
    if token_scale is not None:
        y *= token_scale.reshape(-1, 1)
    if bias is not None and not early:
        y += bias
    return to_int8(y, offset) if dtype == I8 else y.to(dtype)


def restore_weight(weight: Tensor, scale: Tensor, offset: Tensor | None, group: int) -> Tensor:
    """(weight + offset) * scale, where each row of `scale` serves `group` rows, or all if 0."""
    weight = unpack_int4(weight) if weight.dtype == I32 else weight
    rows = torch.arange(len(weight)) // group if group else ...
    weight = weight.to(F16 if scale.dtype == F16 else F32)  # The vector unit has no bfloat16.
    return ((weight if offset is None else weight + offset[rows]) * scale[rows]).to(scale.dtype)


def check_plain_or_transposed(call: Call, names: str) -> None:
    for name, tensor in call.tensors(names):
        dense = tensor.is_contiguous() or (tensor.ndim > 1 and tensor.mT.is_contiguous())
        call.require(dense, name, "must be contiguous or transposed", f"strides {tensor.stride()}")


@operator("npu_quant_matmul", EVERY_CHIP, also="output_dtype", nz="x2")
def quant_matmul(
    call: Call,
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
) -> Compute:
    call.models(x1.dtype in (I8, *FLOAT), "x1", f"products of {x1.dtype}")
    call.dtype("x1 x2", I8)
    call.dtype("offset pertoken_scale", F32)
    call.rank("x1 x2", 2, 6)
    call.not_empty("x1 x2 scale")
    (rows, inner), columns = x1.shape[-2:], x2.shape[-1]
    call.require(x2.shape[-2] == inner, "x2", f"must have {inner} rows", tuple(x2.shape))
    call.size("x1", "a last axis", inner, 1, 65535)
    call.size("x2", "a last axis", columns, 1, 65535)
    call.shape("scale offset", (1,), (columns,))
    call.shape("pertoken_scale", (rows,))
    batched = [(None, 1, columns)] if max(x1.ndim, x2.ndim) == 3 else []
    call.shape("bias", (columns,), *batched)
    dtype = dtype_argument(call, "output_dtype", I8)
    allowed = (I8, F16) if call.chip == "duo" else (I8, F16, BF16, I32)
    call.require(dtype in allowed, "output_dtype", f"must be one of {allowed}", dtype)
    if call.chip == "duo" or dtype in (I8, I32):
        call.absent("pertoken_scale", f"for {dtype} results on this chip")
    if call.chip == "duo" and call.is_nz("x2"):
        call.require(x2.mT.is_contiguous(), "x2", "must be the transpose of an (N, K) NZ weight")
    if dtype != I8:
        call.absent("offset", f"for {dtype} results")
    # Without a per-token scale, the matrix unit itself applies these, from the packed form.
    packed = dtype in (I8, F16) and pertoken_scale is None
    call.dtype("scale", *((F32, I64) if packed else (F32,) if dtype == F16 else (F32, BF16)))
    call.dtype("bias", *((I32,) if packed or dtype == I32 else (I32, F32, dtype)))
    call.models(offset is None or scale.dtype == F32, "offset", "one beside a packed scale")

    def compute() -> Tensor:
        factor = pack_scale(scale, offset) if packed and scale.dtype == F32 else scale
        return dequantised_product(x1, x2, factor, pertoken_scale, bias, dtype)

    return compute


@operator("npu_weight_quant_batchmatmul", EVERY_CHIP, also="inner_precise")
def weight_quant_batchmatmul(
    call: Call,
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
) -> Compute:
    call.dtype("x", *HALF)
    call.dtype("weight", *((I8,) if call.chip == "duo" else (I8, I32)))
    call.models(antiquant_scale.dtype != I64, "antiquant_scale", "packed scales")
    call.dtype("antiquant_scale antiquant_offset", x.dtype)
    call.dtype("bias", F32 if x.dtype == BF16 else F16)
    call.rank("x weight", 2)
    call.not_empty("x weight")
    call.contiguous("bias")
    check_plain_or_transposed(call, "x weight antiquant_scale antiquant_offset")
    call.among("inner_precise", (0, 1))
    (inner, columns), group = unpacked_shape(weight), antiquant_group_size
    call.shape("x", (None, inner))
    call.size("weight", "K and N", max(inner, columns), 1, 65535)
    if group:
        call.size("antiquant_group_size", "a value", group, 32, inner - 1, 32)
        call.shape("antiquant_scale", (-(-inner // group), columns))
    else:
        call.shape("antiquant_scale", (1,), (1, 1), (columns,), (1, columns))
    call.shape("antiquant_offset", antiquant_scale.shape)
    call.shape("bias", (columns,), (1, columns))

    def compute() -> Tensor:
        restored = restore_weight(weight, antiquant_scale, antiquant_offset, group)
        return product(x, restored, bias).to(x.dtype)

    return compute


@operator("npu_transpose_batchmatmul", A2_ONWARD, also="perm_x2 perm_y")
def transpose_batchmatmul(
    call: Call, input: Tensor, weight: Tensor, perm_x1: list[int] | None
) -> Compute:
    call.dtype("input", *FLOAT)
    call.dtype("weight", input.dtype)
    call.rank("input weight", 3)
    call.among("perm_x1", (None, [0, 1, 2], [1, 0, 2]))
    call.among("perm_x2", (None, [0, 1, 2]))
    call.among("perm_y", (None, [1, 0, 2]))
    swapped = perm_x1 == [1, 0, 2]
    x = input.transpose(0, 1) if swapped else input
    batch, _, inner = x.shape
    call.shape("weight", (batch, inner, None))
    call.size("weight", "K", inner, 16, 65535, 16)
    call.size("weight", "N", weight.shape[2], 16, 65535, 16)
    call.size("input", "B * K" if swapped else "B", batch * inner if swapped else batch, 1, 65535)
    return lambda: product(x, weight).transpose(0, 1).to(x.dtype)
