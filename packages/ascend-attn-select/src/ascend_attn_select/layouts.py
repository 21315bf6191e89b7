"""Axis orders: B batch, S sequence, N heads, D head size, H = N * D, T = B * S."""

from collections.abc import Callable, Sequence

from torch import Tensor

LAYOUTS = ("BNSD", "BSND", "BSH", "TND")


def convert(tensor: Tensor, source: str, target: str, batch: int, size: int) -> Tensor:
    """A view where the strides allow one. `batch` and `size` split T and H."""
    if source == target:
        return tensor
    if source == "BNSD":
        tensor = tensor.transpose(1, 2)
    elif source == "BSH":
        tensor = tensor.unflatten(2, (-1, size))
    elif source == "TND":
        tensor = tensor.unflatten(0, (batch, -1))
    if target == "BNSD":
        return tensor.transpose(1, 2)
    if target == "BSH":
        return tensor.flatten(2)
    return tensor.flatten(0, 1) if target == "TND" else tensor


def batch_heads_length_size(values: Sequence[int], layout: str) -> tuple[int, ...]:
    """A shape in BNSD order."""
    if layout == "TND":
        return 1, values[1], values[0], values[2]
    return tuple(values) if layout == "BNSD" else (values[0], values[2], values[1], values[3])


def memory_order(strides: Sequence[int], layout: str) -> str:
    """BNSD or BSND: which of heads and tokens is the outer axis in memory."""
    _, head_stride, token_stride, _ = batch_heads_length_size(strides, layout)
    return "BSND" if token_stride > head_stride else "BNSD"


def in_order(tensor: Tensor, layout: str, order: str) -> Tensor:
    """The same tensor, densely stored in `order`."""
    if layout == "TND" or layout == order:
        return tensor.contiguous()
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def allocate(make: Callable[..., Tensor], shape: Sequence[int], layout: str, order: str) -> Tensor:
    """`make(shape)` for a BNSD shape, stored in `order` and seen as `layout`."""
    return convert(make(batch_heads_length_size(shape, order)), order, layout, shape[0], shape[3])
