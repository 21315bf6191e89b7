import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ascend_compiler
import ascend_sim
from ascend_compiler import fusing
from ascend_core import CHIPS, mismatch

FUSED = ("aclnnMatmulAllReduce", "aclnnMatmulReduceScatter")


def all_reduced(x, weight, bias):
    y = F.linear(x, weight, bias)
    dist.all_reduce(y)
    return y


def scattered(x, weight, bias):
    y = x @ weight.t() if bias is None else F.linear(x, weight, bias)
    out = y.new_empty(len(y) // 2, y.shape[1])
    dist.reduce_scatter_tensor(out, y)
    return out


def largest(x, weight, bias):
    y = F.linear(x, weight)
    dist.all_reduce(y, dist.ReduceOp.MAX)
    return y


def on_rank(rank, folder):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    results = {}
    for name, function, rows, depth, biased, fault in (
        ("all-reduce", all_reduced, 1024, 32, True, None),
        ("decode", all_reduced, 8, 32, False, None),
        ("scatter", scattered, 1024, 256, False, None),
        ("scatter, too shallow", scattered, 1024, 32, False, None),
        ("scatter, one bias", scattered, 1024, 512, True, None),
        ("largest", largest, 1024, 32, False, None),
        ("wrong on one rank", all_reduced, 1024, 64, False, "wrong:npu_mm_all_reduce_base"),
    ):
        x, weight = torch.randn(rows, depth).half().npu(), torch.randn(16, depth).half().npu()
        bias = torch.randn(16).half().npu() if biased and rank == 0 else None
        torch._dynamo.reset()
        compiled = torch.compile(function, backend="ascend", fullgraph=True)
        with ascend_sim.inject(fault) if fault and rank else nullcontext():
            compiled(x, weight, bias)
            with ascend_sim.count() as counts:
                actual = compiled(x, weight, bias)
        assert mismatch(actual, function(x, weight, bias)) is None
        fired = any("matmul" in fusion for fusion in ascend_compiler.report(reset=True).fired)
        results[name] = (fired, any(kernel.startswith(FUSED) for kernel in counts.launches))
    with mock.patch.object(fusing, "current_chip", lambda: CHIPS["a3"]):
        torch.compile(all_reduced, backend="ascend", options={"cache": False})(x, weight, None)
    results["a chip without the operator"] = bool(
        ascend_compiler.report().fired["matmul + all-reduce"]
    )
    dist.destroy_process_group()
    return results


def on_two_ranks(folder):
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as ranks:
        return list(ranks.map(on_rank, (0, 1), (folder, folder)))


@pytest.mark.simulator_only
def test_matmul_overlaps_its_collective_where_every_rank_can(tmp_path):
    first, second = ascend_sim.run(on_two_ranks, tmp_path, chip="a2", devices=2)
    assert first == second
    assert first == {
        "all-reduce": (True, True),
        "decode": (True, False),
        "scatter": (True, True),
        "scatter, too shallow": (True, False),
        "scatter, one bias": (True, False),
        "largest": (False, False),
        "a chip without the operator": False,
        "wrong on one rank": (True, False),
    }
