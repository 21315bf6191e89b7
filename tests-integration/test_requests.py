"""What a request can ask for, against transformers, on an engine with the default settings."""

import json
import re

import pytest
import torch
from engines import (
    VOCAB,
    assert_greedy,
    checkpoint,
    engine,
    generate,
    prompts,
    reference,
    reference_logits,
    runner_of,
)
from texts import tokenizer

THINK, END_THINK = 2, 3
CLOSE = {"atol": 0.03, "rtol": 0}  # of log-probabilities, from float16 logits
[PROMPT] = prompts(12)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = checkpoint(tmp_path_factory.mktemp("requests"), "qwen3", head_dim=64)
    tokenizer("<think>", "</think>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def judge(model):
    return reference(model)


@pytest.fixture(scope="module")
def llm(model):
    options = {
        "skip_tokenizer_init": False,
        "max_num_seqs": 4,
        "num_gpu_blocks_override": 6,
        "disable_log_stats": False,
        "reasoning_config": {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"},
    }
    with engine(model, **options) as llm:
        yield llm


def ask(llm, prompt=PROMPT, **params):
    from vllm import SamplingParams

    params = SamplingParams(**{"temperature": 0, "max_tokens": 8} | params)
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]


def tokens_of(llm, prompt=PROMPT, **params):
    return list(ask(llm, prompt, **params).outputs[0].token_ids)


def test_greedy_tokens_in_chunks_and_graphs(llm, judge):
    batch = prompts(1, 40, 126, 161)
    assert_greedy(judge, batch, generate(llm, batch, [9, 3, 6, 4]))
    manager = runner_of(llm).cudagraph_manager
    assert manager.graphs
    assert manager.eager_decode_steps == manager.eager_prefill_steps == 0


def test_logprobs_and_prompt_logprobs(llm, judge):
    [prompt] = prompts(170, seed=1)  # two chunks
    result = ask(llm, prompt, max_tokens=3, logprobs=4, prompt_logprobs=2)
    text = prompt + list(result.outputs[0].token_ids)
    expected = reference_logits(judge, text[:1], text[1:]).log_softmax(1)
    reported = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    for row, token, top in zip(expected, text[1:], reported, strict=True):
        actual = torch.tensor([entry.logprob for entry in top.values()])
        torch.testing.assert_close(actual, row[list(top)], **CLOSE)
        torch.testing.assert_close(actual.max(), row.max(), **CLOSE)
        assert (row > row[token] + 0.03).sum() < top[token].rank <= (row > row[token] - 0.03).sum()


def test_logprobs_of_named_tokens(llm, judge):
    [output] = ask(llm, max_tokens=2, logprobs=2, logprob_token_ids=[7, 300]).outputs
    expected = reference_logits(judge, PROMPT, list(output.token_ids)).log_softmax(1)
    actual = torch.tensor([[top[7].logprob, top[300].logprob] for top in output.logprobs])
    torch.testing.assert_close(actual, expected[:, [7, 300]], **CLOSE)


def test_penalties_bias_and_allowed_tokens(llm, judge):
    allowed = [*PROMPT[:3], 20, 21, 22]
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": 0.4, "presence_penalty": 0.7}
    tokens = tokens_of(
        llm, max_tokens=14, allowed_token_ids=allowed, logit_bias={20: 1.5}, **penalties
    )
    for step, logits in enumerate(reference_logits(judge, PROMPT, tokens).clone()):
        logits[20] += 1.5
        seen = list({*PROMPT, *tokens[:step]})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.4, logits[seen] * 1.4)
        counts = torch.tensor(tokens[:step], dtype=torch.long).bincount(minlength=VOCAB)
        logits -= 0.4 * counts + 0.7 * (counts > 0)
        assert tokens[step] in allowed
        assert logits[allowed].max() - logits[tokens[step]] <= 0.02


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.05}, {"min_p": 0.5}], ids=str)
def test_seeded_draws_stay_within_the_cut(llm, judge, cut):
    params = {"temperature": 1, "seed": 4, "n": 2, "ignore_eos": True, "max_tokens": 6} | cut
    draws = [list(output.token_ids) for output in ask(llm, **params).outputs]
    assert draws[0] != draws[1]
    assert draws == [list(output.token_ids) for output in ask(llm, **params).outputs]
    for tokens in draws:
        chances = reference_logits(judge, PROMPT, tokens).softmax(1)
        drawn = chances[range(6), tokens][:, None] * 1.03
        assert ((chances > drawn).sum(1) < cut.get("top_k", VOCAB)).all()
        assert ((chances * (chances > drawn)).sum(1) < cut.get("top_p", 2)).all()
        assert (drawn[:, 0] >= chances.amax(1) * cut.get("min_p", 0)).all()


