"""Paged attention as the platform's layers call it, and the selector's vendor kernels."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

from ascend_attn_select.conformance import check_kernel
from ascend_attn_select.kernels import ascend
from ascend_platform.attention import uses_atb
from ascend_platform.attention.atb import AtbBackend
from ascend_platform.attention.backend import PagedBackend
from ascend_platform.attention.metadata import PagedMetadata
from ascend_platform.graphs import HostLengths
from ascend_platform.selftest.checks import CHAINED, NPU, Check, Checks, holds, random, same

CHECKS = Checks()
BLOCK = 128
TABLE = torch.tensor([[3, 1, 7], [5, 8, 2], [4, 9, 6]], dtype=torch.int32)
# The slot of each token of each request. Block 0 is no request's.
SLOTS = (TABLE[..., None] * BLOCK + torch.arange(BLOCK)).flatten(1)
_HEADS, _KV_HEADS = 8, 2


def expected_attention(
    query: Tensor,  # [tokens, heads, size]
    keys: Tensor,  # [requests, length, KV heads, size], like `values`
    values: Tensor,
    counts: list[int],
    lengths: list[int],
    window: int | None = None,
) -> Tensor:
    """Each request has `count` queries, which are its last tokens."""
    results = []
    for rows, key, value, length in zip(query.split(counts), keys, values, lengths, strict=True):
        ago = torch.arange(length - len(rows), length)[:, None] - torch.arange(length)
        seen = (ago >= 0) & (ago < (window or length))
        q, k, v = (x.transpose(0, 1) for x in (rows, key[:length], value[:length]))
        results.append(scaled_dot_product_attention(q, k, v, seen, enable_gqa=True))
    return torch.cat(results, 1).transpose(0, 1)


def metadata(counts: list[int], lengths: list[int]) -> PagedMetadata:
    host, backend = HostLengths(), AtbBackend if uses_atb() else PagedBackend
    host.values = lengths
    on_device = TABLE.to(NPU), torch.tensor(lengths, dtype=torch.int32, device=NPU)
    constants = backend.get_builder_cls().make_constants(NPU)
    ends, queries = list(accumulate(counts)), torch.tensor(counts, dtype=torch.int32)
    return PagedMetadata(*on_device, host, ends, *constants, query_counts=queries)


class Paged:
    """One layer, with three requests' keys and values in its cache, and queries for them."""

    def __init__(
        self, dtype: torch.dtype, counts: list[int], size: int = 128, window: int | None = None
    ) -> None:
        self.counts, self.window = counts, window
        backend = AtbBackend if uses_atb() else PagedBackend
        with set_current_vllm_config(VllmConfig()), set_default_torch_dtype(dtype):
            self.layer = backend.get_impl_cls()(_HEADS, size, size**-0.5, _KV_HEADS, None, window)
        self.cache = self.layer.new_cache(10, BLOCK, dtype, NPU)
        stored = (*SLOTS.shape, _KV_HEADS, size)
        (self.query, *rows), self.plain = random(dtype, (sum(counts), _HEADS, size), stored, stored)
        keys, values = (each.flatten(0, 1) for each in rows)
        self.layer.do_kv_cache_update(None, keys, values, self.cache, SLOTS.flatten().to(NPU))

    def attend(self, step: PagedMetadata) -> Tensor:
        return self.layer.fused(self.query, self.cache, step, torch.empty_like(self.query))

    def judge(self, output: Tensor, lengths: list[int]) -> None:
        query, keys, values = self.plain
        expected = expected_attention(query, keys, values, self.counts, lengths, self.window)
        same(output, expected, CHAINED)


def _paged(dtype: torch.dtype, counts: list[int], **options: Any) -> None:
    paged, lengths = Paged(dtype, counts, **options), [300, 128, 70]
    paged.judge(paged.attend(metadata(counts, lengths)), lengths)


def _add(name: str, counts: list[int], **options: Any) -> None:
    CHECKS.add(name, name.split()[0].removesuffix("_splitfuse_v2"))(
        partial(_paged, counts=counts, **options)
    )


_FUSED = "npu_fused_infer_attention_score_v2"
_add(f"{_FUSED} for decode", [1, 1, 1])
_add(f"{_FUSED} for chunks of prompts", [150, 1, 70])
_add(f"{_FUSED} in a window", [150, 1, 3], window=40)
for _size in (32, 64, 80, 96, 256):  # Its page lists fewer.
    _add(f"{_FUSED} with head size {_size}", [5, 1, 70], size=_size)
_add("_npu_paged_attention after _npu_reshape_and_cache", [1, 1, 1])
_add("_npu_paged_attention_splitfuse_v2 after _npu_reshape_and_cache", [150, 1, 70])


@CHECKS.operator("npu_scatter_pa_kv_cache")
def _store(dtype: torch.dtype) -> None:
    paged = Paged(dtype, [1])
    for plane, rows in zip(paged.layer.kv_planes(paged.cache), paged.plain[1:], strict=True):
        same(plane.cpu().flatten(0, 1)[SLOTS], rows.flatten(2))


def _conforms(kernel: Any) -> Callable[[], None]:
    def run() -> None:
        for candidate, problem, fault in check_kernel(kernel, NPU):
            holds(not fault, f"{candidate} for {problem}: {fault}")

    return run


_OPERATORS = {
    "fused_attn_score": "npu_fusion_attention",
    "fused_infer_attn": _FUSED,
    "prompt_flash_attn": "npu_prompt_flash_attention",
}
CHECKS += [
    Check(f"{_OPERATORS[kernel.name]} in the selector", _conforms(kernel))
    for kernel in ascend.KERNELS
    if kernel.available(NPU)
]
