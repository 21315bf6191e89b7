"""A multiplication by a number, joined to the addition after it."""

from typing import Any

import torch
from torch._inductor.pattern_matcher import KeywordArg as K
from torch._inductor.pattern_matcher import MatchContext
from torch.fx import Node

from ascend_compiler.fusing import Replacements, Site, fusion
from ascend_compiler.matching import NO_MATCH, Result, either_way
from ascend_compiler.nodes import aten, is_tensor, val


class _Number(K):
    def _match(self, node: Any, ctx: MatchContext) -> Result:
        number = type(val(node)) in (int, float, torch.SymInt, torch.SymFloat)
        return super()._match(node, ctx) if number else NO_MATCH


_SCALED = either_way("aten::mul", K("x"), _Number("factor"))


@fusion("multiply + add", "fuse_muls_add", either_way("aten::add", _SCALED, K("other")))
def scaled_add(site: Site, x: Node, factor: Any, other: Any) -> Replacements | None:
    if not (is_tensor(other) and site.takes(site.anchor, x, other)):
        return None
    # `mul` keeps its number in float32, whereas `add` may convert it to the tensors' type.
    limits = torch.finfo(val(x).dtype)
    if isinstance(factor, Node):  # it varies from call to call
        fits = val(x).dtype != torch.float16
    else:
        fits = limits.tiny <= abs(factor) <= limits.max
    if not fits:
        return None
    return {site.anchor: site.call(aten.add.Tensor, other, x, alpha=factor)}


FUSIONS = (scaled_add,)
