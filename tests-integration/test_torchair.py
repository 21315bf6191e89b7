"""Decode through TorchAir on one rank. Its conversion is real; the numbers are the FX graph's."""

import pytest
import torch
from drafters import Mtp, assert_drafts, blur, texts, watch
from engines import assert_greedy, checkpoint, generate, prompts, reference
from expert_models import BUDGET, answers, assert_nearly_greedy, tiny
from graph_engines import INT4, INT8, OVERLAP, assert_whole, report, torchair_engine
from quantisers import PROJECTIONS, modelslim

import ascend_sim

pytestmark = [pytest.mark.usefixtures("npu"), pytest.mark.simulator_only]

DENSE = {"AddRmsNorm", "SwiGlu"}
ROUTED = {"MoeInitRoutingV3", "GroupedMatmul", "MoeFinalizeRoutingV2"}
FLOAT = {
    "qwen2": {"RmsNorm", "SwiGlu"},  # vLLM takes this one from transformers
    "qwen3": DENSE | {"RotaryMul", "RmsNorm"},
    "qwen3_moe": DENSE | ROUTED | {"MoeGatingTopKSoftmax"},
    "deepseek_v2": DENSE | ROUTED | {"MoeGatingTopK"},
    "deepseek_v3": DENSE | ROUTED | {"MoeGatingTopK", "KvRmsNormRopeCache", "InterleaveRope"},
}
INT_EXPERTS = {"QuantBatchMatmulV3", "GroupedMatmulSwigluQuantV2", "GroupedMatmul"}
WIDE = {"hidden_size": 1024, "q_lora_rank": 1536, "num_hidden_layers": 1, "initializer_range": 0.03}
# The model, its changes and its schemes, and operators that its graph must have.
QUANTISED = {
    "qwen2-w8a8": ("qwen2", {}, INT8, {"QuantBatchMatmulV3", "DynamicQuant"}),
    "qwen3-w4a8": ("qwen3", {}, {PROJECTIONS: "W4A8_DYNAMIC"}, {"WeightQuantBatchMatmulV2"}),
    "qwen3_moe-w8a8": ("qwen3_moe", {}, INT8, INT_EXPERTS),
    "deepseek_v2-w8a8": ("deepseek_v2", {}, INT8, INT_EXPERTS),
    "deepseek_v3-w4a8": ("deepseek_v3", {}, INT4, INT_EXPERTS),
    "deepseek_v3-prolog": ("deepseek_v3", WIDE | {"dtype": torch.bfloat16}, INT8, {"MlaPrologV3"}),
}


@pytest.fixture(autouse=True)
def _cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHAIR_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    root = tmp_path_factory.mktemp("slim")
    modelslim(
        [
            (tiny(root / f"{name}-source", kind, **changes), root / name, rules)
            for name, (kind, changes, rules, _) in QUANTISED.items()
        ]
    )
    return root


