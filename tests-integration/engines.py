"""Tiny checkpoints, engines in this process, and transformers as the judge of their tokens."""

import gc
import os
import random
from contextlib import contextmanager
from unittest import mock

import torch

from ascend_platform.selftest.tiny import TINY, behind_the_best
from ascend_platform.selftest.tiny import checkpoint as checkpoint
from ascend_platform.selftest.tiny import reference as reference
from ascend_platform.selftest.tiny import reference_logits as reference_logits

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = TINY["vocab_size"]
# Kernel timings mean nothing on the simulator, so tests pin the choices as users can.
PINNED = {
    "ASCEND_TRITON_KERNELS": "on",
    "ASCEND_ATTN_DECODE": "vendor",
    "ASCEND_ATTN_MODE": "static",
}
SMALL_ENGINE = {
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_seqs": 6,
    "max_num_batched_tokens": 160,
    "kv_cache_memory_bytes": 32 << 20,
}
UNCOMPILED = {"compilation_config": {"mode": 0}}


@contextmanager
def engine(model, env=(), **options):
    """An `LLM` whose scheduler and worker are in this process, shut down afterwards."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    with mock.patch.dict(os.environ, PINNED | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | dict(env)):
        with _without_collecting():
            llm = LLM(model, **SMALL_ENGINE | options)
        try:
            yield llm
        finally:
            with _without_collecting():
                llm.llm_engine.engine_core.shutdown()
                del llm
                cleanup_dist_env_and_memory()
            torch.compiler.reset()
            gc.collect()


def _without_collecting():
    """vLLM's six full collections are half of a tiny engine's cost."""
    return mock.patch.object(gc, "collect", lambda *generation: 0)


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def prompts(*lengths, seed=0, vocab=VOCAB):
    chance = random.Random(seed)
    return [[chance.randrange(2, vocab) for _ in range(length)] for length in lengths]


def generate(llm, prompts, counts, **params):
    """New tokens for each prompt, greedy unless told otherwise. `counts` may be one number."""
    from vllm import SamplingParams

    counts = [counts] * len(prompts) if isinstance(counts, int) else counts
    params = {"temperature": 0, "ignore_eos": True} | params
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(max_tokens=count, **params) for count in counts],
        use_tqdm=False,
    )
    return [list(output.outputs[0].token_ids) for output in outputs]


def assert_greedy(judge, prompts, outputs, tie=0.02):
    """Each token is transformers' first choice, or within `tie` of it: 16-bit logits round."""
    assert len(prompts) == len(outputs)
    for prompt, tokens in zip(prompts, outputs, strict=True):
        behind = behind_the_best(judge, prompt, tokens)
        assert behind.max() <= tie, f"prompt of {len(prompt)}: {tokens} trail the best by {behind}"
