"""AWQ, GPTQ and compressed-tensors. vLLM reads their configs, and our methods run the layers.

Importing this file puts these classes in place of vLLM's.
"""

from typing import Any, ClassVar

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ascend_platform.quantisation.experts import QuantisedExperts
from ascend_platform.quantisation.formats import (
    Awq,
    CompressedInt8,
    CompressedPacked,
    Format,
    Gptq,
)
from ascend_platform.quantisation.linear import QuantisedLinear
from ascend_platform.quantisation.matmuls import require_chip_for

_FLOAT_HEAD = "Ascend runs embeddings and the LM head only in float; quantise without them."


class _OnAscend:
    def format_of(self, layer: Any, prefix: str) -> Format | None:
        """None for a float layer."""
        raise NotImplementedError

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            scheme = self.format_of(layer, prefix)
            return UnquantizedLinearMethod() if scheme is None else QuantisedLinear(scheme)
        if isinstance(layer, RoutedExperts) and (scheme := self.format_of(layer, prefix)):
            return QuantisedExperts(layer, scheme, scheme)
        return None


@register_quantization_config("auto_awq")
class AwqConfig(_OnAscend, AutoAWQConfig):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.lm_head_quantized:
            raise ValueError(_FLOAT_HEAD)
        version = str(self.full_config.get("version", "gemm")).lower()
        if version != "gemm" or not self.zero_point:
            raise ValueError(
                f'Ascend reads AWQ\'s "gemm" packing with zero points, not {version!r}.'
            )
        self.scheme = Awq("AWQ", "float", self.weight_bits, max(self.group_size, 0))
        require_chip_for(self.scheme, "This checkpoint")

    def format_of(self, layer: Any, prefix: str) -> Format | None:
        skipped = is_layer_skipped(
            prefix, self.modules_to_not_convert, self.packed_modules_mapping, match_mode="substring"
        )
        return None if skipped else self.scheme


@register_quantization_config("auto_gptq")
class GptqConfig(_OnAscend, AutoGPTQConfig):
    # vLLM's kernels take only symmetric weights; we read the zeros either way.
    TYPE_MAP: ClassVar = {
        (bits, symmetric): kind
        for (bits, _), kind in AutoGPTQConfig.TYPE_MAP.items()
        for symmetric in (True, False)
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.lm_head_quantized:
            raise ValueError(_FLOAT_HEAD)
        self._format(self.weight_bits, self.group_size)

    def format_of(self, layer: Any, prefix: str) -> Format | None:
        listed = self.modules_in_block_to_quantize
        rule = gptq_utils.get_dynamic_override(self, prefix, default_value={})
        if isinstance(layer, RoutedExperts):
            quantised = gptq_utils.is_moe_layer_gptq_quantized(prefix, listed)
        else:
            merged = self.packed_modules_mapping
            quantised = gptq_utils.is_layer_gptq_quantized(prefix, listed, merged)
        if rule is False or not quantised:
            return None
        bits, group = rule.get("bits", self.weight_bits), rule.get("group_size", self.group_size)
        return self._format(bits, group)

    def _format(self, bits: int, group: int) -> Format:
        packing = str(self.full_config.get("checkpoint_format", "gptq")).lower()
        if packing not in ("gptq", "gptq_v2") or bits not in (4, 8):
            raise ValueError(
                f'Ascend reads "gptq" and "gptq_v2" with 4 or 8 bits, not {packing!r} with {bits}.'
            )
        scheme = Gptq("GPTQ", "float", bits, max(group, 0), zero_shift=packing == "gptq")
        require_chip_for(scheme, "This checkpoint")
        return scheme


@register_quantization_config("compressed-tensors")
class CompressedConfig(_OnAscend, CompressedTensorsConfig):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.transform_config or self.kv_cache_scheme:
            raise ValueError(
                "Ascend cannot run compressed-tensors' transforms or its quantised KV cache; "
                "quantise the model without them."
            )
        for target, group in self.target_scheme_map.items():
            self._format(group, target)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, VocabParallelEmbedding) and self.format_of(layer, prefix):
            raise ValueError(f"{prefix} is quantised. {_FLOAT_HEAD}")
        return super().get_quant_method(layer, prefix)

    def format_of(self, layer: Any, prefix: str) -> Format | None:
        names = [prefix]
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            names = [f"{prefix}.0.{part}" for part in parts]
        schemes = {self._format(self.get_scheme_dict(layer, name), name) for name in names}
        if len(schemes) > 1:
            raise ValueError(f"The projections of {prefix} must be quantised alike.")
        return schemes.pop()

    def _format(self, group: dict[str, Any] | None, name: str) -> Format | None:
        if not group or (weights := group.get("weights")) is None:
            return None
        inputs, packing = group.get("input_activations"), group.get("format") or self.quant_format
        bits, strategy = weights.num_bits, weights.strategy
        scheme: Format | None = None
        if weights.type != "int" or weights.actorder == "group":
            pass
        elif packing == "pack-quantized" and not inputs:
            if bits in (4, 8) and strategy in ("channel", "group"):
                size, symmetric = max(weights.group_size or 0, 0), weights.symmetric
                scheme = CompressedPacked(f"W{bits}A16", "float", bits, size, symmetric)
        elif (
            inputs
            and (bits, inputs.num_bits, inputs.type, weights.symmetric) == (8, 8, "int", True)
            and strategy in ("channel", "tensor")
        ):
            scheme = CompressedInt8(
                "W8A8 (dynamic)" if inputs.dynamic else "W8A8",
                "dynamic" if inputs.dynamic else "static",
                per_tensor=strategy == "tensor",
                symmetric_input=inputs.symmetric,
            )
        if scheme is None:
            raise ValueError(
                f"compressed-tensors stores {name} as {packing}, with {bits}-bit {weights.type} "
                f"weights by {strategy}, which Ascend cannot run. It runs symmetric int8 W8A8, "
                "and integer W4A16 and W8A16 without activation ordering by group."
            )
        require_chip_for(scheme, name)
        return scheme
