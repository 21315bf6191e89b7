"""Recognises slices of the last dimension."""

from typing import Any

from torch.fx import Node

from ascend_compiler.nodes import arguments, aten, fixed, val


def columns(node: Any) -> tuple[Node, int, int] | None:
    """For `x[..., start:stop]` of a fixed width, however its bounds are spelt: x, start, stop."""
    if getattr(node, "target", None) is not aten.slice.Tensor:
        return None
    x, dim, start, stop, step = arguments(node).values()
    width = fixed(val(x).shape[-1])
    bounds = [bound if bound is None else fixed(val(bound)) for bound in (start, stop)]
    varying = width is None or bounds.count(None) != [start, stop].count(None)
    if varying or step != 1 or dim not in (-1, val(x).dim() - 1):
        return None
    assert width is not None
    return x, *slice(*bounds).indices(width)[:2]


def whole_of(first: Any, second: Any) -> Node | None:
    """The tensor whose two equal halves these are, in this order."""
    left, right = columns(first), columns(second)
    if left is None or right is None:
        return None
    x, half = left[0], left[2]
    halves = (*left, *right) == (x, 0, half, x, half, 2 * half)
    return x if halves and fixed(val(x).shape[-1]) == 2 * half else None
