"""Operators that work row by row: norms, rotary embedding, activations and the sampler's cut."""

import torch
import torch_npu
from torch.nn import functional

from ascend_platform import layers
from ascend_platform.mla.rotary import rotate
from ascend_platform.selftest.checks import (
    NPU,
    Checks,
    random,
    rms_norm,
    same,
    same_quantised,
    swiglu,
)

CHECKS = Checks()
_ROWS, _ROW = (37, 1024), (1024,)


@CHECKS.operator("npu_rms_norm")
def _norm(dtype: torch.dtype) -> None:
    given, plain = random(dtype, _ROWS, _ROW)
    same(torch_npu.npu_rms_norm(*given, 1e-6)[0], rms_norm(*plain))


@CHECKS.operator("npu_add_rms_norm")
def _add_norm(dtype: torch.dtype) -> None:
    given, (x, residual, weight) = random(dtype, _ROWS, _ROWS, _ROW)
    normed, _, total = torch_npu.npu_add_rms_norm(*given, 1e-6)
    same(normed, rms_norm(x + residual, weight))
    same(total, x + residual)


@CHECKS.operator("npu_add_rms_norm_quant")
def _add_norm_static(dtype: torch.dtype) -> None:
    given, (x, residual, weight) = random(dtype, _ROWS, _ROWS, _ROW)
    types = (dtype, dtype) if dtype == torch.bfloat16 else (torch.float32, torch.int32)
    scale, offset = torch.full(_ROW, 0.25).to(NPU, types[0]), torch.full(_ROW, 3).to(NPU, types[1])
    values, _, total = torch_npu.npu_add_rms_norm_quant(
        *given, scale, offset, None, epsilon=1e-6, div_mode=True
    )
    same(values, (rms_norm(x + residual, weight) * 4 + 3).round().clamp(-128, 127))
    same(total, x + residual)


@CHECKS.operator("npu_add_rms_norm_dynamic_quant")
def _add_norm_dynamic(dtype: torch.dtype) -> None:
    given, (x, residual, weight) = random(dtype, _ROWS, _ROWS, _ROW)
    values, _, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
        *given, epsilon=1e-6, output_mask=[True, False]
    )
    same_quantised(values, scales, rms_norm(x + residual, weight))
    same(total, x + residual)


@CHECKS.operator("npu_dynamic_quant")
def _quantise(dtype: torch.dtype) -> None:
    given, (x,) = random(dtype, _ROWS)
    values, scales = torch_npu.npu_dynamic_quant(*given)
    same_quantised(values, scales, x)


@CHECKS.operator("npu_swiglu")
def _swiglu(dtype: torch.dtype) -> None:
    given, plain = random(dtype, _ROWS)
    same(torch_npu.npu_swiglu(*given), swiglu(*plain))


@CHECKS.operator("npu_dequant_swiglu_quant")
def _swiglu_dynamic(dtype: torch.dtype) -> None:
    given, plain = random(dtype, _ROWS)
    values, scales = torch_npu.npu_dequant_swiglu_quant(*given, activate_left=True, quant_mode=1)
    same_quantised(values, scales, swiglu(*plain))


@CHECKS.add("npu_gelu")
def _gelu(dtype: torch.dtype) -> None:
    given, plain = random(dtype, _ROWS)
    same(torch_npu.npu_gelu(*given, approximate="none"), functional.gelu(plain[0]))


@CHECKS.operator("npu_mrope")
def _rotary_by_position(dtype: torch.dtype) -> None:
    (query, key, table), (*plain, cache) = random(dtype, (9, 4, 128), (9, 2, 128), (50, 128))
    positions = torch.randint(50, (9,))
    angles = torch.stack(cache[positions].chunk(2, 1)).repeat(1, 1, 2)
    for halves in (True, False):
        results = layers.rotary_embedding.impl_fn(positions.to(NPU), query, key, 128, table, halves)
        for result, x in zip(results, plain, strict=True):
            expected = rotate(x, angles, in_pairs=not halves)
            same(result, expected if halves else expected.unflatten(2, (2, -1)).mT.flatten(2))


@CHECKS.operator("npu_rotary_mul")
def _rotary(dtype: torch.dtype) -> None:
    given, (x, *angles) = random(dtype, (1, 9, 4, 128), (1, 9, 1, 128), (1, 9, 1, 128))
    same(torch_npu.npu_rotary_mul(*given)[0], rotate(x[0], torch.cat(angles)[:, :, 0], False))


@CHECKS.operator("npu_top_k_top_p")
def _cut(_: torch.dtype) -> None:
    # Far enough apart that rounding moves no token across the cut.
    logits = torch.stack([torch.randperm(5000) for _ in range(4)]) * 0.25
    k, p = torch.tensor([1, 5, 50, 1024]).int(), torch.tensor([1.0, 0.8, 0.5, 0.9])
    ranked, order = logits.sort(descending=True)
    ranked[torch.arange(5000) >= k[:, None]] = -torch.inf
    chances = ranked.softmax(1)
    ranked[chances.cumsum(1) - chances >= p[:, None]] = -torch.inf
    kept = torch_npu.npu_top_k_top_p(logits.to(NPU), p.to(NPU), k.to(NPU))
    same(kept, logits.scatter(1, order, ranked))
