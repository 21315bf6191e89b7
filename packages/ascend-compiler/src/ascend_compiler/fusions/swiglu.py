"""SwiGLU: silu(gate) * up."""

from typing import Any

from torch._inductor.pattern_matcher import KeywordArg as K
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node

from ascend_compiler.fusing import Replacements, Site, fusion
from ascend_compiler.kernels.swiglu import swiglu_kernel
from ascend_compiler.matching import AnyOf, Call, either_way
from ascend_compiler.nodes import aten, known, npu, same_shape, val
from ascend_compiler.ops import SWIGLU
from ascend_compiler.slices import whole_of

_SILU = AnyOf(
    Call("aten::silu", K("gate")),
    either_way("aten::mul", K("gate"), Call("aten::sigmoid", K("gate"))),
)


@fusion("swiglu", "fuse_swiglu", either_way("aten::mul", _SILU, K("up")))
def swiglu(site: Site, gate: Node, up: Any) -> Replacements | None:
    if not (site.takes(gate, up) and same_shape(val(gate).shape, val(up).shape)):
        return None
    whole = whole_of(gate, up)
    # The 300I Duo's operator needs this alignment; elsewhere our kernel takes the other widths.
    if (
        whole is not None
        and is_contiguous_or_false(val(whole))
        and known(val(whole).shape[-1] % 32 == 0)
    ):
        return {
            site.anchor: site.call(
                npu.npu_swiglu.default, site.call(aten.contiguous.default, whole)
            )
        }
    if val(gate).dim() > 1 and site.can_launch(swiglu_kernel):
        return {site.anchor: site.call(SWIGLU, gate, up, None, None, False)}
    return None


FUSIONS = (swiglu,)
