"""RMS and layer normalisation, alone and after a residual add."""

import torch
from torch import Tensor

from ascend_sim.operators.contract import F32, FLOAT, Call
from ascend_sim.operators.registry import A2_ONWARD, EVERY_CHIP, Compute, operator

_RMS_PAGE = "op-plugin (beta) torch_npu-npu_rms_norm.md"


def normalise(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """RMS-normalise in float32; also give the reciprocal RMS."""
    x = x.float()
    rstd = (x * x).mean(tuple(range(-gamma.ndim, 0)), keepdim=True).add_(epsilon).rsqrt_()
    return (x * rstd).mul_(gamma), rstd


def check_gamma(call: Call, x: Tensor, gamma: Tensor) -> None:
    call.rank("gamma", 1, x.ndim)
    call.shape("gamma", x.shape[-gamma.ndim :])
    if call.chip == "duo":
        call.size("gamma", "a last axis, in bytes, of", x.shape[-1] * x.element_size(), 32)


def check_residual(call: Call, x1: Tensor, gamma: Tensor) -> None:
    call.dtype("x1", *FLOAT)
    call.dtype("x2 gamma", x1.dtype)
    call.rank("x1", 1, 8)
    call.shape("x2", x1.shape)
    call.not_empty("x1")
    check_gamma(call, x1, gamma)


@operator("npu_rms_norm", EVERY_CHIP, source=_RMS_PAGE)
def rms_norm(call: Call, input: Tensor, gamma: Tensor, epsilon: float) -> Compute:
    call.dtype("input", *FLOAT)
    call.dtype("gamma", *((input.dtype,) if call.chip == "duo" else (input.dtype, F32)))
    call.rank("input", 2, 8)
    check_gamma(call, input, gamma)

    def compute() -> tuple[Tensor, Tensor]:
        y, rstd = normalise(input, gamma, epsilon)
        return y.to(input.dtype), rstd

    return compute


@operator("npu_gemma_rms_norm", A2_ONWARD, source="its docstring")
def gemma_rms_norm(call: Call, input: Tensor, gamma: Tensor, epsilon: float) -> Compute:
    call.dtype("input", *FLOAT)
    call.dtype("gamma", input.dtype)
    call.contiguous("input gamma")
    call.not_empty("input")
    check_gamma(call, input, gamma)

    def compute() -> tuple[Tensor, Tensor]:
        y, rstd = normalise(input, gamma.float() + 1, epsilon)
        return y.to(input.dtype), rstd

    return compute


@operator("npu_add_rms_norm", EVERY_CHIP)
def add_rms_norm(call: Call, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Compute:
    check_residual(call, x1, gamma)

    def compute() -> tuple[Tensor, Tensor | None, Tensor]:
        total = x1 + x2
        y, rstd = normalise(total, gamma, epsilon)
        return y.to(x1.dtype), None if call.chip == "duo" else rstd, total

    return compute


@operator("npu_add_layer_norm", EVERY_CHIP, source="op-plugin test_npu_add_layer_norm.py")
def add_layer_norm(
    call: Call,
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
    additional_output: bool,
) -> Compute:
    call.models(x1.dtype == x2.dtype == gamma.dtype, "x2", "mixed dtypes")
    check_residual(call, x1, gamma)
    call.dtype("beta", x1.dtype)
    call.shape("beta", gamma.shape)

    def compute() -> tuple[Tensor | None, ...]:
        total = x1 + x2
        y, mean, rstd = torch.native_layer_norm(
            total.float(), gamma.shape, gamma.float(), beta.float(), epsilon
        )
        statistics = (None, None) if call.chip == "duo" else (mean, rstd)
        return y.to(x1.dtype), *statistics, total if additional_output else None

    return compute
