"""The matrix products of quantised linear layers. Each is plain Python that Dynamo can trace."""

from dataclasses import dataclass
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_core import current_chip
from ascend_platform.quantisation.formats import Format, Weights
from ascend_platform.quantisation.packing import pack_int4, to_nz


@dataclass
class Dequantised:
    """For a weight that its owner rearranges instead of multiplying by."""

    dtype: torch.dtype

    def prepare(self, weights: Weights) -> dict[str, Tensor]:
        return {"weight": weights.dequantised().to(self.dtype)}

    def multiply(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x, layer.weight, bias)


@dataclass
class DynamicInt8:
    """Each token is quantised with a scale of its own."""

    dtype: torch.dtype
    nz: bool

    def prepare(self, weights: Weights) -> dict[str, Tensor]:
        weight = weights.values.T.contiguous()
        return {"weight": to_nz(weight) if self.nz else weight, "scale": weights.scale.flatten()}

    def multiply(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        x, x_scale = torch_npu.npu_dynamic_quant(x)
        return self.multiply_quantised(layer, x, x_scale, bias)

    def multiply_quantised(
        self, layer: Any, x: Tensor, x_scale: Tensor, bias: Tensor | None
    ) -> Tensor:
        return torch_npu.npu_quant_matmul(
            x, layer.weight, layer.scale, pertoken_scale=x_scale, bias=bias, output_dtype=self.dtype
        )


@dataclass
class StaticInt8:
    dtype: torch.dtype
    nz: bool
    transposed: bool  # the weight is kept as [n, k], and transposed after the cast to NZ

    def prepare(self, weights: Weights) -> dict[str, Tensor]:
        values, own_scale, own_offset = weights.values, weights.input_scale, weights.input_offset
        assert own_scale is not None and own_offset is not None and weights.integer_bias is not None
        # Merged layers share one quantised input, so all take the widest of their ranges.
        widest = own_scale.argmax(0, keepdim=True)
        scale, offset = own_scale.index_select(0, widest), own_offset.index_select(0, widest).int()
        sums = values.sum(1, dtype=torch.int32)
        own_bias = weights.integer_bias + sums * own_offset.int()
        bias = own_bias + (own_bias * (own_scale / scale - 1)).round().int() - sums * offset

        # These are the types and shapes with which quantising fuses into the norm before it.
        bfloat = self.dtype == torch.bfloat16
        scale, offset = (scale.bfloat16(), offset.bfloat16()) if bfloat else (scale, offset)
        output_scale = weights.scale.flatten() * scale.float()
        weight = (values if self.transposed else values.T).contiguous()
        return {
            "weight": to_nz(weight) if self.nz else weight,
            "scale": output_scale if bfloat else torch_npu.npu_trans_quant_param(output_scale),
            "integer_bias": bias,
            "x_scale": scale.repeat(values.shape[1]),
            "x_offset": offset.repeat(values.shape[1]),
        }

    def multiply(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        x = torch_npu.npu_quantize(x, layer.x_scale, layer.x_offset, torch.qint8, -1, True)
        weight = layer.weight.T if self.transposed else layer.weight
        y = torch_npu.npu_quant_matmul(
            x, weight, layer.scale, bias=layer.integer_bias, output_dtype=self.dtype
        )
        return y if bias is None else y + bias


@dataclass
class WeightOnly:
    """16-bit activations. The operator restores each tile of the weight as it reads it."""

    dtype: torch.dtype
    int4: bool
    group: int

    def prepare(self, weights: Weights) -> dict[str, Tensor]:
        values = weights.values.T
        tensors = {
            "weight": pack_int4(values).view(torch.int32) if self.int4 else values.contiguous(),
            "scale": weights.scale.T.to(self.dtype).contiguous(),
        }
        if weights.zero is not None:
            tensors["offset"] = -weights.zero.T.to(self.dtype).contiguous()
        return tensors

    def multiply(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None and self.dtype == torch.bfloat16:
            bias = bias.float()
        return torch_npu.npu_weight_quant_batchmatmul(
            x.contiguous(),
            layer.weight,
            layer.scale,
            getattr(layer, "offset", None),
            bias=bias,
            antiquant_group_size=self.group,
        )


Matmul = Dequantised | DynamicInt8 | StaticInt8 | WeightOnly


def require_chip_for(scheme: Format, where: str) -> None:
    needed = {
        "static": ("npu_quantize", "npu_quant_matmul"),
        "dynamic": ("npu_dynamic_quant", "npu_quant_matmul"),
        "float": ("npu_weight_quant_batchmatmul",),
    }[scheme.activations]
    chip = current_chip()
    if lacking := [name for name in needed if not chip.has(name)]:
        raise ValueError(
            f"{where} is {scheme.name}, which this chip ({chip.name}) cannot run: it has no "
            f"{lacking[0]}. Use a float checkpoint, or see docs/quantisation.md for its formats."
        )
    if scheme.group % 32:
        raise ValueError(
            f"{where} has groups of {scheme.group} inputs, and Ascend needs a multiple of 32. "
            "Quantise the model again with a group size such as 128."
        )


def choose_matmul(scheme: Format, n: int, k: int, dtype: torch.dtype, nz: bool) -> Matmul:
    chip = current_chip()
    # No dense operator multiplies int4 by int8, so such layers keep their 16-bit activations.
    if scheme.activations == "float" or scheme.bits == 4:
        packs = scheme.bits == 4 and n % 8 == 0
        int4 = packs and chip.has("npu_weight_quant_batchmatmul with int4")
        return WeightOnly(dtype, int4, scheme.group if scheme.group < k else 0)
    nz = (nz or chip.needs_nz_weights) and 1 not in (n, k)
    if scheme.activations == "static":
        return StaticInt8(dtype, nz, transposed=chip.needs_nz_weights)
    return DynamicInt8(dtype, nz)
