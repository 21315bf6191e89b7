"""Float models with experts and MLA on one rank, against transformers."""

import pytest
import torch
from engines import UNCOMPILED, assert_greedy, engine, generate, prompts, reference, runner_of
from expert_models import BUDGET, LENGTHS, addresses, answers, logprob_errors, tiny

import ascend_sim

pytestmark = pytest.mark.usefixtures("npu")

SECOND_STREAM = {"additional_config": {"multistream_overlap_shared_expert": True}}
ENGINES = {
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe-eager": ("qwen3_moe", {"enforce_eager": True}),
    "deepseek_v2-uncompiled": ("deepseek_v2", UNCOMPILED | SECOND_STREAM),
    "deepseek_v2-eager": ("deepseek_v2", {"enforce_eager": True}),
    "deepseek_v3": ("deepseek_v3", {}),
    "deepseek_v3-eager": ("deepseek_v3", {"enforce_eager": True} | SECOND_STREAM),
}


@pytest.fixture(scope="class", params=ENGINES)
def running(request, tmp_path_factory):
    kind, options = ENGINES[request.param]
    model = tiny(tmp_path_factory.mktemp(kind), kind)
    with engine(model, **BUDGET | options) as llm:
        yield llm, model, kind


class TestOneRank:
    def test_tokens_are_those_of_transformers(self, running):
        llm, model, _ = running
        for _ in ("computed", "over cached prefixes"):
            assert_greedy(reference(model), prompts(*LENGTHS), answers(llm))

    def test_every_prompt_position_agrees(self, running):
        # Not the largest error: at a near tie, rounding picks another expert.
        assert logprob_errors(*running[:2]).quantile(0.97) < 0.01

    @pytest.mark.simulator_only
    def test_the_host_does_no_more_for_a_longer_decode(self, running):
        llm = running[0]
        counted = []
        for steps in (4, 4, 12):
            with ascend_sim.count() as counts:
                generate(llm, prompts(3, 4, 5), steps)
            counted.append(counts)
        _, short, long = counted
        assert long.synchronisations["stream"] == short.synchronisations["stream"]
        assert long.synchronisations["device"] == short.synchronisations["device"]
        if not llm.llm_engine.model_config.enforce_eager:
            assert long.launches == short.launches
            assert long.replays - short.replays == 3 * 8

    def test_a_reload_brings_new_weights_to_the_old_addresses(self, running, tmp_path):
        llm, _, kind = running
        other, before = tiny(tmp_path, kind, seed=3), addresses(runner_of(llm).model)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        llm.reset_prefix_cache()
        assert addresses(runner_of(llm).model) == before
        assert_greedy(reference(other), prompts(*LENGTHS), answers(llm))


@pytest.mark.parametrize("heads", [3, 130])
def test_any_head_count_and_expansion_in_parts(tmp_path, monkeypatch, heads):
    from ascend_platform.mla import attention, metadata

    monkeypatch.setattr(attention, "_EXPANDED_ROWS", 200 * (heads // 2 + 1))
    monkeypatch.setattr(metadata, "KEYS_AT_ONCE", 400)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "hidden_size": 390}
    model = tiny(tmp_path, "deepseek_v3", num_hidden_layers=1, **sizes)
    texts = prompts(2, 171, 172, 173) if heads == 3 else prompts(2, 171)
    options = {"max_num_batched_tokens": 520, "max_num_seqs": 4, "enforce_eager": True}
    with engine(model, **options) as llm:
        assert_greedy(reference(model), texts, generate(llm, texts, 3))


@pytest.mark.parametrize(
    ("kind", "changes", "options", "message"),
    [
        ("deepseek_v3", {"kv_lora_rank": 640}, {}, "a latent wider than 512"),
        ("deepseek_v3", {}, {"dtype": torch.float32}, "--dtype bfloat16"),
        ("qwen3_moe", {}, {"enable_lora": True}, "--lora-target-modules"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, kind, changes, options, message):
    from vllm.distributed import cleanup_dist_env_and_memory

    model = tiny(tmp_path, kind, **changes)
    with pytest.raises(ValueError, match=message), engine(model, enforce_eager=True, **options):
        pass
    cleanup_dist_env_and_memory()
