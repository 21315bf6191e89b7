"""DeepSeek-V3's and Qwen3-235B's real layer shapes, against every operator's documented limits.

Their arithmetic would take many minutes and gigabytes. So the simulator only counts, and each
call that the real torch_npu has accepted is put to its contract here.
"""

import json
from collections import Counter

import pytest
import torch
from engines import engine, generate, prompts
from torch.utils._python_dispatch import TorchDispatchMode

import ascend_sim
from ascend_sim import operators

pytestmark = pytest.mark.simulator_only

DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",  # whose defaults are the real model's
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 1,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
}
# What one of sixteen tensor-parallel ranks holds.
DEEPSEEK_PART = DEEPSEEK | {"num_attention_heads": 8, "num_key_value_heads": 8}
DEEPSEEK_PART |= {"intermediate_size": 1152, "moe_intermediate_size": 128}
# The config, and the schemes of attention and of experts.
CASES = {
    "deepseek": (DEEPSEEK, None),
    "deepseek-w8a8": (DEEPSEEK, ("W8A8", "W8A8_DYNAMIC")),
    "deepseek-w4a8-part": (DEEPSEEK_PART, ("W8A8_DYNAMIC", "W4A8_DYNAMIC")),
    "qwen": (QWEN, None),
    "qwen-w4a8": (QWEN, ("W8A8", "W4A8_DYNAMIC")),
}


def description(attention, experts):
    schemes = {"self_attn.kv_b_proj": "FLOAT", "mlp.gate": "FLOAT"}
    for part in ("q", "k", "v", "o", "q_a", "q_b"):
        schemes[f"self_attn.{part}_proj"] = schemes["self_attn.kv_a_proj_with_mqa"] = attention
    for part in ("gate_proj", "up_proj", "down_proj"):
        schemes[f"mlp.{part}"] = schemes[f"mlp.shared_experts.{part}"] = "W8A8_DYNAMIC"
        schemes[f"mlp.experts.0.{part}"] = experts
    return {f"model.layers.{n}.{name}.weight": s for n in (0, 1) for name, s in schemes.items()}


class Contracts(TorchDispatchMode):
    def __init__(self, chip):
        import torch_npu

        super().__init__()
        self.checked = Counter()
        self.device = operators.Device(
            chip,
            lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
            torch_npu.get_npu_format,
            None,
        )

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "vllm":  # Look inside.
            with self:
                return operator._op_dk(torch._C.DispatchKey.PrivateUse1, *args, **kwargs)
        result = operator(*args, **kwargs)
        if operators.find(name := operator._schema.name):
            inputs = {key: value for key, value in kwargs.items() if key != "out"}
            operators.prepare(operator._schema, args, inputs, self.device)
            self.checked[name.removeprefix("npu::")] += 1
        return result


def run_each(chip, folders):
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    get_output = AsyncOutput.get_output

    def one_token_each(output):  # Nothing is computed, so neither is the number of tokens.
        output.num_sampled_tokens_np.fill(1)
        return get_output(output)

    AsyncOutput.get_output = one_token_each
    options = {"dtype": "bfloat16", "load_format": "dummy", "enforce_eager": True}
    options |= {"max_model_len": 9000, "max_num_batched_tokens": 8192, "max_num_seqs": 64}
    checked = {}
    for name, folder in folders.items():
        with engine(folder, kv_cache_memory_bytes=1 << 30, **options) as llm:
            with Contracts(chip) as contracts:
                generate(llm, prompts(8000, 100), 3)
                generate(llm, prompts(*[4] * 64), 3)
            checked[name] = contracts.checked
    return checked


@pytest.mark.parametrize("chip", ["a2", "a3"])
def test_every_call_is_within_its_limits(tmp_path, chip):
    for name, (config, schemes) in CASES.items():
        (tmp_path / name).mkdir()
        sizes = {"vocab_size": 512, "max_position_embeddings": 9000}
        (tmp_path / name / "config.json").write_text(json.dumps(config | sizes))
        if schemes:
            file = tmp_path / name / "quant_model_description.json"
            file.write_text(json.dumps(description(*schemes)))
    folders = {name: str(tmp_path / name) for name in CASES}
    checked = ascend_sim.run(run_each, chip, folders, chip=chip, timing=True, memory="64GiB")
    for name, calls in checked.items():
        assert calls["npu_moe_init_routing_v2"] and calls["npu_fused_infer_attention_score_v2"]
        assert bool(calls["npu_grouped_matmul_swiglu_quant_v2"]) == ("-w" in name)
        assert bool(calls["npu_mla_prolog_v3"]) == name.startswith("deepseek")
