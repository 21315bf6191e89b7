"""Stands in for Graph Engine beneath TorchAir's max-autotune mode.

TorchAir's real conversion runs, and refuses what it cannot convert. Nothing can execute the graph
it makes, so the numbers come from the FX graph that it was made from.
"""

import copy
import pickle
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph_module import _format_import_block
from torch.package import sys_importer

from ascend_sim import shim
from ascend_sim.errors import SimulationError

loaded: list[Any] = []  # Each GraphDef message handed to Graph Engine, for tests to read.


def _attention(*args: Any, **kwargs: Any) -> Any:
    """The fused operator, with its lengths in int64 tensors on the device."""
    for name in ("actual_seq_qlen", "actual_seq_kvlen"):
        if (lengths := kwargs.get(name)) is not None:
            if lengths.dtype != torch.int64:
                raise SimulationError(f"{name} must be int64 in a graph, not {lengths.dtype}.")
            kwargs[name] = lengths.tolist()
    return torch.ops.npu.npu_fused_infer_attention_score_v2(*args, **kwargs)


# TorchAir's operators that have no eager form.
_GRAPH_ONLY = {
    "npu_fused_infer_attention_score_v2": _attention,
    "wait_tensor": lambda tensor, dependency: tensor,
}


def replace_native_calls(backend: ModuleType) -> None:
    native, executor = backend._torchair, backend.TorchNpuGraph
    native.InitializeGraphEngine = native.FinalizeGraphEngine = lambda *args: None
    native.check_cann_compat = lambda *args: ""
    native.get_registered_ir_def = lambda name: ("None", [], [], [])
    native.export = executor.auto_tune = _refuse
    executor.load, executor.compile, executor.run = _load, lambda self: None, _run


def compute_from_fx(converter: ModuleType) -> None:
    concrete = converter.GeConcreteGraph
    call, generate = concrete.__call__, concrete.codegen

    def call_both(self: Any, *args: Any) -> Any:
        if "stand_in" not in vars(self):
            self.stand_in = stand_in(call.__get__(self), _describe(self.fx_graph))
        return self.stand_in(*args)

    def generate_both(self: Any, *args: Any, **kwargs: Any) -> str | None:
        """Cached code runs in processes that never saw the FX graph, so it must carry it."""
        code = generate(self, *args, **kwargs)
        return code and (
            f"{code}\nfrom {__name__} import stand_in\n"
            f"kernel = stand_in(kernel, {_describe(self.fx_graph)!r})\n"
        )

    concrete.__call__, concrete.codegen = call_both, generate_both


def stand_in(host_side: Callable[..., Any], description: bytes) -> Callable[..., Any]:
    """TorchAir's own host code for one run, followed by what Graph Engine would have done."""
    arithmetic, allocation, attributes = pickle.loads(description)
    namespace: dict[str, Any] = {"graph_only": _GRAPH_ONLY}
    for name in _GRAPH_ONLY:
        arithmetic = arithmetic.replace(f"torch.ops.air.{name}.default", f"graph_only[{name!r}]")
    exec(allocation if shim.settings().timing else arithmetic, namespace)
    owner = SimpleNamespace(**attributes)

    def run(*args: Any) -> Any:
        host_side(*args)
        shim.local.thread.replaying = 1
        try:
            return tuple(namespace["forward"](owner, *args))
        finally:
            shim.local.thread.replaying = 0

    return shim.hide_from_dynamo(run)


def _describe(module: GraphModule) -> bytes:
    code = _writing_in_place(module.graph).python_code("self")
    attributes = {
        n.target: attrgetter(n.target)(module) for n in module.graph.find_nodes(op="get_attr")
    }
    arithmetic = _format_import_block(code.globals, sys_importer) + code.src
    return pickle.dumps((arithmetic, _allocation_source(module), attributes))


def _writing_in_place(original: Graph) -> Graph:
    """Graph Engine updates an input in place, so the stand-in needs no room for a copy of it.

    That takes a functional operator whose new value is copied back, and no other reader of the old.
    """
    graph = Graph()
    graph.output(graph.graph_copy(original, {}))
    graph.set_codegen(copy.copy(original._codegen))
    for node in list(graph.nodes):
        name = getattr(getattr(node.target, "_schema", None), "name", "")
        if not (name.startswith("npu::") and name.endswith("_functional")):
            continue
        operator = getattr(torch.ops.npu, name[len("npu::") : -len("_functional")]).default
        schema = operator._schema
        written = [old for old, a in zip(node.args, schema.arguments, strict=False) if a.is_write]
        picks = {user.args[1]: user for user in node.users}
        news: list[Any] = [picks.get(len(schema.returns) + index) for index in range(len(written))]
        copies = [_copy_back(old, new, node) for old, new in zip(written, news, strict=True)]
        if len(schema.returns) == 1 or not copies or not all(copies):
            continue
        node.target = operator
        for old, new, back in zip(written, news, copies, strict=True):
            for gone in (back, new):
                gone.replace_all_uses_with(old)
                graph.erase_node(gone)
    return graph


def _copy_back(old: Node, new: Node | None, writer: Node) -> Any:
    """The `old.copy_(new)` that is the input's only use besides `writer`, if there is one."""
    others = [user for user in old.users if user is not writer]
    if old.op != "placeholder" or len(others) != 1:
        return None
    is_copy = others[0].target is torch.ops.aten.copy_.default and others[0].args == (old, new)
    return others[0] if is_copy else None


def _allocation_source(module: GraphModule) -> str:
    """For timing mode: a function that only allocates the graph's results."""
    lines = ["import math, torch", "def forward(self, *args):"]
    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if str(value := node.meta.get("val")).isidentifier() and isinstance(value, torch.SymInt):
            lines.append(f"    {value} = args[{index}]")
    results = []
    outputs: Any = module.graph.output_node().args[0]
    for output in outputs:
        value = output.meta.get("val") if isinstance(output, Node) else output
        if isinstance(value, torch.Tensor):
            value = f"torch.empty({list(value.shape)}, dtype={value.dtype}, device='npu')"
        results.append(str(value))
    return "\n".join([*lines, f"    return [{', '.join(results)}]"])


def _load(executor: Any, graph: Any, options: Any = None) -> None:
    loaded.append(graph)
    executor.outputs = len(graph.attr["_output_dtypes"].list.i)


def _run(executor: Any, *args: Any) -> list[None]:
    stream = torch.npu.current_stream().npu_stream  # type: ignore[attr-defined]
    shim.library.sim_count(shim.slot("GraphEngine"), stream, 0)
    return [None] * executor.outputs


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise SimulationError("Exporting and tuning Graph Engine's graphs are not simulated.")
