"""Tiny models with experts or MLA, and their quantised forms as the real writers store them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from engines import checkpoint, generate, prompts, reference, reference_logits
from safetensors.torch import load_file

_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_DEEPSEEK = _EXPERTS | {
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "initializer_range": 0.06,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
MODELS = {
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "head_dim": 32, "norm_topk_prob": True},
    # No low-rank query, three heads for each of four ranks, and sizes that no operator takes.
    "deepseek_v2": _DEEPSEEK
    | {"topk_method": "group_limited_greedy", "q_lora_rank": None, "hidden_size": 192}
    | {"num_attention_heads": 12, "num_key_value_heads": 12, "kv_lora_rank": 48}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 40},
    "deepseek_v3": _DEEPSEEK
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "q_lora_rank": 64}
    | {"rope_parameters": _YARN},
}
# With this budget a long chunk is expanded beside short ones, and then again over its context.
BUDGET = {"max_num_batched_tokens": 256}
LENGTHS, COUNTS = (1, 5, 127, 129, 450, 190), (9, 14, 4, 3, 7, 5)


def tiny(folder, model_type, **changes):
    from safetensors.torch import save_file

    path = checkpoint(folder, model_type, **MODELS.get(model_type, {}) | changes)
    file = Path(path, "model.safetensors")
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if name.endswith("e_score_correction_bias"):
            tensors[name] = torch.randn(tensor.shape) * 0.1
    save_file(tensors, file, {"format": "pt"})
    return path


def answers(llm):
    return generate(llm, prompts(*LENGTHS), list(COUNTS))


def assert_nearly_greedy(model, outputs):
    """Rounded activations may swap an expert, so a few tokens differ. A wrong layer misses most."""
    judge, behind = reference(model), []
    for prompt, tokens in zip(prompts(*LENGTHS), outputs, strict=True):
        logits = reference_logits(judge, prompt, tokens)
        behind += (logits.amax(1) - logits[range(len(tokens)), tokens]).tolist()
    assert sum(gap > 0.1 for gap in behind) <= len(behind) // 10, behind


def input_ranges(source):
    judge, ranges = reference(source), {}
    for name, module in judge.named_modules():
        module.register_forward_pre_hook(
            lambda _, inputs, name=name: (
                ranges.update({name: list(map(float, inputs[0].aminmax()))})
                if inputs and isinstance(_, torch.nn.Linear)
                else None
            )
        )
    with torch.inference_mode():
        judge(torch.tensor(prompts(450)))
    return ranges


def modelslim(jobs):
    """Each job is a float checkpoint, a new folder, and {pattern of module names: scheme}."""
    listed = []
    for source, target, rules in jobs:
        modules = [
            name[:-7] for name in load_file(f"{source}/model.safetensors") if name[-7:] == ".weight"
        ]
        schemes = {
            m: scheme for rule, scheme in rules.items() for m in modules if re.search(rule, m)
        }
        ranges = input_ranges(source) if "W8A8" in rules.values() else {}
        listed.append(
            {"source": str(source), "target": str(target), "schemes": schemes, "ranges": ranges}
        )
    file = Path(jobs[0][1]).with_name("jobs.json")
    file.write_text(json.dumps(listed))
    # It quantises on the CPU, so it needs no simulator.
    env = {name: os.environ[name] for name in ("HOME", "PATH")}
    env |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}
    script = Path(__file__).with_name("modelslim_writer.py")
    subprocess.run([sys.executable, script, file], env=env, check=True)
