"""Paged attention in plain torch, for layers that no fused operator can compute."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ascend_platform.attention.metadata import PagedMetadata

_TILE = 1 << 25  # elements of the keys, or of the scores, that are held at once


@dataclass(frozen=True)
class PlainAttention:
    scale: float
    window: int | None
    soft_cap: float | None
    alibi_slopes: list[float] | None
    sinks: Tensor | None  # [heads]

    @cached_property
    def _slopes(self) -> Tensor:
        # Not made with the model, whose other tensors than weights a deep sleep would lose.
        return torch.tensor(self.alibi_slopes, dtype=torch.float32, device="npu")

    def run(
        self, query: Tensor, keys: Tensor, values: Tensor, step: PagedMetadata, output: Tensor
    ) -> Tensor:
        """Neighbouring requests with equally many queries, such as decodes, go in one batch."""
        starts = [0, *step.query_ends]
        batch = max(1, _TILE // (max(step.lengths.values) * keys.shape[2]))
        for count, run in itertools.groupby(
            range(len(step.query_ends)), key=lambda request: starts[request + 1] - starts[request]
        ):
            requests = list(run) if count else []
            for first in requests[::batch]:
                rows = slice(first, min(first + batch, requests[-1] + 1))
                tokens = slice(starts[rows.start], starts[rows.stop])
                queries, out = (x[tokens].unflatten(0, (-1, count)) for x in (query, output))
                self._attend(queries, keys, values, step, rows, out)
        output[starts[-1] :].zero_()
        return output

    def _attend(
        self,
        query: Tensor,  # [requests, queries, heads, size], like `output`
        keys: Tensor,
        values: Tensor,
        step: PagedMetadata,
        rows: slice,
        output: Tensor,
    ) -> None:
        requests, count, heads, size = query.shape
        lengths, block = step.lengths.values[rows], keys.shape[1]
        first = max(0, min(lengths) - count + 1 - (self.window or max(lengths))) // block
        end = -(-max(lengths) // block)
        table = step.block_table[rows, first:end].flatten()
        key_at = torch.arange(first * block, end * block, device=query.device)
        ends = step.seq_lens[rows, None]
        query_at = ends - count + torch.arange(count, device=query.device)

        def gathered(cache: Tensor) -> Tensor:  # [requests, KV heads, keys, size]
            pages = cache.index_select(0, table).view(requests, len(key_at), -1, size)
            # Cells past the end hold another request's values, which may not be finite.
            pages = pages.masked_fill((key_at >= ends)[..., None, None], 0)
            return pages.transpose(1, 2).float().contiguous()

        key, value = gathered(keys), gathered(values)
        tile = max(1, _TILE // (requests * heads * len(key_at)))
        for start in range(0, count, tile):
            part = slice(start, start + tile)
            grouped = query[:, part].transpose(1, 2).float().reshape(*key.shape[:2], -1, size)
            scores = (grouped @ key.mT).view(requests, heads, -1, len(key_at))
            weights = self._weights(scores * self.scale, query_at[:, None, part, None] - key_at)
            mixed = weights.reshape(*key.shape[:2], -1, len(key_at)) @ value
            output[:, part] = mixed.view(requests, heads, -1, size).transpose(1, 2)

    def _weights(self, scores: Tensor, distance: Tensor) -> Tensor:
        """Both are [requests, heads or 1, queries, keys]; a key is `distance` before its query."""
        if self.soft_cap:
            scores = (scores / self.soft_cap).tanh() * self.soft_cap
        if self.alibi_slopes is not None:
            scores = scores - self._slopes[:, None, None] * distance
        hidden = distance < 0
        if self.window is not None:
            hidden |= distance >= self.window
        scores = scores.masked_fill(hidden, -math.inf)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
