"""Operators that fuse arithmetic with a collective."""

import os
from typing import Any

import torch
from torch import Tensor

from ascend_sim.operators.contract import F32, HALF, I8, I32, Call
from ascend_sim.operators.groups import pad_undefined
from ascend_sim.operators.matmul import product
from ascend_sim.operators.quantise import per_token
from ascend_sim.operators.registry import Compute, operator


def _exchange(call: Call, group: str, value: Any, agreed: dict[str, Any]) -> tuple[int, list[Any]]:
    """This rank and every rank's value, once all are seen to make the same call."""
    if call.device.exchange is None:
        call.fail(group, "needs a process group")
    agreed = {"operator": call.operator, **agreed}
    rank, parts = call.device.exchange(call.arguments[group], (agreed, value))
    for other, (theirs, _) in enumerate(parts):
        for name, ours in agreed.items():
            seen = f"{ours} on rank {rank} and {theirs.get(name)} on rank {other}"
            call.require(theirs.get(name) == ours, name, "must be the same on every rank", seen)
    size = call.arguments.get("world_size", len(parts))
    call.require(size == len(parts), "world_size", f"must be the group's {len(parts)}", size)
    return rank, [part for _, part in parts]


def _check_product(call: Call, x1: Tensor, x2: Tensor) -> None:
    call.models(x1.dtype != I8 and x2.dtype != I8, "x2", "quantised products here")
    call.dtype("x1", *HALF)
    call.dtype("x2 bias x3", x1.dtype)
    call.not_empty("x1 x2")
    call.shape("x2", (x1.shape[-1], None))
    call.shape("bias", x2.shape[1:])
    call.require(x1.stride(-1) == 1, "x1", "must not be transposed")


def _check_sequence_parallel(call: Call, x1: Tensor, x2: Tensor) -> None:
    call.rank("x1", 2)
    _check_product(call, x1, x2)
    call.size("x1", "K", x1.shape[1], 256, 65534)
    call.among("world_size", (2, 4, 8) if call.chip == "a2" else (2, 4, 8, 16, 32))
    call.among("comm_mode", (None, "ai_cpu", "aiv"))
    if call.is_nz("x2"):
        call.among("comm_mode", ("aiv",), "with an NZ weight")


def _check_zero_bias(call: Call, bias: Tensor | None) -> None:
    call.require(bias is None or not bias.any(), "bias", "must be zero")


def _summed(call: Call, part: Tensor) -> tuple[int, int, Tensor]:
    rank, parts = _exchange(call, "hcom", part, {"output": (tuple(part.shape), part.dtype)})
    return rank, len(parts), torch.stack(parts).sum(0)


@operator("npu_mm_all_reduce_base", "a2", also="hcom", nz="x2")
def mm_all_reduce(
    call: Call, x1: Tensor, x2: Tensor, bias: Tensor | None, x3: Tensor | None
) -> Compute:
    call.rank("x1", 2, 3)
    _check_product(call, x1, x2)
    call.shape("x3", (*x1.shape[:-1], x2.shape[1]))

    def compute() -> Tensor:
        # Every rank adds its bias before the sum.
        part = product(x1, x2, bias)
        _, size, total = _summed(call, (part if x3 is None else part + x3).to(x1.dtype))
        call.require(size in (1, 2, 4, 8), "hcom", "must join 1, 2, 4 or 8 ranks", size)
        return total

    return compute


_INPUT = {"x1": "input"}


@operator("npu_mm_reduce_scatter_base", "a2 a3", also="hcom comm_mode", nz="x2", spelling=_INPUT)
def mm_reduce_scatter(
    call: Call, x1: Tensor, x2: Tensor, world_size: int, bias: Tensor | None
) -> Compute:
    _check_sequence_parallel(call, x1, x2)
    call.size("x1", "a row count", len(x1), step=world_size)

    def compute() -> Tensor:
        _check_zero_bias(call, bias)
        rank, _, total = _summed(call, product(x1, x2).to(x1.dtype))
        return total.chunk(world_size)[rank]

    return compute


