"""vLLM's opaque operators between ranks, as torch's functional ones, which TorchAir converts."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed.parallel_state import _groups
from vllm.model_executor.models.utils import sequence_parallel_chunk_impl

from ascend_platform.moe.runner import AscendMoE

_FUNCTIONAL = torch.ops._c10d_functional


def dispatches_of(model: nn.Module) -> list[Any]:
    """What a graph holds of each layer's dispatch, and what another start may find changed.

    HCCL_BUFFSIZE sets the limit. TorchAir renames the communicators of a stored graph's
    collectives, but not that of dispatch.
    """
    exchanges = (layer.exchange for layer in model.modules() if isinstance(layer, AscendMoE))
    return [(each.limit, each.common) for each in exchanges if each and each.limit]


def _run(collective: Any, group_name: str, *arguments: Any) -> Tensor:
    group = _groups[group_name]().device_group
    return _FUNCTIONAL.wait_tensor(collective(*arguments, group.group_name))


def _all_reduce(tensor: Tensor, group_name: str) -> Tensor:
    return _run(_FUNCTIONAL.all_reduce, group_name, tensor, "sum")


def _all_gather(tensor: Tensor, dim: int, world_size: int, group_name: str) -> Tensor:
    mine = tensor.movedim(dim, 0).contiguous()
    return _run(_FUNCTIONAL.all_gather_into_tensor, group_name, mine, world_size).movedim(0, dim)


def _reduce_scatter(tensor: Tensor, dim: int, world_size: int, group_name: str) -> Tensor:
    whole = tensor.movedim(dim, 0).contiguous()
    mine = _run(_FUNCTIONAL.reduce_scatter_tensor, group_name, whole, "sum", world_size)
    return mine.movedim(0, dim)


CONVERTIBLE = {
    torch.ops.vllm.all_reduce.default: _all_reduce,
    torch.ops.vllm.all_gather.default: _all_gather,
    torch.ops.vllm.reduce_scatter.default: _reduce_scatter,
    torch.ops.vllm.sequence_parallel_chunk_impl.default: sequence_parallel_chunk_impl,
}
