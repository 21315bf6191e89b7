"""`torch.compile(model, backend="ascend")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ascend_compiler.compiler import Compiler
from ascend_compiler.options import Options
from ascend_compiler.tracing import is_wrapper
from ascend_core import Store, cache_root


def ascend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None:
        raise ValueError(f"The ascend backend has no mode {mode!r}; use options={{'route': ...}}")
    settings = Options.model_validate(options or {})
    compiler = Compiler(settings, guarded=True)
    folder = settings.cache_dir.expanduser() if settings.cache_dir else cache_root() / "graphs"
    caching = settings.cache and not torch.compiler.config.force_disable_caches
    store = Store(folder) if caching else None

    if _needs_autograd(graph):

        def compile_part(part: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            with torch.no_grad():
                return make_boxed_func(compiler.compile(part, inputs, store)[0])

        return aot_autograd(fw_compiler=compile_part)(graph, example_inputs)

    # Dynamo's fake values know which sizes vary; the real inputs do not.
    placeholders = graph.graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, example_inputs, strict=True)
    inputs = [node.meta.get("example_value", real) for node, real in pairs]
    return compiler.compile(graph, inputs, store)[0]


def _needs_autograd(graph: fx.GraphModule) -> bool:
    """AOT autograd splits off the backward pass, and unwraps tensor subclasses such as DTensor."""
    for node in graph.graph.nodes:
        if is_wrapper(node.target):
            return True
        for value in pytree.tree_leaves(node.meta.get("example_value")):
            computed = node.op == "call_function" or node.op == "call_method"
            tracked = isinstance(value, torch.Tensor) and computed and value.grad_fn is not None
            if tracked or is_traceable_wrapper_subclass(value):
                return True
    return False
