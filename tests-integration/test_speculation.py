"""Speculation in real engines: the target's tokens by transformers, and the drafts by torch."""

import re
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from drafters import Eagle3, Mtp, assert_drafts, blur, texts, watch
from engines import (
    assert_greedy,
    checkpoint,
    engine,
    generate,
    prompts,
    reference,
    reference_logits,
    runner_of,
)
from expert_models import MODELS
from quantisers import PROJECTIONS, modelslim
from texts import tokenizer

import ascend_sim

pytestmark = pytest.mark.timeout(1500)

LIMIT = 256
TIE = 0.1  # These models' logits are spread four times as widely as the other tiny ones'.


def graphs(*sizes, **options):
    limit = {"max_decode_cudagraph_capture_requests": sizes[-1]}
    return {"decode_cudagraph_capture_request_sizes": list(sizes), **limit, "mode": 0, **options}


PIECES = {"mode": 3, "prefill_cudagraph_capture_token_sizes": [32]}
# The drafter, its options, the attention kernel, and the engine's options.
CASES = {
    "eagle3-3-compiled": (Eagle3, {"num_speculative_tokens": 3}, "vendor", graphs(4, **PIECES), {}),
    "eagle3-2-triton": (Eagle3, {"num_speculative_tokens": 2}, "triton", graphs(1, 4), {}),
    "mtp-3": (Mtp, {"num_speculative_tokens": 3}, "vendor", graphs(2, 4), {}),
    "mtp-1-eager-drafter": (
        Mtp,
        {"num_speculative_tokens": 1, "enforce_eager": True},
        "vendor",
        graphs(4),
        {"async_scheduling": False},
    ),
}


def gains(lengths):
    return [after - before for before, after in pairwise(lengths)]


def checked_with_rejections(case, batch, counts):
    with blur(case.llm), watch(case.llm) as seen:
        outputs = generate(case.llm, batch, counts)
    assert list(map(len, outputs)) == counts
    assert_greedy(case.pair.judge, batch, outputs, TIE)
    for prompt, tokens in zip(batch, outputs, strict=True):
        assert_drafts(case.pair, prompt + tokens, seen[len(prompt)], LIMIT)
    return seen


def steady_counts(llm, requests, steps):
    from vllm import SamplingParams

    core, params = llm.llm_engine, SamplingParams(temperature=0, max_tokens=90, ignore_eos=True)
    names = [f"steady-{place}" for place in range(requests)]
    for name, prompt in zip(names, texts(*[5] * requests), strict=True):
        core.add_request(name, {"prompt_token_ids": prompt}, params)
    for _ in range(3):
        core.step()
    with ascend_sim.count() as counts:
        for _ in range(steps):
            core.step()
    core.abort_request(names)
    while core.has_unfinished_requests():
        core.step()
    return counts


@pytest.fixture(scope="class", params=CASES)
def case(request, tmp_path_factory):
    kind, options, attention, compilation, more = CASES[request.param]
    pair = kind(tmp_path_factory.mktemp("pair"))
    with engine(
        pair.target,
        env={"ASCEND_ATTN_DECODE": attention},
        speculative_config=pair.config | options,
        compilation_config=compilation,
        max_model_len=LIMIT,
        **more,
    ) as llm:
        drafts, eager = options["num_speculative_tokens"], options.get("enforce_eager")
        yield SimpleNamespace(llm=llm, pair=pair, drafts=drafts, eager=eager, attention=attention)


