"""The vLLM adapter. A platform returns the two names from its hooks and calls the two functions."""

from torch import nn

from ascend_compiler.vllm.config import configure

COMPILER = "ascend_compiler.vllm.compiler.AscendCompiler"
PASS_MANAGER = "ascend_compiler.vllm.passes.AscendPassManager"

__all__ = ["COMPILER", "PASS_MANAGER", "configure", "prepare"]


def prepare(model: nn.Module) -> None:
    """Call between loading a model and first running it. It only makes tracing faster."""
    from ascend_compiler.vllm import layers

    layers.prepare(model)
