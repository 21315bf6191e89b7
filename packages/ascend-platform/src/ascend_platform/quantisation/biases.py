"""Biases that ModelSlim adds when it shifts outliers, to norms and layers that had none.

vLLM's models skip a bias for which they have no parameter, and the output would be wrong.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.utils import initialize_model

from ascend_platform.quantisation.description import FLOAT
from ascend_platform.quantisation.modelslim import ModelSlimConfig


def initialize_described_model(*args: Any, **kwargs: Any) -> nn.Module:
    """vLLM's `initialize_model`, with a parameter for each bias that the description lists."""
    model = initialize_model(*args, **kwargs)
    linears = (module for module in model.modules() if isinstance(module, LinearBase))
    configs = (layer.quant_config for layer in linears)
    if (config := next((c for c in configs if isinstance(c, ModelSlimConfig)), None)) is None:
        return model
    for name, module in model.named_modules():
        name = name.replace(".mtp_block.", ".")  # a drafter's decoder layer
        if (weight := getattr(module, "weight", None)) is None:
            continue
        schemes = set(config.described(name, "weight").values())
        if weight.is_floating_point() and schemes - {None, FLOAT}:
            raise ValueError(
                f"{config.file}: {name}.weight is quantised, and this model runs that layer only "
                "in float. Quantise the model again without it."
            )
        has_bias = getattr(module, "bias", None) is not None
        if not has_bias and any(config.described(name, "bias").values()):
            _add_bias(module, name, config)
    return model


def _add_bias(module: Any, name: str, config: ModelSlimConfig) -> None:
    if isinstance(module, LinearBase):
        size, dtype = sum(module.output_partition_sizes), module.params_dtype
        module.bias = nn.Parameter(torch.zeros(size, dtype=dtype), requires_grad=False)
        vars(module.bias).update(output_dim=0, weight_loader=module.weight_loader)
    elif module.weight.dim() == 1:
        module.bias = nn.Parameter(torch.zeros_like(module.weight), requires_grad=False)
        module.register_forward_hook(_shift)
    else:
        raise ValueError(f"{config.file}: {name}.bias has no place in this model.")


def _shift(norm: Any, inputs: Any, output: Tensor | tuple[Tensor, Tensor]) -> Any:
    if isinstance(output, tuple):
        return output[0] + norm.bias, output[1]
    return output + norm.bias
