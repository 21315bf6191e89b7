"""What all layers' attention knows of one batch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class BatchMetadata:
    num_reqs: int
    num_actual_tokens: int  # without padding
    decode_token_per_req: int  # 1, plus the speculative tokens
    actual_seq_lengths_q: list[int]  # where each request's queries end, padding requests' too
    attn_mask: "Tensor | None" = None
    spec_attn_mask: "Tensor | None" = None
    graph_pad_size: int = -1  # tokens added to fill a graph; -1 outside graphs

    @classmethod
    def for_graph(cls, requests: int, width: int, size: int, mask: "Tensor | None" = None) -> Self:
        """`requests` of `width` tokens each, in a graph that was compiled for `size` requests."""
        if not 0 <= requests <= size:
            raise ValueError(f"A graph for {size} requests cannot hold {requests}.")
        ends = list(range(width, size * width + 1, width))
        plain, speculative = (mask, None) if width == 1 else (None, mask)
        padding = (size - requests) * width
        return cls(requests, requests * width, width, ends, plain, speculative, padding)

    @property
    def mask(self) -> "Tensor | None":
        return self.attn_mask if self.decode_token_per_req == 1 else self.spec_attn_mask
