"""Facts about one node of a traced graph: its value, its arguments and its effects."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

aten = torch.ops.aten
npu = torch.ops.npu

# Libraries whose operators touch only their arguments.
_SELF_CONTAINED = frozenset({"aten", "prims", "npu", "vllm_ir", "ascend_compiler"})
# These write to arguments, although their schemas do not say so.
_UNDECLARED_WRITERS = re.compile(
    r"npu::npu_(apply_rotary_pos_emb|kv_rmsnorm_rope_cache|mla_prolog(_v2)?)"
    r"|aten::(\w*batch_norm|instance_norm)|atb::.*"
)
_ALLOCATION = re.compile(r"aten::(new_)?empty\w*")


def val(node: Any) -> Any:
    """The fake value of a node. Constants stand for themselves."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(val(node), Tensor)


def name_of(node: Any) -> str:
    """`library::operator`, or "" for anything but a call of an operator."""
    target = getattr(node, "target", None)
    return target._schema.name if isinstance(target, OpOverload) else ""


def known(condition: Any) -> bool:
    """True for every size that the graph may see. Adds no guard, which a cache hit would lack."""
    return statically_known_true(condition)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return known(sym_eq(tuple(a), tuple(b)))


def fixed(size: Any) -> int | None:
    """The size, unless it varies from call to call."""
    return size if isinstance(size, int) else size.node.maybe_as_int()


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, in order. Tracing leaves out those at their default."""
    return {
        parameter.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(schema(node).arguments)
    }


def schema(node: Node) -> torch.FunctionSchema:
    assert isinstance(node.target, OpOverload)
    return node.target._schema


def is_view(node: Node) -> bool:
    """Whether the node only looks at its first argument, copying or casting it at most."""
    return isinstance(node.target, OpOverload) and node.target.is_view


def has_effects(node: Node) -> bool:
    """Whether the node may do more than compute its result."""
    if node.op != "call_function":
        return False
    if not isinstance(node.target, OpOverload):
        numeric = isinstance(val(node), torch.SymInt | torch.SymFloat | torch.SymBool)
        return not (numeric or node.target is operator.getitem)
    return (
        schema(node).is_mutable
        or not schema(node).returns
        or node.target.namespace not in _SELF_CONTAINED
        or _UNDECLARED_WRITERS.fullmatch(name_of(node)) is not None
    )


def writes(node: Node, argument: Node) -> bool:
    if not name_of(node) or _UNDECLARED_WRITERS.fullmatch(name_of(node)):
        return has_effects(node)
    return any(
        parameter.is_write and argument in pytree.tree_leaves(given)
        for parameter, given in zip(schema(node).arguments, arguments(node).values(), strict=True)
    )


def storages(node: Node) -> set[int]:
    tensors = (x for x in pytree.tree_leaves(val(node)) if isinstance(x, Tensor))
    return {x.untyped_storage()._cdata for x in tensors if x.layout == torch.strided}


def returns_an_input(node: Node) -> bool:
    return any(storages(node) & storages(source) for source in node.all_input_nodes)


def remove_dead(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not (node.users or has_effects(node) or node.is_impure()):
            graph.erase_node(node)


def count_kernels(graph: Graph) -> int:
    return sum(map(_launches, graph.nodes))


def _launches(node: Node) -> bool:
    if not name_of(node):
        return node.op == "call_function" and "triton_kernel_wrapper" in str(node.target)
    if _ALLOCATION.fullmatch(name_of(node)):
        return False
    return schema(node).is_mutable or (bool(storages(node)) and not returns_an_input(node))
