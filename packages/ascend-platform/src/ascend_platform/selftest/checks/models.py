"""Tiny models, served as by default, whose greedy tokens must be those of transformers."""

import tempfile
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import torch
from vllm import LLM, SamplingParams

from ascend_platform.attention import uses_atb
from ascend_platform.selftest.checks import Check, holds, lacking
from ascend_platform.selftest.tiny import behind_the_best, checkpoint, reference

_TIE = 0.1  # 16-bit logits round; a wrong layer is behind by 1 or more
_LENGTHS, _COUNTS = (1, 126, 300), (12, 8, 4)
# Every expert is chosen, so that rounding cannot swap two. Routing has checks of its own.
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
_DEEPSEEK = _EXPERTS | {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": 64,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "initializer_range": 0.06,
}


def _serves(model_type: str, changes: dict[str, Any], **options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        judge = reference(checkpoint(folder, model_type, **changes))
        prompts = [torch.randint(2, 512, (length,)).tolist() for length in _LENGTHS]
        llm = LLM(
            folder,
            dtype="float16",
            skip_tokenizer_init=True,
            max_model_len=512,
            max_num_seqs=4,
            max_num_batched_tokens=160,
            kv_cache_memory_bytes=32 << 20,
            gpu_memory_utilization=0.05,  # The NPU may be serving something else.
            **options,
        )
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [SamplingParams(max_tokens=n, temperature=0, ignore_eos=True) for n in _COUNTS],
            use_tqdm=False,
        )
    for prompt, output in zip(prompts, outputs, strict=True):
        worst = behind_the_best(judge, prompt, list(output.outputs[0].token_ids)).max()
        holds(worst <= _TIE, f"after {len(prompt)} tokens, a choice is {worst:.2f} below the best")


def _without_torchair() -> str:
    if not entry_points(group="ascend_platform.graph_modes", name="torchair"):
        return "ascend-torchair-models is not installed"
    return lacking("npu_scatter_pa_kv_cache")


_TORCHAIR = {"torchair_graph_config": {"enabled": True, "graph_batch_sizes": [4]}}
CHECKS = [
    Check("a tiny Qwen3, end to end", partial(_serves, "qwen3", {})),
    Check(
        "a tiny Qwen3-MoE, end to end",
        partial(_serves, "qwen3_moe", _EXPERTS | {"num_experts": 4}),
        "" if uses_atb() else "DeepSeek has experts too",
    ),
    Check(
        "a tiny DeepSeek, end to end",
        partial(_serves, "deepseek_v3", _DEEPSEEK),
        lacking("npu_fused_infer_attention_score_v2"),
    ),
    Check(
        "a tiny DeepSeek, end to end in Graph Engine",
        partial(_serves, "deepseek_v3", _DEEPSEEK, additional_config=_TORCHAIR),
        _without_torchair(),
    ),
]
