"""Absorbed latent attention, from the forms of the platform's operators that return new caches."""

from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import pad

from ascend_platform.mla import LATENT, ROPE
from ascend_platform.mla.layer import AscendMLA
from ascend_platform.mla.rotary import rotate
from ascend_torchair_models.config import Options
from ascend_torchair_models.models import Methods
from ascend_torchair_models.models.experts import expert_methods
from ascend_torchair_models.step import Step
from ascend_torchair_models.streams import stream_switch, wait_tensor


def methods(layer: Any, step: Step, options: Options) -> Methods:
    if isinstance(layer, AscendMLA):
        return {"forward": partial(_latent_attention, layer, step, options.enable_multistream_mla)}
    return expert_methods(layer, options)


def _latent_attention(
    layer: Any, step: Step, overlap: bool, positions: Tensor, hidden: Tensor, *_: Any
) -> Tensor:
    attention, angles = layer.mla_attn, step.angles(layer.rotary_emb, positions).to(layer.dtype)
    x, x_scale = torch_npu.npu_dynamic_quant(hidden) if layer.int8_input else (hidden, None)
    if layer.prolog is not None:
        query, rope = _prolog(layer, step, x, x_scale, angles)
    else:
        query, rope, kv = layer.project(x, x_scale)
        # Rotating and storing need the vector units, and absorbing needs the matrix unit.
        with stream_switch("mla", enabled=overlap):
            rope = wait_tensor(rope, query, enabled=overlap)
            rope = _rotate_and_store(layer, step, rope, kv, angles)
        query = attention.absorb(query)

    heads = attention.num_heads
    padded = 1 << (heads - 1).bit_length()  # The operator takes only powers of two.
    if padded != heads:
        query, rope = (pad(part, (0, 0, 0, padded - heads)) for part in (query, rope))
    latents, ropes = step.stored(layer.layer_name)
    mixed = step.attend(
        query,
        latents,
        latents,
        query_rope=rope.contiguous(),
        key_rope=ropes,
        num_query_heads=padded,
        num_key_value_heads=1,
        softmax_scale=attention.scale,
        input_layout="TND_NTD",
    )
    return layer.o_proj(attention.to_values(mixed[:heads]).flatten(1))[0]


def _rotate_and_store(layer: Any, step: Step, rope: Tensor, kv: Tensor, angles: Tensor) -> Tensor:
    name, norm = layer.layer_name, layer.kv_a_layernorm
    if not layer.fused_rotary:
        latent, key = kv[:, None].split([layer.kv_lora_rank, layer.rope_size], 2)
        rope, key = (rotate(part, angles, layer.in_pairs) for part in (rope, key))
        step.store(name, _widened(norm(latent.contiguous()), LATENT), _widened(key, ROPE))
        return _widened(rope, ROPE)
    turn = angles[:, :, None, None].unbind()
    inputs = kv[:, None, None].contiguous(), norm.weight, *turn, step.tensors["slots"]
    *_, ropes, latents = torch.ops.npu.npu_kv_rmsnorm_rope_cache_v2_functional(
        *inputs, *step.planes(name)[::-1], epsilon=norm.variance_epsilon, cache_mode="PA"
    )
    step.replace_planes(name, latents, ropes)
    return torch_npu.npu_interleave_rope(rope.unsqueeze(2).contiguous(), *turn).squeeze(2)


def _prolog(
    layer: Any, step: Step, x: Tensor, x_scale: Tensor | None, angles: Tensor
) -> tuple[Tensor, Tensor]:
    prolog, norms = layer.prolog, (layer.q_a_layernorm, layer.kv_a_layernorm)
    weights = prolog.down_query, prolog.up_query, layer.mla_attn.key_up, prolog.down_kv
    query, rope, *_, latents, ropes = torch.ops.npu.npu_mla_prolog_v3_functional(
        x,
        *weights,
        *(norm.weight for norm in norms),
        *angles.unbind()[::-1],
        *step.planes(layer.layer_name),
        cache_index=step.tensors["slots"],
        rmsnorm_epsilon_cq=norms[0].variance_epsilon,
        rmsnorm_epsilon_ckv=norms[1].variance_epsilon,
        weight_quant_mode=prolog.mode,
        **prolog.scales | ({} if x_scale is None else {"dequant_scale_x": x_scale[:, None]}),
    )
    step.replace_planes(layer.layer_name, latents, ropes)
    return query, rope


def _widened(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else pad(x, (0, size - x.shape[-1]))
