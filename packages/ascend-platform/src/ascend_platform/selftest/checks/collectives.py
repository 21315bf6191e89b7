"""HCCL and the operators that contain a collective, on the first two NPUs."""

import json
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_npu

from ascend_core import current_chip
from ascend_platform.selftest.checks import (
    CHAINED,
    NPU,
    Check,
    WrongError,
    holds,
    in_each_type,
    lacking,
    random,
    same,
)


def _name_of(group: Any) -> str:
    return group._get_backend(NPU).get_hccl_comm_name(dist.get_rank())


# Both ranks draw the same values for both, and make every call before they judge any result.


def _hccl(dtype: torch.dtype) -> None:
    ((both,), (plain,)), rank = random(dtype, (2, 16, 256)), dist.get_rank()
    mine = both[rank].clone()
    total, sent, swapped = mine.clone(), mine.clone(), torch.empty_like(mine)
    gathered, share = mine.new_empty(32, 256), mine.new_empty(8, 256)
    dist.all_reduce(total)
    dist.broadcast(sent, 1)
    dist.all_gather_single(gathered, mine)
    dist.reduce_scatter_single(share, mine)
    dist.all_to_all_single(swapped, mine)
    same(total, plain.sum(0))
    same(sent, plain[1])
    same(gathered, plain.flatten(0, 1))
    same(share, plain.sum(0).chunk(2)[rank])
    same(swapped, plain.chunk(2, 1)[rank].flatten(0, 1))


def _hccl_in_a_graph(dtype: torch.dtype) -> None:
    (both,), (plain,) = random(dtype, (2, 16, 256))
    mine, graph = torch.zeros_like(both[0]), torch_npu.npu.NPUGraph()
    dist.all_reduce(mine)  # A communicator cannot be set up during a capture.
    with torch_npu.npu.graph(graph):
        dist.all_reduce(mine)
    mine.copy_(both[dist.get_rank()])
    graph.replay()
    same(mine, plain.sum(0))


def _product(scatter: bool, dtype: torch.dtype) -> None:
    (x, weight), (plain, plain_weight) = random(dtype, (2, 1024, 256), (2, 64, 256))
    rank, expected = dist.get_rank(), (plain @ plain_weight.mT).sum(0)
    given = x[rank].clone(), weight[rank].clone().t(), _name_of(dist.group.WORLD)
    if scatter:
        result = torch_npu.npu_mm_reduce_scatter_base(*given, 2, comm_mode="aiv")
        same(result, expected.chunk(2)[rank], CHAINED)
    else:
        same(torch_npu.npu_mm_all_reduce_base(*given), expected, CHAINED)


def _dispatch(dtype: torch.dtype) -> None:
    ((both,), (plain,)), rank = random(dtype, (2, 6, 1024)), dist.get_rank()
    weights, ids = (each[rank] for each in torch.rand(2, 6, 8).topk(2))
    supernode = current_chip().has("npu_moe_distribute_dispatch_v2 across a supernode")
    common = {"group_ep": _name_of(dist.new_group()), "ep_world_size": 2, "ep_rank_id": rank}
    common |= {"moe_expert_num": 8, "global_bs": 12, "comm_alg": "" if supernode else "fullmesh"}
    chosen = ids.int().to(NPU)
    rows, _, notes, counts, received, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
        both[rank].clone(), chosen, expert_token_nums_type=1, **common
    )
    # Expert n multiplies by n + 1.
    local = torch.bucketize(torch.arange(len(rows)), counts.cpu().cumsum(0), right=True)
    rows = rows * (local + 4 * rank + 1)[:, None].to(NPU, dtype)
    given = rows, chosen, notes, received, weights.to(NPU)
    result = torch_npu.npu_moe_distribute_combine_v2(*given, **common)
    same(result, plain[rank] * (weights * (ids + 1)).sum(1, keepdim=True), CHAINED)


_ON_EACH_RANK: dict[str, Callable[[torch.dtype], None]] = {
    "HCCL's collectives": _hccl,
    "HCCL in a graph": _hccl_in_a_graph,
    "npu_mm_all_reduce_base": partial(_product, False),
    "npu_mm_reduce_scatter_base": partial(_product, True),
    "npu_moe_distribute_dispatch_v2 and npu_moe_distribute_combine_v2": _dispatch,
}


def _skip(name: str) -> str:
    if torch_npu.npu.device_count() < 2:
        return "it takes two NPUs"
    return lacking(name.split()[0]) if name.startswith("npu_") else ""


def _on_rank(rank: int, folder: str) -> None:
    torch_npu.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/store", rank=rank, world_size=2)
    faults: dict[str, str] = {}

    def noted(name: str, dtype: torch.dtype) -> None:
        """Goes on after a wrong result, since the other rank may not have had one."""
        torch.manual_seed(0)
        try:
            _ON_EACH_RANK[name](dtype)
        except WrongError as error:
            faults.setdefault(name, f"on rank {rank} in {dtype}, {error}")

    for name in _ON_EACH_RANK:
        if not _skip(name):
            in_each_type(partial(noted, name))
    Path(folder, f"{rank}.json").write_text(json.dumps(faults), "utf-8")
    dist.destroy_process_group()


@cache
def _faults() -> dict[str, str]:
    """One pair of processes serves all checks, since HCCL is slow to start."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (folder,), nprocs=2)
        first, second = (json.loads(Path(folder, f"{rank}.json").read_bytes()) for rank in (0, 1))
    return second | first


def _verdict(name: str) -> None:
    holds(name not in _faults(), _faults().get(name, ""))


CHECKS = [Check(name, partial(_verdict, name), _skip(name)) for name in _ON_EACH_RANK]
