"""`--load-format sharded_state` for quantised models.

A shard holds a rank's tensors as the checkpoint has them, before they are rearranged for the
kernels. So vLLM's own loader reads it, on any chip and in any later release.
"""

from copy import copy
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from ascend_platform.quantisation.biases import initialize_described_model


def save(config: VllmConfig, path: str, **options: Any) -> None:
    """Reads this rank's part of the checkpoint again, into host memory."""
    config = copy(config)
    config.compilation_config = copy(config.compilation_config)
    # Layers register themselves here, and must not displace those that are serving.
    config.compilation_config.static_forward_context = {}
    config.compilation_config.static_all_moe_layers = []
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("cpu"),
    ):
        model = initialize_described_model(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    ShardedStateLoader.save_model(model, path, **options)
