"""Fused norm, rotary and activation operators, each used only within its documented limits.

Importing this file registers them; vLLM does so through `import_ir_kernels`.
"""

import torch_npu
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.activation import GELU, SiluAndMul
from vllm.model_executor.layers.attention import MMEncoderAttention

from ascend_core import current_chip
from ascend_platform.attention.encoder import ImageAttention

_HAS_MROPE = current_chip().has("npu_mrope")


def _norm_fits(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if weight is None or variance_size is not None:
        return False
    return weight.dtype == x.dtype and weight.shape == x.shape[-1:]


@ir.ops.rms_norm.register_impl("ascend", supports_args=_norm_fits)
def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon)[0]


def _add_norm_fits(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return x_residual.dtype == x.dtype and _norm_fits(x, weight, epsilon, variance_size)


@ir.ops.fused_add_rms_norm.register_impl("ascend", supports_args=_add_norm_fits)
def fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    normed, _, total = torch_npu.npu_add_rms_norm(x, x_residual, weight, epsilon)
    return normed, total


def _rotary_fits(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> bool:
    aligned = head_size % 32 == 0 and cos_sin_cache.shape[1] % 32 == 0
    return aligned and positions.dim() == 1 and query.dtype == key.dtype == cos_sin_cache.dtype


@ir.ops.rotary_embedding.register_impl("ascend", supported=_HAS_MROPE, supports_args=_rotary_fits)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    rotated_query, rotated_key = torch_npu.npu_mrope(
        positions[: query.shape[0]],
        query.flatten(1),
        key.flatten(1),
        cos_sin_cache,
        head_size,
        rotary_mode="half" if is_neox else "interleave",
    )
    return rotated_query.view_as(query), rotated_key.view_as(key)


class SwiGlu(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        # The 310P's kernel needs this alignment, and every real model has it.
        return (
            torch_npu.npu_swiglu(x.contiguous())
            if x.shape[-1] % 32 == 0
            else self.forward_native(x)
        )


class ExactGelu(GELU):
    def forward_oot(self, x: Tensor) -> Tensor:
        # Before the A5, torch's own gives the tanh form whichever is asked for.
        return torch_npu.npu_gelu(x, approximate="none")


for _theirs, _ours in (
    (SiluAndMul, SwiGlu),
    (GELU, ExactGelu),
    (MMEncoderAttention, ImageAttention),
):
    _theirs.register_oot(_ours)
    # That renames the operator, and `custom_ops` entries such as "+silu_and_mul" would miss it.
    _ours.name = _theirs.name
