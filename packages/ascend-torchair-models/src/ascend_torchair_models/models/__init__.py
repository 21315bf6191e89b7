"""The architectures that this mode runs. vLLM's registry, and its classes, stay as they are.

Each name has a function, imported on first use, that gives convertible forms of a layer's methods.
All other methods are traced as they are.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

if TYPE_CHECKING:
    from torch import nn

    from ascend_torchair_models.config import Options
    from ascend_torchair_models.step import Step

Methods = dict[str, Callable[..., Any]]

ARCHITECTURES = {
    "DeepseekV2ForCausalLM": f"{__name__}.deepseek:methods",
    "DeepseekV3ForCausalLM": f"{__name__}.deepseek:methods",
    "DeepSeekMTPModel": f"{__name__}.deepseek:methods",
    "Qwen2ForCausalLM": f"{__name__}.qwen:dense_methods",
    "Qwen3ForCausalLM": f"{__name__}.qwen:dense_methods",
    "Qwen3MoeForCausalLM": f"{__name__}.qwen:moe_methods",
}


@contextmanager
def convertible(
    model: "nn.Module", architecture: str, step: "Step", options: "Options"
) -> Iterator[None]:
    """Only this model's layers change, and only inside the block."""
    methods = resolve_name(ARCHITECTURES[architecture])
    with ExitStack() as undo:
        for layer in model.modules():
            for name, method in methods(layer, step, options).items():
                undo.enter_context(patch.object(layer, name, method))
        yield
