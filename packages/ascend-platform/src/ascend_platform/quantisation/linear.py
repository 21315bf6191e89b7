"""vLLM's linear layers, with weights in any of our formats."""

from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase

from ascend_platform.quantisation.formats import Format
from ascend_platform.quantisation.matmuls import (
    Dequantised,
    DynamicInt8,
    Matmul,
    StaticInt8,
    choose_matmul,
)
from ascend_platform.quantisation.parameters import PROCESSED, accepted, declare, exchange
from ascend_platform.settings import Settings

_LONGEST_SIDE = 65535


class QuantisedLinear(LinearMethodBase):
    matmul: Matmul

    def __init__(self, scheme: Format, shifted: bool = False) -> None:
        """`shifted`: the checkpoint's integer biases may hold biases that it does not list."""
        self.scheme, self.shifted = scheme, shifted

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **unused: Any,
    ) -> None:
        n, k = sum(output_partition_sizes), input_size_per_partition
        if max(n, k) > _LONGEST_SIDE:
            raise ValueError(
                f"{layer.prefix} is {n} by {k} on each rank, and quantised products take sides up "
                f"to {_LONGEST_SIDE}. Raise --tensor-parallel-size, or leave this layer float."
            )
        if self.scheme.holds_bias and layer.has_bias and layer.skip_bias_add:
            raise ValueError(f"{layer.prefix} keeps its bias apart; {self.scheme.name} cannot.")
        self.widths, self.partial_sums = output_partition_sizes, k < input_size
        nz = Settings.of(get_current_vllm_config()).weight_nz_mode > 0
        self.matmul = choose_matmul(self.scheme, n, k, params_dtype, nz)
        self.tensors = self.scheme.tensors(n, k)
        declare(
            layer,
            self.scheme,
            self.tensors,
            lambda stored: (len(self.widths),) if stored.output_dim is None else stored.shape,
            MethodType(_load, layer),  # vLLM's reload drops a method's reference to its layer
        )
        for name, stored in self.tensors.items():
            vars(getattr(layer, name)).update(
                output_dim=stored.output_dim,
                input_dim=stored.input_dim,
                packed_dim=stored.output_dim,
                packed_factor=stored.outputs_per_element,
                needs_scalar_to_array=stored.output_dim is None,
            )

    def keep_float(self) -> None:
        """Make the layer's `weight` the float matrix, once it is loaded."""
        self.matmul = Dequantised(self.matmul.dtype)

    def prefer_dynamic(self) -> None:
        """Scale each token in place of the fixed scale, where that computes the same product."""
        if isinstance(self.matmul, StaticInt8) and not self.shifted:
            self.matmul = DynamicInt8(self.matmul.dtype, self.matmul.nz)

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, PROCESSED, False):
            return
        stored = {name: getattr(layer, name).data for name in self.tensors}
        for name, tensor in stored.items():
            if self.tensors[name].output_dim is None:
                stored[name] = torch.cat(list(map(Tensor.expand, tensor, self.widths)))
        weights = self.scheme.decode(stored)
        if self.scheme.holds_bias and self.partial_sums and layer.tp_rank > 0:
            weights = replace(weights, integer_bias=torch.zeros_like(stored["quant_bias"]))
        exchange(layer, self.tensors, self.matmul.prepare(weights))
        setattr(layer, PROCESSED, True)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        held = self.scheme.holds_bias and isinstance(self.matmul, StaticInt8)
        return self.matmul.multiply(layer, x, None if held else bias)


def _load(layer: Any, param: Any, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
    if (loaded := accepted(param, loaded_weight, layer.prefix)) is None:
        return
    try:
        if loaded_shard_id is not None:
            layer.weight_loader(param, loaded, loaded_shard_id)
        elif param.output_dim is None:
            param.data.copy_(loaded.reshape(1).expand_as(param))
        else:
            layer.weight_loader(param, loaded)
    except (AssertionError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"{layer.prefix}.{param.tensor} has shape {tuple(loaded.shape)} in the checkpoint, "
            f"which does not fit {param.scheme.name} and the sizes in config.json."
        ) from error
