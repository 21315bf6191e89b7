"""SwiGLU, GELU and their kin."""

import os

from torch import Tensor
from torch.nn import functional

from ascend_sim.operators.contract import FLOAT, Call
from ascend_sim.operators.registry import EVERY_CHIP, Compute, operator


def swish_gate(x: Tensor, dim: int = -1, left: bool = True) -> Tensor:
    first, second = x.float().chunk(2, dim)
    return functional.silu(first) * second if left else functional.silu(second) * first


@operator("npu_swiglu", EVERY_CHIP, source="op-plugin (beta) torch_npu-npu_swiglu.md")
def swiglu(call: Call, input: Tensor, dim: int) -> Compute:
    call.dtype("input", *FLOAT)
    call.rank("input", 1, 8)
    call.not_empty("input")
    call.contiguous("input")
    call.size("input", "a split axis", input.shape[dim], step=32 if call.chip == "duo" else 2)
    return lambda: swish_gate(input, dim).to(input.dtype)


@operator("npu_gelu", EVERY_CHIP)
def gelu(call: Call, input: Tensor, approximate: str) -> Compute:
    call.dtype("input", *FLOAT)
    call.among("approximate", ("none", "tanh"))
    return lambda: functional.gelu(input, approximate=approximate)


@operator("aten::gelu", EVERY_CHIP, source="op-plugin torch_npu-npu_gelu.md", nz="self")
def aten_gelu(call: Call, self: Tensor, approximate: str) -> Compute:
    """Before A5, torch_npu uses the tanh form whichever is asked for."""
    heeded = call.chip == "a5" or os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"
    call.dtype("self", *FLOAT)
    return lambda: functional.gelu(self, approximate=approximate if heeded else "tanh")


@operator("npu_fast_gelu", EVERY_CHIP)
def fast_gelu(call: Call, input: Tensor) -> Compute:
    call.dtype("input", *FLOAT)
    return lambda: (input * (1.702 * input.float()).sigmoid()).to(input.dtype)


def _gelu_gate(gate: Tensor, linear: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    active = functional.gelu(gate.float(), approximate=approximate)
    return (active * linear).to(gate.dtype), active.to(gate.dtype)


@operator("npu_gelu_mul", EVERY_CHIP)
def gelu_mul(call: Call, input: Tensor, approximate: str) -> Compute:
    call.dtype("input", *FLOAT)
    call.rank("input", 2, 8)
    call.among("approximate", ("none", "tanh"))
    call.size("input", "a last axis", input.shape[-1], 2, 1024, 2)
    call.size("input", "a row count", input.shape[:-1].numel(), 0, 200000)
    gate, linear = input.chunk(2, -1)
    return lambda: _gelu_gate(gate, linear, approximate)[0]


@operator("npu_geglu", EVERY_CHIP, source="its docstring")
def geglu(call: Call, input: Tensor, dim: int, approximate: int, activate_left: bool) -> Compute:
    call.dtype("input", *FLOAT)
    call.among("approximate", (0, 1))
    call.size("input", "a split axis", input.shape[dim], step=2)
    gate, linear = input.chunk(2, dim)[:: 1 if activate_left else -1]
    return lambda: _gelu_gate(gate, linear, "tanh" if approximate else "none")


@operator("npu_silu", EVERY_CHIP, source="op-plugin (beta) torch_npu-npu_silu.md")
def silu(call: Call, input: Tensor) -> Compute:
    call.dtype("input", *FLOAT)
    return lambda: functional.silu(input)
