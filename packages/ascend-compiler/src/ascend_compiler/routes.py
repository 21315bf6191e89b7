"""The three ways to turn a fused graph into code. None captures a device graph: callers do that."""

import logging
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._subclasses import FakeTensorMode

from ascend_compiler.aliasing import aliases, is_written
from ascend_compiler.nodes import aten, has_effects, name_of
from ascend_compiler.ops import FUNCTIONS
from ascend_compiler.options import Options, Route
from ascend_compiler.slices import columns
from ascend_compiler.source import Source, render
from ascend_compiler.tracing import pretending

logger = logging.getLogger(__name__)

# torch's Python bindings parse arguments in about half the time that torch.ops takes.
_METHODS = {
    aten.contiguous.default: "contiguous",
    aten.reshape.default: "reshape",
    aten.to.dtype: "to",
    aten.transpose.int: "transpose",
    aten.unsqueeze.default: "unsqueeze",
}
_BINDINGS = {
    aten.add.Tensor: torch.add,
    aten.cat.default: torch.cat,
    aten.empty.memory_format: torch.empty,
    aten.linear.default: torch.nn.functional.linear,
    aten.matmul.default: torch.matmul,
    aten.mul.Tensor: torch.mul,
}
# Besides operators, all that the vendor's interpreter and code generator take.
_VENDOR_FUNCTIONS = frozenset(
    {"getitem", "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg"}
    | {"_enter_autocast", "_exit_autocast", "_set_grad_enabled", "triton_kernel_wrapper_mutation"}
)


def prepare(route: Route) -> None:
    """Call before compiling or loading."""
    if route != "passes":
        import torch_npu

        torch_npu.npu.set_compile_mode(jit_compile=False)


def generate(
    route: Route,
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: FakeTensorMode,
    options: Options,
) -> Source | Callable[..., Any]:
    """The vendor's generators may answer with their runner instead of code."""
    nodes = module.graph.nodes
    if route != "passes" and (node := next(filter(_is_beyond_vendor, nodes), None)):
        logger.warning("%s cannot express %s; this graph gets fusions only.", route, node.target)
        route = "passes"
    if route == "passes":
        return _plain(module)
    if options.enable_static_kernel and _writes_inputs(module.graph):
        logger.warning(
            "No static kernels for a graph that writes to its inputs: building them runs it twice."
        )
        options = options.model_copy(update={"enable_static_kernel": False})
    module.recompile()
    compiler = _npugraph_ex(options) if route == "npugraph_ex" else _torchair(options)
    # The vendor removes nodes whose results are unused, a Triton launch among them.
    kept = fx.node._side_effectful_functions | {n.target for n in nodes if has_effects(n)}
    with pretending(mode), patch.object(fx.node, "_side_effectful_functions", kept):
        compiled = compiler(module, list(inputs))
    code = compiled.get_code()
    return Source(code) if isinstance(code, str) else compiled


def _is_beyond_vendor(node: fx.Node) -> bool:
    if node.op != "call_function" or name_of(node):
        return False
    return getattr(node.target, "__name__", None) not in _VENDOR_FUNCTIONS


def _writes_inputs(graph: fx.Graph) -> bool:
    inputs = graph.find_nodes(op="placeholder")
    return bool(inputs) and is_written(aliases(*inputs), after=inputs[-1])


def _plain(module: fx.GraphModule) -> Source:
    for node in module.graph.nodes:
        if node.target is aten.reshape.default and node.args[1]:
            node.args = (node.args[0], *node.args[1])
        if (found := columns(node)) and found[1] <= found[2]:
            x, start, stop = found
            node.op, node.target, node.args = "call_method", "narrow", (x, -1, start, stop - start)
        elif node.target in _METHODS:
            node.op, node.target = "call_method", _METHODS[node.target]
        else:
            node.target = FUNCTIONS.get(node.target) or _BINDINGS.get(node.target, node.target)
    return render(module)


# The vendor's own rewrites are all off: they assume a graph without in-place operators.


def _npugraph_ex(options: Options) -> Callable[..., Any]:
    import npugraph_ex

    settings = {
        "force_eager": True,
        "inplace_pass": False,
        "input_inplace_pass": False,
        "clone_input": False,
        "clone_output": False,
        "remove_noop_ops": False,
        "remove_cat_ops": False,
        "pattern_fusion_pass": False,
        "static_kernel_compile": options.enable_static_kernel,
        "_vllm_aclnn_static_kernel_sym_range": _sizes(options),
    }
    return npugraph_ex.get_compiler(_configured(npugraph_ex.CompilerConfig(), settings))


def _torchair(options: Options) -> Callable[..., Any]:
    import torchair

    static = "experimental_config.aclgraph._aclnn_static_shape_kernel"
    settings = {
        "mode": "reduce-overhead",
        "debug.run_eagerly": True,
        "debug.aclgraph.disable_reinplace_inplaceable_ops_pass": True,
        "debug.aclgraph.disable_reinplace_input_mutated_ops_pass": True,
        "debug.aclgraph.remove_cat_ops": False,
        "experimental_config.remove_noop_ops": False,
        "experimental_config.pattern_fusion_pass": False,
        static: options.enable_static_kernel,
        f"{static}_sym_value_range": _sizes(options),
    }
    return torchair.get_compiler(_configured(torchair.CompilerConfig(), settings))


def _sizes(options: Options) -> list[int] | None:
    return None if options.static_kernel_sizes is None else list(options.static_kernel_sizes)


def _configured(config: Any, settings: dict[str, Any]) -> Any:
    for path, value in settings.items():
        *sections, name = path.split(".")
        if value is not None:
            setattr(reduce(getattr, sections, config), name, value)
    return config
