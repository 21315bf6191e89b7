"""LoRA as plain matmuls, whose shapes do not depend on which adapters a batch uses.

All slots are multiplied at once, as one adapter of rank slots x rank, and between the two matmuls
each token's values for the other slots are zeroed. A graph thus serves any mix of adapters.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.logger import init_logger
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.layers.classifier import BaseClassificationHeadWithLoRA
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.utils import get_packed_modules_mapping
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.worker.gpu.lora_utils import get_num_active_loras_for_dispatch

logger = init_logger(__name__)


def _shrink(x: Tensor, a: Tensor, foreign: Tensor) -> Tensor:
    """[rows, slices, slots, rank] from `a` of [slices, slots, rank, inputs]."""
    low = (x.to(a.dtype) @ a.flatten(0, 2).T).unflatten(1, a.shape[:3])
    return low.masked_fill_(foreign[: len(x)], 0)  # Not a product: another slot may overflow.


def _expand(y: Tensor, low: Tensor, b: Tensor) -> None:
    """`b` is [slices * slots * rank, outputs]."""
    if y.dtype == b.dtype and y.is_contiguous():
        y.addmm_(low.flatten(1), b)
    else:
        y.add_(low.flatten(1) @ b)


def _add_lora(y: Tensor, x: Tensor, a: Tensor, b: Tensor, foreign: Tensor, used: Tensor) -> None:
    """Opaque to the compiler, so that steps and graphs with no adapter launch nothing."""
    if used:
        _expand(y, _shrink(x, a, foreign), b)


direct_register_custom_op("ascend_add_lora", _add_lora, mutates_args=["y"])


def _matrix(b_stacked: Tensor) -> Tensor:
    """[slots * rank, outputs] from vLLM's [slots, 1, outputs, rank]. `prepare` makes it a view."""
    return b_stacked.mT.flatten(0, 2)


class Punica(PunicaWrapperBase):
    """vLLM folds each adapter's scale into its weights, and passes 1 for it here."""

    def __init__(self, max_tokens: int, max_batches: int, device: Any, **kwargs: Any) -> None:
        super().__init__(max_tokens, max_batches, device)
        self._embeddings_indices.zero_()  # A padded batch reads more of it than was written.
        self._slots = torch.arange(kwargs["lora_config"].max_loras, device=device)[:, None]
        # [rows, 1, slots, 1]: true where the row does not use the slot.
        self.by_token = torch.ones(
            max_tokens, 1, *self._slots.shape, dtype=torch.bool, device=device
        )
        self.by_sample = self.by_token.clone()
        self.used = torch.zeros((), dtype=torch.bool, device="cpu")

    def update_metadata(
        self, mapping: Any, lora_index_to_id: list[int | None], max_loras: int, *unused: Any
    ) -> None:
        self._update_base_metadata(mapping, lora_index_to_id, max_loras)
        self.used.fill_(any(mapping.index_mapping))
        for foreign, slots in (
            (self.by_token, self.token_lora_indices),
            (self.by_sample, self.sampler_indices),
        ):
            torch.ne(slots.view(-1, 1, 1, 1), self._slots, out=foreign[: len(slots)])

    def add_shrink(self, y: Tensor, x: Tensor, a_stacked: Sequence[Tensor], scale: float) -> None:
        for target, a in zip(y, a_stacked, strict=True):
            target.copy_(_shrink(x, a.transpose(0, 1), self.by_token).sum((1, 2)))

    def add_expand(
        self,
        y: Tensor,
        x: Tensor,
        b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        **unused: Any,
    ) -> None:
        for low, b, size in zip(x, b_stacked, output_slices, strict=True):
            spread = torch.where(self.by_token[: len(low)], 0, low.to(b.dtype)[:, None, None])
            _expand(y[:, offset_start : offset_start + size], spread, _matrix(b))
            offset_start += size

    def add_lora_embedding(self, y: Tensor, x: Tensor, b_stacked: Tensor, **unused: Any) -> None:
        self.add_expand(y, x[None], [b_stacked], [y.shape[1]])

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        a_stacked: Sequence[Tensor],
        b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
    ) -> None:
        for part, a, b in zip(y.split(list(output_slices), 1), a_stacked, b_stacked, strict=True):
            _expand(part, _shrink(x, a.transpose(0, 1), self.by_token), _matrix(b))

    def add_lora_logits(
        self, y: Tensor, x: Tensor, a_stacked: Tensor, b_stacked: Tensor, scale: float
    ) -> None:
        low = _shrink(x, a_stacked.transpose(0, 1), self.by_sample)
        _expand(y[:, : b_stacked.shape[2]], low, _matrix(b_stacked))

    def apply_lora_full_linear(
        self, y: Tensor, x: Tensor, weights: Tensor, biases: Tensor, enabled: Tensor
    ) -> None:
        own = _shrink(x, weights.transpose(0, 1), self.by_sample).sum((1, 2))
        y.copy_(self._select_full_linear_output(y, own, biases, enabled))


