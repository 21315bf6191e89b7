"""Lets weights in FRACTAL_NZ be reloaded.

torch_npu's `copy_` into such a tensor from any other format returns without writing anything.
"""

from typing import Any, NoReturn

import torch_npu
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from ascend_platform.quantisation.packing import to_nz


def is_tiled(weight: Any) -> bool:
    return weight.is_npu and torch_npu.get_npu_format(weight) == torch_npu.Format.FRACTAL_NZ


def keep_reloadable(model: Any) -> None:
    """A reload builds each layer anew, has it processed, and copies the result into place."""
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        for name, weight in layer.named_parameters(recurse=False):
            if not is_tiled(weight):
                continue
            weight.weight_loader = refuse_plain_copy
            if name == "weight" and isinstance(
                method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod
            ):
                method.process_weights_after_loading = _tile


def _tile(layer: Any) -> None:
    layer.weight.data = to_nz(layer.weight.data)


def refuse_plain_copy(*unused: Any, **options: Any) -> NoReturn:
    raise ValueError(
        "Weights in the NPU's tiled format cannot be written directly. Pass them as a checkpoint "
        "has them to `reload_weights`, or set weight_nz_mode to 0 in --additional-config."
    )
