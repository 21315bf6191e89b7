"""RMSNorm, optionally after a residual add, with static or per-token int8 quantising."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compiler.kernels.int8 import quantized, rounded, scaled
from ascend_compiler.kernels.launching import contiguous, dense_rows, grid, padded
from ascend_core import Launch, kernel
from ascend_core.language import tl

_MAX_WIDTH = 8192
_MAX_ROW_BYTES = 112 * 1024  # an A5 keeps two copies of each row-wide operand in 248 KiB


def fits_on_chip(width: int, *operands: Tensor | None) -> bool:
    """Whether a whole row does. Name the residual twice, because the sum is as large."""
    wide = (x.element_size() for x in operands if x is not None and x.shape[-1] != 1)
    return width <= _MAX_WIDTH and padded(width) * sum(wide) <= _MAX_ROW_BYTES


def norm_quant(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    scale: Tensor | None,
    offset: Tensor | None,
    divide: bool,
) -> list[Tensor]:
    """The int8 result, then the per-token scales if `scale` is None, then any x + residual."""
    launch = _launch(x, residual, weight, bias, eps, scale, offset, divide)
    if launch.grid[0]:
        norm_quant_kernel[launch.grid](*launch.args)
    return [out for out in launch.args[6:9] if out is not None]


def outputs(x: Tensor, residual: Tensor | None, scale: Tensor | None) -> list[Tensor | None]:
    return [
        x.new_empty(x.shape, dtype=torch.int8),
        x.new_empty(x.shape[:-1], dtype=torch.float32) if scale is None else None,
        None if residual is None else x.new_empty(x.shape),
    ]


def _launch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    scale: Tensor | None,
    offset: Tensor | None,
    divide: bool,
) -> Launch:
    results = outputs(x, residual, scale)
    x = dense_rows(x.flatten(0, -2))
    residual = None if residual is None else dense_rows(residual.flatten(0, -2))
    vectors = contiguous(weight, bias, scale, offset)
    rows, width = x.shape
    sizes = (rows, x.stride(0), 0 if residual is None else residual.stride(0))
    constants = (divide, scale is not None and scale.numel() > 1, width, padded(width))
    return Launch(grid(x.device, rows), (x, residual, *vectors, *results, eps, *sizes, *constants))


def _reference(_grid: tuple[int, ...], *args: Any) -> None:
    x, residual, weight, bias, scale, offset, out, scale_out, sum_out, eps = args[:10]
    divide = args[13]
    x = x.float()
    if residual is not None:
        x = x + residual.float()
        sum_out.copy_(x.view(sum_out.shape))
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()
    if bias is not None:
        y = y + bias.float()
    if scale is None:
        scale = y.abs().amax(-1, keepdim=True) / 127
        scale_out.copy_(scale.view(scale_out.shape))
        scale, divide = scale.clamp(min=1e-30), True
    out.copy_(quantized(y, scale, offset, divide).view(out.shape))


def _samples() -> Iterator[Launch]:
    x, residual = torch.randn(2, 5, 5120).bfloat16()
    x[1] = 0
    weight, bias, offset = torch.randn(3, 5120).bfloat16()
    scale = torch.rand(5120).bfloat16() * 30
    narrow = (x[:, :200].half(), residual[:, :200].half(), weight[:200].half())
    for args in (
        (x, None, weight, None, 1e-6, None, None, False),
        (x, residual, weight, bias, 1e-5, scale, offset, False),
        (*narrow, None, 1e-6, torch.tensor([0.03]), torch.tensor([3], dtype=torch.int8), True),
    ):
        yield Launch((2,), _launch(*args).args)


# fmt: off
@kernel(_reference, _samples, do_not_specialize=["rows"])
def norm_quant_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    scale: tl.tensor, offset: tl.tensor, out: tl.tensor, scale_out: tl.tensor, sum_out: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, x_stride: tl.tensor, residual_stride: tl.tensor,
    DIVIDE: tl.constexpr, PER_COLUMN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    column = tl.arange(0, BLOCK)
    live = column < WIDTH
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        y = tl.load(x + row * x_stride + column, live, 0).to(tl.float32)
        if residual is not None:
            y += tl.load(residual + row * residual_stride + column, live, 0).to(tl.float32)
            tl.store(sum_out + row * WIDTH + column, y, live)
        y *= tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps)
        y *= tl.load(weight + column, live, 0).to(tl.float32)
        if bias is not None:
            y += tl.load(bias + column, live, 0).to(tl.float32)
        if scale is None:
            step = tl.max(tl.abs(y), 0) / 127
            tl.store(scale_out + row, step)
            y *= 1 / tl.maximum(step, 1e-30)
        else:
            y = scaled(y, scale, offset, column, live, DIVIDE, PER_COLUMN)
        tl.store(out + row * WIDTH + column, rounded(y), live)
