"""Collectives between NPUs, over HCCL."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor
from torch.distributed import ProcessGroup, Store, is_backend_available
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.xpu_communicator import XpuCommunicator


class HcclCommunicator(XpuCommunicator):
    """vLLM captures graphs only with its CUDA and XPU classes, hence the base.

    No method changes its input, except `broadcast`. Uneven parts travel by all-to-all, since
    torch_npu offers HCCL's uneven gather and scatter on some chips only.
    """

    broadcast = DeviceCommunicatorBase.broadcast

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        DeviceCommunicatorBase.__init__(self, *args, **kwargs)
        self.ca_comm = None
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def all_reduce(self, input_: Tensor) -> Tensor:
        total = input_.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.device_group)
        return total

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.dim()
        gathered = self.all_gatherv(input_.unsqueeze(0))
        return gathered.movedim(0, dim).flatten(dim, dim + 1).contiguous()

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        """Rank i gives `sizes[i]` of `dim`; without `sizes`, all give the same."""
        if isinstance(input_, list):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        mine = input_.movedim(dim, 0).contiguous()
        if sizes and len(set(sizes)) > 1:
            copies = mine.expand(self.world_size, *mine.shape).flatten(0, 1)
            gathered = self.all_to_all_single(copies, sizes, [len(mine)] * self.world_size)
        else:
            gathered = mine.new_empty(len(mine) * self.world_size, *mine.shape[1:])
            dist.all_gather_single(gathered, mine, group=self.device_group)
        return gathered.movedim(0, dim).contiguous()

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        gathered = self.all_gather(input_, dim)  # HCCL has no gather.
        return gathered if self.rank_in_group == dst else None

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.reduce_scatterv(input_, dim)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        """Rank i keeps `sizes[i]` of `dim` of the sum; without `sizes`, all keep the same."""
        whole = input_.movedim(dim, 0).contiguous()
        if sizes and len(set(sizes)) > 1:
            rows = sizes[self.rank_in_group]
            terms = self.all_to_all_single(whole, [rows] * self.world_size, sizes)
            mine = terms.unflatten(0, (self.world_size, rows)).sum(0, dtype=whole.dtype)
        else:
            mine = whole.new_empty(len(whole) // self.world_size, *whole.shape[1:])
            dist.reduce_scatter_single(mine, whole, group=self.device_group)
        return mine.movedim(0, dim).contiguous()


def stateless_group(store: Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    """A process group that torch.distributed's global state does not know of."""
    if not is_backend_available("hccl"):
        raise RuntimeError("This torch_npu was built without HCCL; install its published wheel.")
    hccl = torch_npu._C._distributed_c10d.ProcessGroupHCCL
    options = hccl.Options()
    options._timeout = timeout
    backend = hccl(store, rank, size, options)
    backend._set_sequence_number_for_group()
    group = ProcessGroup(store, rank, size)
    group._set_default_backend(ProcessGroup.BackendType.CUSTOM)
    group._register_backend(torch.device("npu"), ProcessGroup.BackendType.CUSTOM, backend)
    return group
