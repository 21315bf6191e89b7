"""Divides a step's requests between MLA's two ways of attending."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from ascend_platform.attention.backend import PagedBackend
from ascend_platform.attention.metadata import PagedBuilder, PagedMetadata, Plan
from ascend_platform.graphs import HostLengths, int_list

# Expanding a key costs as much arithmetic as attending to its latent with this many queries.
_LONG_QUERY = 170
KEYS_AT_ONCE = 1 << 16  # Requests are expanded together up to this many tokens.


@dataclass(frozen=True)
class Absorbed:
    """Requests whose queries are projected into the latent space, and read the cache as it is."""

    tokens: slice
    query_ends: list[int]  # cumulative, from the first of `tokens`
    lengths: HostLengths
    block_table: Tensor


@dataclass(frozen=True)
class Expanded:
    """Requests whose latents, old and new, are gathered and made into keys and values."""

    tokens: slice
    query_ends: list[int]
    key_ends: list[int]
    slots: Tensor  # in the cache, of every key


@dataclass
class LatentMetadata(PagedMetadata):
    runs: list[Absorbed | Expanded] = field(default_factory=list)


class LatentBuilder(PagedBuilder):
    def plan(self, requests: int, query_tokens: int) -> Plan:
        return Plan()  # Our decode kernel does not read latents.

    def _metadata(self, common: CommonAttentionMetadata, splits: int = 0) -> LatentMetadata:
        step = LatentMetadata(**vars(super()._metadata(common)))
        ends = step.query_ends
        if common.max_query_len < _LONG_QUERY or not self.layer.can_expand:
            everything = slice(0, ends[-1]), int_list(ends), step.lengths, step.block_table
            step.runs.append(Absorbed(*everything))
            return step
        long = [end - start >= _LONG_QUERY for start, end in pairwise([0, *ends])]
        first = keys = 0
        for request, length in enumerate(step.lengths.values):
            full = long[request] and keys + length > KEYS_AT_ONCE
            if request > first and (full or long[request] != long[first]):
                step.runs += self._run(step, first, request, long[first])
                first, keys = request, 0
            keys += length
        step.runs += self._run(step, first, len(ends), long[first])
        return step

    def _run(
        self, step: PagedMetadata, first: int, last: int, long: bool
    ) -> list[Absorbed | Expanded]:
        start = step.query_ends[first - 1] if first else 0
        tokens = slice(start, step.query_ends[last - 1])
        if tokens.start == tokens.stop:  # padding requests
            return []
        ends = [end - start for end in step.query_ends[first:last]]
        lengths, table = step.lengths.values[first:last], step.block_table[first:last]
        if not long:
            own = HostLengths()
            own.values = lengths
            return [Absorbed(tokens, int_list(ends), own, table)]
        size = self.kv_cache_spec.block_size
        offsets = torch.arange(size, dtype=table.dtype, device=table.device)
        slots = offsets.add(table[:, : -(-max(lengths) // size), None], alpha=size).flatten(1)
        live = torch.cat([row[:length] for row, length in zip(slots, lengths, strict=True)])
        return [Expanded(tokens, ends, list(accumulate(lengths)), live)]


class LatentBackend(PagedBackend):
    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False  # A block's latents and rotary keys are not where vLLM thinks.

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return spec
