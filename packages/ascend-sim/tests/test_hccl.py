"""The real ProcessGroupHCCL on four ranks. One set of processes serves every test."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
import torch_npu

import ascend_sim

RANKS = 4
ROWS = [torch.arange(8.0) + 10 * rank for rank in range(RANKS)]


def right_collectives(rank):
    def check(actual, expected):
        torch.testing.assert_close(actual, expected, check_device=False)

    def mine():
        return ROWS[rank].npu()

    total = sum(ROWS)
    dist.all_reduce(x := mine())
    check(x, total)
    dist.all_reduce(x := mine().bfloat16(), dist.ReduceOp.MAX)
    check(x, ROWS[-1].bfloat16())
    dist.all_reduce(x := torch.full((5000,), rank, device="npu"), async_op=True).wait()
    check(x, torch.full((5000,), 6))
    dist.reduce(x := mine(), 2)
    check(x, total if rank == 2 else ROWS[rank])
    dist.broadcast(x := mine(), 1)
    check(x, ROWS[1])
    dist.all_gather_single(x := torch.empty(32, device="npu"), mine())
    check(x, torch.cat(ROWS))
    dist.all_gather(rows := [mine()[1:] for _ in ROWS], mine()[1:])
    check(rows, [row[1:] for row in ROWS])
    dist.all_gather(rows := [mine()[: r + 1] for r in range(RANKS)], mine()[: rank + 1])
    check(rows, [row[: r + 1] for r, row in enumerate(ROWS)])
    dist.gather(mine(), rows := [mine() for _ in ROWS] if rank == 0 else None)
    check(rows, ROWS if rank == 0 else None)
    dist.scatter(x := mine(), [row.npu() * 2 for row in ROWS] if rank == 3 else None, 3)
    check(x, ROWS[rank] * 2)
    dist.reduce_scatter_single(x := torch.empty(2, device="npu"), mine())
    check(x, total.chunk(RANKS)[rank])
    sizes = [1, 3, 2, 2]
    dist.reduce_scatter(x := torch.empty(sizes[rank], device="npu"), list(mine().split(sizes)))
    check(x, total.split(sizes)[rank])
    dist.all_to_all_single(x := mine(), mine())
    check(x, torch.cat([row.chunk(RANKS)[rank] for row in ROWS]))
    x = torch.empty(RANKS * sizes[rank], device="npu")
    dist.all_to_all_single(x, mine(), [sizes[rank]] * RANKS, sizes)
    check(x, torch.cat([row.split(sizes)[rank] for row in ROWS]))
    dist.barrier()


def point_to_point(rank):
    x = ROWS[rank].npu()
    (dist.recv if rank % 2 else dist.send)(x, rank ^ 1)
    assert torch.equal(x.cpu(), ROWS[rank & 2])
    ring = [dist.P2POp(dist.irecv, x, (rank - 1) % RANKS)]
    ring.append(dist.P2POp(dist.isend, ROWS[rank].npu(), (rank + 1) % RANKS))
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert torch.equal(x.cpu(), ROWS[rank - 1])


def subgroup_in_a_graph(rank):
    pair, _ = dist.new_subgroups(2)
    x, graph = ROWS[rank].npu(), torch.npu.NPUGraph()
    dist.all_reduce(x.clone(), group=pair)
    with torch.npu.graph(graph):
        dist.all_reduce(y := x * 2, group=pair)
        y += 1
    for scale in (1, 3):
        x.copy_((ROWS[rank] * scale).pin_memory(), non_blocking=True)
        graph.replay()
        assert torch.equal(y.cpu(), (ROWS[rank] + ROWS[rank ^ 1]) * 2 * scale + 1)


def fused_operator(rank):
    name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    x = torch.full((2, 256), rank, dtype=torch.half, device="npu")
    total = torch_npu.npu_mm_all_reduce_base(x, x.new_ones(256, 16), name)
    assert total.unique().tolist() == [256 * 6]


def a_result_is_used_before_its_wait(rank):
    work = dist.all_reduce(x := ROWS[rank].npu(), async_op=True)
    with pytest.raises(RuntimeError, match="races with HcclAllReduce"):
        x + 1
    work.wait()


def mismatched_sizes(rank):
    with pytest.raises(
        RuntimeError, match=r"rank 2 called HcclAllReduce\(count=8.*rank 3 .*count=7"
    ):
        dist.all_reduce(ROWS[rank][: 7 if rank == 3 else 8].npu(), group=dist.new_group())


def mismatched_kinds(rank):
    x, group = ROWS[rank].npu(), dist.new_group()
    with pytest.raises(RuntimeError, match=r"rank 0 called HcclBroadcast.*rank 1 called HcclAll"):
        dist.all_reduce(x, group=group) if rank else dist.broadcast(x, 0, group=group)


def a_rank_that_never_comes(rank):
    os.environ["HCCL_EXEC_TIMEOUT"] = "2"
    pair, _ = dist.new_subgroups(2)
    dist.barrier()
    dist.all_reduce(x := ROWS[rank].npu(), group=pair)
    if rank % 2 == 0:
        with pytest.raises(RuntimeError, match="rank 1 did not come within 2 s"):
            dist.all_reduce(x, group=pair)
    dist.barrier()


def a_rank_that_dies(rank):
    with ascend_sim.inject("die:3:1"), pytest.raises(RuntimeError, match=r"rank \d has gone"):
        dist.all_reduce(ROWS[rank].npu())


RIGHT = [right_collectives, point_to_point, subgroup_in_a_graph, fused_operator]
WRONG = [
    a_result_is_used_before_its_wait,
    mismatched_sizes,
    mismatched_kinds,
    a_rank_that_never_comes,
    a_rank_that_dies,
]


def one_rank(rank, folder, cases, pipe):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for case in cases:
        try:
            case(rank)
            pipe.send((case.__name__, None))
        except BaseException:
            pipe.send((case.__name__, traceback.format_exc()))
    os._exit(0)


def every_rank(folder, cases):
    """From each case's name to the ranks' outcomes: None, or a traceback."""
    if torch.npu.device_count() < RANKS:
        return None
    outcomes, pipes = {case.__name__: [] for case in cases}, []
    for rank in range(RANKS):
        reader, writer = multiprocessing.Pipe(duplex=False)
        arguments = (rank, folder, cases, writer)
        multiprocessing.get_context("fork").Process(target=one_rank, args=arguments).start()
        writer.close()
        pipes.append(reader)
    while pipes:
        for pipe in wait(pipes):
            try:
                name, outcome = pipe.recv()
                outcomes[name].append(outcome)
            except EOFError:
                pipes.remove(pipe)
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = RIGHT + WRONG * ("ASCEND_SIM" in os.environ)
    folder = tmp_path_factory.mktemp("ranks")
    found = ascend_sim.run(
        every_rank, folder, cases, devices=RANKS, env={"HCCL_EXEC_TIMEOUT": "60"}
    )
    return found or pytest.skip(f"needs {RANKS} NPUs")


@pytest.mark.parametrize("case", RIGHT)
def test_right_results(outcomes, case):
    assert outcomes[case.__name__] == [None] * RANKS, "\n".join(
        filter(None, outcomes[case.__name__])
    )


@pytest.mark.simulator_only
@pytest.mark.parametrize("case", WRONG)
def test_errors_name_the_ranks(outcomes, case):
    survivors = RANKS - (case is a_rank_that_dies)
    assert outcomes[case.__name__] == [None] * survivors, "\n".join(
        filter(None, outcomes[case.__name__])
    )