@operator("npu_all_gather_base_mm", "a2 a3", also="hcom world_size", nz="x2", spelling=_INPUT)
def all_gather_mm(
    call: Call,
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None,
    gather_output: bool,
    comm_mode: str | None,
) -> Compute:
    _check_sequence_parallel(call, x1, x2)
    call.require(gather_output or comm_mode != "aiv", "gather_output", "must be True with 'aiv'")

    def compute() -> tuple[Tensor, Tensor | None]:
        _check_zero_bias(call, bias)
        x = torch.cat(_exchange(call, "hcom", x1.clone(), {"x1": (tuple(x1.shape), x1.dtype)})[1])
        return product(x, x2).to(x.dtype), x if gather_output else None

    return compute


_EXPERT_PARALLEL = (
    "expert_ids group_ep world_size ep_rank_id moe_expert_num x_active_mask global_bs comm_alg "
    "shared_expert_num"
)
_SPELLING = {"world_size": "ep_world_size"}
# The chip's notes for combining are opaque. Ours: each received row's place among all pairs.
_NOTE_WIDTH = 128


def _check_experts(call: Call, hidden: int) -> tuple[int, int, int]:
    """Give the experts per rank, the most tokens per rank and the most rows a rank receives."""
    given = call.arguments
    ranks, experts, a2 = given["world_size"], given["moe_expert_num"], call.chip == "a2"
    call.models(given["comm_alg"] != "hierarchy", "comm_alg", "transfers between servers")
    call.among("comm_alg", ("", "fullmesh") if a2 else ("", "fullmesh_v1", "fullmesh_v2"))
    if a2:
        call.among("world_size", (*range(2, 9), 16, 32, 64, 128, 256))
        call.size("x", "a hidden size", hidden, 32, 7168, 32)
    else:
        call.size("world_size", "a value", ranks, 2, 768)
        call.size("x", "a hidden size", hidden, 1024, 8192)
    call.size("moe_expert_num", "a value", experts, ranks, 1024, ranks)
    call.dtype("expert_ids", I32)
    call.rank("expert_ids", 2)
    (tokens, top_k), second = given["expert_ids"].shape, given["comm_alg"] == "fullmesh_v2"
    call.size("expert_ids", "a token count", tokens, 1, 256 if a2 or second else 512)
    call.size("expert_ids", "experts per token", top_k, 1, min(12 if second else 16, experts))
    call.dtype("x_active_mask", torch.bool)
    call.shape("x_active_mask", (tokens,), (tokens, top_k))
    call.dtype("expert_scales", F32)
    call.shape("expert_scales", (tokens, top_k))
    total = given["global_bs"] or tokens * ranks
    call.size("global_bs", "0 or a value", total, tokens * ranks, step=ranks)
    local, most = experts // ranks, total // ranks
    rows = total * min(local, top_k)
    if a2:
        needed = 2 * (rows * hidden * 2 + 2 * 2**20)
    else:
        sent, kept = (-(-size // 512) * 512 for size in (2 * hidden + 64, 2 * hidden))
        needed = 2 * (local * total * sent + (top_k + given["shared_expert_num"]) * most * kept)
    # A3 can also be given the size per group, which an operator cannot see.
    have = int(os.environ.get("HCCL_BUFFSIZE", "200"))
    call.size("HCCL_BUFFSIZE", "a size in MB of", have, -(-needed // 2**20))
    return local, most, rows


def _active_experts(call: Call) -> Tensor:
    """`expert_ids` with -1 where the mask is off."""
    ids, mask = call.arguments["expert_ids"], call.arguments["x_active_mask"]
    if mask is None:
        mask = torch.ones(len(ids), dtype=torch.bool)
    ordered = mask.ndim == 2 or not (mask[1:] > mask[:-1]).any()
    call.require(ordered, "x_active_mask", "must list the live tokens first")
    mask = mask.view(len(ids), -1).expand_as(ids)
    experts = call.arguments["moe_expert_num"]
    call.indices("expert_ids", ids[mask], 0, experts)
    call.unique("expert_ids", (ids + torch.arange(len(ids))[:, None] * experts)[mask])
    return ids.masked_fill(~mask, -1)


def _exchange_tokens(call: Call, most: int, value: Any) -> tuple[int, list[Any]]:
    agreed = {"moe_expert_num": call.arguments["moe_expert_num"], "global_bs": most}
    rank, parts = _exchange(call, "group_ep", value, agreed)
    call.among("ep_rank_id", (rank,))
    return rank, parts


@operator(
    "npu_moe_distribute_dispatch_v2",
    "a2 a3",
    also=_EXPERT_PARALLEL + " expert_scales",
    spelling=_SPELLING,
)
def dispatch(call: Call, x: Tensor, quant_mode: int, expert_token_nums_type: int) -> Compute:
    call.dtype("x", *HALF)
    call.shape("x", (len(call.arguments["expert_ids"]), None))
    call.among("quant_mode", (0, 2))
    call.among("expert_token_nums_type", (0, 1))
    if call.chip == "a3":
        call.absent("expert_scales", "on this chip")
    local, most, rows = _check_experts(call, x.shape[1])

    def compute() -> tuple[Tensor | None, ...]:
        ids, padding = _active_experts(call), (0, 0, 0, most - len(x))
        mine = torch.constant_pad_nd(x, padding), torch.constant_pad_nd(ids, padding, -1)
        rank, parts = _exchange_tokens(call, most, mine)
        tokens, experts = (torch.cat(column) for column in zip(*parts, strict=True))
        experts, order = (experts.flatten() - rank * local).sort(stable=True)
        here = (experts >= 0) & (experts < local)
        counts, order = experts[here].bincount(minlength=local), order[here]
        received = tokens[order // ids.shape[1]]
        received, scale = per_token(received) if quant_mode else (received, None)
        notes = torch.full((max(rows * _NOTE_WIDTH, ids.numel()),), -1, dtype=I32)
        notes[: len(order)] = order
        return (
            pad_undefined(received, rows),
            None if scale is None else pad_undefined(scale, rows),
            notes,
            counts if expert_token_nums_type else counts.cumsum(0),
        )

    return compute


@operator(
    "npu_moe_distribute_combine_v2",
    "a2 a3",
    also=_EXPERT_PARALLEL + " ep_send_counts tp_send_counts expand_scales",
    spelling=_SPELLING | {"x": "expand_x"},
)
def combine(
    call: Call, x: Tensor, assist_info_for_combine: Tensor, expert_scales: Tensor
) -> Compute:
    call.dtype("x", *HALF)
    call.dtype("assist_info_for_combine ep_send_counts", I32)
    call.rank("x", 2)
    _, most, rows = _check_experts(call, x.shape[1])
    call.size("x", "a row count", len(x), rows)
    call.size(
        "assist_info_for_combine", "a length", len(assist_info_for_combine), rows * _NOTE_WIDTH
    )
    tokens, top_k = expert_scales.shape

    def compute() -> Tensor:
        active, order = _active_experts(call) >= 0, assist_info_for_combine[:rows]
        order = order[order >= 0].long()
        rank, parts = _exchange_tokens(call, most, (order, x[: len(order)].clone()))
        places, results = (torch.cat(column) for column in zip(*parts, strict=True))
        mine = places // (most * top_k) == rank
        places = places[mine] % (most * top_k)
        matches = torch.equal(places.sort().values, active.flatten().nonzero()[:, 0])
        call.require(matches, "assist_info_for_combine", "must come from the matching dispatch")
        pairs = torch.zeros(tokens * top_k, x.shape[1])
        pairs[places] = results[mine].float() * expert_scales.flatten()[places, None]
        y = pairs.view(tokens, top_k, -1).sum(1).to(x.dtype)
        return y.masked_fill_(~active.any(1, keepdim=True), torch.nan)

    return compute
