"""Experts with weights in any of our formats."""

from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.config import get_current_vllm_config

from ascend_core import current_chip
from ascend_platform.moe.experts import Experts, Sorted, refuse_unsupported
from ascend_platform.quantisation.formats import Format, Weights
from ascend_platform.quantisation.matmuls import WeightOnly
from ascend_platform.quantisation.packing import pack_int4, to_nz
from ascend_platform.quantisation.parameters import PROCESSED, accepted, declare, exchange
from ascend_platform.settings import Settings

# Limits of the operator that does the first product, SwiGLU and quantising in one.
_FUSED_OUTPUTS, _FUSED_INPUTS = 10240, 19999


@dataclass(frozen=True)
class Projection:
    """One of the two products, for all of a rank's experts."""

    prefix: str  # of its parameters' names
    scheme: Format
    n: int
    k: int
    scale_dtype: torch.dtype

    @property
    def takes_int8(self) -> bool:
        """Static activations too get a scale for each token: experts share their input rows."""
        return self.scheme.activations != "float"

    def prepare(self, weights: Weights, dtype: torch.dtype) -> dict[str, Tensor]:
        """For one expert."""
        if not self.takes_int8:
            zero = torch.zeros_like(weights.scale) if weights.zero is None else weights.zero
            matmul = WeightOnly(dtype, self.scheme.bits == 4, self.scheme.group)
            tensors = matmul.prepare(replace(weights, zero=zero))
            return {name: t if name == "weight" else t.squeeze(0) for name, t in tensors.items()}
        values, scale = weights.values, weights.scale.flatten()
        if self.scheme.bits == 8:
            return {"weight": values.T, "scale": scale.to(self.scale_dtype)}
        # The chip keeps ten bits of a scale, and multiplies by x - 8, which the bias makes good.
        bits = (scale.view(torch.int32) + 0x1000) & ~0x1FFF
        correction = 8 * values.sum(1, dtype=torch.int32) * bits.view(torch.float32)
        return {"weight": pack_int4(values.T), "scale": bits.long(), "correction": correction}

    def operands(self, layer: Any) -> tuple[Tensor, Tensor, list[Tensor] | None]:
        weight, scale = (getattr(layer, self.prefix + name) for name in ("weight", "scale"))
        if self.takes_int8 and self.scheme.bits == 4:
            return weight.view(torch.int32), scale, [getattr(layer, self.prefix + "correction")]
        return weight, scale, None

    def multiply(self, layer: Any, rows: Sorted) -> Tensor:
        weight, scale, correction = self.operands(layer)
        if not self.takes_int8:
            offset = getattr(layer, self.prefix + "offset")
            return rows.times(weight, antiquant_scale=[scale], antiquant_offset=[offset])
        return rows.times(
            weight,
            scale=[scale if correction is None else scale[:, None]],
            bias=correction,
            per_token_scale=[rows.scale],
            output_dtype=layer.params_dtype,
        )

    def multiply_and_gate(self, layer: Any, rows: Sorted) -> tuple[Tensor, Tensor]:
        """The product, SwiGLU and quantising in one launch."""
        weight, scale, correction = self.operands(layer)
        return torch_npu.npu_grouped_matmul_swiglu_quant_v2(
            rows.x,
            [weight],
            [scale],
            rows.scale,
            rows.groups,
            weight_assist_matrix=correction,
            group_list_type=rows.groups_type,
        )


