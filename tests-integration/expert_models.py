"""Tiny models with experts or MLA, and ways to judge an engine that runs one."""

from pathlib import Path

import torch
from engines import behind_the_best, checkpoint, generate, prompts, reference, reference_logits
from safetensors.torch import load_file, save_file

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


def tiny(folder, model_type, dtype=torch.float16, seed=0, **changes):
    path = checkpoint(folder, model_type, **MODELS.get(model_type, {}) | changes)
    file = Path(path, "model.safetensors")
    tensors = load_file(file)
    torch.manual_seed(seed)
    for name, tensor in tensors.items():
        tensors[name] = tensor.roll(seed).to(dtype)
        if name.endswith("e_score_correction_bias"):
            tensors[name] = torch.randn(tensor.shape) * 0.1
        elif name.endswith("o_proj.bias"):  # vLLM's models have none
            tensors[name].zero_()
    save_file(tensors, file, {"format": "pt"})
    return path


def answers(llm):
    return generate(llm, prompts(*LENGTHS), list(COUNTS))


def assert_nearly_greedy(model, outputs, batch=None):
    """Rounded activations may swap an expert, so a few tokens differ. A wrong layer misses most."""
    judge, behind = reference(model), []
    for prompt, tokens in zip(batch or prompts(*LENGTHS), outputs, strict=True):
        behind += behind_the_best(judge, prompt, tokens).tolist()
    assert sum(gap > 0.1 for gap in behind) <= len(behind) // 10, behind


def logprob_errors(llm, model, lengths=(200, 290)):
    """How far each prompt token's log-probability is from transformers'."""
    from vllm import SamplingParams

    judge, texts, errors = reference(model), prompts(*lengths, seed=1), []
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    outputs = llm.generate([{"prompt_token_ids": text} for text in texts], params, use_tqdm=False)
    for text, output in zip(texts, outputs, strict=True):
        expected = reference_logits(judge, text[:1], text[1:]).log_softmax(1)
        for row, token, got in zip(expected, text[1:], output.prompt_logprobs[1:], strict=True):
            errors.append(abs(got[token].logprob - float(row[token])))
    return torch.tensor(errors)


def addresses(model):
    """Of every tensor that a graph could have captured."""
    holders = [*model.modules(), *(m.prolog for m in model.modules() if getattr(m, "prolog", None))]
    found = [tensor.data_ptr() for tensor in model.parameters()]
    for holder in holders:
        tensors = {name: v for name, v in vars(holder).items() if isinstance(v, torch.Tensor)}
        found += [tensors[name].data_ptr() for name in sorted(tensors) if tensors[name].is_npu]
    return found


class Counting:
    """A worker extension, which reports the kernels that ran between two calls."""

    def begin_count(self):
        import ascend_sim

        self.block = ascend_sim.count()
        self.counts = self.block.__enter__()

    def end_count(self):
        self.block.__exit__(None, None, None)
        return {"eager": dict(self.counts.launches), "replayed": dict(self.counts.replayed)}
