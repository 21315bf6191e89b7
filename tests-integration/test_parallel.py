"""Engines with several workers. One process starts them all, so that vLLM is imported once."""

import multiprocessing
import time
import traceback
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from adapters import LINEARS, adapter, assert_each_follows_its_adapter, base
from engines import UNCOMPILED, checkpoint, engine, generate, prompts

import ascend_sim

PATIENCE = 200  # seconds. A collective would wait for 300.
EAGER_PAIR = {"tensor_parallel_size": 2, "enforce_eager": True, "max_num_seqs": 1}


def check_collectives(worker):
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    hccl, rank = group.device_communicator, group.rank_in_group
    torch.manual_seed(0)
    given = torch.randint(100, (2, 4, 6, 2)).float()  # [rank, ...]
    mine, total = given[rank].npu(), given.sum(0)

    def check(found, expected):
        assert found.is_contiguous() and torch.equal(found.cpu(), expected)

    check(hccl.all_reduce(mine.mT), total.mT)
    for dim in (0, 1, 2, -1):
        check(hccl.all_gather(mine, dim), torch.cat(list(given), dim))
        check(hccl.reduce_scatter(mine, dim), total.chunk(2, dim)[rank])
    for sizes in (None, [2, 2], [1, 3], [4, 0]):
        rows = sizes or [2, 2]
        parts = [each[:count] for each, count in zip(given, rows, strict=True)]
        both = hccl.all_gatherv([parts[rank].npu(), parts[rank].int().npu()], sizes=sizes)
        check(both[0], torch.cat(parts))
        check(both[1], torch.cat(parts).int())
        check(hccl.reduce_scatterv(mine, 0, sizes), total.split(rows)[rank])
    check(hccl.broadcast(mine.clone(), 1), given[1])
    assert (hccl.gather(mine, 1) is None) == (rank == 0)
    check(mine, given[rank])


def state(worker):
    manager = worker.model_runner.cudagraph_manager
    return worker.device.index, manager.eager_decode_steps + manager.eager_prefill_steps


def two_stages_of_two_ranks(model, folder):
    adapters = [base(model), *(adapter(model, folder, n, LINEARS, rank=8) for n in (1, 2))]
    with engine(
        model,
        env={"VLLM_USE_BREAKABLE_CUDAGRAPH": "1", "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "120"},
        tensor_parallel_size=2,
        pipeline_parallel_size=2,
        max_num_seqs=2,
        max_num_batched_tokens=8,
        enable_lora=True,
        max_loras=2,
        max_lora_rank=8,
        fully_sharded_loras=True,
        enable_sleep_mode=True,
        **UNCOMPILED,
    ) as llm:
        workers = multiprocessing.active_children()
        llm.collective_rpc(check_collectives)
        batch = prompts(3, 11, 6)
        before = assert_each_follows_its_adapter(llm, batch, adapters, [6, 3, 5])
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        assert assert_each_follows_its_adapter(llm, batch, adapters, [6, 3, 5]) == before
        assert llm.collective_rpc(state) == [(device, 0) for device in range(4)]
    assert [worker.exitcode for worker in workers] == [0] * 4


@contextmanager
def ends_with(message):
    began = time.monotonic()
    with pytest.raises(RuntimeError, match=message):
        yield
    assert time.monotonic() - began < PATIENCE
    for worker in multiprocessing.active_children():
        worker.join(PATIENCE)
    assert not multiprocessing.active_children()


def every_rank_is_out_of_memory(model, folder):
    with (
        ends_with("out of memory while allocating the KV cache. Lower --kv-cache-memory-bytes"),
        engine(model, kv_cache_memory_bytes=1 << 33, **EAGER_PAIR),
    ):
        pass


def one_rank_is_out_of_memory_while_another_waits_for_it(model, folder):
    from ascend_platform.runner import AscendRunner

    def profile_run(runner, profile_run=AscendRunner.profile_run, **options):
        torch.empty(runner.device.index << 38, dtype=torch.uint8, device="npu")
        profile_run(runner, **options)

    with (
        mock.patch.object(AscendRunner, "profile_run", profile_run),
        ends_with(None),
        engine(model, **EAGER_PAIR),
    ):
        pass


def fail_one_step(worker):
    runner, works = worker.model_runner, worker.model_runner.execute_model

    def fails(*args):
        runner.execute_model = works
        raise RuntimeError("The step failed.")

    if worker.rank == 1:
        runner.execute_model = fails


def a_step_fails_on_a_rank_that_does_not_answer(model, folder):
    with engine(model, **EAGER_PAIR) as llm:
        llm.collective_rpc(fail_one_step)
        with ends_with(None):
            generate(llm, prompts(3), 4)


SCENARIOS = [
    two_stages_of_two_ranks,
    every_rank_is_out_of_memory,
    one_rank_is_out_of_memory_while_another_waits_for_it,
    a_step_fails_on_a_rank_that_does_not_answer,
]


def play(scenarios, model, folder):
    import ascend_platform.worker  # noqa: F401 (or each worker would import it)

    errors = {}
    for scenario in scenarios:
        try:
            scenario(model, folder)
        except BaseException:
            errors[scenario.__name__] = traceback.format_exc()
    return errors


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    model = checkpoint(folder / "model", "qwen3", head_dim=32)
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": "1"}
    return ascend_sim.run(play, SCENARIOS, model, folder, devices=4, env=env)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_scenario(errors, name):
    assert name not in errors, errors[name]
