"""What every layer's attention needs for one step, worked out once."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from ascend_attn_select.paged import DecodeShape, choose_decode
from ascend_platform.graphs import HostLengths

logger = init_logger(__name__)

_MASK_SIZE = 2048  # the operator tiles this causal mask over sequences of any length
_PACKED_HEAD_SIZE = 128  # the only size documented for the TND layout with grouped heads


@dataclass(frozen=True)
class Call:
    """One launch of the fused operator, for some neighbouring requests."""

    tokens: slice
    shape: tuple[int, ...]  # what the tokens' dimension is viewed as: (T,) or (B, S)
    arguments: dict[str, Any]


@dataclass(frozen=True)
class PagedMetadata:
    block_table: Tensor  # [requests, blocks]
    seq_lens: Tensor  # [requests], on the device
    lengths: HostLengths
    calls: list[Call]
    splits: int = 0  # above 0: use our kernel, which reads `seq_lens`, in place of the calls


@dataclass(frozen=True)
class Plan:
    """Our decode kernel is used for contexts up to `limit`, with the keys split `splits` ways."""

    limit: int = 0
    splits: int = 0


class PagedBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, config, device)
        layers = config.compilation_config.static_forward_context
        self.layer = layers[layer_names[0]].impl
        self.lengths = HostLengths()
        self.capture_context = config.model_config.max_model_len
        self.mask = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu_(1)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedMetadata:
        common = common_attn_metadata
        # After rejected drafts the host has only an upper bound, so it must ask the device.
        exact = self.vllm_config.speculative_config is None
        lengths = (common.seq_lens_cpu_upper_bound if exact else common.seq_lens).tolist()
        # A graph gives padding requests queries too, and they must have as many keys.
        self.lengths.values = [length or common.max_query_len for length in lengths]
        calls = self._calls(common.query_start_loc_cpu.tolist(), common.block_table_tensor)
        return PagedMetadata(common.block_table_tensor, common.seq_lens, self.lengths, calls)

    def build_for_cudagraph_capture(self, common: CommonAttentionMetadata) -> PagedMetadata:
        plan = self.plan(common.num_reqs, common.max_query_len)
        if plan.limit < self.capture_context:
            return self.build(0, common)
        self.lengths.values = common.seq_lens_cpu_upper_bound.tolist()
        table = common.block_table_tensor
        return PagedMetadata(table, common.seq_lens, self.lengths, [], plan.splits)

    def plan(self, requests: int, query_tokens: int) -> Plan:
        """Asks the selector for ever longer contexts, until the vendor's operator wins."""
        layer, spec, plan = self.layer, self.kv_cache_spec, Plan()
        group = get_tp_group()
        while plan.limit < self.vllm_config.model_config.max_model_len:
            context = max(1024, 4 * plan.limit)
            heads = layer.num_heads, layer.num_kv_heads, layer.head_size
            choice = choose_decode(
                DecodeShape(spec.dtype, *heads, spec.block_size, requests, query_tokens, context),
                self.device,
                group=group.cpu_group if group.world_size > 1 else None,
            )
            logger.debug("Decode attention, batch %d at %d: %s", requests, context, choice.reason)
            if choice.kernel != "triton":
                break
            # One graph serves all these contexts; 4k is the usual one.
            plan = Plan(context, choice.splits if context <= 4096 else plan.splits)
        return plan

    def _calls(self, starts: list[int], table: Tensor) -> list[Call]:
        counts = [end - start for start, end in itertools.pairwise(starts) if end > start]
        lengths = self.lengths.values
        causal = {"atten_mask": self.mask, "sparse_mode": 3}  # aligned at the last key

        def call(first: int, end: int, shape: tuple[int, ...], **arguments: Any) -> Call:
            arguments |= {"block_table": table[first:end], "actual_seq_kvlen": lengths[first:end]}
            return Call(slice(starts[first], starts[end]), shape, arguments)

        runs = [(count, len(list(same))) for count, same in itertools.groupby(counts)]
        if len(runs) > 1 and self.layer.head_size == _PACKED_HEAD_SIZE:
            ends = starts[1 : len(counts) + 1]
            packed = {"input_layout": "TND", "actual_seq_qlen": ends, **causal}
            return [call(0, len(counts), (ends[-1],), **packed)]
        # vLLM sorts a batch by query length, so all decodes make one run.
        calls, first = [], 0
        for count, requests in runs:
            mask = causal if count > 1 else {}
            calls.append(
                call(first, first + requests, (requests, count), input_layout="BSND", **mask)
            )
            first += requests
        return calls
