"""Every cudagraph_mode against transformers, and the faults that graphs are known to invite."""

import resource
import sys
from contextlib import contextmanager
from unittest import mock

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
    runner_of,
)

import ascend_sim

LAYERS = 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("graphs"), "qwen3", head_dim=64)


@pytest.fixture(scope="module")
def judge(model):
    return reference(model)


@contextmanager
def without_compiler():
    installed = sys.modules.pop("ascend_compiler", None)
    sys.modules["ascend_compiler"] = None
    try:
        yield
    finally:
        del sys.modules["ascend_compiler"]
        if installed is not None:
            sys.modules["ascend_compiler"] = installed


def replays_for_a_prompt(llm, length):
    with ascend_sim.count() as counts:
        generate(llm, prompts(length, seed=length), 1)
    return counts.replays


@pytest.mark.parametrize("mode", ["NONE", "PIECEWISE", "FULL"])
def test_compiled(npu, model, judge, mode):
    """The other two modes, compiled, are those of test_requests and test_launch_commands."""
    graphs = {
        "cudagraph_mode": mode,
        "prefill_cudagraph_capture_token_sizes": [4, 48],
        "decode_cudagraph_capture_request_sizes": [2],
        "max_decode_cudagraph_capture_requests": 2,
    }
    with engine(model, max_num_seqs=4, compilation_config=graphs) as llm:
        manager = runner_of(llm).cudagraph_manager
        batch = prompts(1, 20, 130)
        assert_greedy(judge, batch, generate(llm, batch, [6, 3, 5]))
        assert bool(manager.graphs) == (mode == "FULL")
        assert replays_for_a_prompt(llm, 41) == (0 if mode == "NONE" else LAYERS + 1)
        before = manager.eager_prefill_steps
        assert replays_for_a_prompt(llm, 49) == 0
        assert manager.eager_prefill_steps == before + (mode != "NONE")


def test_steps_without_a_graph_are_counted_and_logged_once(npu, model, judge):
    from ascend_platform import graph_manager

    graphs = {"mode": 0, "max_decode_cudagraph_capture_requests": 2}
    with (
        mock.patch.object(graph_manager.logger, "warning") as warning,
        engine(model, max_num_seqs=3, compilation_config=graphs) as llm,
    ):
        manager = runner_of(llm).cudagraph_manager
        before = manager.eager_decode_steps
        batch = prompts(3, 4, 5)
        assert_greedy(judge, batch, generate(llm, batch, 5))
        assert manager.eager_decode_steps == before + 4
    warning.assert_called_once()


class TestWithoutTheCompiler:
    @pytest.fixture(scope="class")
    def llm(self, model):
        with without_compiler(), engine(model, max_num_seqs=12) as llm:
            yield llm

    def test_a_prompt_takes_one_replay_for_each_piece(self, llm):
        assert replays_for_a_prompt(llm, 41) == LAYERS + 1

    def test_the_largest_batch_has_a_graph(self, llm, judge):
        batch = prompts(*range(2, 14))
        assert_greedy(judge, batch, generate(llm, batch, 4))
        assert runner_of(llm).cudagraph_manager.eager_decode_steps == 0

    def test_prompts_and_last_chunks_of_one_token_are_not_taken_for_decodes(self, llm, judge):
        for batch in prompts(1, 1, 1), prompts(161, seed=1), prompts(2, 159, 1, seed=2):
            assert_greedy(judge, batch, generate(llm, batch, 3))

    @pytest.mark.parametrize("uniform_decode", [True, False])
    def test_a_dummy_run_leaves_live_requests_alone(self, llm, judge, uniform_decode):
        from vllm import SamplingParams

        core, runner, batch = llm.llm_engine, runner_of(llm), prompts(7, 8, 9, seed=3)
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        for number, prompt in enumerate(batch):
            core.add_request(str(number), {"prompt_token_ids": prompt}, params)
        for _ in range(4):
            core.step()
        # Block 0 belongs to no request.
        before = [cache[1:9].cpu() for cache in runner.kv_caches]
        runner._dummy_run(3 if uniform_decode else 20, uniform_decode=uniform_decode)
        for cache, kept in zip(runner.kv_caches, before, strict=True):
            assert torch.equal(cache[1:9].cpu(), kept)
        tokens = {}
        while core.has_unfinished_requests():
            tokens |= {out.request_id: list(out.outputs[0].token_ids) for out in core.step()}
        assert_greedy(judge, batch, [tokens[name] for name in sorted(tokens)])

    def test_a_short_prompt_does_not_change_the_next_request(self, llm):
        from vllm import SamplingParams

        def logprobs(prompt):
            llm.reset_prefix_cache()
            params = SamplingParams(temperature=0, max_tokens=2, logprobs=5, detokenize=False)
            [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
            return result.outputs[0].logprobs

        ordinary, short = prompts(200, 17, seed=4)
        first = logprobs(ordinary)
        logprobs(short)
        assert logprobs(ordinary) == first

    def test_nan_in_padding_cannot_reach_real_rows(self, llm, judge):
        runner = runner_of(llm)
        with torch.inference_mode():
            runner.model.model.embed_tokens.weight[0] = torch.nan
        # These leave NaN in every row of the input buffers and in the blocks that they held.
        generate(llm, [[0] * 13] * 12, 2, allowed_token_ids=[0])
        batch = prompts(5, 6, 7, 8, 9, seed=5)  # 35 tokens in a graph of 64, then 5 rows of 8
        assert_greedy(judge, batch, generate(llm, batch, 4))


def generate_with_few_streams(model, batch):
    few = {"graph_stream_budget": 26}
    with without_compiler(), engine(model, max_num_seqs=2, additional_config=few) as llm:
        sizes = llm.llm_engine.vllm_config.compilation_config.prefill_cudagraph_capture_token_sizes
        return sizes, generate(llm, batch, 3)


@pytest.mark.simulator_only
def test_the_plan_fits_a_driver_with_few_streams(model, judge):
    batch = prompts(5, 150)
    sizes, outputs = ascend_sim.run(generate_with_few_streams, model, batch, graph_streams=26)
    assert sizes == [8, 64, 96, 160]
    assert_greedy(judge, batch, outputs)


def test_a_context_of_131072_tokens_needs_no_square_memory(npu, tmp_path):
    model = checkpoint(tmp_path, "qwen3", head_dim=32, max_position_embeddings=131072)
    options = {"max_model_len": 131072, "max_num_seqs": 1, "max_num_batched_tokens": 1200}
    torch.npu.reset_peak_memory_stats()
    device, host = torch.npu.memory_allocated(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    batch = prompts(2100)  # longer than the operator's mask
    with engine(model, kv_cache_memory_bytes=65 << 20, **options, **UNCOMPILED) as llm:
        outputs = generate(llm, batch, 3)
        # One bit for each pair of tokens would be 2 GiB.
        assert torch.npu.max_memory_allocated() - device < 256 << 20
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - host < 1 << 20  # KiB
    assert_greedy(reference(model), batch, outputs)
