"""Makes a worker's failure name its remedy, and end the engine instead of hanging it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.logger import init_logger

logger = init_logger(__name__)

_START_UP = {
    "load_model": "loading the weights. Raise --tensor-parallel-size or --pipeline-parallel-size, "
    "or use a quantised checkpoint",
    "determine_available_memory": "trying the largest step. Lower --max-num-batched-tokens or "
    "--max-num-seqs",
    "initialize_from_config": "allocating the KV cache. Lower --kv-cache-memory-bytes or "
    "--gpu-memory-utilization",
    "compile_or_warm_up_model": "warming up and capturing graphs. Lower --gpu-memory-utilization, "
    "--kv-cache-memory-bytes or --max-num-seqs",
}
_STEPS = ("execute_model", "sample_tokens", "execute_dummy_batch")
_GRACE_SECONDS = 3  # If every rank fails alike, the engine then reports the cause itself.


def guard(worker: Any) -> None:
    """The executor waits for one rank's answer, while that rank may wait in a collective."""
    parallel = worker.parallel_config
    first = worker.rank == 0
    answers_steps = worker.rank == parallel.world_size - parallel.tensor_parallel_size
    if parallel.distributed_executor_backend == "external_launcher":
        first = answers_steps = True  # Each rank raises in the user's own program.
    for name, advice in _START_UP.items():
        method = partial(_explaining, worker.rank, advice, getattr(worker, name))
        setattr(worker, name, method if first else partial(_fatal, method))
    if not answers_steps:
        for name in _STEPS:
            setattr(worker, name, partial(_fatal, getattr(worker, name)))


def _explaining(rank: int, advice: str, method: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    try:
        return method(*args, **kw)
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"The NPU of rank {rank} ran out of memory while {advice}; `npu-smi info` shows "
            "whether another process is using it."
        ) from error


def _fatal(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A rank that went on would pair its next collectives with the others' present ones."""
    try:
        return method(*args, **kwargs)
    except Exception:
        logger.exception("This worker failed, and ends so that the others do not wait for it.")
        time.sleep(_GRACE_SECONDS)
        raise SystemExit(1) from None
