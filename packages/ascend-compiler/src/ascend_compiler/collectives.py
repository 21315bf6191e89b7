"""A matmul and the sum over ranks after it, overlapped by torch_npu's fused operators.

Whether those work depends on how the cards are linked, which nothing reports. So the first large
call tries them against the plain operators, and all ranks adopt one verdict.
"""

import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group
from torch.nn.functional import linear

from ascend_compiler.ops import define
from ascend_core import mismatch

logger = logging.getLogger(__name__)

MIN_ROWS = 1024  # torch_npu advises the fused operators for prefill, and against them for decode
_RANKS = (2, 4, 8)
_SCATTER_DEPTHS = range(256, 65535)

# Group -> (scatter, weight shape) -> whether the fused operator is used.
_verdicts: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[bool, torch.Size], bool]]
_verdicts = WeakKeyDictionary()
_owner: WeakSet[dist.ProcessGroup] = WeakSet()  # an A2 allows these operators on one communicator


def overlapped(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scatter: bool,
    group: dist.ProcessGroup,
    reduce: Callable[[Tensor], Tensor],
) -> Tensor:
    """`reduce(linear(x, weight, bias))`, where `reduce` is an all-reduce or a reduce-scatter."""
    small = x.numel() < MIN_ROWS * x.shape[-1]
    if small or torch.get_device_module(x.device).is_current_stream_capturing():
        return reduce(linear(x, weight, bias))
    verdicts, key = _verdicts.setdefault(group, {}), (scatter, weight.shape)
    if key not in verdicts:
        verdicts[key] = _try(x.flatten(0, -2)[:MIN_ROWS], weight, bias, scatter, group, reduce)
    if not verdicts[key]:
        return reduce(linear(x, weight, bias))
    if scatter and bias is not None:
        raise ValueError(
            "Two layers of one shape are followed by a reduce-scatter and only one has a bias, "
            "so the ranks cannot agree on fusing it. Set fuse_matmul_collective to false."
        )
    out = _fused(x.flatten(0, -2).contiguous(), weight, bias, scatter, group)
    return out.view(-1, *x.shape[1:-1], weight.shape[0])


def _fused(
    x: Tensor, weight: Tensor, bias: Tensor | None, scatter: bool, group: dist.ProcessGroup
) -> Tensor:
    hccl: Any = group._get_backend(x.device)
    name = hccl.get_hccl_comm_name(dist.get_rank())
    if scatter:
        return torch.ops.npu.npu_mm_reduce_scatter_base(
            x, weight.t(), name, group.size(), comm_mode="aiv"
        )
    return torch.ops.npu.npu_mm_all_reduce_base(x, weight.t(), name, bias=bias)


def _try(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scatter: bool,
    group: dist.ProcessGroup,
    reduce: Callable[[Tensor], Tensor],
) -> bool:
    def on_every_rank(answer: bool) -> bool:
        refusals = torch.tensor([int(not answer)], dtype=torch.int32, device=x.device)
        dist.all_reduce(refusals, group=group)
        return not refusals.item()

    allowed = group.size() in _RANKS and set(_owner) <= {group}
    if scatter:
        allowed &= bias is None and x.shape[1] in _SCATTER_DEPTHS
    if not on_every_rank(allowed):
        return False
    expected = reduce(linear(x, weight, bias))
    try:
        fault = mismatch(_fused(x.contiguous(), weight, bias, scatter, group), expected)
    except RuntimeError as error:
        fault = str(error).strip().partition("\n")[0]
    if not on_every_rank(fault is None):
        logger.warning(
            "Not overlapping a %s matmul with its collective: %s.",
            tuple(weight.shape),
            fault or "it failed on another rank",
        )
        return False
    _owner.add(group)
    return True


def matmul_reduce(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int, group: str) -> Tensor:
    """All-reduces when `parts` is 1. Otherwise each rank keeps its part of dimension 0."""
    ranks = _resolve_process_group(GroupName(group))

    def reduce(y: Tensor) -> Tensor:
        if parts == 1:
            dist.all_reduce(y, group=ranks)
            return y
        return functional.wait_tensor(
            torch.ops._c10d_functional.reduce_scatter_tensor(y, "sum", parts, group)
        )

    return overlapped(x, weight, bias, parts > 1, ranks, reduce)


def fake_matmul_reduce(
    x: Tensor, weight: Tensor, bias: Tensor | None, parts: int, group: str
) -> Tensor:
    return x.new_empty((x.shape[0] // parts, *x.shape[1:-1], weight.shape[0]))


MATMUL_REDUCE = define(matmul_reduce, fake_matmul_reduce, opaque=True)
