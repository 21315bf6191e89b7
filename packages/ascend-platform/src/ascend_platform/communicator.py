"""Collectives between NPUs, over HCCL."""

from datetime import timedelta

import torch
import torch_npu
from torch.distributed import ProcessGroup, Store, is_backend_available
from vllm.distributed.device_communicators.xpu_communicator import XpuCommunicator


class HcclCommunicator(XpuCommunicator):
    """vLLM captures graphs only with its CUDA and XPU classes; the latter is plain torch."""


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
