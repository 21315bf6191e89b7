"""The platform's expert layer, opened to the trace, with shared experts on their own stream."""

from functools import partial
from typing import Any

from torch import Tensor

from ascend_platform.moe.runner import AscendMoE
from ascend_torchair_models.config import Options
from ascend_torchair_models.models import Methods
from ascend_torchair_models.streams import stream_switch


def expert_methods(layer: Any, options: Options) -> Methods:
    if not isinstance(layer, AscendMoE):
        return {}
    overlap = options.enable_multistream_moe or layer.stream is not None
    return {
        # vLLM calls this through an opaque operator, with the layer's name as well.
        "_forward_entry": lambda *arguments: layer._forward_impl(*arguments[:4]),
        "_start_shared": lambda x: partial(_shared_experts, layer, overlap, x),
    }


def _shared_experts(layer: Any, overlap: bool, x: Tensor) -> Tensor | None:
    """They depend on `x` alone, so on a stream of their own they run beside the routed ones."""
    with stream_switch("shared_experts", enabled=overlap and layer.shared is not None):
        return layer.shared_output(x)
