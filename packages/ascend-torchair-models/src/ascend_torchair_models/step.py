"""A decode step's tensors, as the layers see them during a trace."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ascend_torchair_models.metadata import BatchMetadata
from ascend_torchair_models.vendor import torchair


@dataclass
class Step:
    batch: BatchMetadata
    tensors: dict[str, Tensor]  # the graph's inputs, by name
    written: dict[str, Tensor] = field(default_factory=dict)  # the new values of some of them
    _angles: dict[Any, Tensor] = field(default_factory=dict)

    def planes(self, layer_name: str) -> tuple[Tensor, Tensor]:
        """A layer's two caches, each [blocks, block size, KV heads, size]."""
        return self.tensors[f"{layer_name}:0"], self.tensors[f"{layer_name}:1"]

    def replace_planes(self, layer_name: str, first: Tensor, second: Tensor) -> None:
        """TorchAir writes in place only if nothing else reads the old planes, not even a view."""
        self.written |= {f"{layer_name}:0": first, f"{layer_name}:1": second}

    def store(self, layer_name: str, first: Tensor, second: Tensor) -> None:
        """Each is [tokens, KV heads, size]. Padding has slot -1, and is not written."""
        rows = first.contiguous(), second.contiguous()
        planes = torch.ops.npu.npu_scatter_pa_kv_cache_functional(
            *rows, *self.planes(layer_name), self.tensors["slots"], cache_mode="Norm"
        )
        self.replace_planes(layer_name, *planes)

    def stored(self, layer_name: str) -> list[Tensor]:
        """The planes with this step's tokens, each [blocks, block size, KV heads * size]."""
        return [self.written[f"{layer_name}:{plane}"].flatten(2) for plane in range(2)]

    def angles(self, rotary: Any, positions: Tensor) -> Tensor:
        """Cosines and sines as [2, tokens, size], looked up once for all layers."""
        if rotary not in self._angles:
            halves = rotary.cos_sin_cache.index_select(0, positions).chunk(2, 1)
            self._angles[rotary] = torch.stack([torch.cat((half, half), 1) for half in halves])
        return self._angles[rotary]

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
        """TorchAir's form of the fused operator, whose lengths stay on the device."""
        return torchair.ops.npu_fused_infer_attention_score_v2(
            query.contiguous(),
            keys,
            values,
            atten_mask=self.batch.mask,
            sparse_mode=3,  # causal, aligned at the last key
            actual_seq_qlen=self.tensors["query_ends"],
            actual_seq_kvlen=self.key_counts,
            block_table=self.tensors["block_table"],
            block_size=keys.shape[1],
            **options,
        )[0]

    @cached_property
    def key_counts(self) -> Tensor:
        """Padding requests have length 0, and need as many keys as they have queries."""
        return self.tensors["seq_lens"].clamp(min=self.batch.decode_token_per_req).long()
