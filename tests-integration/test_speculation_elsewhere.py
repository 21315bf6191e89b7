"""Speculation on several ranks, and on the chip that has neither Triton nor the fused attention."""

import pytest
from async_engines import async_engine, completions, serve_each
from drafters import Eagle3, Mtp, accepted_drafts, assert_drafts, blur, texts, watch
from engines import SMALL_ENGINE, assert_greedy, engine, generate

import ascend_sim

pytestmark = [pytest.mark.simulator_only, pytest.mark.timeout(1500)]

TIE, COUNT = 0.1, 13
THREE = {"num_speculative_tokens": 3}
# Steps with more than two requests have no graph, so one engine runs both ways.
GRAPHS = {
    "mode": 0,
    "decode_cudagraph_capture_request_sizes": [2],
    "max_decode_cudagraph_capture_requests": 2,
}
BATCH = texts(3, 20, 122, 171)


async def _serve(model, options, plans):
    """Each plan gives each request's data-parallel rank."""
    options = options | {"per_request_spec_decode_metrics": "detailed"}
    with async_engine(model, compilation_config=GRAPHS, **options) as llm:
        return [await completions(llm, BATCH, [COUNT] * len(BATCH), ranks) for ranks in plans]


def test_on_two_ranks(tmp_path):
    eagle, mtp = Eagle3(tmp_path / "eagle"), Mtp(tmp_path / "mtp", experts=True)
    split = {"speculative_config": eagle.config | THREE, "tensor_parallel_size": 2}
    apart = {"speculative_config": mtp.config | THREE, "data_parallel_size": 2}
    # One rank idle throughout, then equal batches, then unequal ones.
    plans = [[0] * 4, [0, 1] * 2, [1, 0, 1, 1]]
    cases = {
        eagle.target: (eagle.target, split, [[None] * 4]),
        mtp.target: (mtp.target, apart | {"enable_expert_parallel": True}, plans),
    }
    result = serve_each(_serve, cases, devices=2)
    for pair in (eagle, mtp):
        for answers in result(pair.target):
            outputs = [list(answer.token_ids) for answer in answers]
            assert_greedy(pair.judge, BATCH, outputs, TIE)
            for prompt, tokens, answer in zip(BATCH, outputs, answers, strict=True):
                accepted = answer.spec_decode_metrics.per_step_accepted
                # The last step's drafts may reach past the tokens that were asked for.
                assert accepted[:-1] == accepted_drafts(pair, prompt, tokens, 3)[:-1]


def draft_on_this_chip(pair):
    lookup = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with engine(pair.target, speculative_config=lookup | THREE, compilation_config=GRAPHS) as llm:
        looked_up = generate(llm, BATCH, [COUNT, COUNT, 5, 3])
    options = {"speculative_config": pair.config | THREE, "compilation_config": GRAPHS}
    with engine(pair.target, **options) as llm, blur(llm), watch(llm) as seen:
        drafted = generate(llm, BATCH, [COUNT, 5, COUNT, 3])
    return looked_up, drafted, seen


def test_on_the_duo(tmp_path):
    pair = Eagle3(tmp_path)
    looked_up, drafted, seen = ascend_sim.run(draft_on_this_chip, pair, chip="duo")
    assert_greedy(pair.judge, BATCH * 2, looked_up + drafted, TIE)
    for prompt, tokens in zip(BATCH, drafted, strict=True):
        assert_drafts(pair, prompt + tokens, seen[len(prompt)], SMALL_ENGINE["max_model_len"])
