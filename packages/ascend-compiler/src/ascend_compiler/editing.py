"""Changes a traced graph, keeping the fake values of its nodes true."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx import Node

from ascend_compiler.nodes import aten, fixed, is_view, same_shape, storages, val
from ascend_compiler.tracing import pretending


class UnknownSizesError(Exception):
    """A reshape needs varying sizes that no node at hand has."""


class Editor:
    """Inserts nodes just before `anchor`."""

    def __init__(self, anchor: Node, mode: FakeTensorMode) -> None:
        self.anchor = anchor
        self.mode = mode
        self.added: list[Node] = []

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(target, args, kwargs)
        self._evaluate(node)
        self.added.append(node)
        return node

    def results(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Node]:
        """Calls an operator that returns several tensors."""
        node = self.call(target, *args, **kwargs)
        return [self.call(operator.getitem, node, index) for index in range(len(val(node)))]

    def reshape(self, x: Node, shape: Sequence[Any], *sized: Node) -> Node:
        """All varying sizes but one must be inputs of the graph, or sizes of x or of `sized`."""
        if same_shape(val(x).shape, shape):
            return x
        sizes: list[Any] = [fixed(size) for size in shape]
        varying = [dim for dim, size in enumerate(sizes) if size is None]
        for dim in varying:
            inferable = len(varying) == 1 and 0 not in sizes
            sizes[dim] = -1 if inferable else self._size(shape[dim], *sized, x)
        if sizes.count(-1) > 1:
            raise UnknownSizesError(shape)
        return self.call(aten.reshape.default, x, sizes)

    def replace(self, old: Node, new: Node) -> None:
        """Leaves `old` without users."""
        users = old.replace_all_uses_with(new)
        if storages(old) != storages(new):
            self._refresh_views(users)

    def _refresh_views(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if is_view(node) or node.target is operator.getitem:
                self._evaluate(node)
                self._refresh_views(list(node.users))

    def _evaluate(self, node: Node) -> None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), val)
        assert callable(node.target) and self.mode.shape_env is not None
        with pretending(self.mode), self.mode.shape_env.suppress_guards():
            node.meta["val"] = node.target(*args, **kwargs)

    def _size(self, size: torch.SymInt, *tensors: Node) -> Node | int:
        for node in self.anchor.graph.find_nodes(op="placeholder"):
            if isinstance(val(node), torch.SymInt) and val(node).node.expr == size.node.expr:
                return node
        for node in tensors:
            for dim, other in enumerate(val(node).shape):
                if same_shape([other], [size]):
                    return self.call(aten.sym_size.int, node, dim)
        return -1
