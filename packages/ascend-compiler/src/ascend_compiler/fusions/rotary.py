"""Rotary embedding spelt out in torch, with the two halves of a head as the pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch._inductor.pattern_matcher import KeywordArg as K
from torch._inductor.pattern_matcher import Match, PatternExpr
from torch.fx import Node

from ascend_compiler.fusing import Replacements, Site, fusion
from ascend_compiler.fusions.rope_call import NO_NORMS, Rope
from ascend_compiler.matching import AnyOf, Call, either_way
from ascend_compiler.nodes import aten, is_tensor, known, npu, same_shape, val
from ascend_compiler.slices import columns, whole_of


def _joined(first: PatternExpr, second: PatternExpr, dim: str) -> PatternExpr:
    return AnyOf(*(Call(f"aten::{name}", [first, second], K(dim)) for name in ("cat", "concat")))


def _times(a: str, b: str) -> PatternExpr:
    return Call("aten::mul", K(a), K(b))


# x * cos + cat(-x2, x1) * sin, as in transformers. Either factor of the first product may be x.
_WHOLE = either_way(
    "aten::add",
    _times("a", "b"),
    either_way("aten::mul", _joined(Call("aten::neg", K("x2")), K("x1"), "dim"), K("sin")),
)
# cat(x1 * cos - x2 * sin, x2 * cos + x1 * sin), as in vLLM.
_BY_HALVES = _joined(
    Call("aten::sub", _times("x1", "cos"), _times("x2", "sin")),
    Call("aten::add", _times("x2", "cos"), _times("x1", "sin")),
    "dim",
)
_ROTATED = AnyOf(_WHOLE, _BY_HALVES)
_PARTLY_ROTATED = AnyOf(_joined(_ROTATED, K("rest"), "outer_dim"), _ROTATED)

# npu_rotary_mul's layouts of x -> the shapes that it takes for cos and sin, less the last size.
_LAYOUTS = {
    "BNS": ("11S", "B1S", "BNS"),
    "BSN": ("1S1", "BS1", "BSN"),
    "SBN": ("S11", "SB1", "SBN"),
    "SN": ("S1", "SN"),
}


@dataclass(frozen=True)
class _Rotation:
    x: Node
    cos: Node
    sin: Node
    size: int  # the rotated channels of each head

    @property
    def angle_shape(self) -> list[Any]:
        """That of cos and sin, with as many dimensions as x."""
        return [1] * (val(self.x).dim() - val(self.cos).dim()) + list(val(self.cos).shape)


def _rotation(site: Site, out: Node, captured: dict[str, Any]) -> _Rotation | None:
    x, sin = whole_of(captured["x1"], captured["x2"]), captured["sin"]
    cos: Any = captured.get("cos")
    if x is None:
        return None
    size = val(x).shape[-1]
    if cos is None and x in (factors := (captured["a"], captured["b"])):
        cos = factors[x is factors[0]]
    if "rest" in captured:
        head, rest = columns(x), columns(captured["rest"])
        if head is None or head[1] != 0 or rest != (head[0], size, val(head[0]).shape[-1]):
            return None
        x = head[0]
    dims = (captured["dim"], captured.get("outer_dim", -1))
    fits = (
        is_tensor(cos)
        and site.takes(out, x, cos, sin)
        and all(dim in (-1, val(x).dim() - 1) for dim in dims)
        and same_shape(val(out).shape, val(x).shape)
        and same_shape(val(cos).shape, val(sin).shape)
        and known(val(cos).shape[-1] == (size // 2 if "cos" in captured else size))
    )
    return _Rotation(x, cos, sin, int(size)) if fits and val(x).dim() in (3, 4) else None


@fusion("rotary", "fuse_rope", _PARTLY_ROTATED)
def q_and_k(site: Site, **captured: Any) -> Replacements | None:
    k = _rotation(site, site.anchor, captured)
    if k is None or (found := _partner(site, k)) is None:
        return None
    q_out, q = found
    shapes = [list(val(q.x).shape), list(val(k.x).shape), k.angle_shape]
    # Heads come before or after the tokens. With one token both fit, and the larger size is heads.
    swaps = sorted((True, False), key=lambda swap: known(shapes[0][-3 if swap else -2] == 1))
    swap = next((swap for swap in swaps if _is_token_major(shapes, swap)), None)
    if swap is None:
        return None

    def swapped(x: Node) -> Node:
        return site.call(aten.transpose.int, x, -3, -2) if swap else x

    rows = (math.prod(k.angle_shape[:-1]), int(k.angle_shape[-1]))
    cos, sin = (site.reshape(x, rows) for x in (k.cos, k.sin))
    inputs = swapped(q.x), swapped(k.x)
    settings = (*NO_NORMS, int(shapes[1][-1]), k.size, False)
    rope = Rope(inputs[0], inputs[1], cos, sin, None, *settings)
    if not rope.fits(site, token_dims=len(shapes[0]) - 2):
        return None
    results = rope.flat(site, token_dims=len(shapes[0]) - 2).emit(site)
    new = (swapped(site.reshape(y, val(x).shape, x)) for y, x in zip(results, inputs, strict=True))
    return dict(zip((q_out, site.anchor), new, strict=True))


def _partner(site: Site, k: _Rotation) -> tuple[Node, _Rotation] | None:
    """The nearest earlier rotation by the same angles."""
    angles = (_origin(k.cos), _origin(k.sin))
    node = site.anchor.prev
    while node is not angles[0]:
        match = node not in site.covered and _PARTLY_ROTATED.match(node)
        q = _rotation(site, node, match.kwargs) if isinstance(match, Match) else None
        if (
            q is not None
            and (_origin(q.cos), _origin(q.sin), q.size) == (*angles, k.size)
            and same_shape(q.angle_shape, k.angle_shape)
            and same_shape(val(q.x).shape[-1:], val(k.x).shape[-1:])
        ):
            assert isinstance(match, Match)
            site.covered.update(match.nodes)
            return node, q
        node = node.prev
    return None


def _origin(node: Any) -> Node:
    while node.target in (aten.reshape.default, aten.unsqueeze.default):
        node = node.args[0]
    return node


def _is_token_major(shapes: Sequence[list[Any]], swap: bool) -> bool:
    """Whether q and k are [*tokens, heads, size], and the angles cycle through those tokens."""
    heads = -3 if swap else -2
    q, k, angles = (shape[:heads] + shape[heads + 1 : -1] for shape in shapes)
    while angles and known(angles[0] == 1):
        angles = angles[1:]
    cycles = same_shape(angles, k[len(k) - len(angles) :])
    return cycles and same_shape(q, k) and known(shapes[2][heads] == 1)


@fusion("rotary", "fuse_rope", _WHOLE)
def alone(site: Site, **captured: Any) -> Replacements | None:
    found = _rotation(site, site.anchor, captured)
    if found is None or not site.chip.has("npu_rotary_mul"):
        return None
    shape, angles = val(found.x).shape, found.angle_shape
    if not any(_has_layout(site, layout, shape, angles) for layout in _LAYOUTS):
        return None
    cos, sin = (site.reshape(x, angles) for x in (found.cos, found.sin))
    return {site.anchor: site.call(npu.npu_rotary_mul.default, found.x, cos, sin)}


def _has_layout(site: Site, layout: str, shape: Sequence[Any], angles: Sequence[Any]) -> bool:
    if len(layout) != len(shape) - 1:
        return False
    sizes = {"1": 1, "B": 1} | dict(zip(layout, shape, strict=False))
    forms = _LAYOUTS[layout]
    if not site.chip.has("npu_rotary_mul with any head size"):
        if len(shape) != 4 or shape[-1] != 128 or not known(sizes["B"] * sizes["N"] <= 1024):
            return False
        forms = forms[:1]
    return (
        shape[-1] < 896
        and all(known(sizes[letter] < 1000) for letter in "BN")
        and any(same_shape(angles[:-1], [sizes[letter] for letter in form]) for form in forms)
    )


FUSIONS = (q_and_k, alone)
