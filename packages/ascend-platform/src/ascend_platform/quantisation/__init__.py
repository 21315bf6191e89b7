"""Quantised checkpoints. A format decodes their tensors, and a kernel multiplies by the result."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Other names that vLLM accepts for AWQ and GPTQ have become these by the time it asks.
_COMMUNITY = ("compressed-tensors", "auto_awq", "auto_gptq")


def admit(method: str) -> None:
    """Put our configuration class in place of vLLM's for `method`, or refuse it."""
    if method in _COMMUNITY:
        import_module("ascend_platform.quantisation.community")
    elif method != "ascend":
        raise ValueError(
            f"{method} quantisation cannot run on Ascend. Use a float checkpoint, or one from "
            "ModelSlim, compressed-tensors (integer weights), AWQ or GPTQ."
        )


def configure(config: "VllmConfig") -> None:
    from ascend_platform.quantisation.modelslim import detect
    from ascend_platform.settings import Settings

    if config.model_config is None:
        return
    detect(config)
    if config.quant_config is None and not Settings.of(config).tiles_float_weights:
        return
    # vLLM's direct reload writes the checkpoint's layout over the old bytes, and NZ tensors
    # cannot be viewed that way. The other mode copies each finished layer into place.
    if os.environ.get("VLLM_RELOAD_MODE") == "direct":
        raise ValueError("VLLM_RELOAD_MODE=direct cannot reload rearranged weights; unset it.")
    os.environ["VLLM_RELOAD_MODE"] = "layerwise"
