"""Triton launches in a graph that vLLM restored from its AOT cache.

Such a graph still names its kernels by their places in a table of the process that traced it.
"""

import copy
import json
import sys
from importlib import import_module
from typing import Any

import torch
from torch import fx
from torch._guards import CompileContext, TracingContext
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table


def describe(graph: fx.GraphModule) -> str | None:
    """Each launch's kernel and constant arguments, or None if another process cannot find them."""
    launches = []
    for node in _launches(graph):
        kernel: Any = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
        function = kernel
        while hasattr(function, "fn"):
            function = function.fn
        constants = kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"])
        module, name = function.__module__, function.__name__
        literal = all(type(x) in (bool, int, float, str, type(None)) for x in constants.values())
        if not literal or getattr(sys.modules.get(module), name, None) is not kernel:
            return None
        launches.append((module, name, constants))
    return json.dumps(launches)


def restored(graph: fx.GraphModule, description: str) -> fx.GraphModule:
    if not (launches := json.loads(description)):
        return graph
    graph = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node, (module, name, constants) in zip(_launches(graph), launches, strict=True):
        kernel = getattr(import_module(module), name)
        node.update_kwarg("kernel_idx", kernel_side_table.add_kernel(kernel))
        node.update_kwarg("constant_args_idx", kernel_side_table.add_constant_args(constants))
    return graph


def refuse_if_stale(graph: fx.GraphModule) -> None:
    """vLLM answers an error while it restores a graph by tracing the model again."""
    restoring = TracingContext.try_get() is not None and CompileContext.try_get() is None
    if restoring and _launches(graph):
        raise RuntimeError("its Triton kernels cannot be found without tracing the model")


def _launches(graph: fx.GraphModule) -> list[Any]:
    launch = torch.ops.higher_order.triton_kernel_wrapper_mutation
    return list(graph.graph.find_nodes(op="call_function", target=launch))
