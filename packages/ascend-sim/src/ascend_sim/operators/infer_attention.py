"""Fused inference attention, and the prompt and incremental operators that it combines."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_sim.operators import attention_arguments as read
from ascend_sim.operators import attention_limits as limits
from ascend_sim.operators.attend import UNLIMITED, Batch, Mask, attend, dense_mask
from ascend_sim.operators.attention_limits import LATENT_LAYOUTS, LAYOUTS, PLAIN
from ascend_sim.operators.contract import BF16, Call
from ascend_sim.operators.registry import A2_ONWARD, Compute, operator

_V1 = {
    "query_lengths": "actual_seq_lengths",
    "key_lengths": "actual_seq_lengths_kv",
    "heads": "num_heads",
    "kv_heads": "num_key_value_heads",
    "want_lse": "softmax_lse_flag",
}
_V2 = _V1 | {
    "query_lengths": "actual_seq_qlen",
    "key_lengths": "actual_seq_kvlen",
    "heads": "num_query_heads",
    "scale": "softmax_scale",
    "want_lse": "return_softmax_lse",
}
_PROMPT = _V1 | {"scale": "scale_value"}
_INCREMENTAL = _PROMPT | {"query_lengths": "", "key_lengths": "actual_seq_lengths"}
_ARGUMENTS = (
    "query key value query_rope key_rope pse_shift atten_mask query_lengths key_lengths "
    "block_table learnable_sink heads kv_heads scale pre_tokens next_tokens input_layout "
    "sparse_mode block_size inner_precise want_lse workspace"
)


def fused_infer_attention(call: Call) -> Callable[[], tuple[Tensor, Tensor | None]]:
    arguments = call.arguments
    table, mask = arguments.get("block_table"), arguments["atten_mask"]
    heads, mode = arguments["heads"], arguments.get("sparse_mode", 0)
    kv_heads = arguments["kv_heads"] or heads
    layout, _, out_layout = arguments["input_layout"].partition("_")
    packed, has_rope = "T" in layout, arguments.get("query_rope") is not None
    limits.check_tensors(call)
    read.check_heads(call, heads, kv_heads, 128 if has_rope else 64)
    call.among("input_layout", dict.fromkeys((*LAYOUTS, *LATENT_LAYOUTS, "BSH_BNSD", "BSND_BNSD")))

    query = read.to_bsnd(call, "query", layout, heads)
    count, longest, _, head_size = query.shape
    latent = has_rope and head_size == 512
    decode = longest == 1 and not packed and not has_rope
    key, value = (_pages(call, name, layout, kv_heads, latent) for name in ("key", "value"))
    key_size, value_size = (pages.shape[2:].numel() // kv_heads for pages in (key, value))
    call.require(key_size == head_size, "key", f"must have head size {head_size}", key_size)
    call.require(value.shape[:2] == key.shape[:2], "value", "must have as many tokens as `key`")
    call.size("query", "a head size", head_size, 1, 512, 1 if decode else 16)
    queries, keys = [query], [key]
    if has_rope:
        queries.append(read.to_bsnd(call, "query_rope", layout, heads))
        keys.append(_pages(call, "key_rope", layout, kv_heads, latent))
        limits.check_rope(call, queries, keys, value_size, kv_heads)
    else:
        call.absent("key_rope", "without `query_rope`")
        call.among("input_layout", LAYOUTS, "without `query_rope`")
        limits.check_head_sizes(call, head_size, value_size, packed, grouped=heads != kv_heads)
    if table is not None:
        limits.check_block_size(call, decode, flexible=packed or latent)
    if decode:
        call.require(not out_layout, "input_layout", "needs more than one query token")
        call.require(mode not in (2, 4), "sparse_mode", "has no effect on one query token", mode)
    if "inner_precise" in arguments:
        call.among("inner_precise", (0, 1) if decode else (0, 1, 2, 3))
    if (sink := arguments.get("learnable_sink")) is not None:
        call.dtype("learnable_sink", BF16)
        call.shape("learnable_sink", (heads,))
        call.require(packed and value_size <= 128, "learnable_sink", "needs TND and V size <= 128")
    if not query.numel():
        return lambda: (None, None)  # type: ignore[return-value]

    if packed:
        query_spans = read.packed_spans(
            call, "query_lengths", arguments["query_lengths"], longest, 4096
        )
    else:
        call.size("query", "a batch", count, 1, 65536)
        lengths = None if decode else arguments["query_lengths"]
        lengths = read.padded_lengths(call, "query_lengths", lengths, count, longest)
        query_spans = tuple(range(0, count * longest, longest)), lengths
    key_spans = _key_spans(call, key, len(query_spans[0]), packed)
    if decode:
        call.size("key_lengths", "a length", max(key_spans[1]), 0, 262144)
    elif table is not None and not (packed or has_rope or head_size in (64, 128)):
        # The page asks this of every paged call; only this kernel is seen to check it.
        blocks = sum(-(-length // key.shape[1]) for length in key_spans[1])
        call.size("key", "blocks (a shared one counts for each request)", len(key), blocks)
    before, after = (arguments.get(name, UNLIMITED) for name in ("pre_tokens", "next_tokens"))
    band = read.band_of(mode, mask is not None and not decode, before, after)
    batch = Batch(*query_spans, *key_spans, band)
    masks = _masks(call, batch, key, max(query_spans[1]) if packed else longest, mode)
    zero_blind_rows = arguments.get("inner_precise", 0) >= 2

    def compute() -> tuple[Tensor, Tensor | None]:
        if mode >= 2:
            read.check_compressed_values(call, "atten_mask", mask)
        rows = (torch.cat(queries, -1) if has_rope else query).flatten(0, 1)
        scale = arguments["scale"]
        out, peak, total = attend(
            call, rows, keys, value, table, batch, kv_heads, scale, masks, sink, zero_blind_rows
        )
        if not key.numel():
            out.zero_()
        out = read.from_bsnd(out.to(query.dtype).unflatten(0, (count, -1)), out_layout or layout)
        if not arguments.get("want_lse"):
            return out, None
        lse = (peak + total.log()).unflatten(0, (count, -1))
        return out, read.from_bsnd(lse, "TND" if packed else "BNSD")

    return compute


def _pages(call: Call, name: str, layout: str, kv_heads: int, latent: bool) -> Tensor:
    """View keys or values as (page, position, ...)."""
    cache, size = call.arguments[name], call.arguments.get("block_size")
    if call.arguments.get("block_table") is None:
        return read.to_bsnd(call, name, layout, kv_heads)
    shapes: list[tuple[int | None, ...]] = [(None, size, None)]
    if layout not in ("BSH", "BSND"):
        shapes.append((None, kv_heads, size, None))
    if latent:
        shapes.append((None, kv_heads, None, size, 16))
    call.shape(name, *shapes)
    if cache.ndim == 3:
        call.size(name, f"a hidden size (for {kv_heads} heads)", cache.shape[2], 1, 65535, kv_heads)
    return cache.movedim(-2, 1)


def _key_spans(call: Call, key: Tensor, count: int, packed: bool) -> read.Spans:
    table, lengths = call.arguments.get("block_table"), call.arguments["key_lengths"]
    longest = key.shape[1]
    if packed:
        limit = f"must have {count} entries, like the query lengths"
        call.require(len(lengths or ()) == count, "key_lengths", limit, lengths)
    if table is not None:
        call.require(lengths, "key_lengths", "is required with `block_table`")
        call.shape("block_table", (count, None))
        longest *= table.shape[1]
    elif packed:
        return read.packed_spans(call, "key_lengths", lengths, longest, 4096)
    else:
        call.require(len(key) == count, "key", f"must have a batch of {count}", len(key))
    return (0,) * count, read.padded_lengths(call, "key_lengths", lengths, count, longest)


def _masks(call: Call, batch: Batch, key: Tensor, queries: int, mode: int) -> list[Mask]:
    arguments, count = call.arguments, len(batch.key_lengths)
    mask, shift = arguments["atten_mask"], arguments["pse_shift"]
    keys, page = max(batch.key_lengths), key.shape[1]
    if (table := arguments.get("block_table")) is not None:
        keys = page * (table.shape[1] if queries == 1 else -(-keys // page))
    elif "T" not in arguments["input_layout"]:
        keys = page
    dense = []
    if shift is not None:
        call.shape("pse_shift", *((b, arguments["heads"], None, None) for b in (1, count)))
        dense.append(("pse_shift", shift, 1.0))
    if mode == 1:
        call.given("atten_mask", "with sparse_mode 1")
    if mode >= 2:
        read.check_compressed_shape(call, "atten_mask")
    elif mask is not None:
        call.rank("atten_mask", 2, 4)
        if mask.ndim == 2:
            mask = mask[:, None] if queries == 1 else mask[None]
        mask = mask[:, None] if mask.ndim == 3 else mask
        limit = f"must have a batch of 1 or {count}, and one mask for all heads"
        call.require(len(mask) in (1, count) and mask.shape[1] == 1, "atten_mask", limit)
        dense.append(("atten_mask", mask, None))  # type: ignore[arg-type]
    for name, tensor, _ in dense:
        covers = tensor.shape[2] >= queries and tensor.shape[3] >= keys
        limit = f"must cover {queries} queries and {keys} keys"
        call.require(covers, name, limit, tuple(arguments[name].shape))
    return [dense_mask(tensor, scale) for _, tensor, scale in dense]


def max_workspace(call: Call) -> Compute:
    fused_infer_attention(call)
    return lambda: None


for _name, _spelling in [
    ("npu_fused_infer_attention_score", _V1),
    ("npu_fused_infer_attention_score_v2", _V2),
]:
    for _overload, _define in [
        (_name, fused_infer_attention),
        (f"_{_name}_get_max_workspace", max_workspace),
    ]:
        _page = f"op-plugin torch_npu-{_name}.md"
        operator(_overload, A2_ONWARD, source=_page, also=_ARGUMENTS, spelling=_spelling)(_define)


@operator("npu_prompt_flash_attention", "duo a2 a3", also=_ARGUMENTS, spelling=_PROMPT)
def prompt_flash_attention(call: Call, query: Tensor, input_layout: str) -> Compute:
    call.among("input_layout", (*PLAIN, "BNSD_BSND"))
    if call.chip == "duo":
        call.absent("pse_shift query_lengths key_lengths", "on this chip")
        call.among("kv_heads", (0,))
        call.among("sparse_mode", (0,))
        call.among("pre_tokens", (UNLIMITED,))
        call.among("next_tokens", (0, UNLIMITED))
        call.size("query", "a batch", len(query), 1, 128)
        for name in ("query", "key"):
            call.size(
                name, "a length", call.arguments[name].shape[input_layout.index("S")], 1, 65535
            )
    if input_layout in ("BSH", "BSND"):
        call.size("query", "a hidden size", query.shape[2:].numel(), 1, 65534)
    return fused_infer_attention(call)


@operator("npu_incre_flash_attention", "duo a2 a3", also=_ARGUMENTS, spelling=_INCREMENTAL)
def incre_flash_attention(call: Call, query: Tensor, key: Tensor, input_layout: str) -> Compute:
    call.among("input_layout", PLAIN)
    call.rank("query", len(input_layout))
    axis = input_layout.index("S")
    call.size("query", "a length", query.shape[axis], 1, 1)
    if call.chip == "duo":
        call.absent("pse_shift", "on this chip")
        call.size("query", "a batch", len(query), 1, 256)
        call.size(
            "key", "a length", max(call.arguments["key_lengths"] or [key.shape[axis]]), 0, 65536
        )
    return fused_infer_attention(call)