def steady_step(llm):
    """What the host does in one step, once three requests are decoding."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    llm.enqueue([{"prompt_token_ids": text} for text in prompts(3, 4, 5)], params, use_tqdm=False)
    for _ in range(3):
        llm.llm_engine.step()
    with ascend_sim.count() as counts:
        llm.llm_engine.step()
    llm.wait_for_completion(use_tqdm=False)
    return counts


@pytest.mark.parametrize("kind", FLOAT)
def test_a_float_model_decodes_in_one_graph(tmp_path, kind):
    model, batch = tiny(tmp_path / "model", kind), prompts(1, 5, 126, 129, 300)
    with torchair_engine(model, OVERLAP | {"graph_batch_sizes": [1, 4]}) as llm:
        # Requests leave one by one, so that both graphs run, with and without padding.
        greedy = generate(llm, batch, [9, 14, 5, 3, 7])
        # Varying sampling takes vLLM's own step, and not the steady one.
        seeded = generate(llm, batch[:3], 4, logprobs=1, temperature=1e-4, seed=0)
        step, (found,) = steady_step(llm), llm.collective_rpc(report)
    assert_greedy(reference(model), batch + batch[:3], greedy + seeded)
    assert found["made"] == (2, 0)
    assert_whole(found, layers=2)
    assert FLOAT[kind] <= found["operators"][0].keys()
    assert (step.launches, step.replays, step.task_updates) == ({"GraphEngine": 1}, 2, 0)
    if kind.startswith("deepseek"):
        assert found["streams"]["mla"] & {"KvRmsNormRopeCache", "ScatterPaKvCache"}
        assert {"MatMul", "SwiGlu"} <= found["streams"]["shared_experts"]
        assert not any("FusedInferAttentionScore" in each for each in found["streams"].values())
    else:
        assert not found["streams"]


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_model_decodes_in_one_graph(slim, name):
    _, changes, _, operators = QUANTISED[name]
    with torchair_engine(slim / name, dtype=changes.get("dtype", "float16"), **BUDGET) as llm:
        tokens, (found,) = answers(llm), llm.collective_rpc(report)
    assert_nearly_greedy(slim / f"{name}-float", tokens)
    assert_whole(found, changes.get("num_hidden_layers", 2))
    assert operators <= found["operators"][0].keys() and not found["streams"]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "deepseek_v3"])
def test_a_graph_reads_a_prompts_last_embedding(tmp_path, kind):
    """One row more than a step holds, so that the last has the shape of a decode step."""
    from vllm import SamplingParams

    model, batch = tiny(tmp_path / "model", kind), prompts(161)
    judge = reference(model)
    rows = judge.get_input_embeddings().weight.detach()[batch[0]].half()
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    with torchair_engine(model, enable_prompt_embeds=True) as llm:
        (answer,) = llm.generate({"prompt_embeds": rows}, params, use_tqdm=False)
        (found,) = llm.collective_rpc(report)
    assert_greedy(judge, batch, [list(answer.outputs[0].token_ids)])
    assert_whole(found, layers=2)


def test_reloaded_weights_reach_the_graphs(tmp_path):
    first, batch = tiny(tmp_path / "first", "deepseek_v3"), prompts(3, 126)
    second = tiny(tmp_path / "second", "deepseek_v3", initializer_range=0.09)
    with torchair_engine(first) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert_greedy(reference(second), batch, generate(llm, batch, 8))


def test_mtp_drafts_in_graphs_and_changes_no_token(tmp_path):
    pair, batch, counts = Mtp(tmp_path), texts(4, 30, 124), [12, 7, 10]
    drafts = {"speculative_config": pair.config | {"num_speculative_tokens": 3}}
    with torchair_engine(pair.target, OVERLAP, max_model_len=256, **drafts) as llm:
        accepted = generate(llm, batch, counts)
        with blur(llm), watch(llm) as seen:
            rejected = generate(llm, batch, counts)
        step, (found,) = steady_step(llm), llm.collective_rpc(report)
    assert accepted == rejected
    assert_greedy(pair.judge, batch, accepted, tie=0.1)
    for prompt, tokens in zip(batch, rejected, strict=True):
        assert_drafts(pair, prompt + tokens, seen[len(prompt)], 256)
    assert_whole(found, layers=1)
    assert (step.launches, step.task_updates) == ({"GraphEngine": 4}, 0)


@pytest.mark.parametrize("rules", [INT8, INT4], ids=["w8a8", "w4a8"])
def test_a_quantised_mtp_drafts_in_graphs(tmp_path, rules):
    pair, folder, batch = Mtp(tmp_path, experts=True), tmp_path / "slim", texts(4, 30, 124)
    modelslim([(pair.target, folder, rules)])
    drafts = {"speculative_config": pair.config | {"num_speculative_tokens": 2}}
    with torchair_engine(folder, OVERLAP, max_model_len=256, **drafts) as llm, watch(llm) as seen:
        tokens, (found,) = generate(llm, batch, 14), llm.collective_rpc(report)
    assert_nearly_greedy(f"{folder}-float", tokens, batch)
    assert sum(map(len, seen.values())) < 3 * 14 * 0.6  # steps: most drafts were accepted
    assert_whole(found, layers=1)
    assert len(found["operators"]) == 3  # the model, and the drafter's first and later passes
    assert all(operators.keys() >= INT_EXPERTS for operators in found["operators"])


def test_a_step_needs_no_room_for_a_copy_of_the_cache(tmp_path):
    size = 256 << 20
    for kind in ("qwen3", "deepseek_v3"):
        with torchair_engine(tiny(tmp_path / kind, kind), kv_cache_memory_bytes=size) as llm:
            torch.npu.reset_peak_memory_stats()
            generate(llm, prompts(3), 4)
            assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < size / 16


def test_lookup_drafts_and_long_contexts(tmp_path):
    """Positions beyond the rotary table's original length, in steps of three tokens."""
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0}
    rope |= {"original_max_position_embeddings": 128}
    model = checkpoint(tmp_path / "model", "qwen3", rope_parameters=rope)
    batch = [prompts(5)[0] * 4, *prompts(450)]
    lookup = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    uncached = {"use_cached_graph": False, "enable_frozen_parameter": False}
    with torchair_engine(model, uncached, speculative_config=lookup) as llm:
        tokens, (found,) = generate(llm, batch, 12), llm.collective_rpc(report)
    assert_greedy(reference(model), batch, tokens)
    assert_whole(found, layers=2)
    assert not (tmp_path / "cache").exists()