def test_stop_conditions(llm):
    free = tokens_of(llm)
    assert tokens_of(llm, stop_token_ids=[free[3]]) == free[: free.index(free[3]) + 1]
    eager_to_end = {"logit_bias": {1: 100.0}}
    assert tokens_of(llm, **eager_to_end) == [1]
    assert tokens_of(llm, min_tokens=3, **eager_to_end) == [*free[:3], 1]
    assert tokens_of(llm, ignore_eos=True, **eager_to_end) == [1] * 8

    words = {"allowed_token_ids": list(range(300, 400))}  # pairs of letters
    text = ask(llm, **words).outputs[0].text
    [stopped] = ask(llm, stop=text[5:8], **words).outputs
    assert (stopped.text, stopped.stop_reason) == (text[: text.index(text[5:8])], text[5:8])


def test_bad_words(llm):
    words = llm.get_tokenizer()
    pair = words.encode("abcd")
    allowed = {"allowed_token_ids": pair, "frequency_penalty": 2.0}
    assert "abcd" in ask(llm, **allowed).outputs[0].text
    assert "abcd" not in ask(llm, bad_words=["abcd"], **allowed).outputs[0].text


def test_thinking_budget(llm):
    prompt = [*PROMPT, THINK]
    free = tokens_of(llm, prompt)
    assert END_THINK not in free
    assert tokens_of(llm, prompt, thinking_token_budget=3)[:4] == [*free[:3], END_THINK]


def test_structured_output_beside_a_free_request(llm, judge):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams as Shape

    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    shapes = [Shape(regex=r"[0-9]{3}-[a-f]{2}"), Shape(choice=["yes", "no"]), Shape(json=schema)]
    spaces = dict.fromkeys(llm.get_tokenizer().encode(" \n\t\r"), -100.0)
    params = [
        SamplingParams(temperature=0, max_tokens=20, structured_outputs=shape, logit_bias=spaces)
        for shape in shapes
    ]
    params.append(SamplingParams(temperature=0, max_tokens=10, ignore_eos=True))
    results = llm.generate([{"prompt_token_ids": PROMPT}] * 4, params, use_tqdm=False)
    code, choice, pair, free = (result.outputs[0] for result in results)
    assert re.fullmatch(r"[0-9]{3}-[a-f]{2}", code.text)
    assert choice.text in ("yes", "no")
    assert [type(item) for item in json.loads(pair.text)] == [bool, bool]
    assert_greedy(judge, [PROMPT], [list(free.token_ids)])


def test_preempted_requests_resume_where_they_were(llm, judge):
    def preemptions():
        return sum(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")

    before = preemptions()
    batch = prompts(122, 123, 124, 125, seed=2)  # each grows into a second block, of 5 in all
    assert_greedy(judge, batch, generate(llm, batch, 12))
    assert preemptions() > before


def test_an_abort_leaves_the_others_alone(llm, judge):
    from vllm import SamplingParams

    core, batch = llm.llm_engine, prompts(5, 6, seed=3)
    params = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
    for name, prompt in zip("ab", batch, strict=True):
        core.add_request(name, {"prompt_token_ids": prompt}, params)
    outputs = [output for _ in range(5) for output in core.step()]
    core.abort_request(["a"])
    while core.has_unfinished_requests():
        outputs += core.step()
    [finished] = [output for output in outputs if output.finished and output.request_id == "b"][-1:]
    assert not any(output.finished for output in outputs if output.request_id == "a")
    assert_greedy(judge, batch[1:], [list(finished.outputs[0].token_ids)])


def test_an_over_long_prompt_is_refused_and_the_engine_goes_on(llm, judge):
    with pytest.raises(Exception, match=r"maximum (model|context) length (of|is) 512"):
        generate(llm, prompts(513), 1)
    longest = prompts(510)
    [tokens] = generate(llm, longest, 9)
    assert len(tokens) == 2
    assert_greedy(judge, longest, [tokens])


def test_a_cached_prefix_gives_the_same_tokens(llm, judge):
    [prompt] = prompts(140, seed=4)
    first, second = (ask(llm, prompt, max_tokens=3) for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 128)
    assert first.outputs[0].token_ids == second.outputs[0].token_ids
    assert_greedy(judge, [prompt], [list(second.outputs[0].token_ids)])
