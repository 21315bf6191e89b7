"""Experts, MLA and quantised layers on the chips that lack some of the A2's operators."""

import pytest
from engines import UNCOMPILED, assert_greedy, engine, prompts, reference
from expert_models import BUDGET, LENGTHS, answers, assert_nearly_greedy, tiny
from quantisers import AWQ, compressed, gptq_or_awq

import ascend_sim

pytestmark = pytest.mark.simulator_only


def run_each(folders):
    """Each model's tokens, or the words with which it is refused."""
    from vllm.distributed import cleanup_dist_env_and_memory

    results = []
    for folder in folders:
        try:
            with engine(folder, max_num_seqs=2, **BUDGET | UNCOMPILED) as llm:
                results.append(answers(llm))
        except ValueError as error:
            results.append(str(error))
            cleanup_dist_env_and_memory()
    return results


def test_the_300i_duo(tmp_path):
    experts, dense = tiny(tmp_path / "e", "qwen3_moe"), tiny(tmp_path / "d", "qwen3", head_dim=32)
    weights, inputs = {"strategy": "channel"}, {"strategy": "tensor", "symmetric": False}
    static = compressed(dense, tmp_path / "static", weights, inputs)
    awq = gptq_or_awq(dense, tmp_path / "awq", **AWQ)
    refused = tiny(tmp_path / "l", "deepseek_v3"), gptq_or_awq(experts, tmp_path / "q", **AWQ)
    results = ascend_sim.run(run_each, [experts, static, awq, *refused], chip="duo")
    assert_greedy(reference(experts), prompts(*LENGTHS), results[0])
    assert_nearly_greedy(f"{static}-float", results[1])
    assert_greedy(reference(f"{awq}-float"), prompts(*LENGTHS), results[2])
    assert "no operator for MLA" in results[3]
    assert "only float experts" in results[4]


def test_the_a5(tmp_path):
    model = tiny(tmp_path / "model", "deepseek_v3")
    awq = gptq_or_awq(model, tmp_path / "awq", **AWQ)
    tokens, refusal = ascend_sim.run(run_each, [model, awq], chip="a5")
    assert_greedy(reference(model), prompts(*LENGTHS), tokens)
    assert "which this chip (a5) cannot run" in refusal
