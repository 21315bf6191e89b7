"""Tokens of tiny models against transformers, through every way of running a step."""

import pytest
import torch
from engines import (
    UNCOMPILED,
    assert_greedy,
    checkpoint,
    engine,
    generate,
    prompts,
    reference,
    reference_logits,
    runner_of,
)

import ascend_sim

# Blocks hold 128 tokens and a step 160. There are more prompts than the 6 that can run at once.
EDGES = prompts(1, 2, 120, 127, 128, 129, 160, 161, 255, 257, 321)
COUNTS = [9, 30, 14, 3, 1, 12, 7, 2, 5, 20, 4]
MODES = {
    "qwen2-eager": ("qwen2", {"enforce_eager": True}),
    "qwen2-graphs": ("qwen2", UNCOMPILED),
    "qwen3-eager": ("qwen3", {"enforce_eager": True, "async_scheduling": False}),
    "qwen3-graphs": ("qwen3", UNCOMPILED),
    "qwen3-own-attention": ("qwen3", {"env": {"ASCEND_ATTN_DECODE": "triton"}}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    # The two head sizes take the operator's two layouts.
    return {
        kind: checkpoint(tmp_path_factory.mktemp(kind), kind, head_dim=size)
        for kind, size in (("qwen2", 32), ("qwen3", 128))
    }


class TestEveryMode:
    @pytest.fixture(scope="class", params=MODES)
    @classmethod
    def served(cls, request, models):
        kind, options = MODES[request.param]
        with engine(models[kind], **options) as llm:
            yield llm, reference(models[kind])

    def test_greedy_tokens_across_block_and_chunk_edges(self, served):
        llm, judge = served
        outputs = generate(llm, EDGES, COUNTS)
        assert list(map(len, outputs)) == COUNTS
        assert_greedy(judge, EDGES, outputs)
        assert runner_of(llm).cudagraph_manager.eager_decode_steps == 0

    def test_a_last_chunk_of_one_token_is_not_taken_for_a_decode(self, served):
        llm, judge = served
        lone = prompts(161, seed=1)
        assert_greedy(judge, lone, generate(llm, lone, 4))

    def test_prefix_hits_include_blocks_that_decoding_filled(self, served):
        from vllm import SamplingParams

        llm, judge = served
        [start] = prompts(250, seed=2)
        longer = start + generate(llm, [start], 12)[0]
        [hit] = llm.generate(
            {"prompt_token_ids": longer}, SamplingParams(temperature=0), use_tqdm=False
        )
        assert hit.num_cached_tokens == 256
        assert_greedy(judge, [longer], [list(hit.outputs[0].token_ids)])


class TestSampling:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, models):
        with engine(models["qwen3"], max_num_seqs=32, **UNCOMPILED) as llm:
            yield llm, reference(models["qwen3"])

    @pytest.mark.parametrize(
        "params",
        [
            {"temperature": 1.0},
            {"temperature": 0.7, "top_k": 5},
            {"temperature": 1.3, "top_p": 0.6},
            {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
            {"temperature": 0.9, "repetition_penalty": 1.5, "frequency_penalty": 0.6},
            {"temperature": 0, "presence_penalty": 2.0, "logit_bias": {7: 3.0}},
        ],
        ids=str,
    )
    def test_captured_sampling_equals_vllms_own_steps(self, served, params):
        llm, _ = served
        batch = prompts(3, 9, 20)
        captured = generate(llm, batch, [12, 20, 16], seed=5, **params)
        # Asking for logprobs sends each step through vLLM's runner instead.
        assert generate(llm, batch, [12, 20, 16], seed=5, logprobs=1, **params) == captured
        if params["temperature"]:
            assert generate(llm, batch, [12, 20, 16], seed=6, **params) != captured

    @pytest.mark.parametrize(
        "params", [{"temperature": 0.4}, {"temperature": 2, "top_k": 4}, {"top_p": 0.15}], ids=str
    )
    def test_draws_follow_transformers_distribution(self, served, params):
        from transformers import TopKLogitsWarper, TopPLogitsWarper

        llm, judge = served
        params = {"temperature": 1} | params
        draws = 0
        surprise = variance = 0.0
        batch = prompts(*[4] * 32, seed=3)
        for seed, prompt in enumerate(batch[:4]):
            [tokens] = generate(llm, [prompt], 60, seed=seed, **params)
            logits = reference_logits(judge, prompt, tokens) / params["temperature"]
            # One more token than asked for, since a near tie at the cut can go either way.
            kept = TopKLogitsWarper(params.get("top_k", 512))(None, logits)
            kept = TopPLogitsWarper(params.get("top_p", 1.0))(None, kept)
            drawn = logits[range(60), tokens]
            assert ((logits > drawn[:, None]).sum(1) <= kept.isfinite().sum(1)).all()
            chances = kept.softmax(1)
            mean = (chances * logits).sum(1)
            surprise += (drawn - mean).sum()
            variance += (chances * (logits - mean[:, None]) ** 2).sum()
            draws += len(tokens)
        assert draws == 240
        assert abs(surprise) < 3.5 * torch.sqrt(variance)

    def test_a_seed_gives_the_same_tokens_alone_and_in_a_mixed_batch(self, served):
        from vllm import SamplingParams

        llm, judge = served
        batch = prompts(5, 6, 7, seed=4)
        kinds = [{"top_k": 10, "seed": 1}, {"temperature": 0}, {"top_p": 0.8, "seed": 2}]
        params = [SamplingParams(max_tokens=10, ignore_eos=True, **kind) for kind in kinds]
        inputs = [{"prompt_token_ids": prompt} for prompt in batch]
        together = [o.outputs[0].token_ids for o in llm.generate(inputs, params, use_tqdm=False)]
        alone = [
            llm.generate(*one, use_tqdm=False)[0].outputs[0].token_ids
            for one in zip(inputs, params, strict=True)
        ]
        assert together == alone
        assert_greedy(judge, batch[1:2], [list(together[1])])

    def test_a_steady_step_launches_nothing_outside_its_graphs(self, served):
        from vllm import SamplingParams

        llm, _ = served
        core = llm.llm_engine
        params = SamplingParams(max_tokens=40, ignore_eos=True, top_p=0.9, presence_penalty=0.5)
        for number, prompt in enumerate(prompts(4, 5, 6)):
            core.add_request(f"steady-{number}", {"prompt_token_ids": prompt}, params)
        for _ in range(5):
            core.step()
        with ascend_sim.count() as counts:
            for _ in range(10):
                core.step()
        while core.has_unfinished_requests():
            core.step()
        assert counts.launches.total() == 0
        assert counts.replays == 3 * 10
        assert +counts.copies == {"device_to_host": 10}
        assert +counts.synchronisations == {"event": 10}
