"""HCCL and the operators that contain a collective, on the first two NPUs."""

import signal
import uuid
from collections.abc import Callable
from functools import cache, partial
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_npu

from ascend_core import cache_root, current_chip
from ascend_platform.selftest.checks import (
    CHAINED,
    NPU,
    Check,
    WrongError,
    compile_as_served,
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


def _on_rank(rank: int, store: Path, orders: Connection) -> None:
    """Runs each check that it is told to, and answers with its fault or its error."""
    # It ends with the process that started it, even from inside the driver.
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]
    faults: list[str] = []

    def noted(name: str, dtype: torch.dtype) -> None:
        """Goes on after a wrong result, since the other rank may not have had one."""
        torch.manual_seed(0)
        try:
            _ON_EACH_RANK[name](dtype)
        except WrongError as error:
            faults.append(f"on rank {rank} in {dtype}, {error}")

    try:
        torch_npu.npu.set_device(rank)
        compile_as_served()
        dist.init_process_group("hccl", f"file://{store}", rank=rank, world_size=2)
        while True:
            in_each_type(partial(noted, orders.recv()))
            orders.send(faults[0] if faults else "")
            faults.clear()
    except Exception as error:
        orders.send(RuntimeError(f"on rank {rank}, {error}"))


@cache
def _ranks() -> list[Connection]:
    """One pair of processes serves all checks up to an error, since HCCL is slow to start."""
    store, context = cache_root() / f"ranks-{uuid.uuid4().hex}", get_context("spawn")
    store.parent.mkdir(parents=True, exist_ok=True)
    pipes = [context.Pipe() for _ in range(2)]
    for rank, (_, theirs) in enumerate(pipes):
        context.Process(target=_on_rank, args=(rank, store, theirs), daemon=True).start()
        theirs.close()
    return [ours for ours, _ in pipes]


def _on_both(name: str) -> None:
    answers: dict[Any, str] = {}
    try:
        for pipe in _ranks():
            pipe.send(name)
        # In any order: after an error on one rank, the other may wait for ever.
        while waiting := [pipe for pipe in _ranks() if pipe not in answers]:
            first: Any = wait(waiting)[0]
            if isinstance(answer := first.recv(), Exception):
                raise answer
            answers[first] = answer
    except (EOFError, ConnectionError):
        raise RuntimeError("a rank crashed") from None
    for pipe in _ranks():
        holds(not answers[pipe], answers[pipe])


CHECKS = [Check(name, partial(_on_both, name), _skip(name)) for name in _ON_EACH_RANK]