class TestDraftModels:
    def test_a_drafter_equal_to_its_target_is_always_accepted(self, case):
        batch = texts(3, 120, 171)  # across the end of a block, and a prompt in two chunks
        with watch(case.llm) as seen:
            outputs = generate(case.llm, batch, 14)
        assert_greedy(case.pair.judge, batch, outputs, TIE)
        assert len({token for tokens in outputs for token in tokens}) > 8
        for prompt in batch:
            assert set(gains(seen[len(prompt)])) == {case.drafts + 1}

    def test_rejections_up_to_the_contexts_limit(self, case):
        batch = texts(3, 20, 122, LIMIT - 13, LIMIT - 2, seed=1)
        seen = checked_with_rejections(case, batch, [18, 22, 14, 13, 2])
        gained = {gain for lengths in seen.values() for gain in gains(lengths)}
        assert gained == set(range(1, case.drafts + 2))

    def test_more_requests_than_any_graph_holds(self, case):
        manager = runner_of(case.llm).cudagraph_manager
        before = manager.eager_decode_steps
        checked_with_rejections(case, texts(*range(5, 11), seed=6), [7] * 6)
        assert manager.eager_decode_steps > before or manager.use_breakable_cg

    def test_prompts_shaped_like_a_decode_step(self, case):
        width = case.drafts + 1
        long = texts(160 + width, seed=2)[0]  # Its last chunk has that many tokens.
        for batch in ([text[:width] for text in texts(9, 9, seed=3)], [long], [long[:129]] * 2):
            assert_greedy(case.pair.judge, batch, generate(case.llm, batch, 6), TIE)

    @pytest.mark.simulator_only
    def test_a_steady_step_is_replays_and_waits_only_for_the_step_before(self, case):
        counts = steady_counts(case.llm, requests=3, steps=4)
        stages = 0 if case.eager else min(case.drafts, 2)
        assert counts.replays == 4 * (3 + stages)
        assert bool(counts.launches) == bool(case.eager)
        assert not counts.copies["host_to_device"]
        # One wait is the engine's own, for the tokens.
        assert dict(counts.synchronisations) == {"event": 4 if case.attention == "triton" else 8}


def test_a_quantised_checkpoint_drafts_with_its_own_layer(tmp_path):
    pair, folder = Mtp(tmp_path), tmp_path / "quantised"
    rules = {r"self_attn.*" + PROJECTIONS: "W8A8_DYNAMIC", r"mlp.*_proj$": "W8A8_DYNAMIC"}
    modelslim([(pair.target, folder, rules)])
    options = pair.config | {"num_speculative_tokens": 2}
    more = {"compilation_config": graphs(2), "disable_log_stats": False}
    with engine(str(folder), speculative_config=options, **more) as llm:
        weights = runner_of(llm).get_draft_model().parameters()
        assert any(weight.dtype == torch.int8 for weight in weights)
        generate(llm, texts(9, 30), 31)
        logged = {m.name: getattr(m, "value", None) for m in llm.get_metrics()}
    steps, accepted = (logged[f"vllm:spec_decode_num_{n}"] for n in ("drafts", "accepted_tokens"))
    assert 60 <= steps + accepted <= 64
    assert accepted > 1.5 * steps  # Not 2, as the two round their activations differently.


WINDOWS = {"use_sliding_window": True, "sliding_window": 24, "head_dim": 64}
WINDOWS["layer_types"] = ["sliding_attention", "full_attention"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        # The drafter's cache is narrower than the model's, or of another kind.
        ("qwen3_moe", MODELS["qwen3_moe"] | {"head_dim": 64}),
        ("deepseek_v3", MODELS["deepseek_v3"] | {"num_hidden_layers": 3}),
        ("qwen2", WINDOWS),
        # It is as wide, and joins one of two groups of caches.
        ("qwen2", WINDOWS | {"num_key_value_heads": 1}),
    ],
)
def test_a_strangers_drafter_costs_only_time(tmp_path, family, changes):
    model = checkpoint(tmp_path / "model", family, **changes)
    layers = [1, 2, 3] if family == "deepseek_v3" else [0, 1, 2]
    options = Eagle3(tmp_path, layers).config | {"num_speculative_tokens": 3}
    with engine(model, speculative_config=options, compilation_config=graphs(2)) as llm:
        batch = prompts(1, 150, 125)
        assert_greedy(reference(model), batch, generate(llm, batch, 12))


REQUESTS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.8, "seed": 2, "top_k": 5, "top_p": 0.9, "min_p": 0.01},
    {"frequency_penalty": 0.7, "presence_penalty": 0.3, "repetition_penalty": 1.2},
    {"logprobs": 2, "logit_bias": {7: 3.0}},
    {"ignore_eos": False, "stop_token_ids": [7, 20, 33, 46, 59], "min_tokens": 9},
]


