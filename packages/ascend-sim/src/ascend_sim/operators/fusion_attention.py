"""The forward pass of the training attention operator."""

import torch
from torch import Tensor

from ascend_sim.operators import attention_arguments as read
from ascend_sim.operators.attend import Batch, attend, dense_mask
from ascend_sim.operators.contract import F32, FLOAT, Call
from ascend_sim.operators.registry import A2_ONWARD, Compute, operator

_LENGTHS = "actual_seq_qlen actual_seq_kvlen"
# Without dropout the last two have nothing to schedule.
_OTHERS = f"key value {_LENGTHS} workspace gen_mask_parallel sync"


def _ends(call: Call, name: str) -> list[int] | None:
    ends = call.arguments[name]
    if isinstance(ends, Tensor):
        call.require(name in call.on_host, name, "must be a CPU tensor")
        return ends.tolist()
    return ends


@operator("npu_fusion_attention", A2_ONWARD, also=_OTHERS, spelling={"heads": "head_num"})
@operator(
    "npu_fusion_attention_v3",
    A2_ONWARD,
    also=_OTHERS,
    host=_LENGTHS,
    spelling={"heads": "head_num"},
)
def fusion_attention(
    call: Call,
    query: Tensor,
    heads: int,
    input_layout: str,
    pse: Tensor | None,
    atten_mask: Tensor | None,
    scale: float,
    pre_tockens: int,
    next_tockens: int,
    inner_precise: int,
    sparse_mode: int,
    softmax_layout: str,
    sink: Tensor | None,
) -> Compute:
    call.dtype("query", *FLOAT)
    call.dtype("key value pse", query.dtype)
    call.dtype("atten_mask", torch.bool, torch.uint8)
    call.dtype("sink", F32)
    call.shape("sink", (heads,))
    call.among("input_layout", ("BSH", "SBH", "BSND", "BNSD", "TND"))
    call.models(sparse_mode <= 4, "sparse_mode", "prefix and split forms")
    call.among("inner_precise", (0, 1, 2))
    call.rank("key", len(input_layout))
    packed = input_layout == "TND"
    call.among("softmax_layout", ("", "TND") if packed else ("",))
    query = read.to_bsnd(call, "query", input_layout, heads)
    count, longest, _, size = query.shape
    call.size("query", "a head size", size, 1, 768)
    sizes = dict(zip(input_layout, call.arguments["key"].shape, strict=True))
    kv_heads = sizes.get("N") or sizes["H"] // size
    call.size("heads", "a head count", heads, 1, 256)
    call.require(kv_heads and heads % kv_heads == 0, "key", f"needs heads that divide {heads}")
    key, value = (read.to_bsnd(call, name, input_layout, kv_heads) for name in ("key", "value"))
    call.require(
        key.shape[::3] == (count, size), "key", "must match `query` in batch and head size"
    )
    call.require(value.shape[:3] == key.shape[:3], "value", "must have the shape of `key`")
    call.size("value", "a head size", value.shape[3], 1, size)
    call.size("query", "a length", longest, 1, 2**20)
    call.size("key", "a length", key.shape[1], 1, 2**20)
    if packed:
        call.models(pse is None, "pse", "a position bias in a packed layout")
        query_spans, key_spans = (
            read.packed_spans(call, name, _ends(call, name), tokens, 1024)
            for name, tokens in zip(_LENGTHS.split(), (longest, key.shape[1]), strict=True)
        )
        alike = len(key_spans[0]) == len(query_spans[0])
        call.require(alike, "actual_seq_kvlen", "must be as long as `actual_seq_qlen`")
    else:
        call.absent(_LENGTHS, "unless the layout is TND")
        query_spans = read.running_spans([longest] * count)
        key_spans = (0,) * count, (key.shape[1],) * count
    # Without a mask the chip attends to everything, whatever the sparse mode says.
    band = read.band_of(sparse_mode, atten_mask is not None, pre_tockens, next_tockens)
    batch, square = Batch(*query_spans, *key_spans, band), (max(query_spans[1]), max(key_spans[1]))
    masks = []
    if pse is not None:
        call.shape(
            "pse", (count, heads, *square), (1, heads, *square), (count, heads, 1, square[1])
        )
        masks.append(dense_mask(pse, scale))
    compressed = atten_mask is not None and sparse_mode >= 2
    if compressed:
        call.shape("atten_mask", (read.COMPRESSED, read.COMPRESSED))
    elif atten_mask is not None:
        leading = [()] if packed else [(), (1, 1), (count, 1), (count, heads)]
        call.shape("atten_mask", *((*axes, *square) for axes in leading))
        masks.append(dense_mask(atten_mask if atten_mask.ndim == 4 else atten_mask[None, None]))
    zero_blind_rows = inner_precise == 2 or compressed

    def statistic(values: Tensor) -> Tensor:
        values = values.expand(-1, -1, 8)
        if not packed:
            return values.unflatten(0, (count, -1)).transpose(1, 2)
        if softmax_layout:
            return values
        # Shaped (T, N, 8), but stored head by head within each sequence.
        parts = [part.transpose(0, 1).flatten() for part in values.split(list(query_spans[1]))]
        return torch.cat(parts).view(values.shape)

    def compute() -> tuple[Tensor, ...]:
        if compressed:
            read.check_compressed_values(call, "atten_mask", call.arguments["atten_mask"])
        rows = query.flatten(0, 1)
        out, peak, total = attend(
            call, rows, [key], value, None, batch, kv_heads, scale, masks, sink, zero_blind_rows
        )
        out = read.from_bsnd(out.to(query.dtype).unflatten(0, (count, -1)), input_layout)
        return out, statistic(peak), statistic(total)

    return compute
