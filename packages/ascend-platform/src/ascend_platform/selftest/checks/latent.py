"""The operators of multi-head latent attention."""

from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_platform.mla import LATENT, ROPE
from ascend_platform.mla.attention import LatentAttention
from ascend_platform.mla.metadata import Absorbed, Expanded, LatentMetadata
from ascend_platform.mla.rotary import rotate
from ascend_platform.quantisation.packing import to_nz
from ascend_platform.selftest.checks import (
    CHAINED,
    NPU,
    QUANTISED,
    Check,
    Checks,
    lacking,
    random,
    rms_norm,
    same,
)
from ascend_platform.selftest.checks.attention import BLOCK, SLOTS, expected_attention, metadata

CHECKS = Checks()
_HEADS, _SIZE = 16, 128
_WRITTEN = torch.tensor([200, 3, 129, 77, 255])


def _layer(dtype: torch.dtype) -> tuple[LatentAttention, Tensor, Tensor]:
    """With its matrices on the CPU: [heads, 128, 512] for the keys, and for the values."""
    layer = LatentAttention("", _HEADS, (_SIZE + ROPE) ** -0.5, _SIZE, _SIZE)
    weight = (torch.randn(_HEADS, 2, _SIZE, LATENT) * LATENT**-0.5).to(dtype)
    layer.take_weight(weight.view(-1, LATENT).to(NPU), None)
    layer.kv_cache = torch.zeros(10, 1, BLOCK, LATENT + ROPE, dtype=dtype, device=NPU)
    return layer, weight[:, 0].float(), weight[:, 1].float()


