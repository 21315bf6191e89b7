"""2,000 mixed requests through one engine, with aborts, preemption and prefix hits."""

import gc
import random

import torch
from engines import assert_greedy, checkpoint, engine, generate, prompts, reference, runner_of

REQUESTS, LONGEST = 2000, 6
KINDS = [
    *[{"temperature": 0}] * 4,
    {"temperature": 0, "logprobs": 2, "detokenize": False},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
    {"temperature": 1.2, "repetition_penalty": 1.2, "seed": 1},
]


def things_held():
    """Objects of vLLM's and our classes, and the items in their collections.

    Not every object, since the simulator keeps a record of recent launches.
    """
    gc.collect()
    total = 0
    for thing in gc.get_objects():
        module = str(type(thing).__module__)
        if module.startswith(
            ("vllm.v1", "vllm.outputs", "vllm.sampling", "ascend_platform", "ascend_uva")
        ):
            parts = getattr(thing, "__dict__", {}).values()
            total += 1 + sum(len(part) for part in parts if isinstance(part, dict | list | set))
    return total


def test_soak(npu, tmp_path):
    from vllm import SamplingParams

    model = checkpoint(tmp_path, "qwen3", head_dim=32)
    # Some share a block, and some soon grow into another.
    pool = prompts(1, 2, 3, 5, 8, 21, 126, 127, 128, 128)
    pool += [head + tail for head in prompts(128, 128, seed=1) for tail in prompts(1, 9, seed=2)]
    options = {"max_num_seqs": 48, "max_num_batched_tokens": 900, "num_gpu_blocks_override": 24}
    chance = random.Random(0)
    with engine(model, disable_log_stats=False, **options) as llm:
        solo = [generate(llm, [prompt], LONGEST)[0] for prompt in pool]
        for _ in range(4):  # vLLM's rotating upload buffers grow to the largest burst of prompts
            generate(llm, pool[-1:] * 20, 1)
        core, live, usage = llm.llm_engine, {}, []
        sent = answered = aborted = hits = 0
        for goal in REQUESTS // 4, REQUESTS:
            while sent < goal or live:
                # Bursts and lulls, so that there are steps of decoding alone too.
                for _ in range(chance.choice([0, 0, 0, 10, 60]) * (len(live) < 60)):
                    if sent < goal:
                        number, kind = chance.randrange(len(pool)), chance.choice(KINDS)
                        count = chance.randint(1, LONGEST)
                        params = SamplingParams(max_tokens=count, ignore_eos=True, **kind)
                        core.add_request(str(sent), {"prompt_token_ids": pool[number]}, params)
                        live[str(sent)] = number, params
                        sent += 1
                if live and chance.random() < 0.2:
                    name = chance.choice(list(live))
                    core.abort_request([name])
                    del live[name]
                    aborted += 1
                for output in core.step() if live else ():
                    if output.finished:
                        number, params = live.pop(output.request_id)
                        tokens = list(output.outputs[0].token_ids)
                        assert len(tokens) == params.max_tokens
                        assert params.temperature or tokens == solo[number][: len(tokens)]
                        answered += 1
                        hits += output.num_cached_tokens > 0
            generate(llm, pool[:1], 1)  # the worker hears of finished requests with the next one
            usage.append((torch.npu.memory_allocated(), things_held()))

        assert answered + aborted == REQUESTS
        preemptions = sum(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
        assert min(aborted, hits, preemptions) > 10, (aborted, hits, preemptions)
        assert runner_of(llm).cudagraph_manager.eager_decode_steps == 0
        assert len(runner_of(llm).req_states.req_id_to_index) <= 1
    (device, objects), (device_after, objects_after) = usage
    assert device_after <= device
    assert objects_after - objects < 100  # a leak would show 1,500 times
    assert_greedy(reference(model), pool, solo)
