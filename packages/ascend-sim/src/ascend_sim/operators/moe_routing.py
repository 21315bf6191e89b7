"""Choosing experts, sorting tokens by expert, and putting them back."""

import torch
from torch import Tensor

from ascend_sim.operators.contract import F32, FLOAT, I8, I32, Call
from ascend_sim.operators.groups import pad_undefined
from ascend_sim.operators.quantise import per_token, to_int8
from ascend_sim.operators.registry import A2_ONWARD, EVERY_CHIP, Compute, operator


def _best(scores: Tensor, count: int) -> Tensor:
    """Indices of the largest scores; the lower index wins a tie."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


@operator("npu_moe_gating_top_k_softmax", A2_ONWARD)
def gating_top_k_softmax(call: Call, x: Tensor, finished: Tensor | None, k: int) -> Compute:
    call.dtype("x", *FLOAT)
    call.dtype("finished", torch.bool)
    call.rank("x", 2, 3)
    call.shape("finished", x.shape[:-1])
    call.size("k", "a value", k, 1, min(x.shape[-1], 1024))

    def compute() -> tuple[Tensor, ...]:
        scores = x.float().softmax(-1)
        chosen = _best(scores, k)
        rows = torch.arange(chosen.numel(), dtype=I32).view(k, -1).T.reshape(chosen.shape)
        ids = chosen if finished is None else chosen.masked_fill(finished[..., None], x.shape[-1])
        return scores.gather(-1, chosen).to(x.dtype), ids.to(I32), rows

    return compute


@operator("npu_moe_gating_top_k", A2_ONWARD, also="renorm")
def gating_top_k(
    call: Call,
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> Compute:
    call.dtype("x", *FLOAT)
    call.dtype("bias", x.dtype)
    call.rank("x", 2)
    call.shape("bias", x.shape[1:])
    call.among("renorm", (0,))
    call.among("norm_type", (0, 1))
    call.among("group_select_mode", (0, 1))
    call.size("group_count", "a value", group_count)
    call.size("x", "an expert count", x.shape[1], 3 * group_count, 2048, group_count)
    per_group = x.shape[1] // group_count
    call.size("x", "groups, each padded to 32,", -(-per_group // 32) * 32 * group_count, 1, 2048)
    call.size("k_group", "a value", k_group, 1, group_count)
    call.size("k", "a value", k, 1, per_group * k_group)

    def compute() -> tuple[Tensor | None, ...]:
        scores = x.float().sigmoid() if norm_type else x.float().softmax(1)
        groups = (scores if bias is None else scores + bias).view(len(x), group_count, per_group)
        kept = _best(groups.topk(1 + group_select_mode).values.sum(2), k_group)
        dropped = torch.ones(groups.shape[:2], dtype=torch.bool).scatter_(1, kept, False)
        chosen = _best(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
        weights = scores.gather(1, chosen)
        if norm_type:
            weights /= weights.sum(1, keepdim=True) + eps
        weights = (weights * routed_scaling_factor).to(x.dtype)
        return weights, chosen.to(I32), scores if out_flag else None

    return compute


@operator("npu_moe_init_routing_v2", EVERY_CHIP, also="expert_capacity")
def init_routing(
    call: Call,
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int] | None,
    row_idx_type: int,
) -> Compute:
    call.dtype("x", *FLOAT, *([I8] if quant_mode == -1 and call.chip != "duo" else []))
    call.dtype("expert_idx", I32)
    call.dtype("scale offset", F32)
    call.rank("x", 2)
    call.shape("expert_idx", (len(x), None))
    call.size("expert_num", "a value", expert_num, 1, 10240)
    call.size("active_num", "a value", active_num, -1)
    call.models(quant_mode <= 1, "quant_mode", "results other than int8")
    call.models(expert_tokens_num_type != 2, "expert_tokens_num_type", "key-value counts")
    call.among("row_idx_type", (0, 1))
    first, end = active_expert_range or (0, expert_num)
    limit = f"must lie within the {expert_num} experts"
    call.require(0 <= first < end <= expert_num, "active_expert_range", limit, (first, end))
    duo = call.chip == "duo"
    if duo:
        # torch_npu drops these on this chip without a word.
        call.among("quant_mode", (-1,))
        call.among("row_idx_type", (0,))
        call.among("expert_tokens_num_type", (0,))
        call.absent("scale", "on this chip")
        call.require(end - first == expert_num, "active_expert_range", "must cover every expert")
    if quant_mode == 0:
        call.given("scale offset", "for static quantisation")
        call.shape("scale offset", (1,))
    else:
        call.absent("offset", "except for static quantisation")
        smooth = [(end - first, x.shape[1]), (1, x.shape[1])]
        call.shape("scale", *(smooth if quant_mode == 1 else [(len(x),)]))
    pairs, top_k = expert_idx.numel(), expert_idx.shape[1]
    rows = min(active_num, pairs) if active_num > 0 else pairs

    def compute() -> tuple[Tensor | None, ...]:
        call.indices("expert_idx", expert_idx, 0, expert_num)
        experts, order = expert_idx.flatten().sort(stable=True)
        local = (experts >= first) & (experts < end)
        experts, order = experts[local] - first, order[local]
        if row_idx_type:
            index = pad_undefined(order.to(I32), pairs)
        else:
            index = torch.full((pairs,), -1, dtype=I32)
            index[order] = torch.arange(len(order), dtype=I32)
        counts = experts.bincount(minlength=end - first)
        counts = counts if expert_tokens_num_type else counts.cumsum(0)
        token = order[:rows] // top_k
        y, y_scale = x[token], None
        if quant_mode == 1:
            row = experts[:rows] if scale is not None and len(scale) > 1 else 0
            y, y_scale = per_token(y, None if scale is None else scale[row])
        elif scale is not None and quant_mode == 0:
            y = to_int8(y * scale, offset)
        elif scale is not None:
            y_scale = scale[token]
        return (
            pad_undefined(y, rows),
            index,
            counts.to(I32) if duo else counts if expert_tokens_num_flag else None,
            None if y_scale is None else pad_undefined(y_scale, rows),
        )

    return compute


def _weighted_sum(rows: Tensor, weights: Tensor | None) -> Tensor:
    """(T, K, H) and (T, K) -> (T, H). A zero weight does not hide an undefined row."""
    return (rows if weights is None else rows * weights[..., None]).sum(1)


@operator("npu_moe_token_unpermute", A2_ONWARD, source="its docstring")
@operator("_npu_moe_token_unpermute", A2_ONWARD, source="npu_moe_token_unpermute's docstring")
def token_unpermute(
    call: Call, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> Compute:
    call.dtype("permuted_tokens probs", *FLOAT)
    call.dtype("sorted_indices", I32)
    call.rank("permuted_tokens probs", 2)
    pairs, top_k = len(permuted_tokens), 1 if probs is None else probs.shape[1]
    call.shape("sorted_indices", (pairs,))
    call.size("probs", "experts per token", top_k, 1, 512)
    call.require(probs is None or probs.numel() == pairs, "probs", f"must have {pairs} elements")

    def compute() -> tuple[Tensor, Tensor]:
        call.indices("sorted_indices", sorted_indices, 0, pairs)
        call.unique("sorted_indices", sorted_indices)
        rows = permuted_tokens[sorted_indices.view(-1, top_k)].float()
        # The inner operator also hands back its input, for the backward pass.
        return _weighted_sum(rows, probs).to(permuted_tokens.dtype), permuted_tokens

    return compute


@operator("npu_moe_finalize_routing", A2_ONWARD)
def finalize_routing(
    call: Call,
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None,
    k: int | None,
) -> Compute:
    source, index, experts = expanded_permuted_rows, expanded_src_to_dst_row, export_for_source_row
    call.among("drop_pad_mode", (None, *range(4)))
    by_row, may_drop = divmod(drop_pad_mode or 0, 2)
    call.dtype("expanded_permuted_rows", *FLOAT)
    call.dtype("skip1 skip2 bias scales", source.dtype)
    call.dtype("expanded_src_to_dst_row export_for_source_row", I32)
    call.rank("expanded_src_to_dst_row", 1)
    call.shape("expanded_permuted_rows", (None,) * 3 if may_drop else (len(index), None))
    call.rank("scales", 2)
    top_k, hidden = 1 if scales is None else scales.shape[1], source.shape[-1]
    call.models(k in (None, 1, top_k), "k", "a count other than that of `scales`")
    tokens = len(index) // top_k
    call.shape("scales export_for_source_row", (tokens, top_k))
    call.shape("skip1 skip2", (tokens, hidden))
    call.shape("bias", (None, hidden))
    if skip1 is None:
        call.absent("skip2", "without `skip1`")
    if bias is not None:
        call.given("export_for_source_row", "with `bias`")

    def compute() -> Tensor:
        call.indices("expanded_src_to_dst_row", index, -may_drop, source.shape[:-1].numel())
        place = index.view(tokens, top_k) if by_row else index.view(top_k, tokens).T
        rows = source.flatten(0, -2)[place].float()
        if bias is not None and experts is not None:
            call.indices("export_for_source_row", experts, 0, len(bias))
            rows += bias[experts]
        y = _weighted_sum(rows.masked_fill_(place[..., None] < 0, 0), scales)
        return sum((skip for skip in (skip1, skip2) if skip is not None), y).to(source.dtype)

    return compute
