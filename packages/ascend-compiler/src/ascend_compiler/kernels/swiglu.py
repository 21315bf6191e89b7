"""SwiGLU on two separate tensors, optionally with static int8 quantising."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compiler.kernels.int8 import quantized, rounded, scaled
from ascend_compiler.kernels.launching import TILE, contiguous, dense_rows, grid, padded
from ascend_core import Launch, kernel
from ascend_core.language import tl


def swiglu(
    gate: Tensor, up: Tensor, scale: Tensor | None, offset: Tensor | None, divide: bool
) -> Tensor:
    """silu(gate) * up. With a scale, of one value or one per column, the result is int8."""
    launch = _launch(gate, up, scale, offset, divide)
    if launch.grid[0]:
        swiglu_kernel[launch.grid](*launch.args)
    return launch.args[2]


def _launch(
    gate: Tensor, up: Tensor, scale: Tensor | None, offset: Tensor | None, divide: bool
) -> Launch:
    out = gate.new_empty(gate.shape, dtype=gate.dtype if scale is None else torch.int8)
    width = gate.shape[-1]
    gate, up = (dense_rows(x.flatten(0, -2)) for x in (gate, up))
    scale, offset = contiguous(scale, offset)
    block = min(padded(width), TILE)
    blocks = -(-width // block)
    items = gate.shape[0] * blocks
    tensors = (gate, up, out, scale, offset)
    sizes = (items, blocks, width, gate.stride(0), up.stride(0))
    per_column = scale is not None and scale.numel() > 1
    return Launch(grid(gate.device, items), (*tensors, *sizes, divide, per_column, block))


def _reference(_grid: tuple[int, ...], *args: Any) -> None:
    gate, up, out, scale, offset = args[:5]
    y = (torch.nn.functional.silu(gate.float()) * up.float()).to(gate.dtype)
    out.copy_((y if scale is None else quantized(y, scale, offset, args[10])).view(out.shape))


def _samples() -> Iterator[Launch]:
    gate, up = torch.randn(3, 2 * 4800).bfloat16().chunk(2, -1)
    scale, offset = torch.rand(4800).bfloat16() * 20, torch.randn(4800).bfloat16()
    for args in (
        (gate, up, None, None, False),
        (gate, up, scale, offset, False),
        (gate[:, :100].half(), up[:, :100].half(), torch.tensor([0.03]), None, True),
    ):
        yield Launch((2,), _launch(*args).args)


# fmt: off
@kernel(_reference, _samples, do_not_specialize=["items"])
def swiglu_kernel(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, scale: tl.tensor, offset: tl.tensor,
    items: tl.tensor, blocks: tl.tensor, width: tl.tensor,
    gate_stride: tl.tensor, up_stride: tl.tensor,
    DIVIDE: tl.constexpr, PER_COLUMN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        row = tl.cast(item // blocks, tl.int64)
        column = item % blocks * BLOCK + tl.arange(0, BLOCK)
        live = column < width
        x = tl.load(gate + row * gate_stride + column, live, 0).to(tl.float32)
        y = x * tl.sigmoid(x) * tl.load(up + row * up_stride + column, live, 0).to(tl.float32)
        if scale is not None:
            y = rounded(scaled(y, scale, offset, column, live, DIVIDE, PER_COLUMN))
        tl.store(out + row * width + column, y, live)
