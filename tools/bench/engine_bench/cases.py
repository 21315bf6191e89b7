"""What is measured, as rows of data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

# No prompt is longer than this, or admitted with others beyond it: see Probe.sample_one_token.
TOKEN_BUDGET = 8192

QWEN3_0_6B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
}

# With 32 of its 128 experts, to fit one device.
QWEN3_30B_A3B = QWEN3_0_6B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
# With 16 of its 61 layers, 32 of its 256 experts and 16 of its 128 heads.
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 16,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 32,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 4096,
}


def w8a8_description() -> dict[str, str]:
    """As in ModelSlim's DeepSeek checkpoints: static attention, and dynamic MLPs and experts."""
    mlps = ["mlp", "mlp.shared_experts", *(f"mlp.experts.{number}" for number in range(32))]
    attention = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")
    plain = ("self_attn.kv_b_proj", "mlp.gate", "embed_tokens", "eh_proj", "shared_head.head")
    layer = {
        **{f"self_attn.{name}": "W8A8" for name in attention},
        **{f"{mlp}.{part}_proj": "W8A8_DYNAMIC" for mlp in mlps for part in ("gate", "up", "down")},
        **dict.fromkeys(plain, "FLOAT"),
    }
    return {
        **{f"model.layers.{n}.{name}.weight": s for n in range(17) for name, s in layer.items()},
        **dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), "FLOAT"),
    }


@dataclass(frozen=True)
class Engine:
    """Cases with equal engines share one start-up."""

    config: Mapping[str, Any]  # the model's config.json; the weights are random
    options: Mapping[str, Any] = field(default_factory=dict)  # arguments of vllm.LLM
    files: Mapping[str, Any] = field(default_factory=dict)  # more JSON files beside config.json
    served: bool = False  # through `vllm serve`, not in the driver's process

    @property
    def layers(self) -> int:
        return self.config["num_hidden_layers"]

    @property
    def ranks(self) -> int:
        return self.options.get("tensor_parallel_size", 1)

    def with_layers(self, layers: int) -> "Engine":
        return replace(self, config={**self.config, "num_hidden_layers": layers})

    def with_options(self, options: Mapping[str, Any]) -> "Engine":
        return replace(self, options={**self.options, **options})


@dataclass(frozen=True)
class Case:
    """`batch` requests are kept in flight. A step is one token for each of them."""

    name: str
    engine: Engine
    batch: int
    prompt: tuple[int, int] = (128, 128)  # the shortest and the longest, in tokens
    output: tuple[int, int] | None = None  # None: no request ends
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"temperature": 0})
    steps: int = 128  # in one timed window; in 128 steps each request takes one new KV block
    # The most of the peer's time that is allowed, with Triton's attention and with the vendor's.
    limits: tuple[float, float] = (1.0, 1.0)


SMALL = Engine(QWEN3_0_6B)
DEEP = SMALL.with_layers(64)
LONG = Engine(QWEN3_0_6B, {"max_model_len": 9216})
TWO_RANKS = Engine(QWEN3_0_6B, {"tensor_parallel_size": 2})
SERVED = Engine(QWEN3_0_6B, served=True)
MOE = Engine(QWEN3_30B_A3B)
DEEPSEEK = Engine(DEEPSEEK_V3, files={"quant_model_description.json": w8a8_description()})
DEEPSEEK_MTP = replace(
    DEEPSEEK,
    options={
        "quantization": "ascend",
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 3},
    },
)
RANDOM = {
    "temperature": 0.7,
    "top_k": 20,
    "top_p": 0.8,
    "presence_penalty": 1.0,
    "frequency_penalty": 0.2,
    "repetition_penalty": 1.05,
}

# Steady greedy decode. The limits on counts apply to these.
HEADLINE = [
    Case("batch-1", SMALL, 1, steps=512, limits=(0.33, 0.5)),
    Case("batch-32", SMALL, 32, steps=256, limits=(0.33, 0.5)),
    Case("batch-256", SMALL, 256, limits=(0.5, 0.5)),
]
COMPARED = [
    *HEADLINE,
    Case("ragged-100", SMALL, 100, prompt=(16, 512)),
    Case("penalties-32", SMALL, 32, sampling=RANDOM),
    Case("arrivals-32", SMALL, 32, prompt=(32, 512), output=(8, 248)),
    Case("prefill-128", SMALL, 1, output=(1, 1), steps=24),
    Case("prefill-4x1k", SMALL, 4, prompt=(900, 1100), output=(1, 1), steps=12),
    Case("64-layers-32", DEEP, 32),
    Case("8k-context-32", LONG, 32, prompt=(7936, 8128)),
    Case("two-ranks-32", TWO_RANKS, 32),
    Case("moe-32", MOE, 32),
    Case("deepseek-w8a8-32", DEEPSEEK, 32),
    Case("deepseek-mtp-32", DEEPSEEK_MTP, 32),
    Case("serve-1", SERVED, 1, steps=384),
    Case("serve-32", SERVED, 32, steps=256),
]
TORCHAIR = {
    "additional_config": {"torchair_graph_config": {"enabled": True, "graph_batch_sizes": [32]}}
}
# Run by decode.py alone.
OURS_ONLY: list[Case] = [
    Case("torchair-32", SMALL.with_options(TORCHAIR), 32),
    Case("torchair-64-layers-32", DEEP.with_options(TORCHAIR), 32),
    Case("torchair-deepseek-w8a8-32", DEEPSEEK.with_options(TORCHAIR), 32),
]


def matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that match any shell pattern, in their own order. No pattern means all."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern.lower()) for name in names):
            raise ValueError(f"no case matches {pattern!r}; choose from {', '.join(names)}")
    return [n for n in names if any(fnmatchcase(n, p.lower()) for p in patterns or ["*"])]