class _Joined:
    """One linear layer's view of `Punica`: its slices, such as Q, K and V, share three launches."""

    def __init__(self, layer: Any) -> None:
        self.foreign, self.used = layer.punica_wrapper.by_token, layer.punica_wrapper.used
        slots, _, rank, inputs = (like := layer.lora_a_stacked[0]).shape
        self.a = like.new_zeros(layer.n_slices, slots, rank, inputs)
        # Block-diagonal: a slice's rows are zero outside its own outputs.
        b = like.new_zeros(layer.n_slices, slots, 1, rank, sum(layer.output_slices))
        self.b = b.flatten(0, 3)
        # vLLM goes on loading adapters through these.
        layer.lora_a_stacked = self.a.unsqueeze(2).unbind()
        columns = b.split(list(layer.output_slices), -1)
        layer.lora_b_stacked = tuple(part[index].mT for index, part in enumerate(columns))

    def add_lora_linear(self, y: Tensor, x: Tensor, *unused: Any) -> None:
        torch.ops.vllm.ascend_add_lora(y, x, self.a, self.b, self.foreign, self.used)


def name_fused_projections(model: Any) -> None:
    """vLLM adapts a QKV layer only if it knows its parts, and one stored fused has none listed."""
    parts = get_packed_modules_mapping(model)
    for path, layer in model.named_modules():
        if isinstance(layer, QKVParallelLinear):
            name = path.rpartition(".")[2]
            parts.setdefault(name, [name])
    model.packed_modules_mapping = parts


def prepare(model: Any) -> None:
    """Lays out the model's adapter slots for our matmuls. Call while they are still empty."""
    for layer in model.modules():
        if not hasattr(layer, "lora_b_stacked"):
            continue
        layer.set_lora = partial(_set_finite, layer.set_lora)
        if not isinstance(layer, BaseLinearLayerWithLoRA):
            layer.lora_b_stacked = _by_rank(layer.lora_b_stacked)
        elif layer.lora_config.fully_sharded_loras or isinstance(
            layer, BaseClassificationHeadWithLoRA
        ):
            layer.lora_b_stacked = tuple(map(_by_rank, layer.lora_b_stacked))
        else:
            layer.punica_wrapper = _Joined(layer)


def _by_rank(b_stacked: Tensor) -> Tensor:
    return b_stacked.mT.contiguous().mT


def _set_finite(set_lora: Callable[..., None], slot: int, a: Any, b: Any) -> None:
    """Zero times infinity would carry one broken adapter into every request's output."""

    def finite(weight: Tensor) -> Tensor:
        if weight.isfinite().all():
            return weight
        logger.warning_once("A LoRA adapter has weights that are not finite; they count as zero.")
        return weight.nan_to_num(0, 0, 0)

    set_lora(slot, a, tree_map_only(Tensor, finite, b))


def activate(runner: Any, req_ids: list[str], rows: np.ndarray) -> int:
    """Sets the adapters for steps of one token a request. Returns the count that picks a graph."""
    if (config := runner.lora_config) is None:
        return 0
    state, ones = runner.lora_state, np.ones_like(rows)
    runner._set_active_loras(*state.make_lora_inputs(req_ids, rows, ones, ones))
    return get_num_active_loras_for_dispatch(config, state, req_ids, dummy_run=False)
