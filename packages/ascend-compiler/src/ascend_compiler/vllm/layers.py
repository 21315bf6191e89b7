"""Has Dynamo trace one decoder layer of each kind, where it would trace them all.

Tracing is most of a cold start. Inside a nested compile region Dynamo checks the guards of a traced
layer against the next one, and copies the graph if they hold. vLLM gets the usual flat graph.
"""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from vllm import ir
from vllm.compilation.counter import compilation_counter
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

from ascend_compiler.vllm.config import options_from

logger = logging.getLogger(__name__)

_FEWEST = 4  # the first two layers usually differ, and are traced anyway
_VALUES = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)


def prepare(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, TorchCompileWithNoGuardsWrapper) and not module.do_not_compile:
            _quicken_fakes()
            if options_from(module.vllm_config).trace_layers_once:
                _on_first_trace(module)


def _quicken_fakes() -> None:
    """vLLM finds the shapes of its norms by running their ten operators on fake tensors."""
    ir.ops.rms_norm.register_fake(lambda x, *_, **__: x.new_empty(x.shape))
    ir.ops.fused_add_rms_norm.register_fake(
        lambda x, *_, **__: (x.new_empty(x.shape), x.new_empty(x.shape))
    )


def _on_first_trace(module: nn.Module) -> None:
    """vLLM traces in one of these two callables. Both are put back when either is called."""
    hooks = ExitStack()

    def hooked(original: Callable[..., Any]) -> Callable[..., Any]:
        def first_call(*args: Any, **kwargs: Any) -> Any:
            hooks.close()
            graphs = compilation_counter.num_graphs_seen
            try:
                with regions(module):
                    return original(*args, **kwargs)
            except Exception as error:
                if compilation_counter.num_graphs_seen != graphs:
                    raise
                # A region may not return its input, for example. Tracing has changed nothing yet.
                reason = str(error).strip().partition("\n")[0]
                logger.info("Tracing every layer, because one cannot be reused: %s", reason)
            return original(*args, **kwargs)

        return first_call

    for name in ("aot_compile", "_compiled_callable"):
        hooks.enter_context(patch.object(module, name, hooked(getattr(module, name))))


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList):
        # The stand-ins for other pipeline stages have no weights.
        layers = [layer for layer in module if next(layer.parameters(), None) is not None]
        counts = Counter(map(type, layers))
        yield from (layer for layer in layers if counts[type(layer)] >= _FEWEST)
    else:
        for child in module.children():
            yield from _repeated(child)


@contextmanager
def regions(model: nn.Module) -> Iterator[None]:
    """Makes each repeated layer a region, for the time of one trace."""
    layers = list(_repeated(model))
    with ExitStack() as undo:
        if gc.isenabled():  # Dynamo makes millions of objects, and keeps them to the end.
            gc.disable()
            undo.callback(gc.enable)
        undo.enter_context(torch._dynamo.config.patch(inline_invoke_subgraph=True))
        for layer, sharing in zip(layers, _sharing(layers), strict=True):
            undo.enter_context(patch.object(layer, "_ascend_sharing", sharing, create=True))
        for kind in {type(layer) for layer in layers}:
            undo.enter_context(patch.object(kind, "forward", _region(kind.forward, len(layers))))
        yield


def _region(original: Callable[..., Any], layers: int) -> Callable[..., Any]:
    @torch.compiler.nested_compile_region(max_reuse_entries=layers)
    def region(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._ascend_sharing < 0:  # Never true; the comparison is there to leave a guard.
            raise AssertionError
        return original(self, *args, **kwargs)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = region if hasattr(self, "_ascend_sharing") else original
        return run(self, *args, **kwargs)

    return forward


def _sharing(layers: list[nn.Module]) -> list[int]:
    """Equal numbers for layers that share the same objects, in the same places.

    Dynamo does not check that when it reuses a region. A layer with the rotary table for global
    attention would otherwise get the graph of one with the local table, and that table with it.
    """
    held = [list(map(id, _held(layer))) for layer in layers]
    holders = Counter(thing for things in held for thing in set(things))
    patterns: dict[tuple[int, ...], int] = {}
    numbers = []
    for things in held:
        places: dict[int, int] = {}
        pattern = (t if holders[t] > 1 else places.setdefault(t, len(places)) for t in things)
        numbers.append(patterns.setdefault(tuple(pattern), len(patterns)))
    return numbers


def _held(layer: nn.Module) -> Iterator[object]:
    for _, module in layer.named_modules(remove_duplicate=False):
        attributes = vars(module) | module._parameters | module._buffers
        yield module
        yield from (value for value in attributes.values() if not isinstance(value, _VALUES))
