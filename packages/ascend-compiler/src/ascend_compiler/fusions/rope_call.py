"""One description of every operator that rotates q and k together."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch._inductor.pattern_matcher import Match, MatchContext, PatternExpr
from torch._ops import OpOverload
from torch.fx import Node

from ascend_compiler.fusing import Site
from ascend_compiler.kernels.rope import MAX_HEAD_SIZE, rope_kernel
from ascend_compiler.matching import NO_MATCH, Result
from ascend_compiler.nodes import arguments, aten, fixed, name_of, same_shape, val
from ascend_compiler.ops import ROPE

NO_NORMS = (None, None, 0.0, 0.0)


@dataclass(frozen=True)
class Rope:
    """The arguments of `kernels.rope.rope`, in order. q and k need only reshape to its layout."""

    q: Node
    k: Node
    cos: Node
    sin: Node | None
    positions: Node | None
    q_weight: Node | None
    k_weight: Node | None
    q_eps: Any
    k_eps: Any
    head_size: int
    rotary_size: int
    interleaved: bool

    def widths(self, token_dims: int = 1) -> list[int | None]:
        return [fixed(math.prod(val(x).shape[token_dims:])) for x in (self.q, self.k)]

    def fits(self, site: Site, token_dims: int = 1) -> bool:
        tokens = [val(x).shape[:token_dims] for x in (self.q, self.k)]
        return (
            site.takes(self.q, self.k)
            and site.takes(self.cos)
            and same_shape(*tokens)
            and all(width and width % self.head_size == 0 for width in self.widths(token_dims))
            and 0 < self.rotary_size <= self.head_size <= MAX_HEAD_SIZE
            # The chip moves memory in blocks of 32 bytes.
            and self.head_size % 16 == self.rotary_size % 16 == 0
            and site.can_launch(rope_kernel)
        )

    def flat(self, site: Site, token_dims: int = 1) -> "Rope":
        tokens = math.prod(val(self.q).shape[:token_dims])
        q, k = (
            as_rows(site, x, tokens, width)
            for x, width in zip((self.q, self.k), self.widths(token_dims), strict=True)
        )
        return replace(self, q=q, k=k)

    def emit(self, site: Site, operator: OpOverload = ROPE, *more: Any) -> list[Node]:
        """The new q and k, as [tokens, heads, head_size]."""
        return site.results(operator, *vars(self.flat(site)).values(), *more)


def as_rows(site: Site, x: Any, tokens: Any, width: int | None) -> Node:
    """The kernel reads rows where they lie, so copies made for the vendor's operators can go."""
    while x.target in (aten.reshape.default, aten.contiguous.default):
        site.covered.add(x)
        x = x.args[0]
    return site.reshape(x, (tokens, width))


def shaped_like(site: Site, results: list[Node], old: Node) -> list[Node]:
    return [site.reshape(new, x.shape) for new, x in zip(results, val(old), strict=True)]


class AnyRope(PatternExpr):
    """Captures the operator's node as `node`, and its description as `rope`."""

    def _match(self, node: Any, ctx: MatchContext) -> Result:
        if (rope := _described(node)) is None:
            return NO_MATCH
        match = Match(ctx, self, kwargs={"node": node, "rope": rope})
        match.nodes.append(node)
        return match


def _described(node: Any) -> Rope | None:
    name = name_of(node)
    if name == "ascend_compiler::rope":
        return Rope(*node.args)
    if name not in ("vllm_ir::rotary_embedding", "npu::npu_mrope"):
        return None
    given = arguments(node)
    table, positions = given["cos_sin_cache"], given["positions"]
    head_size, rotary_size = fixed(val(given["head_size"])), fixed(val(table).shape[-1])
    plain = not any(given.get("mrope_section") or ()) and val(positions).dim() == 1
    if not (plain and head_size and rotary_size and val(table).dim() == 2):
        return None
    interleaved = not given.get("is_neox", given.get("rotary_mode") in ("half", None))
    q, k = given["query"], given["key"]
    return Rope(q, k, table, None, positions, *NO_NORMS, head_size, rotary_size, interleaved)
