import random
from collections import deque

import msgspec
import pytest
import torch


def build(scheduler_class, config, blocks):
    from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
    from vllm.v1.core.kv_cache_planning import get_kv_cache_groups_from_builder
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec
    from vllm.v1.structured_output import StructuredOutputManager

    spec = AttentionSpec(block_size=128, num_kv_heads=1, head_size=16, dtype=torch.float16)
    builder = get_kv_cache_config_builder(config)
    layers = {"layer": FullAttentionManager.layer_config(spec)}
    config.cache_config.kv_cache_layout = "LBHNC"
    groups = get_kv_cache_groups_from_builder(builder, config, layers)
    cache = builder.get_kv_cache_config_from_groups(config, groups, num_blocks=blocks)
    config.cache_config.num_gpu_blocks = blocks
    return scheduler_class(config, cache, StructuredOutputManager(config), 128, 128)


def request(name, prompt, **params):
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    init_none_hash(sha256)
    hasher = get_request_block_hasher(128, sha256)
    return Request(name, prompt, SamplingParams(**params), None, block_hasher=hasher)


def result_of(step, scheduler):
    """A made-up model whose token depends only on the position."""
    from vllm.v1.outputs import ModelRunnerOutput

    requests = [scheduler.requests[name] for name in step.num_scheduled_tokens]
    tokens = [[] if r.is_prefill_chunk else [r.num_computed_tokens * 7 % 500] for r in requests]
    for request, sampled in zip(requests, tokens, strict=True):
        drafts = len(step.scheduled_spec_decode_tokens.get(request.request_id, ()))
        sampled += [(token + 1) % 500 for token in sampled for _ in range(token % (drafts + 1))]
    return ModelRunnerOutput(list(step.num_scheduled_tokens), tokens)


def story(scheduler, seed):
    """Everything that a scheduler decides and emits under seeded arrivals and aborts."""
    from vllm.v1.request import RequestStatus

    chance, in_flight, told, finished = random.Random(seed), deque(), [], [[3] * 130]
    for number in range(1200):
        if chance.random() < 0.03:
            # Some prompts continue an earlier answer, to hit blocks that decoding filled.
            prompt = chance.choice(finished)[: chance.choice([0, 400])]
            prompt = prompt + [chance.randrange(500)] * chance.choice([1, 60, 127, 128])
            stops = [chance.randrange(500)] * chance.randrange(2)
            limit = chance.choice([1, 2, 40, 200, 600])
            scheduler.add_request(
                request(str(number), prompt[:500], max_tokens=limit, stop_token_ids=stops)
            )
        if scheduler.requests and chance.random() < 0.004:
            scheduler.finish_requests(min(scheduler.requests), RequestStatus.FINISHED_ABORTED)
        step = scheduler.schedule()
        in_flight.append((step, result_of(step, scheduler)))
        new = [(r.req_id, r.block_ids, r.num_computed_tokens) for r in step.scheduled_new_reqs]
        told.append([new, vars(step.scheduled_cached_reqs), step.num_scheduled_tokens])
        told.append([step.finished_req_ids, step.preempted_req_ids])
        if scheduler.num_spec_tokens:
            told.append([step.scheduled_spec_decode_tokens, step.skip_drafts])
        if len(in_flight) == 2:
            live = dict(scheduler.requests)
            outputs = scheduler.update_from_output(*in_flight.popleft())
            emitted = sorted(
                (o for c in outputs.values() for o in c.outputs), key=lambda o: o.request_id
            )
            told.append([msgspec.structs.asdict(output) for output in emitted])
            finished += [list(live[o.request_id].all_token_ids) for o in emitted if o.finished]
    return told


@pytest.mark.parametrize(("seed", "blocks"), [(0, 100), (1, 9), (2, 14), (3, 6)])
def test_short_cuts_decide_exactly_as_vllm_does(configure, seed, blocks):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from ascend_platform.scheduler import SteadyScheduler

    config = configure(max_model_len=512, max_num_seqs=4, max_num_batched_tokens=200)
    ours, theirs = (build(kind, config, blocks) for kind in (SteadyScheduler, AsyncScheduler))
    taken, short_cut = [], ours._schedule_decodes
    ours._schedule_decodes = lambda: taken.append(short_cut()) or taken[-1]
    for got, expected in zip(story(ours, seed), story(theirs, seed), strict=True):
        assert got == expected
    assert sum(step is not None for step in taken) > 100


@pytest.mark.parametrize(
    ("seed", "blocks", "ahead"), [(0, 100, 0), (1, 9, 3), (2, 14, 3), (3, 6, 0)]
)
def test_short_cuts_with_drafts_do_too(configure, seed, blocks, ahead):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    config = configure(
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=200,
        speculative_config={"method": "ngram", "num_speculative_tokens": 3},
    )
    kinds = config.scheduler_config.get_scheduler_cls(), AsyncScheduler
    ours, theirs = (build(kind, config, blocks) for kind in kinds)
    for scheduler in (ours, theirs):  # A draft model needs slots for its own passes.
        scheduler.num_lookahead_tokens, scheduler.can_skip_drafts = ahead, bool(ahead)
    taken, short_cut = [], ours._schedule_decodes
    ours._schedule_decodes = lambda: taken.append(short_cut()) or taken[-1]
    for got, expected in zip(story(ours, seed), story(theirs, seed), strict=True):
        assert got == expected
    assert sum(step is not None for step in taken) > 100


@pytest.mark.parametrize("async_scheduling", [True, False])
def test_prefill_first_keeps_prompts_and_decodes_apart(configure, async_scheduling):
    config = configure(
        max_model_len=512,
        max_num_batched_tokens=200,
        max_num_seqs=4,
        async_scheduling=async_scheduling,
        additional_config={"ascend_scheduler_config": {}},
    )
    scheduler = build(config.scheduler_config.get_scheduler_cls(), config, blocks=5)

    def steps(count):
        for _ in range(count):
            step = scheduler.schedule()
            scheduler.update_from_output(step, result_of(step, scheduler))
            yield step.num_scheduled_tokens

    scheduler.add_request(request("a", [5] * 10, max_tokens=8))
    assert list(steps(2)) == [{"a": 10}, {"a": 1}]
    scheduler.add_request(request("b", [6] * 300, max_tokens=3))
    assert list(steps(3)) == [{"b": 200}, {"b": 100}, {"a": 1, "b": 1}]
    # No block is free for "c", and that must not stop the others from making room.
    scheduler.add_request(request("c", [7] * 10, max_tokens=2))
    assert list(steps(4)) == [{}, {"a": 1, "b": 1}, {"c": 10}, {"a": 1, "c": 1}]
