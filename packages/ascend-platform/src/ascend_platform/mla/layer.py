"""vLLM's MLA layer, on a latent cache that Ascend's operators can read.

Importing this file registers it.
"""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import pad
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

from ascend_core import current_chip
from ascend_platform.mla import LATENT, OPERATOR, ROPE
from ascend_platform.mla.attention import LatentAttention, joined
from ascend_platform.mla.metadata import Absorbed, LatentMetadata
from ascend_platform.mla.prolog import Prolog, sizes_fit, takes_int8, weights_fit
from ascend_platform.mla.rotary import add_angle_table, angles_of_step, rotate
from ascend_platform.quantisation.linear import QuantisedLinear
from ascend_platform.quantisation.packing import from_nz
from ascend_platform.settings import Settings

_PARTS = (
    *("fused_qkv_a_proj", "q_a_layernorm", "q_b_proj"),  # with a low-rank query
    *("kv_a_proj_with_mqa", "q_proj"),  # without
    *("kv_a_layernorm", "kv_b_proj", "rotary_emb", "o_proj"),
)


@MultiHeadLatentAttentionWrapper.register_oot
class AscendMLA(MultiHeadLatentAttentionWrapper):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: MLAModules,
        cache_config: Any = None,
        quant_config: Any = None,
        prefix: str = "",
        **options: Any,
    ) -> None:
        PluggableLayer.__init__(self)  # vLLM's own would build its CUDA attention.
        config = get_current_vllm_config()
        self.q_lora_rank, self.kv_lora_rank = q_lora_rank, kv_lora_rank
        self.rope_size, self.prefix, self.is_sparse = qk_rope_head_dim, prefix, False
        self._refuse_unsupported(config, mla_modules, options)
        for part in _PARTS:
            setattr(self, part, getattr(mla_modules, part))
        self.in_pairs = not self.rotary_emb.is_neox_style
        add_angle_table(self.rotary_emb)
        if isinstance(self.kv_b_proj.quant_method, QuantisedLinear):
            self.kv_b_proj.quant_method.keep_float()

        self.layer_name = name = f"{prefix}.attn"
        self.mla_attn = LatentAttention(name, num_heads, scale, qk_nope_head_dim, v_head_dim)
        layers = config.compilation_config.static_forward_context
        layers[name], layers[f"{name}.owner"] = self.mla_attn, self
        self.width, self.dtype = num_heads * v_head_dim, config.model_config.dtype
        self.max_context = config.model_config.max_model_len
        settings = Settings.of(config)
        self.wants_prolog = (
            settings.enable_mlapo and settings.weight_nz_mode > 0 and sizes_fit(self)
        )
        for projection in (self.fused_qkv_a_proj, self.q_b_proj) if self.wants_prolog else ():
            if isinstance(projection.quant_method, QuantisedLinear):
                projection.quant_method.prefer_dynamic()  # The prolog takes no fixed input scale.
        self.int8_input = q_lora_rank is not None and takes_int8(self.fused_qkv_a_proj)
        self.prolog: Prolog | None = None

    def _refuse_unsupported(self, config: Any, modules: MLAModules, options: Any) -> None:
        chip = current_chip()
        if not chip.has("npu_fused_infer_attention_score_v2"):
            raise ValueError(
                f"This chip ({chip.name}) has no operator for MLA; use an A2 or later."
            )
        if config.model_config.dtype == torch.float32:
            raise ValueError("MLA on Ascend needs --dtype bfloat16 or float16.")
        unsupported = {
            "sparse attention (DeepSeek V3.2's indexer)": modules.is_sparse,
            "an output gate": modules.g_proj is not None,
            "no rotary embedding": modules.rotary_emb is None,
            "non-causal decoding": options.get("non_causal_multi_token_decode"),
            f"a latent wider than {LATENT}": self.kv_lora_rank > LATENT,
            f"a rotary key wider than {ROPE}": self.rope_size > ROPE,
        }
        if used := [name for name, is_used in unsupported.items() if is_used]:
            raise ValueError(f"Ascend cannot run this model: its MLA uses {', '.join(used)}.")

    def process_weights_after_loading(self) -> None:
        """Runs again after a reload, and then refills the tensors that graphs already read."""
        self.mla_attn.take_weight(from_nz(self.kv_b_proj.weight.data), self.kv_b_proj.bias)
        chip = current_chip()
        self.fused_rotary = (
            (self.kv_lora_rank, self.rope_size, self.in_pairs) == (LATENT, ROPE, True)
            and chip.has("npu_kv_rmsnorm_rope_cache")
            and chip.has("npu_interleave_rope")
            and getattr(self.kv_a_layernorm, "bias", None) is None
        )
        if self.wants_prolog and weights_fit(self):
            self.prolog = self.prolog or Prolog()
            self.prolog.load(self)

    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        if llama_4_scaling is not None:
            raise ValueError("Ascend cannot run this model: its MLA uses llama_4_scaling.")
        # Out here, quantising can fuse with the norm before it.
        x = torch_npu.npu_dynamic_quant(hidden_states) if self.int8_input else (hidden_states, None)
        name = _encode_layer_name(self.layer_name)
        y = torch.ops.vllm.ascend_latent_attention(*x, positions, self.width, self.dtype, name)
        return y if skip_o_proj else self.o_proj(y)[0]

    def project(self, x: Tensor, x_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, their rotary parts, and each token's latent and rotary key side by side."""
        if self.q_lora_rank is None:
            query, kv = self.q_proj(x)[0], self.kv_a_proj_with_mqa(x)[0]
        else:
            down = self.fused_qkv_a_proj
            if x_scale is None:
                both = down(x)[0]
            else:
                both = down.quant_method.matmul.multiply_quantised(down, x, x_scale, down.bias)
            low, kv = both.split([self.q_lora_rank, self.kv_lora_rank + self.rope_size], 1)
            query = self.q_b_proj(self.q_a_layernorm(low))[0]
        by_head = query.unflatten(1, (self.mla_attn.num_heads, -1))
        return *by_head.split([self.mla_attn.key_size, self.rope_size], 2), kv

    def rotate_and_store(self, rope: Tensor, kv: Tensor, angles: Tensor, slots: Tensor) -> Tensor:
        """Writes `kv` to the cache, normalised and rotated, and gives `rope` rotated."""
        latents, ropes = self.mla_attn.planes()
        norm = self.kv_a_layernorm
        if self.fused_rotary:
            cos, sin = angles[:, :, None, None]
            torch_npu.npu_kv_rmsnorm_rope_cache(
                kv[:, None, None],
                norm.weight,
                cos,
                sin,
                slots,
                ropes.unsqueeze(2),
                latents.unsqueeze(2),
                epsilon=norm.variance_epsilon,
                cache_mode="PA",
            )
            return torch_npu.npu_interleave_rope(rope[:, :, None].contiguous(), cos, sin)[:, :, 0]
        latent, key = kv.split([self.kv_lora_rank, self.rope_size], 1)
        rotated = rotate(torch.cat((rope, key[:, None]), 1), angles, self.in_pairs)
        rotated = pad(rotated, (0, ROPE - self.rope_size))
        latent = pad(norm(latent), (0, LATENT - self.kv_lora_rank))
        slots = slots.clamp(min=0)  # Padding goes to block 0, which no request owns.
        latents.flatten(0, 1).index_copy_(0, slots, latent)
        ropes.flatten(0, 1).index_copy_(0, slots, rotated[:, -1])
        return rotated[:, :-1]

    def attend(
        self, x: Tensor, x_scale: Tensor | None, angles: Tensor, slots: Tensor, step: LatentMetadata
    ) -> Tensor:
        """[tokens, heads, value size]"""
        attention, first = self.mla_attn, step.runs[0]
        if self.prolog is not None and len(step.runs) == 1 and isinstance(first, Absorbed):
            query, rope = self.prolog.run(self, x, x_scale, angles, slots)
            return attention.absorbed(query, rope, step, first)
        query, rope, kv = self.project(x, x_scale)
        rope = self.rotate_and_store(rope, kv, angles, slots)
        outputs = [
            attention.absorbed(attention.absorb(query[run.tokens]), rope[run.tokens], step, run)
            if isinstance(run, Absorbed)
            else attention.expanded(query[run.tokens], rope[run.tokens], step, run)
            for run in step.runs
        ]
        return joined(outputs, 0)


def _latent_attention(
    x: Tensor,
    x_scale: Tensor | None,
    positions: Tensor,
    width: int,
    dtype: torch.dtype,
    layer_name: LayerNameType,
) -> Tensor:
    """It returns its result, since filling a given tensor would cost every layer a copy."""
    name, context = _resolve_layer_name(layer_name), get_forward_context()
    layer = context.no_compile_layers[f"{name}.owner"]
    if context.cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
        return _attend(layer, x, x_scale, positions)
    output = x.new_empty(len(x), width, dtype=dtype)
    _attend_between_pieces(layer, x, x_scale, positions, output)
    return output


@eager_break_during_capture
def _attend_between_pieces(
    layer: AscendMLA, x: Tensor, x_scale: Tensor | None, positions: Tensor, output: Tensor
) -> None:
    """The piece that follows reads the address that it was captured with."""
    output.copy_(_attend(layer, x, x_scale, positions))


def _attend(layer: AscendMLA, x: Tensor, x_scale: Tensor | None, positions: Tensor) -> Tensor:
    step, attention, _, slots = get_attention_context(layer.layer_name)
    if step is None:  # memory profiling, before there is a cache
        _held = layer.project(x, x_scale), attention.scratch(len(x), layer.max_context)
        return x.new_zeros(len(x), layer.width, dtype=layer.dtype)
    padding = len(x) - (tokens := step.query_ends[-1])
    if padding:
        x, positions = x[:tokens], positions[:tokens]
        x_scale = None if x_scale is None else x_scale[:tokens]
    angles = angles_of_step(layer.rotary_emb, positions, layer.layer_name)
    y = layer.attend(x, x_scale, angles, slots[:tokens], step).flatten(1)
    return pad(y, (0, 0, 0, padding)) if padding else y


def _fake(
    x: Tensor, x_scale: Any, positions: Tensor, width: int, dtype: torch.dtype, layer_name: Any
) -> Tensor:
    return x.new_empty(x.shape[0], width, dtype=dtype)


direct_register_custom_op(OPERATOR, _latent_attention, fake_impl=_fake)
