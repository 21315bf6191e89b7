"""The fused collectives on two ranks, against the same arithmetic in one place."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch_npu

import ascend_sim

# A real job's communicators are limited in ways that differ between machines.
pytestmark = pytest.mark.simulator_only


def inputs(rank):
    draw = torch.Generator().manual_seed(rank)
    x, weight = (torch.randn(shape, generator=draw).half() for shape in [(4, 256), (256, 32)])
    scales, ids = torch.rand(4, 6, generator=draw).topk(2)
    return x, weight, scales, ids.int()


def on_rank(rank, folder):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/store", rank=rank, world_size=2)
    name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    x, weight, scales, ids = (tensor.npu() for tensor in inputs(rank))
    results = {
        "reduced": torch_npu.npu_mm_all_reduce_base(x, weight, name, bias=weight[0]),
        "scattered": torch_npu.npu_mm_reduce_scatter_base(x, weight, name, 2),
        "gathered": torch_npu.npu_all_gather_base_mm(x, weight, name, 2)[0],
    }
    group, live = (name, 2, rank, 6), torch.tensor([True, True, True, rank == 0]).npu()
    rows, _, notes, counts, received, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
        x, ids, *group, x_active_mask=live
    )
    # Expert n multiplies by n + 1.
    experts = torch.stack([torch.eye(256) * (3 * rank + n + 1) for n in range(3)]).half().npu()
    (rows,) = torch_npu.npu_grouped_matmul(
        [rows], [experts], group_list=counts, group_list_type=1, split_item=2, group_type=0
    )
    results["mixed"] = torch_npu.npu_moe_distribute_combine_v2(
        rows, ids, notes, received, scales, *group, x_active_mask=live
    )
    results = {key: tensor.cpu() for key, tensor in results.items()}
    try:
        torch_npu.npu_moe_distribute_dispatch_v2(x[: 2 + rank], ids[: 2 + rank], *group)[0].cpu()
    except RuntimeError as error:
        results["uneven"] = str(error)
    torch.save(results, f"{folder}/{rank}")
    dist.destroy_process_group()


def on_two_ranks():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(on_rank, (folder,), nprocs=2, start_method="fork")
        return [torch.load(os.path.join(folder, str(rank))) for rank in range(2)]


def test_fused_collectives(close):
    xs, weights, scales, ids = (
        [t.double() for t in column] for column in zip(inputs(0), inputs(1), strict=True)
    )
    total = xs[0] @ weights[0] + xs[1] @ weights[1]
    for rank, results in enumerate(ascend_sim.run(on_two_ranks, devices=2)):
        close(results["reduced"], total + weights[0][0] + weights[1][0])
        close(results["scattered"], total.chunk(2)[rank])
        close(results["gathered"], torch.cat(xs) @ weights[rank])
        mixed = xs[rank] * (scales[rank] * (ids[rank] + 1)).sum(1, keepdim=True)
        close(results["mixed"][: 4 - rank], mixed[: 4 - rank])
        assert results["mixed"][4 - rank :].isnan().all()
        assert "`global_bs` must be the same on every rank" in results["uneven"]