def answer_requests(llm):
    """Each kind of request alone, where it can be steady, and then all in one batch."""
    from vllm import SamplingParams

    batch = [{"prompt_token_ids": text} for text in texts(*[11] * len(REQUESTS), seed=4)]
    common = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
    params = [SamplingParams(**common | request) for request in REQUESTS]
    outputs = [llm.generate(*each, use_tqdm=False)[0] for each in zip(batch, params, strict=True)]
    return [each.outputs[0] for each in outputs + llm.generate(batch, params, use_tqdm=False)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    pair = Eagle3(tmp_path_factory.mktemp("pair"))
    tokenizer().save_pretrained(pair.target)
    return pair


@pytest.fixture(scope="class")
def unspeculated(pair):
    with engine(pair.target, enforce_eager=True, skip_tokenizer_init=False) as llm:
        return answer_requests(llm)


@pytest.fixture(scope="class", params=["ngram", "eagle3"])
def llm(request, pair, unspeculated):
    lookup = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    options = (lookup if request.param == "ngram" else pair.config) | {"num_speculative_tokens": 3}
    # Memory is profiled, and the list of sizes ends before the largest batch.
    with engine(
        pair.target,
        speculative_config=options,
        max_num_seqs=20,
        compilation_config={"mode": 0, "cudagraph_capture_sizes": [8]},
        kv_cache_memory_bytes=None,
        num_gpu_blocks_override=22,
        skip_tokenizer_init=False,
        per_request_spec_decode_metrics="summary",
        disable_log_stats=False,
    ) as llm:
        yield llm


class TestRequests:
    @pytest.mark.simulator_only
    def test_the_largest_batch_has_a_graph(self, llm):
        counts = steady_counts(llm, requests=20, steps=2)
        assert counts.replays >= 6
        assert not counts.launches
        assert runner_of(llm).cudagraph_manager.eager_decode_steps == 0

    def test_every_request_gets_what_it_gets_without_speculation(self, llm, unspeculated):
        answers = answer_requests(llm)
        # Steps by their number of accepted drafts.
        assert all(map(sum, zip(*(a.spec_decode_metrics.histogram for a in answers), strict=True)))
        for answer, expected in zip(answers, unspeculated, strict=True):
            assert answer.token_ids == expected.token_ids
            for got, wanted in zip(answer.logprobs or [], expected.logprobs or [], strict=True):
                assert got.keys() == wanted.keys()
                assert all(abs(got[t].logprob - wanted[t].logprob) < TIE for t in wanted)

    def test_random_tokens_keep_the_targets_distribution(self, llm, pair):
        """The second token is the first that a draft can stand for."""
        prompt, draws = [*texts(5, seed=5)[0], 7, 20, 7], 300
        outputs = generate(llm, [prompt] * draws, 2, temperature=1.5)
        expected = sum(
            (reference_logits(pair.judge, prompt, [first, 0])[1] / 1.5).softmax(0) * count
            for first, count in Counter(first for first, _ in outputs).items()
        )
        observed = torch.tensor([second for _, second in outputs]).bincount(minlength=len(expected))
        assert expected.max() > 15
        assert ((observed - expected).abs() < 4 * expected.sqrt() + 3).all()

    def test_structured_output_beside_a_free_request(self, llm, pair):
        from vllm import SamplingParams
        from vllm.sampling_params import StructuredOutputsParams

        pattern, [prompt] = r"[0-9]{6}-[a-f]{5}", texts(9, seed=7)
        shapes = StructuredOutputsParams(regex=pattern), None
        params = [SamplingParams(temperature=0, structured_outputs=shape) for shape in shapes]
        results = llm.generate([{"prompt_token_ids": prompt}] * 2, params, use_tqdm=False)
        shaped, free = (result.outputs[0] for result in results)
        assert re.fullmatch(pattern, shaped.text)
        assert_greedy(pair.judge, [prompt], [list(free.token_ids)], TIE)

    def test_preempted_requests_resume_where_they_were(self, llm, pair):
        batch = texts(*[100] * 12, seed=8)  # Each grows into a second block, of 21 in all.
        assert_greedy(pair.judge, batch, generate(llm, batch, 64), TIE)
        assert sum(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
