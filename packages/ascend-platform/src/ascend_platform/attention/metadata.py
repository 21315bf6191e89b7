"""What every layer's attention needs for one step, worked out once."""

from dataclasses import dataclass
from functools import cached_property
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
from ascend_platform.graphs import HostLengths, int_list

logger = init_logger(__name__)

_MASK_SIZE = 2048  # the operator tiles this causal mask over sequences of any length


@dataclass
class PagedMetadata:
    block_table: Tensor  # [requests, blocks]
    seq_lens: Tensor  # [requests], on the device
    lengths: HostLengths
    query_ends: list[int]  # cumulative
    mask: Tensor
    unused_lse: Tensor  # the operator's second output
    # Above 0: use our kernel, which reads `seq_lens`, in place of the vendor's operator.
    splits: int = 0
    query_counts: Any = None  # for the ATB library: int32 [requests], on the host

    def cover(self, tokens: int, block_size: int) -> None:
        """Makes the padding up to `tokens` a request of its own, whose keys are in block 0.

        That is one launch a step, where clearing the padding's output is one a layer.
        """
        padding = tokens - self.query_ends[-1]
        if padding <= self.block_table.shape[1] * block_size:
            self.block_table = torch.nn.functional.pad(self.block_table, (0, 0, 0, 1))
            self.query_ends = [*self.query_ends, tokens]
            self.lengths.values = [*self.lengths.values, padding]

    @cached_property
    def ends_argument(self) -> Any:
        """`query_ends`, converted once for all layers."""
        return int_list(self.query_ends)


@dataclass(frozen=True)
class Plan:
    """Our decode kernel is used for contexts up to `limit`, with the keys split `splits` ways."""

    limit: int = 0
    splits: int = 0


class PagedBuilder(AttentionMetadataBuilder):
    @classmethod
    def get_cudagraph_support(cls, config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        """The plain path's shapes follow the lengths, so it must stay outside graphs."""
        layers = config.compilation_config.static_forward_context.values()
        plain = any(getattr(getattr(layer, "impl", None), "plain", None) for layer in layers)
        return AttentionCGSupport.NEVER if plain else AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, config, device)
        layers = config.compilation_config.static_forward_context
        self.layer = layers[layer_names[0]].impl
        self.lengths = HostLengths()
        self.capture_context = config.model_config.max_model_len
        self.constants = self.make_constants(device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedMetadata:
        common = common_attn_metadata
        lengths = common.seq_lens_cpu_upper_bound.tolist()  # exact: see speculation/runner.py
        # A graph gives padding requests queries too, and they must have as many keys.
        self.lengths.values = [length or common.max_query_len for length in lengths]
        return self._metadata(common)

    def build_for_cudagraph_capture(self, common: CommonAttentionMetadata) -> PagedMetadata:
        self.lengths.values = common.seq_lens_cpu_upper_bound.tolist()
        plan = self.plan(common.num_reqs, common.max_query_len)
        return self._metadata(common, plan.splits if plan.limit >= self.capture_context else 0)

    def plan(self, requests: int, query_tokens: int) -> Plan:
        """Asks the selector for ever longer contexts, until the vendor's operator wins."""
        layer, spec, plan = self.layer, self.kv_cache_spec, Plan()
        group = get_tp_group()
        while plan.limit < self.vllm_config.model_config.max_model_len:
            context = max(1024, 4 * plan.limit)
            heads = layer.num_heads, layer.num_kv_heads, layer.head_size
            step = requests, query_tokens, context
            choice = choose_decode(
                DecodeShape(spec.dtype, *heads, spec.block_size, *step, layer.window),
                self.device,
                group=group.cpu_group if group.world_size > 1 else None,
            )
            logger.debug("Decode attention, batch %d at %d: %s", requests, context, choice.reason)
            if choice.kernel != "triton":
                break
            # One graph serves all these contexts; 4k is the usual one.
            plan = Plan(context, choice.splits if context <= 4096 else plan.splits)
        return plan

    @classmethod
    def make_constants(cls, device: torch.device) -> tuple[Tensor, Tensor]:
        """The `mask` and `unused_lse` of every step."""
        hidden = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu_(1)
        return cls._mask(hidden), torch.zeros(1, dtype=torch.float32, device=device)

    @staticmethod
    def _mask(hidden: Tensor) -> Tensor:
        return hidden

    def _metadata(self, common: CommonAttentionMetadata, splits: int = 0) -> PagedMetadata:
        ends = common.query_start_loc_cpu.tolist()[1:]
        table = common.block_table_tensor[: len(ends)]
        return PagedMetadata(table, common.seq_lens, self.lengths, ends, *self.constants, splits)
