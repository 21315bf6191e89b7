"""Keeps unquantised linear layers' weights in FRACTAL_NZ, where the chip or the user wants it."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from ascend_platform.quantisation.packing import to_nz
from ascend_platform.settings import Settings


def tile_weights(model: torch.nn.Module, config: VllmConfig) -> None:
    if not Settings.of(config).tiles_float_weights:
        return
    # A head that is tied to the embedding stays as it is: looking rows up would convert it back.
    tables = {
        layer.weight.data_ptr()
        for layer in model.modules()
        if isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)
        if hasattr(layer, "weight")
    }
    # So does one that each step casts to `head_dtype`: a tiled cast cannot be captured.
    head_is_cast = config.model_config.head_dtype != config.model_config.dtype
    for layer in model.modules():
        if head_is_cast and isinstance(layer, ParallelLMHead):
            continue
        method = getattr(layer, "quant_method", None)
        if isinstance(method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod):
            weight = layer.get_parameter("weight")
            # The format's tiles are 16 by 16 halves.
            fits = weight.element_size() == 2 and weight.dim() == 2 and min(weight.shape) > 1
            # A decoder that serves embeddings has a head with no memory.
            if fits and not weight.is_meta and weight.data_ptr() not in tables:
                weight.data = to_nz(weight.data)
