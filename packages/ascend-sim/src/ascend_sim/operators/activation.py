"""SwiGLU, GELU and their kin."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_sim.operators.contract import FLOAT, Call
from ascend_sim.operators.registry import A2_ONWARD, EVERY_CHIP, Compute, operator


def swish_gate(x: Tensor, dim: int = -1, left: bool = True) -> Tensor:
    first, second = x.float().chunk(2, dim)
    return functional.silu(first) * second if left else functional.silu(second) * first


@operator("npu_swiglu", EVERY_CHIP, source="op-plugin (beta) torch_npu-npu_swiglu.md")
def swiglu(call: Call, self: Tensor, dim: int) -> Compute:
    call.dtype("self", *FLOAT)
    call.rank("self", 1, 8)
    call.not_empty("self")
    call.contiguous("self")
    call.size("self", "a split axis", self.shape[dim], step=32 if call.chip == "duo" else 2)
    return lambda: swish_gate(self, dim).to(self.dtype)
