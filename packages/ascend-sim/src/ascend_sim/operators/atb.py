"""Paged attention from the ATB library, which is all that the 310P has.

ATB's operators have no pages of their own: these contracts follow their wrappers in op-plugin
and the calls that Huawei's vLLM plugin makes on the chip.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_sim.operators import attention_arguments as read
from ascend_sim.operators.attend import CAUSAL, Band, Batch, Mask, attend
from ascend_sim.operators.contract import HALF, I32, Call
from ascend_sim.operators.kv_cache import cache_writer
from ascend_sim.operators.registry import Compute, Definition, operator

_SOURCE = "op-plugin op_plugin/ops/atb and vllm-ascend _310p/attention"
_CHIPS = "duo a2 a3"
_CACHES = "key_cache value_cache"
_SPELLING = {"heads": "num_heads", "kv_heads": "num_kv_heads"}
_COMMON = "query heads kv_heads scale_value out"
_PAGED = f"{_COMMON} {_CACHES} block_table context_lens workspace"


@operator(
    "atb::_npu_reshape_and_cache",
    _CHIPS,
    source=_SOURCE,
    also=f"key value {_CACHES} slot_mapping",
    nz=_CACHES,
    writes=_CACHES,
    spelling={"slot_mapping": "slot_indices"},
)
def reshape_and_cache(call: Call) -> Compute:
    call.dtype("slot_mapping", I32)
    if call.chip == "duo":
        call.nz(_CACHES)
    return cache_writer(call, fractal=call.is_nz("key_cache"))


def _check_query(call: Call, others: str) -> Tensor:
    query, heads = call.arguments["query"], call.arguments["heads"]
    call.dtype("query", *HALF)
    call.dtype(f"{others} mask out", query.dtype)
    call.dtype("block_table context_lens seq_len", I32)
    call.rank("context_lens seq_len", 1)
    read.check_heads(call, heads, call.arguments["kv_heads"], heads)
    call.shape("query", (None, heads, None))
    call.size("query", "a head size", query.shape[2], 16, 256 if call.chip == "duo" else 576, 16)
    call.shape("out", query.shape)
    call.contiguous("out")
    return query


def _query_lengths(call: Call) -> list[int]:
    call.require("seq_len" in call.on_host, "seq_len", "must be a CPU tensor")
    lengths, tokens = call.arguments["seq_len"].tolist(), len(call.arguments["query"])
    limit = f"must hold positive lengths that add up to the {tokens} tokens given"
    call.require(min(lengths) > 0 and sum(lengths) == tokens, "seq_len", limit, lengths)
    return lengths


def _untiled_mask(call: Call) -> Tensor:
    """(1, keys / 16, queries, 16) -> (queries, keys / 16, 16)."""
    call.nz("mask")
    call.shape("mask", (1, None, None, 16))
    mask = call.arguments["mask"]
    call.size("mask", "a query axis", mask.shape[2], 16, step=16)
    return mask[0].transpose(0, 1)


def _tiled_lookup(mask: Tensor, first_rows: Tensor) -> Mask:
    def look_up(request: Tensor, query_at: Tensor, key_at: Tensor) -> Tensor:
        return mask[first_rows[request] + query_at, key_at // 16, key_at % 16, None]

    return look_up


def _attend_into_out(
    call: Call, key: Tensor, value: Tensor, batch: Batch, masks: list[Mask]
) -> None:
    given = call.arguments
    table, kv_heads, scale = given.get("block_table"), given["kv_heads"], given["scale_value"]
    given["out"].copy_(
        attend(call, given["query"], [key], value, table, batch, kv_heads, scale, masks).out
    )


def _paged(
    call: Call, lengths: list[int], band: Band, masks: list[Mask], longest: int = 2**31
) -> Compute:
    given = call.arguments
    query, kv_heads = given["query"], given["kv_heads"]
    key, value, table = given["key_cache"], given["value_cache"], given["block_table"]
    call.contiguous(_CACHES)
    duo, size = call.chip == "duo", query.shape[2]
    where = "an NPU" if duo else "a CPU"
    call.require(("context_lens" in call.on_host) != duo, "context_lens", f"must be {where} tensor")
    if duo:
        call.nz(_CACHES)
        call.shape("key_cache", (None, kv_heads * size // 16, None, 16))
    else:
        call.shape("key_cache", (None, None, kv_heads, size))
    call.shape("value_cache", key.shape)
    if duo:
        key, value = key.transpose(1, 2), value.transpose(1, 2)
    most = min(128, 16384 // size) if duo else 128
    call.size("key_cache", "a block size", key.shape[1], 16, most, 16)
    call.shape("context_lens", (len(lengths),))
    call.shape("block_table", (len(lengths), None))

    def compute() -> None:
        contexts = given["context_lens"]
        call.indices("context_lens", contexts, 0, min(table.shape[1] * key.shape[1], longest) + 1)
        starts = (0,) * len(lengths)
        batch = Batch(*read.running_spans(lengths), starts, tuple(contexts.tolist()), band)
        _attend_into_out(call, key, value, batch, masks)

    return compute


def _register(
    name: str, chips: str, also: str, nz: str, host: str
) -> Callable[[Definition], Definition]:
    return operator(
        f"atb::{name}",
        chips,
        source=_SOURCE,
        also=also,
        nz=nz,
        host=host,
        writes="out",
        spelling=_SPELLING,
    )


@_register("_npu_paged_attention", _CHIPS, _PAGED, _CACHES, "context_lens")
def paged_attention(call: Call) -> Compute:
    return _paged(call, [1] * len(_check_query(call, _CACHES)), Band(), [])


@_register(
    "_npu_paged_attention_splitfuse", "duo", _PAGED + " mask seq_len", _CACHES + " mask", "seq_len"
)
def splitfuse(call: Call) -> Compute:
    tokens = len(_check_query(call, _CACHES))
    lengths, mask = _query_lengths(call), _untiled_mask(call)
    call.size("mask", "a row for each token:", len(mask), tokens, tokens + 15)
    lookup = _tiled_lookup(mask, torch.tensor(read.running_spans(lengths)[0]))
    return _paged(call, lengths, Band(), [lookup], longest=mask.shape[1] * 16)


@_register("_npu_paged_attention_splitfuse_v2", "duo", _PAGED + " seq_len", _CACHES, "seq_len")
def splitfuse_compressed(call: Call, mask: Tensor) -> Compute:
    _check_query(call, _CACHES)
    call.shape("mask", (read.COMPRESSED, read.COMPRESSED))
    paged = _paged(call, _query_lengths(call), CAUSAL, [])

    def compute() -> None:
        _check_additive_causal(call, mask)
        paged()

    return compute


def _check_additive_causal(call: Call, mask: Tensor) -> None:
    read.check_compressed_values(call, "mask", mask)
    limit = "must hold -10000 or less above the diagonal: it is added to the scores"
    call.require(mask.take(torch.tensor(1)) <= -10000, "mask", limit)


@_register("_npu_flash_attention", "duo", _COMMON + " mask seq_len", "mask", "seq_len")
@_register("_npu_flash_attention_v3", "duo", _COMMON + " mask seq_len", "mask", "seq_len")
def flash_attention(call: Call, key: Tensor, value: Tensor) -> Compute:
    tokens, _, size = _check_query(call, "key value").shape
    call.shape("key value", (tokens, call.arguments["kv_heads"], size))
    lengths, mask = _query_lengths(call), _untiled_mask(call)
    spans, compressed = read.running_spans(lengths), call.operator.endswith("v3")
    if compressed:
        call.shape("mask", (1, read.COMPRESSED // 16, read.COMPRESSED, 16))
    else:
        call.size("mask", "each side", min(len(mask), mask.shape[1] * 16), max(lengths))
    masks = [] if compressed else [_tiled_lookup(mask, torch.zeros(len(lengths), dtype=I32))]
    batch = Batch(*spans, *spans, CAUSAL if compressed else Band())

    def compute() -> None:
        if compressed:
            _check_additive_causal(call, mask)
        _attend_into_out(call, key[None], value[None], batch, masks)

    return compute
