"""Which nodes may share memory, and who could notice. Graphs here keep their in-place operators."""

import operator
from collections.abc import Iterable

from torch.fx import Node

from ascend_compiler.nodes import (
    has_effects,
    is_view,
    name_of,
    returns_an_input,
    schema,
    storages,
    writes,
)


def aliases(*nodes: Node) -> set[Node]:
    """The nodes, and all that may share memory with them through the graph's own operators."""
    found, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        linked = {source for source in node.all_input_nodes if _may_return(node, source)}
        linked |= {user for user in node.users if _may_return(user, node)}
        pending += linked - found
        found |= linked
    return found


def derived_aliases(node: Node) -> set[Node]:
    """The node, and the aliases made from it."""
    made = (derived_aliases(user) for user in node.users if _may_return(user, node))
    return {node}.union(*made)


def is_written(family: Iterable[Node], after: Node) -> bool:
    return any(user > after and writes(user, node) for node in family for user in node.users)


def is_temporary(x: Node, last_user: Node) -> bool:
    """Whether nothing after `last_user` can see x's memory, except through its result."""
    family = aliases(x) - derived_aliases(last_user)
    return not any(map(_is_input, family)) and all(
        user <= last_user for node in family for user in node.users
    )


def is_needless_copy(copy: Node, source: Node) -> bool:
    """Whether nobody could tell if the two were the same memory."""
    copies = derived_aliases(copy)
    sources = aliases(source) - copies
    if is_written(copies | sources, after=copy):
        return False
    if any(map(_is_external, sources)):
        # Another input, or an opaque operator's state, may be the same memory.
        later = (node for node in copy.graph.nodes if node > copy)
        return not _is_returned(copies) and not any(map(_may_write_outside, later))
    return not (_is_returned(copies) and _is_returned(sources))


def _is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def _is_opaque(node: Node) -> bool:
    return has_effects(node) and not name_of(node).startswith("aten::")


def _is_external(node: Node) -> bool:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return _is_input(node) or _is_opaque(maker)


def _is_returned(family: Iterable[Node]) -> bool:
    return any(user.op == "output" for node in family for user in node.users)


def _may_write_outside(node: Node) -> bool:
    if not has_effects(node):
        return False
    written = [source for source in node.all_input_nodes if writes(node, source)]
    return _is_opaque(node) or any(map(_is_external, aliases(*written)))


def _may_return(node: Node, source: Node) -> bool:
    if node.target is operator.getitem:
        # The results of one operator are separate tensors, unless they are views.
        return is_view(source) or returns_an_input(source)
    if is_view(node):
        return source is node.args[0]
    if name_of(node) and any(result.alias_info for result in schema(node).returns):
        return writes(node, source)
    return bool(storages(node) & storages(source))
