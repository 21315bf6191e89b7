"""Speculation on several ranks, and on the chip that has neither Triton nor the fused attention."""

import asyncio

import pytest
from drafters import Eagle3, Mtp, accepted_drafts, assert_drafts, blur, texts, watch
from engines import PINNED, SMALL_ENGINE, assert_greedy, engine, generate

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
    """For each plan, which gives each request's data-parallel rank: tokens, and accepted drafts."""
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    options = SMALL_ENGINE | options | {"per_request_spec_decode_metrics": "detailed"}
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model, compilation_config=GRAPHS, **options))

    async def answer(prompt, rank):
        params = SamplingParams(max_tokens=COUNT, temperature=0, ignore_eos=True)
        request = {"prompt_token_ids": prompt}, params, f"{len(prompt)}-{rank}"
        outputs = [output async for output in llm.generate(*request, data_parallel_rank=rank)]
        last = outputs[-1].outputs[0]
        return list(last.token_ids), last.spec_decode_metrics.per_step_accepted

    try:
        return [await asyncio.gather(*map(answer, BATCH, ranks)) for ranks in plans]
    finally:
        llm.shutdown()


def serve_each(cases):
    """The workers are forked from here, which saves each of them the imports."""
    import ascend_platform.worker  # noqa: F401

    return [asyncio.run(_serve(*case)) for case in cases]


def test_on_two_ranks(tmp_path):
    eagle, mtp = Eagle3(tmp_path / "eagle"), Mtp(tmp_path / "mtp", experts=True)
    split = {"speculative_config": eagle.config | THREE, "tensor_parallel_size": 2}
    apart = {"speculative_config": mtp.config | THREE, "data_parallel_size": 2}
    cases = [
        (eagle.target, split, [[None] * 4]),
        # One rank idle throughout, then equal batches, then unequal ones.
        (mtp.target, apart | {"enable_expert_parallel": True}, [[0] * 4, [0, 1] * 2, [1, 0, 1, 1]]),
    ]
    env = PINNED | {"VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "0", "OMP_NUM_THREADS": "1"}
    results = ascend_sim.run(serve_each, cases, devices=2, env=env)
    for pair, rounds in zip((eagle, mtp), results, strict=True):
        for answers in rounds:
            assert_greedy(pair.judge, BATCH, [tokens for tokens, _ in answers], TIE)
            for prompt, (tokens, accepted) in zip(BATCH, answers, strict=True):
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
