"""Brings tokens to their experts when ranks hold different tokens.

Every rank decides from the largest batch of any rank, so idle ones make the same calls.
"""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import pad
from vllm.distributed import get_dp_group, get_ep_group, get_tp_group
from vllm.logger import init_logger

from ascend_core import current_chip
from ascend_platform.moe.experts import Sorted

logger = init_logger(__name__)

_SUPERNODE = "npu_moe_distribute_dispatch_v2 across a supernode"
# For each expert-parallel group, a second one: dispatch and combine share theirs with nothing.
_communicators: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def dispatch_limit(ranks: int, experts: int, top_k: int, hidden: int) -> int:
    """The most tokens of one rank that dispatch and combine take; 0 where they cannot run."""
    chip, local = current_chip(), experts // ranks
    if not chip.has("npu_moe_distribute_dispatch_v2"):
        return 0
    if experts % ranks or experts > 1024 or top_k > 16 or hidden % 32:
        return 0
    half = int(os.environ.get("HCCL_BUFFSIZE", "200")) << 19  # MB; two steps take turns in it
    if chip.has(_SUPERNODE):
        sent, kept = (-(-size // 512) * 512 for size in (2 * hidden + 64, 2 * hidden))
        fits = 2 <= ranks <= 768 and 1024 <= hidden <= 8192
        return min(512, half // (experts * sent + (top_k + 1) * kept)) if fits else 0
    fits = ranks in (*range(2, 9), 16, 32, 64, 128, 256) and hidden <= 7168
    per_token = ranks * min(local, top_k) * hidden * 2
    return min(256, max(half - (2 << 20), 0) // per_token) if fits else 0


class Exchange:
    def __init__(self, moe: Any) -> None:
        self.group = get_ep_group() if moe.is_sequence_parallel else get_dp_group()
        self.limit = 0
        # Without sequence parallelism, tensor-parallel ranks would each send the same tokens.
        if moe.ep_size > 1 and (moe.is_sequence_parallel or get_tp_group().world_size == 1):
            sizes = moe.ep_size, moe.num_experts, moe.experts_per_token, moe.hidden_dim
            self.limit = dispatch_limit(*sizes)
        if not self.limit:
            logger.info_once("Experts get their tokens by all-gather.")
            return
        logger.info_once("Experts get up to %d tokens a rank by dispatch.", self.limit)
        ranks = get_ep_group()
        if ranks not in _communicators:
            _communicators[ranks] = ranks.make_sibling_device_group("dispatch")
        backend = _communicators[ranks]._get_backend(torch.device("npu"))
        self.common = {
            "group_ep": backend.get_hccl_comm_name(ranks.rank_in_group),
            "ep_world_size": moe.ep_size,
            "ep_rank_id": moe.ep_rank,
            "moe_expert_num": moe.num_experts,
            # Left empty on A2, environment variables could pick an algorithm with other limits.
            "comm_alg": "" if current_chip().has(_SUPERNODE) else "fullmesh",
        }

    def run(
        self,
        layer: Any,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        shared: Callable[[], Tensor | None],
        most: int,  # tokens on any one rank
    ) -> Tensor:
        through = self._dispatched if most <= self.limit else self._gathered
        y, added = through(layer, x, weights, ids, most), shared()
        return y if added is None else y + added

    def _dispatched(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, most: int) -> Tensor:
        experts = layer.quant_method
        common = {**self.common, "global_bs": most * self.common["ep_world_size"]}
        rows, scale, notes, groups, received, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
            x,
            ids,
            quant_mode=2 if experts.takes_int8 else 0,
            expert_token_nums_type=experts.groups_type,
            **common,
        )
        y = experts.mlp(layer, Sorted(rows, scale, groups, experts.groups_type))
        return torch_npu.npu_moe_distribute_combine_v2(
            y, ids, notes, received, weights.float(), **common
        )

    def _gathered(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor, most: int) -> Tensor:
        tokens, parts = x.shape[0], [x, weights, ids]
        if tokens < most:
            parts = [pad(part, (0, 0, 0, most - tokens)) for part in parts]
        y = layer.quant_method.run(layer, *(self.group.all_gather(part, 0) for part in parts))
        return self.group.reduce_scatter(y, 0)[:tokens]
