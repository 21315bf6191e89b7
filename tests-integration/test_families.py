"""Dense decoder families against transformers, each for what it asks of attention or rotary."""

import itertools
import random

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

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40}
NZ = {"weight_nz_mode": 2}
OWN_KERNEL = {"env": {"ASCEND_ATTN_DECODE": "triton"}}
# Model type, changes to its configuration, engine options, and whether decode has whole graphs.
FAMILIES = {
    "window": ("mistral", {"sliding_window": 40}, UNCOMPILED | OWN_KERNEL, True),
    "mixed-windows": (
        "qwen2",
        MIXED | {"use_sliding_window": True, "head_dim": 256, "initializer_range": 0.08},
        UNCOMPILED,
        True,
    ),
    "scaled-rotary-tied": (
        "llama",
        {"rope_parameters": YARN | {"rope_theta": 1e4}, "tie_word_embeddings": True},
        UNCOMPILED,
        True,
    ),
    "tiled-weights-float32-head": (
        "qwen3",
        {"head_dim": 32},
        UNCOMPILED | {"additional_config": NZ, "hf_overrides": {"head_dtype": "float32"}},
        True,
    ),
    "partial-rotary-biases": ("phi", {"hidden_size": 320, "initializer_range": 0.06}, {}, True),
    "soft-cap-float32": (
        "gemma2",
        MIXED | {"head_dim": 32, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 1.0},
        {"dtype": "float32"},
        False,
    ),
    "alibi-odd-head": ("bloom", {"num_key_value_heads": 4, "hidden_size": 80}, UNCOMPILED, False),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family(npu, tmp_path, family):
    from transformers import AutoModelForCausalLM

    from ascend_platform.attention import uses_atb

    kind, changes, options, has_graphs = FAMILIES[family]
    model = checkpoint(tmp_path, kind, **changes)
    # Its fused attention would leave the soft cap out.
    judge = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    # The longest leaves whole blocks behind its window; the others cross the window and a block.
    batch = prompts(35, 125, 330)
    with engine(model, max_num_seqs=3, **options) as llm:
        assert_greedy(judge, batch, generate(llm, batch, [9, 6, 5]))
        # A tied model repeats its input, whatever attention does, so compare the numbers too.
        assert_logprobs(llm, judge, batch[2][:-60])
        windows_are_plain = uses_atb() and "window" in family
        assert bool(runner_of(llm).cudagraph_manager.graphs) == (
            has_graphs and not windows_are_plain
        )


def assert_logprobs(llm, judge, prompt):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=3, temperature=0, logprobs=5, detokenize=False)
    [output] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0].outputs
    expected = reference_logits(judge, prompt, list(output.token_ids)).log_softmax(1)
    for row, top in zip(expected, output.logprobs, strict=True):
        actual = torch.tensor([entry.logprob for entry in top.values()])
        torch.testing.assert_close(actual, row[list(top)], atol=0.03, rtol=0)


@pytest.mark.parametrize("shared", [True, False], ids=["shared-memory", "own-memory"])
def test_no_layers_cache_is_larger_than_attention_can_address(npu, tmp_path, monkeypatch, shared):
    from ascend_platform import cache_limit

    monkeypatch.setattr(cache_limit, "_MAX_PLANE_ELEMENTS", limit := 1 << 18)
    model = checkpoint(tmp_path, "qwen2", use_sliding_window=True, **MIXED)
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.1, "enforce_eager": True}
    with engine(model, disable_hybrid_kv_cache_manager=not shared, **options) as llm:
        runner = runner_of(llm)
        assert [cache[:, 0].numel() for cache in runner.kv_caches] == [limit, limit]
        monkeypatch.setattr(cache_limit, "_MAX_PLANE_ELEMENTS", limit - 1)
        with pytest.raises(ValueError, match=r"32 blocks.* 31, .*--kv-cache-memory-bytes"):
            llm.collective_rpc("initialize_from_config", args=([runner.kv_cache_config],))


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        ({}, False),
        ({"alibi_slopes": [0.5] * 4}, True),
        ({"logits_soft_cap": 30.0}, True),
        ({"sinks": [0.5] * 4}, True),
        ({"head_size": 72}, True),
        ({"head_size": 512}, True),
        ({"num_heads": 71, "num_kv_heads": 1}, True),
    ],
    ids=str,
)
def test_each_limit_of_the_fused_operator_is_heeded(npu, options, plain):
    from vllm.utils.torch_utils import set_default_torch_dtype

    from ascend_platform.attention.backend import PagedAttention

    with set_default_torch_dtype(torch.float16):
        layer = PagedAttention(**{"num_heads": 4, "head_size": 64, "scale": 1} | options)
        assert bool(layer.plain) == plain
        with pytest.raises(ValueError, match="dual_chunk_attention_config"):
            PagedAttention(4, 64, 1, dual_chunk_attention_config={})


