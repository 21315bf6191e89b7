import random

import pytest
import torch

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def drafts():
    from ascend_platform.runner_kernels import drafts

    return drafts


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def continuation(text, count, shortest, longest):
    for size in range(longest, shortest - 1, -1):
        for start in reversed(range(size, len(text))):
            if text[start - size : start] == text[-size:]:
                return (text[start:] * count)[:count]
    return text[-1:] * count


@pytest.mark.parametrize("seed", range(20))
def test_lookup_continues_the_longest_and_latest_match(drafts, seed):
    chance = random.Random(seed)
    shortest, count = chance.randint(1, 4), chance.randint(1, 5)
    longest = shortest + chance.randint(0, 4)
    texts = [[chance.randrange(3) for _ in range(40)] for _ in range(8)]
    lengths = [1, 2, 40, *(chance.randint(1, 40) for _ in range(5))]
    found, rows = torch.full((8, count), -5), torch.tensor([6, 0, -1, 2, 1, 5, 4, 3])
    drafts.look_up_drafts.run_reference(
        (8,), found, rows, ints(texts), 40, ints(lengths), count, shortest, longest
    )
    expected = [continuation(texts[r][: lengths[r]], count, shortest, longest) for r in range(7)]
    assert found.tolist() == [*expected, [-5] * count]


@pytest.mark.parametrize("seed", range(20))
def test_drafts_stand_up_to_the_first_that_differs(drafts, seed):
    chance = random.Random(seed)
    inputs, sampled, starts, logit_starts, offered, expected = [], [], [0], [0], [], []
    for _ in range(6):
        guesses = [chance.randrange(2) for _ in range(chance.randint(0, 3))]
        truth = [chance.randrange(2) for _ in range(len(guesses) + 1)]
        inputs += [1] * chance.randint(1, 5) + guesses
        sampled += truth
        starts.append(len(inputs))
        logit_starts.append(len(sampled))
        offered.append(len(guesses))
        right = max(n for n in range(len(truth)) if guesses[:n] == truth[:n])
        expected.append(truth[: right + 1])
    tokens, counts, rejected = torch.zeros(6, 4, dtype=torch.int64), ints([1] * 6), ints(offered)
    batch = torch.tensor(sampled), ints(logit_starts), ints(inputs), ints(starts)
    drafts.accept_drafts.run_reference((6,), tokens, counts, rejected, *batch, 4)
    assert [row[:count].tolist() for row, count in zip(tokens, counts, strict=True)] == expected
    assert (counts + rejected - 1).tolist() == offered


@pytest.mark.parametrize("requests", [12, 20])
@pytest.mark.parametrize("sizes", [{}, {"cudagraph_capture_sizes": [4, 8, 16]}])
def test_the_largest_batch_is_captured_with_its_drafts(configure, requests, sizes):
    from vllm.config.compilation import (
        decode_cudagraph_capture_max_tokens,
        decode_cudagraph_capture_shapes,
    )

    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", **sizes}
    compilation = configure(
        speculative_config=dict(NGRAM), max_num_seqs=requests, compilation_config=graphs
    ).compilation_config
    assert (requests, 4) in decode_cudagraph_capture_shapes(
        compilation.decode_cudagraph_capture_request_sizes,
        {4: requests},
        decode_cudagraph_capture_max_tokens(compilation),
    )


@pytest.mark.parametrize(
    ("changes", "options", "named"),
    [
        ({"method": "suffix"}, {}, "method suffix"),
        ({"num_speculative_tokens": 16}, {}, "more than 15 drafts"),
        ({"rejection_sample_method": "block"}, {}, "rejection_sample_method block"),
        ({"num_speculative_tokens_per_batch_size": [(1, 4, 3)]}, {}, "per_batch_size"),
        ({}, {"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({}, {"enable_lora": True}, "--enable-lora"),
    ],
)
def test_what_cannot_run_is_refused_by_name(configure, changes, options, named):
    with pytest.raises(ValueError, match=f"--speculative-config on Ascend .*{named}"):
        configure(speculative_config=NGRAM | changes, **options)
