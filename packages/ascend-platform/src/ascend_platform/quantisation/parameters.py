"""A layer's parameters: the checkpoint's while it loads, and the kernel's afterwards."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ascend_platform.quantisation.formats import Format, Stored

# vLLM clears this attribute when it has loaded new weights into a layer.
PROCESSED = "_already_called_process_weights_after_loading"


def declare(
    layer: nn.Module,
    scheme: Format,
    tensors: Mapping[str, Stored],
    shape: Callable[[Stored], tuple[int, ...]],
    loader: Callable[..., Any],
    prefix: str = "",
) -> None:
    """Register what the checkpoint may hold. Unused tensors get a parameter with no elements."""
    for name in {**dict.fromkeys(scheme.unused), **tensors}:
        stored = tensors.get(name)
        data = torch.empty(0) if stored is None else torch.empty(shape(stored), dtype=stored.dtype)
        parameter = nn.Parameter(data, requires_grad=False)
        vars(parameter).update(weight_loader=loader, scheme=scheme, tensor=name, stored=stored)
        if stored is not None and stored.dtype != torch.int8:
            vars(parameter)["dummy_weight_value"] = 1e-3 if "scale" in name else 0
        layer.register_parameter(prefix + name, parameter)


def accepted(parameter: Any, loaded: Tensor, module: str) -> Tensor | None:
    """The checkpoint's tensor as `parameter` takes it, or None if it is unused."""
    name, scheme = parameter.tensor, parameter.scheme
    if parameter.stored is None:
        if name in scheme.must_be_zero and loaded.any():
            raise ValueError(
                f"{module}.{name} is not zero, and {scheme.name} needs symmetric weights. "
                "Quantise the model again with symmetric ones."
            )
        return None
    if name == "deq_scale" and loaded.dtype == torch.int64:  # written so for float16 models
        return loaded.to(torch.int32).view(torch.float32)
    if not parameter.is_floating_point() and loaded.dtype != parameter.dtype:
        raise ValueError(
            f"{module}.{name} is {loaded.dtype} in the checkpoint, but its quantisation config "
            f"says {scheme.name}, which stores {parameter.dtype}."
        )
    return loaded


def exchange(
    layer: nn.Module, old: Iterable[str], new: Mapping[str, Tensor], prefix: str = ""
) -> None:
    for name in old:
        delattr(layer, prefix + name)
    for name, tensor in new.items():
        layer.register_parameter(prefix + name, nn.Parameter(tensor.data, requires_grad=False))
