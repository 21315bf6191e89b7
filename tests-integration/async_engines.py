"""Engines whose workers are other processes, and whose requests name a data-parallel rank."""

import asyncio
from contextlib import contextmanager

from engines import PINNED, SMALL_ENGINE

import ascend_sim


@contextmanager
def async_engine(model, **options):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(model), **SMALL_ENGINE | options))
    try:
        yield llm
    finally:
        llm.shutdown()


async def completions(llm, batch, counts, ranks):
    """Greedy, and all at once."""
    from vllm import SamplingParams

    async def answer(number, prompt, count, rank):
        params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        request = {"prompt_token_ids": prompt}, params, f"{number}-{rank}"
        outputs = [output async for output in llm.generate(*request, data_parallel_rank=rank)]
        return outputs[-1].outputs[0]

    return await asyncio.gather(*map(answer, range(len(batch)), batch, counts, ranks))


def serve_each(serve, cases, devices, env=()):
    """Gives a function from a case's name to what `await serve(*case)` returned or raised."""
    env = PINNED | {"VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "0", "OMP_NUM_THREADS": "1"} | dict(env)
    results = ascend_sim.run(_in_turn, serve, cases, devices=devices, env=env)

    def result(name):
        if isinstance(results[name], Exception):
            raise results[name]
        return results[name]

    return result


def _in_turn(serve, cases):
    """The workers are forked from here, which saves each of them the imports."""
    import ascend_platform.worker  # noqa: F401

    results = {}
    for name, case in cases.items():
        try:
            results[name] = asyncio.run(serve(*case))
        except Exception as error:
            results[name] = RuntimeError(repr(error))
    return results