class QuantisedExperts(Experts):
    def __init__(self, layer: Any, gate_up: Format, down: Format) -> None:
        super().__init__(layer.moe_config)
        refuse_unsupported(layer)
        self.schemes, chip = (gate_up, down), current_chip()
        for scheme in self.schemes:
            if not chip.has("npu_dynamic_quant"):
                raise ValueError(
                    f"{layer.layer_name} is {scheme.name}, and this chip ({chip.name}) runs only "
                    "float experts. Use a float checkpoint."
                )
            if scheme.activations == "float" and scheme.bits == 8 and scheme.group:
                raise ValueError(
                    f"{layer.layer_name} has 8-bit weights in groups, which Ascend cannot run as "
                    "experts. Use a 4-bit checkpoint, or one with a scale for each output."
                )

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **unused: Any,
    ) -> None:
        inner, (gate_up, down) = intermediate_size_per_partition, self.schemes
        self.nz = Settings.of(get_current_vllm_config()).weight_nz_mode > 0
        self.fused = (
            self.nz
            and "float" not in (gate_up.activations, down.activations)
            and 2 * inner <= _FUSED_OUTPUTS
            and hidden_size <= _FUSED_INPUTS
        )
        plain = torch.bfloat16 if params_dtype == torch.bfloat16 else torch.float32
        first = torch.float32 if self.fused else plain
        self.gate_up = Projection("w13_", gate_up, 2 * inner, hidden_size, first)
        self.down = Projection("w2_", down, hidden_size, inner, plain)
        self.takes_int8 = self.gate_up.takes_int8
        for each, parts in ((self.gate_up, 2), (self.down, 1)):
            declare(
                layer,
                each.scheme,
                each.scheme.tensors(each.n, each.k),
                lambda s, parts=parts: (  # type: ignore[misc]
                    (num_experts, parts) if s.output_dim is None else (num_experts, *s.shape)
                ),
                MethodType(_load, layer),
                each.prefix,
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, PROCESSED, False):
            return
        for each in (self.gate_up, self.down):
            tensors = each.scheme.tensors(each.n, each.k)
            stacks: dict[str, Tensor] = {}
            # One expert at a time, since unpacking them all would take many times their size.
            for expert in range(layer.local_num_experts):
                stored = {name: getattr(layer, each.prefix + name)[expert] for name in tensors}
                for name, tensor in stored.items():
                    if tensors[name].output_dim is None:
                        stored[name] = tensor.repeat_interleave(each.n // len(tensor))
                weights = each.scheme.decode(stored)
                for name, tensor in each.prepare(weights, layer.params_dtype).items():
                    if name not in stacks:
                        stacks[name] = tensor.new_empty(layer.local_num_experts, *tensor.shape)
                    stacks[name][expert] = tensor
            if self.nz and each.takes_int8:
                stacks["weight"] = to_nz(stacks["weight"])
            exchange(layer, tensors, stacks, each.prefix)
        setattr(layer, PROCESSED, True)

    def mlp(self, layer: Any, rows: Sorted) -> Tensor:
        if self.fused:
            x, x_scale = self.gate_up.multiply_and_gate(layer, rows)
        elif self.down.takes_int8:
            x, x_scale = torch_npu.npu_dequant_swiglu_quant(
                self.gate_up.multiply(layer, rows), activate_left=True, quant_mode=1
            )
        else:
            x, x_scale = torch_npu.npu_swiglu(self.gate_up.multiply(layer, rows)), None
        return self.down.multiply(layer, rows._replace(x=x, scale=x_scale))


def _load(
    layer: Any,
    param: Any,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,  # w1 is the gate, w3 up and w2 down
    expert_id: int,
    return_success: bool = False,
) -> bool:
    """vLLM's own loader guesses each tensor's layout from its name."""
    local = layer._map_global_expert_id_to_local_expert_id(expert_id)
    if local == -1:
        return False
    module = f"{layer.layer_name}.{expert_id}.{shard_id}"
    if (loaded := accepted(param, loaded_weight, module)) is None:
        return True
    stored, target = param.stored, param.data[local]
    if shard_id != "w2":
        target = target.chunk(2, stored.output_dim or 0)[shard_id == "w3"]
    shape, axis = list(target.shape), stored.input_dim if shard_id == "w2" else stored.output_dim
    if axis is not None:
        shape[axis] *= layer.moe_config.tp_size
    if (list(loaded.shape) or [1]) != shape:
        raise ValueError(
            f"{module}.{param.tensor} has shape {list(loaded.shape)} in the checkpoint, but "
            f"{param.scheme.name} and the sizes in config.json need {shape}."
        )
    if axis is not None:
        loaded = loaded.chunk(layer.moe_config.tp_size, axis)[layer.moe_config.tp_rank]
    target.copy_(loaded.reshape(target.shape))
    return True
