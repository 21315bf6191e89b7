"""The README's command, with a real model, through the `openai` client."""

import os

import pytest
from engines import SMOL, assert_greedy, engine, generate, reference
from servers import served

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# SmolLM2 is served in bfloat16, whose steps at its logits of 16 to 32 are 0.125.
BFLOAT16_TIE = 0.25


@pytest.fixture(scope="module")
def judge():
    return reference(SMOL)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    from openai import OpenAI

    # The `ascend-sim` command sets the same default.
    env = os.environ | {"ASCEND_ATTN_DECODE": "vendor"}
    with served(SMOL, [], tmp_path_factory.mktemp("server") / "log", env) as web:
        yield OpenAI(base_url=str(web.base_url.join("/v1")), api_key="none")


def test_chat_streamed_and_whole(client):
    ask = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_tokens": 20}
    whole = client.chat.completions.create(**ask).choices[0]
    assert "Paris" in whole.message.content
    chunks = list(client.chat.completions.create(**ask, stream=True))
    assert len(chunks) > 3
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.message.content
    )


def test_completion_streamed_and_whole_with_default_sampling(client):
    ask = {"model": SMOL, "prompt": "Once upon a time", "seed": 3, "max_tokens": 12}
    whole = client.completions.create(**ask)
    assert whole.usage.completion_tokens == 12
    chunks = client.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text


def story_prompts(*lengths):
    from transformers import AutoTokenizer

    text = " ".join(f"On day {day} the ship passed {day * 3} islands." for day in range(1, 40))
    tokens = AutoTokenizer.from_pretrained(SMOL).encode(text)
    return [tokens[skip : skip + length] for skip, length in enumerate(lengths)]


def test_greedy_tokens_with_graphs_match_transformers(client, judge):
    batch = story_prompts(5, 122, 129)
    answer = client.completions.create(
        model=SMOL,
        prompt=batch,
        temperature=0,
        max_tokens=12,
        extra_body={"return_token_ids": True},
    )
    assert_greedy(judge, batch, [choice.token_ids for choice in answer.choices], BFLOAT16_TIE)


def test_greedy_tokens_in_eager_mode_match_transformers(npu, judge):
    batch = story_prompts(5, 126, 161)
    with engine(SMOL, dtype="bfloat16", enforce_eager=True) as llm:
        assert_greedy(judge, batch, generate(llm, batch, [10, 6, 3]), BFLOAT16_TIE)
