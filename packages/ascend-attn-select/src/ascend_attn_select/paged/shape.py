"""The size of a decode step, and the bucket that it falls in."""

from dataclasses import dataclass, replace

import torch

from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.problem import dtype_name

_TIMED_BYTES = 512 << 20  # past this, both are bound by memory, so the winner stays the same


@dataclass(frozen=True)
class DecodeShape:
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    block_size: int
    batch: int
    query_tokens: int = 1
    context: int = 1024  # the typical length; either kernel is right at any
    window: int | None = None

    def __post_init__(self) -> None:
        sizes = [each for each in vars(self).values() if isinstance(each, int)]
        if min(sizes) < 1 or self.heads % self.kv_heads:
            raise ParametersInvalid(f"Sizes must be positive and kv_heads divide heads: {self}")

    def bucketed(self) -> "DecodeShape":
        """Coarse, because each bucket costs a timing at start-up."""
        batch = _power_of_four(self.batch)
        context = max(1024, _power_of_four(min(self.context, self.window or self.context)))
        token_bytes = 2 * self.kv_heads * self.head_size * self.dtype.itemsize
        while batch * context * token_bytes > _TIMED_BYTES and (context > 1024 or batch > 1):
            batch, context = (batch, context // 4) if context > 1024 else (batch // 4, context)
        return replace(self, batch=batch, context=context)

    @property
    def key(self) -> str:
        return (
            f"paged {dtype_name(self.dtype)} batch={self.batch} heads={self.heads}/{self.kv_heads} "
            f"size={self.head_size} block={self.block_size} q={self.query_tokens} "
            f"kv={self.context} window={self.window}"
        )


def _power_of_four(size: int) -> int:
    return 4 ** (((size - 1).bit_length() + 1) // 2)
