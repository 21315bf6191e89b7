"""The last step of every kernel that quantises to int8, in torch and in Triton."""

from __future__ import annotations

import torch
from torch import Tensor

from ascend_core.language import helper, tl


def quantized(y: Tensor, scale: Tensor, offset: Tensor | None, divide: bool) -> Tensor:
    """The reference for `rounded(scaled(...))`."""
    y = y.float() / scale.float() if divide else y.float() * scale.float()
    return (y if offset is None else y + offset.float()).round().clamp(-128, 127).to(torch.int8)


@helper
def scaled(
    y: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    DIVIDE: tl.constexpr,
    PER_COLUMN: tl.constexpr,
) -> tl.tensor:
    factor = tl.load(scale + column, live, 1) if PER_COLUMN else tl.load(scale)
    y = y / factor.to(tl.float32) if DIVIDE else y * factor.to(tl.float32)
    if offset is not None:
        shift = tl.load(offset + column, live, 0) if PER_COLUMN else tl.load(offset)
        y += shift.to(tl.float32)
    return y


@helper
def rounded(y: tl.tensor) -> tl.tensor:
    # Adding 1.5 * 2**23 leaves no bits for the fraction, so it rounds half to even.
    return tl.minimum(tl.maximum(y, -128.0), 127.0) + 12582912.0 - 12582912.0