def _angles(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    turn = (torch.rand(len(_WRITTEN), ROPE // 2) * 6).repeat(1, 2)
    angles = torch.stack((turn.cos(), turn.sin())).to(dtype)
    return angles.to(NPU), angles.float()


def _same_cache(layer: LatentAttention, kv: Tensor, weight: Tensor, angles: Tensor) -> None:
    latent, key = kv.split([LATENT, ROPE], 1)
    rows = rms_norm(latent, weight), rotate(key[:, None], angles, in_pairs=True)[:, 0]
    for plane, expected in zip(layer.planes(), rows, strict=True):
        same(plane.cpu().flatten(0, 1)[_WRITTEN], expected, CHAINED)


@CHECKS.operator("npu_transpose_batchmatmul")
def _projections(dtype: torch.dtype) -> None:
    layer, key_up, value_up = _layer(dtype)
    (query, mixed), plain = random(dtype, (5, _HEADS, _SIZE), (_HEADS, 5, LATENT))
    same(layer.absorb(query), torch.einsum("thd,hdl->thl", plain[0], key_up))
    same(layer.to_values(mixed), torch.einsum("htl,hdl->thd", plain[1], value_up))


@CHECKS.operator("npu_interleave_rope")
def _rotary(dtype: torch.dtype) -> None:
    ((x,), (plain,)), (angles, plain_angles) = random(dtype, (5, _HEADS, ROPE)), _angles(dtype)
    result = torch_npu.npu_interleave_rope(x[:, :, None], *angles[:, :, None, None])
    same(result[:, :, 0], rotate(plain, plain_angles, in_pairs=True))


@CHECKS.operator("npu_kv_rmsnorm_rope_cache")
def _store(dtype: torch.dtype) -> None:
    (layer, *_), (angles, plain_angles) = _layer(dtype), _angles(dtype)
    (kv, weight), plain = random(dtype, (5, LATENT + ROPE), (LATENT,))
    inputs = kv[:, None, None], weight, *angles[:, :, None, None], _WRITTEN.to(NPU)
    planes = (plane.unsqueeze(2) for plane in reversed(layer.planes()))
    torch_npu.npu_kv_rmsnorm_rope_cache(*inputs, *planes, epsilon=1e-6, cache_mode="PA")
    _same_cache(layer, plain[0], plain[1], plain_angles)


@CHECKS.operator("npu_fused_infer_attention_score_v2 over latents, absorbed and expanded")
def _attention(dtype: torch.dtype) -> None:
    (layer, key_up, value_up), counts, lengths = _layer(dtype), [3, 1, 70], [300, 128, 70]
    shapes: list[tuple[int, ...]] = [(sum(counts), _HEADS, size) for size in (_SIZE, ROPE)]
    shapes += [(*SLOTS.shape, size) for size in (LATENT, ROPE)]
    (query, rope, *stored), (*queries, latents, ropes) = random(dtype, *shapes)
    for plane, rows in zip(layer.planes(), stored, strict=True):
        plane.flatten(0, 1).index_copy_(0, SLOTS.flatten().to(NPU), rows.flatten(0, 1))
    keys, values = (torch.einsum("rtl,hdl->rthd", latents, up) for up in (key_up, value_up))
    keys = torch.cat((keys, ropes[:, :, None].expand(-1, -1, _HEADS, -1)), 3)
    expected = expected_attention(torch.cat(queries, 2), keys, values, counts, lengths)

    step, tokens = LatentMetadata(**vars(metadata(counts, lengths))), slice(0, sum(counts))
    absorbed = Absorbed(tokens, step.query_ends, step.lengths, step.block_table)
    same(layer.absorbed(layer.absorb(query), rope, step, absorbed), expected, 2 * CHAINED)
    slots = torch.cat([row[:length] for row, length in zip(SLOTS, lengths, strict=True)])
    expanded = Expanded(tokens, step.query_ends, [300, 428, 498], slots.to(NPU))
    same(layer.expanded(query, rope, step, expanded), expected, 2 * CHAINED)


def _weight(inputs: int, outputs: int, int8: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    """As the operator takes it, its scales, and what it stands for."""
    if not int8:
        weight = (torch.randn(inputs, outputs) * inputs**-0.5).bfloat16()
        return to_nz(weight.to(NPU)), None, weight.float()
    values = torch.randint(-127, 128, (inputs, outputs), dtype=torch.int8)
    scale = (torch.rand(1, outputs) + 0.5) * inputs**-0.5 / 73
    return to_nz(values.to(NPU)), scale.to(NPU), values * scale


def _prolog(mode: int) -> None:
    hidden, rank, dtype = 7168, 1536, torch.bfloat16
    (layer, key_up, _), (angles, plain_angles) = _layer(dtype), _angles(dtype)
    (x, *norms), (plain, query_norm, kv_norm) = random(dtype, (5, hidden), (rank,), (LATENT,))
    down_query, down_kv = (_weight(hidden, n, mode == 2) for n in (rank, LATENT + ROPE))
    up_query, x_scale = _weight(rank, _HEADS * (_SIZE + ROPE), mode > 0), None
    if mode == 2:
        x_scale = plain.abs().amax(1, keepdim=True) / 127
        values = (plain / x_scale).round()
        x, plain, x_scale = values.to(torch.int8).to(NPU), values * x_scale, x_scale.to(NPU)
    query, rope, *_ = torch_npu.npu_mla_prolog_v3(
        *(x, down_query[0], up_query[0], layer.key_up, down_kv[0], *norms, angles[1], angles[0]),
        *(plane.unsqueeze(2) for plane in layer.planes()),
        cache_index=_WRITTEN.to(NPU),
        dequant_scale_x=x_scale,
        dequant_scale_w_dq=down_query[1],
        dequant_scale_w_uq_qr=up_query[1],
        dequant_scale_w_dkv_kr=down_kv[1],
        rmsnorm_epsilon_cq=1e-6,
        rmsnorm_epsilon_ckv=1e-6,
        weight_quant_mode=mode,
    )
    heads = (rms_norm(plain @ down_query[2], query_norm) @ up_query[2]).view(5, _HEADS, -1)
    share = QUANTISED if mode else CHAINED
    same(query, torch.einsum("thd,hdl->thl", heads[..., :_SIZE], key_up), share)
    same(rope, rotate(heads[..., _SIZE:], plain_angles, in_pairs=True), share)
    _same_cache(layer, plain @ down_kv[2], kv_norm, plain_angles)


CHECKS += [
    Check(f"npu_mla_prolog_v3 with {weights}", partial(_prolog, mode), lacking("npu_mla_prolog_v3"))
    for mode, weights in enumerate(("float weights", "one int8 weight", "int8 weights"))
]
