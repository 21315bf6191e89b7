"""Cold and warm starts, each in a process of its own, forked so that vLLM is imported once."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
from drafters import Mtp, texts
from engines import assert_greedy, checkpoint, generate, prompts, reference
from expert_models import tiny
from graph_engines import OVERLAP, assert_whole, report, torchair_engine

import ascend_sim

pytestmark = [pytest.mark.simulator_only, pytest.mark.timeout(1500)]

BATCH = prompts(3, 126)
MIB = 1 << 20
PRELOADED = (
    *("entrypoints.llm", "v1.engine.core", "v1.executor.multiproc_executor"),
    *("model_executor.models.qwen3", "model_executor.models.deepseek_mtp"),
    *("model_executor.warmup.kernel_warmup", "compilation.backends"),
)


def start(model, free=None, killed=False, batch=BATCH, **options):
    """`free` is what each rank's profile finds for the KV cache."""
    from ascend_platform.worker import AscendWorker
    from ascend_torchair_models.cache import Cache

    if free:
        options["kv_cache_memory_bytes"] = None
        AscendWorker.determine_available_memory = lambda worker: free[worker.rank]
    if killed:
        mock.patch.object(Cache, "save", lambda *_: os.kill(os.getpid(), signal.SIGKILL)).start()
    env = {"VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "0", "HCCL_EXEC_TIMEOUT": "120"}
    with torchair_engine(model, env=env, **options) as llm:
        return generate(llm, batch, 5), llm.collective_rpc(report)


def forked(*args, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(start, *args, **options).result()


def every_start(root):
    for module in PRELOADED:
        import_module(f"vllm.{module}")
    import_module("ascend_torchair_models.worker")._code()  # An edit meanwhile would be a miss.
    home, qwen, runs = Path(os.environ["TORCHAIR_CACHE_HOME"]), f"{root}/qwen", {}

    with pytest.raises(BrokenProcessPool):
        forked(qwen, [16 * MIB], killed=True)
    runs["after a kill"] = forked(qwen, [16 * MIB])
    runs["a little less memory"] = forked(qwen, [31 * MIB // 2])
    for file in home.rglob("*.entry"):
        os.truncate(file, 1000)
    runs["truncated"] = forked(qwen, [16 * MIB])
    runs["much less memory"] = forked(qwen, [8 * MIB])
    runs["another length"] = forked(qwen, [8 * MIB], max_model_len=256)
    runs["defaults"] = forked(
        qwen,
        additional={"ascend_compilation_config": {"enable_npugraph_ex": True}},
        compilation_config={"prefill_cudagraph_capture_token_sizes": [8]},
        kv_cache_memory_bytes=None,
        num_gpu_blocks_override=16,
    )

    pair = {"section": OVERLAP, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    runs["two ranks"] = forked(f"{root}/deepseek", [8 * MIB, 8 * MIB], **pair)
    runs["two ranks again"] = forked(f"{root}/deepseek", [8 * MIB, 31 * MIB // 4], **pair)
    for file in (*home.rglob("rank1-*"), *home.rglob("1_kv_cache_bytes")):
        file.unlink()
    runs["a missing rank"] = forked(f"{root}/deepseek", [8 * MIB, 8 * MIB], **pair)
    for name in ("qwen2", "qwen3_moe"):
        runs[name] = forked(f"{root}/{name}", tensor_parallel_size=2)
    drafts = {"speculative_config": Mtp.config | {"num_speculative_tokens": 2}}
    runs["mtp"] = forked(f"{root}/target", batch=texts(4, 30), tensor_parallel_size=2, **drafts)
    return runs


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("starts")
    checkpoint(root / "qwen", "qwen3")
    tiny(root / "deepseek", "deepseek_v3")
    for name in ("qwen2", "qwen3_moe"):
        tiny(root / name, name)
    Mtp(root)
    return root


@pytest.fixture(scope="module")
def runs(root):
    env = {"TORCHAIR_CACHE_HOME": str(root / "cache")}
    return ascend_sim.run(every_start, str(root), env=env, devices=2)


@pytest.mark.parametrize(
    ("name", "compiled", "blocks"),
    [
        ("after a kill", True, 60),
        ("a little less memory", False, 60),
        ("truncated", True, 60),
        ("much less memory", True, 30),
        ("another length", True, 30),
        ("defaults", True, 16),
    ],
)
def test_a_start_compiles_only_when_it_must(root, runs, name, compiled, blocks):
    tokens, (found,) = runs[name]
    assert_greedy(reference(root / "qwen"), BATCH, tokens)
    assert_whole(found, layers=2)
    assert (found["made"], found["blocks"]) == ((compiled, not compiled), blocks)


@pytest.mark.parametrize(
    ("name", "made"),
    [("two ranks", (1, 0)), ("two ranks again", (0, 1)), ("a missing rank", (1, 0))],
)
def test_ranks_decide_alike(root, runs, name, made):
    tokens, ranks = runs[name]
    assert_greedy(reference(root / "deepseek"), BATCH, tokens)
    assert [found["made"] for found in ranks] == [made, made]
    for found in ranks:
        assert_whole(found, layers=2)
        assert found["operators"][0]["HcomAllReduce"] == 5  # the embedding, and two a layer


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe"])
def test_qwen_on_two_ranks(root, runs, name):
    tokens, (first, second) = runs[name]
    assert_greedy(reference(root / name), BATCH, tokens)
    assert_whole(first, layers=2)
    assert_whole(second, layers=2)


def test_mtp_on_two_ranks(root, runs):
    tokens, ranks = runs["mtp"]
    assert_greedy(reference(root / "target"), texts(4, 30), tokens, tie=0.1)
    assert [len(found["operators"]) for found in ranks] == [3, 3]