@pytest.mark.parametrize("seed", range(12))
def test_plain_attention_equals_the_definition(npu, monkeypatch, seed):

    from ascend_platform.attention import plain
    from ascend_platform.attention.metadata import PagedMetadata
    from ascend_platform.graphs import HostLengths

    chance = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(plain, "_TILE", chance.choice([300, 2000, 1 << 25]))
    window, cap = chance.choice([None, 1, 5, 20]), chance.choice([None, 1.5])
    slopes, sinks = (chance.choice([None, torch.rand(4)]) for _ in range(2))
    counts = [chance.choice([1, 1, 1, 3, 17]) for _ in range(6)]
    lengths = HostLengths()
    lengths.values = [count + chance.randrange(15) for count in counts]
    ends = list(itertools.accumulate(counts))
    table = torch.randperm(24, dtype=torch.int32).view(6, 4)
    query, caches = torch.randn(ends[-1] + 2, 4, 10), torch.full((2, 24, 8, 20), torch.nan)

    expected = torch.zeros_like(query)
    for blocks, count, end, length in zip(table, counts, ends, lengths.values, strict=True):
        place = torch.arange(length)
        caches[:, blocks[place // 8], place % 8] = rows = torch.randn(2, length, 20)
        key, value = rows.view(2, length, 2, 10).repeat_interleave(2, dim=2)
        for token, at in zip(range(end - count, end), range(length - count, length), strict=True):
            seen = place[max(0, at + 1 - (window or length)) : at + 1]
            scores = (key[seen] * query[token]).sum(2) * 0.3  # [keys, heads]
            scores = scores if cap is None else cap * torch.tanh(scores / cap)
            weights = (scores if slopes is None else scores + slopes * (seen - at)[:, None]).exp()
            total = weights.sum(0) + (0 if sinks is None else sinks.exp())
            expected[token] = (value[seen] * (weights / total)[..., None]).sum(0)

    slopes = None if slopes is None else slopes.tolist()
    sinks = None if sinks is None else sinks.to(npu)
    seq_lens = torch.tensor(lengths.values, dtype=torch.int32, device=npu)
    step = PagedMetadata(table.to(npu), seq_lens, lengths, ends, None, None)
    output = torch.empty_like(query, device=npu)
    plain.PlainAttention(0.3, window, cap, slopes, sinks).run(
        query.to(npu), *caches.to(npu), step, output
    )
    torch.testing.assert_close(output.cpu(), expected)


def test_prompts_as_embeddings(npu, tmp_path):
    from vllm import SamplingParams

    model = checkpoint(tmp_path, "qwen3", head_dim=32)
    judge, batch = reference(model), prompts(170, 9, 12)
    table = judge.get_input_embeddings().weight.detach()
    # Whole and in two chunks; none; and only every other token.
    known = [place % 2 == 0 for place in range(12)]
    mixed = {
        "prompt_embeds": table[batch[2]] * torch.tensor(known).logical_not()[:, None],
        "prompt_token_ids": [token * is_id for token, is_id in zip(batch[2], known, strict=True)],
        "prompt_is_token_ids": known,
    }
    given = [{"prompt_embeds": table[batch[0]]}, {"prompt_token_ids": batch[1]}, mixed]
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    with engine(model, max_num_seqs=3, enable_prompt_embeds=True) as llm:
        results = llm.generate(given, params, use_tqdm=False)
    assert_greedy(judge, batch, [list(result.outputs[0].token_ids) for result in results])
