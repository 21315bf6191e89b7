"""Removes what does nothing, and gives one spelling to what has many."""

import operator
from collections import Counter
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node

from ascend_compiler.aliasing import is_needless_copy, is_temporary
from ascend_compiler.editing import Editor
from ascend_compiler.nodes import (
    arguments,
    aten,
    fixed,
    is_tensor,
    is_view,
    name_of,
    remove_dead,
    returns_an_input,
    same_shape,
    val,
)

_SPELT_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
_IMPLIED_RESHAPES = {
    aten.view_as.default,
    aten.reshape_as.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
}
_CASTS = {
    aten.to.dtype,
    aten.to.device,
    aten.to.dtype_layout,
    aten.to.other,
    aten.type_as.default,
    aten._to_copy.default,
}
_SPLITS = {aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default, aten.chunk.default}
_WHOLE_IF_SAME_SHAPE = {
    aten.alias.default,
    aten.expand.default,
    aten.reshape.default,
    aten.slice.Tensor,
}
_OUT_OF_PLACE = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.silu_.default: aten.silu.default,
}


def can_rewrite(graph: Graph) -> bool:
    """After `x.t_()` and its kin, a node's shape and strides depend on when one looks.

    And `as_strided` reads memory in an order that a fused operator need not keep.
    """
    if any(name_of(node).startswith("aten::as_strided") for node in graph.nodes):
        return False
    reshaping = (n for n in graph.nodes if torch.Tag.inplace_view in getattr(n.target, "tags", ()))
    return all(node.target is aten.detach_.default for node in reshaping)


def simplify(graph: Graph, mode: FakeTensorMode) -> Counter[str]:
    """Returns how many no-ops of each kind were removed."""
    removed: Counter[str] = Counter()
    remove_dead(graph)
    for node in list(graph.nodes):
        if not (node.op == "call_function" and node.args and isinstance(node.args[0], Node)):
            continue
        if not is_tensor(node):
            continue
        editor = Editor(node, mode)
        respelt = _respelt(node, node.args[0], editor) or node
        source = respelt
        for name, find in _NO_OPS.items():
            if respelt in (node, *editor.added) and (found := find(respelt, respelt.args[0])):
                source = found
                removed[name] += 1
                break
        if source is not node:
            editor.replace(node, source)
            graph.erase_node(node)
    remove_dead(graph)
    return removed


def _respelt(node: Any, x: Node, editor: Editor) -> Node | None:
    target, out = node.target, val(node)
    if target in _SPELT_RESHAPES or target in _IMPLIED_RESHAPES:
        return _as_one_reshape(node, x, editor)
    if target in _CASTS and val(x).device == out.device:
        given = arguments(node)
        plain = given.get("memory_format") is None and not given.get("pin_memory")
        copies = given.get("copy", target is aten._to_copy.default) and val(x).dtype == out.dtype
        if plain and not copies:
            node.target, node.args, node.kwargs = aten.to.dtype, (x, out.dtype), {}
    elif target is aten.permute.default:
        order = arguments(node)["dims"]
        moved = [dim for dim, source in enumerate(order) if source % out.dim() != dim]
        if len(moved) == 2:
            node.target, node.args = aten.transpose.int, (x, *moved)
    elif target is aten.narrow.default:
        _, dim, start, length = node.args
        if isinstance(start, int) and isinstance(length, int) and start >= 0:
            node.target, node.args = aten.slice.Tensor, (x, dim, start, start + length)
    elif target is operator.getitem and x.target in _SPLITS:
        dim, parts = arguments(x)["dim"], val(x)
        sizes: list[Any] = [fixed(part.shape[dim]) for part in parts]
        sizes = sizes[: node.args[1] % len(parts) + 1]
        if None not in sizes:
            return editor.call(aten.slice.Tensor, x.args[0], dim, sum(sizes[:-1]), sum(sizes))
    elif target in _OUT_OF_PLACE and is_temporary(x, node):
        result = editor.call(_OUT_OF_PLACE[target], *node.args, **node.kwargs)
        return result if val(result).dtype == out.dtype else None
    return None


def _as_one_reshape(node: Node, x: Node, editor: Editor) -> Node | None:
    """Unlike `view`, `reshape` also takes the strides that a fused operator leaves."""
    inner = x.args[0] if x.target is aten.reshape.default else None
    if isinstance(inner, Node) and (returns_an_input(x) or is_needless_copy(x, inner)):
        source = inner
    else:
        source = x
    if node.target in _SPELT_RESHAPES:
        if source is not x:
            return editor.call(aten.reshape.default, source, node.args[1])
        node.target = aten.reshape.default
        return None
    if sum(fixed(size) is None for size in val(node).shape) > 1:
        return None
    return editor.reshape(source, val(node).shape)


def _whole_view(node: Any, x: Any) -> Node | None:
    if node.target in _WHOLE_IF_SAME_SHAPE:
        return x if same_shape(val(x).shape, val(node).shape) else None
    if node.target is aten.to.dtype:
        return x if len(node.args) == 2 and val(x).dtype == val(node).dtype else None
    if node.target is aten.detach.default:
        switches = node.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        only_read = not any(user.op == "output" or is_view(user) for user in node.users)
        untracked = only_read and not (torch.is_grad_enabled() or switches)
        return x if untracked or not val(x).requires_grad else None
    if node.target is aten.dropout.default:
        return x if node.args[1] == 0 or not node.args[2] else None
    if node.target is aten.transpose.int and x.target is node.target:
        rank = max(val(x).dim(), 1)
        first, second = ({dim % rank for dim in swap.args[1:]} for swap in (x, node))
        return x.args[0] if first == second else None
    return None


def _needless_clone(node: Node, x: Any) -> Node | None:
    times_one = node.target is aten.mul.Tensor and node.args[1] == 1
    if not (times_one or node.target is aten.clone.default):
        return None
    # Someone who asks for a memory format may rely on it, whatever the fake strides say.
    if node.kwargs.get("memory_format") not in (None, torch.preserve_format):
        return None
    return x if _stored_alike(val(x), val(node)) and is_needless_copy(node, x) else None


def _stored_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A part of a tensor is not stored like its clone, which lets the rest be freed."""
    forms = [(x.dtype, x.is_conj(), x.is_neg()) for x in (a, b)]
    places = [(*x.stride(), x.storage_offset(), x.untyped_storage().nbytes()) for x in (a, b)]
    return forms[0] == forms[1] and same_shape(*places)


def _self_copy(node: Any, to: Any) -> Node | None:
    if node.target is not aten.copy_.default or not is_tensor(source := node.args[1]):
        return None
    if _same_view(to, source):
        return to
    # The last step of an in-place collective: a copy from one temporary over another.
    received = name_of(source) == "_c10d_functional::wait_tensor" and len(source.users) == 1
    alike = val(to).dtype == val(source).dtype and same_shape(val(to).shape, val(source).shape)
    return source if received and alike and is_temporary(to, node) else None


def _same_view(a: Any, b: Any) -> bool:
    if a is b:
        return True
    exact = (aten.slice.Tensor, aten.select.int, aten.transpose.int)
    alike = a.target in exact and a.target is b.target and a.args[1:] == b.args[1:]
    return alike and _same_view(a.args[0], b.args[0])


_NO_OPS = {"no-op view": _whole_view, "no-op clone": _needless_clone, "self-copy": _self_copy}
