"""The documented limits of fused inference attention, which differ from form to form."""

import torch
from torch import Tensor

from ascend_sim.operators.contract import BF16, HALF, I8, I32, Call

PLAIN = ("BSH", "BSND", "BNSD")
LAYOUTS = (*PLAIN, "BNSD_BSND", "TND", "NTD", "NTD_TND")
LATENT_LAYOUTS = (*PLAIN, "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND", "TND_NTD")
_PACKED_HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (192, 192))  # (query and key, value)


def check_tensors(call: Call) -> None:
    dtype = call.arguments["query"].dtype
    call.models(dtype != I8, "query", "int8 attention")
    call.models(call.arguments["key"].dtype not in (I8, I32), "key", "a quantised KV cache")
    call.dtype("query", *HALF)
    call.dtype("key value query_rope key_rope pse_shift", dtype)
    call.dtype("atten_mask", torch.bool, I8, torch.uint8)
    call.dtype("block_table", I32)
    call.contiguous("query key value query_rope key_rope pse_shift atten_mask")
    if "sparse_mode" in call.arguments:
        call.models(call.arguments["sparse_mode"] != 9, "sparse_mode", "tree masks")
        call.among("sparse_mode", range(5))


def check_block_size(call: Call, decode: bool, flexible: bool) -> None:
    size = call.arguments["block_size"]
    if decode:
        call.size("block_size", "a value", size, 16, 512, 16)
        call.size("key", "an element count", call.arguments["key"].numel(), 1, 2**31 - 1)
    elif flexible:
        call.size("block_size", "a value", size, 16, 1024, 16)
    else:
        call.size("block_size", "a value (with several query tokens)", size, 128, 512, 128)


def check_head_sizes(call: Call, size: int, value_size: int, packed: bool, grouped: bool) -> None:
    if not packed:
        call.require(value_size == size, "value", f"must have head size {size}", value_size)
        return
    arguments, sizes = call.arguments, (size, value_size)
    paged = arguments["block_table"] is not None
    wide_value = not (paged or grouped) and arguments["input_layout"] == "TND"
    allowed = [pair for pair in _PACKED_HEAD_SIZES if wide_value or pair != (192, 192)]
    # CANN has a kernel that the page leaves out: see the assumption on TND head sizes.
    any_size = (
        size == value_size <= 256
        and (arguments["input_layout"], arguments["key"].ndim) == ("TND", 3)
        and arguments["sparse_mode"] in (0, 3, 4)
        and arguments["inner_precise"] == 0
        and arguments["block_size"] <= 512
        and arguments.get("learnable_sink") is None
    )
    limit = f"needs (key, value) head sizes among {allowed}, or in plain TND equal ones up to 256"
    call.require(any_size or sizes in allowed, "query", limit, sizes)
    call.absent("pse_shift", "in a packed layout")
    if not grouped:
        when = "in a packed layout with as many KV heads as query heads"
        call.among("sparse_mode", (0, 3, 4), when)
        call.among("inner_precise", (0,) if arguments["query"].dtype == BF16 else (0, 1), when)
        call.require(arguments["key"].ndim == 3, "key", f"must be (blocks, size, hidden) {when}")
        if arguments["sparse_mode"] == 0:
            call.absent("atten_mask", f"with sparse_mode 0 {when}")


def check_rope(
    call: Call, queries: list[Tensor], keys: list[Tensor], value_size: int, kv_heads: int
) -> None:
    *leading, heads, size = queries[0].shape
    call.require(size in (128, 512), "query", "needs head size 128 or 512 with `query_rope`", size)
    call.require(value_size == size, "value", f"must have head size {size}", value_size)
    limit = "must have head size 64 and otherwise the shape of"
    call.require(queries[1].shape == (*leading, heads, 64), "query_rope", f"{limit} `query`")
    rope_shape = (*keys[1].shape[:2], keys[1].shape[2:].numel())
    call.require(rope_shape == (*keys[0].shape[:2], kv_heads * 64), "key_rope", f"{limit} `key`")
    call.absent("pse_shift", "with `query_rope`")
    call.not_empty("query key")
    if size == 128:
        call.among("input_layout", (*LAYOUTS, "BSH_BNSD", "BSND_BNSD"), "at head size 128")
        return
    call.among("input_layout", LATENT_LAYOUTS, "at head size 512")
    call.among("sparse_mode", (0, 3, 4), "at head size 512")
    call.among("heads", [2**n for n in range(8)], "at head size 512")
    call.require(kv_heads == 1, "kv_heads", "must be 1 at head size 512", kv_heads)
    if call.arguments["input_layout"].endswith("NBSD"):
        call.size("query", "a length (for NBSD output)", leading[1], 1, 16)
    if "_v2" not in call.operator:
        call.among("want_lse", (False,), "at head size 512; use the _v2 operator")
