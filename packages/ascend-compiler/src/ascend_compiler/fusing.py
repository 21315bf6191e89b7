"""Applies fusions to a traced graph, wherever that cannot change what the graph computes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.pattern_matcher import Match, PatternExpr
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ascend_compiler.aliasing import derived_aliases, is_written
from ascend_compiler.editing import Editor, UnknownSizesError
from ascend_compiler.nodes import has_effects, is_view, known, same_shape, val
from ascend_compiler.simplify import simplify
from ascend_core import Chip, Kernel, current_chip

# Old node -> new node. For an operator with several results, a new node or None for each.
Replacements = Mapping[Node, Node | Sequence[Node | None]]


@dataclass(frozen=True)
class Fusion:
    """`rewrite(site, **captured)` adds the fused nodes, or returns None to leave a match alone."""

    name: str
    option: str | None  # the switch in Options
    pattern: PatternExpr
    rewrite: Callable[..., Replacements | None]


def fusion(
    name: str, option: str, pattern: PatternExpr
) -> Callable[[Callable[..., Replacements | None]], Fusion]:
    return lambda rewrite: Fusion(name, option, pattern, rewrite)


@dataclass
class Verdicts:
    """The Triton kernels that fusions asked about. A cached graph holds for the same answers."""

    asked: dict[str, bool] = field(default_factory=dict)

    def usable(self, kernel: Kernel, device: torch.device) -> bool:
        with _disable_current_modes():
            self.asked[kernel.name] = kernel.usable(device)
        return self.asked[kernel.name]


class Site(Editor):
    """One match, and what the device under it can do."""

    def __init__(self, anchor: Node, match: Match, mode: FakeTensorMode, verdicts: Verdicts):
        super().__init__(anchor, mode)
        self.covered = set(match.nodes)  # a rewrite adds any other node that it takes over
        self._verdicts = verdicts
        values = pytree.tree_leaves([val(node) for node in (anchor, *anchor.all_input_nodes)])
        self.device = next(x.device for x in values if isinstance(x, torch.Tensor))

    @property
    def chip(self) -> Chip:
        return current_chip()

    def takes(self, *tensors: Any) -> bool:
        """Whether these are non-empty NPU tensors of one floating type that the chip has."""
        values = [val(tensor) for tensor in tensors]
        return self.device.type == "npu" and all(
            isinstance(x, torch.Tensor)
            and (x.device, x.dtype) == (self.device, values[0].dtype)
            and x.dtype in self.chip.dtypes
            and 1 <= x.dim() <= 8
            and known(x.numel() > 0)
            for x in values
        )

    def can_launch(self, kernel: Kernel) -> bool:
        """Ask this last: the first time, it checks the kernel on the device."""
        return self.device.type == "npu" and self._verdicts.usable(kernel, self.device)


def fuse(
    graph: Graph, fusions: Iterable[Fusion], mode: FakeTensorMode, verdicts: Verdicts
) -> Counter[str]:
    """Returns how often each fusion fired. A later fusion sees the results of earlier ones."""
    fired = simplify(graph, mode)
    for each in fusions:
        count = sum(_attempt(each, node, mode, verdicts) for node in list(reversed(graph.nodes)))
        if count:
            fired[each.name] += count
            simplify(graph, mode)
    return fired


def _attempt(each: Fusion, anchor: Node, mode: FakeTensorMode, verdicts: Verdicts) -> bool:
    if anchor._erased or not isinstance(match := each.pattern.match(anchor), Match):
        return False
    site = Site(anchor, match, mode, verdicts)
    try:
        replacements = _by_tensor(each.rewrite(site, **match.kwargs) or {})
    except UnknownSizesError:
        replacements = {}
    applies = bool(replacements) and _is_safe(site, replacements)
    if applies:
        for node in _early_users(site, replacements):
            anchor.prepend(node)
        for old, new in replacements.items():
            site.replace(old, new)
    for node in sorted({*site.added, *(site.covered if applies else ())}, reverse=True):
        if not node.users and (node in site.covered or not (applies and has_effects(node))):
            node.graph.erase_node(node)
    return applies


def _by_tensor(replacements: Replacements) -> dict[Node, Node]:
    found = {}
    for old, new in replacements.items():
        if isinstance(new, Node):
            found[old] = new
        else:
            items: list[Any] = list(old.users)
            found |= {item: new[item.args[1]] for item in items if new[item.args[1]] is not None}
    return found


def _is_safe(site: Site, replacements: dict[Node, Node]) -> bool:
    # The fused nodes read their inputs at the anchor, later than the matched ones did.
    node = min(site.covered)
    while node is not site.anchor:
        if node not in site.covered and node not in site.added and has_effects(node):
            return False
        node = node.next

    # Something that the fused operator does not give may still be needed.
    gone = set(replacements)
    for node in sorted(site.covered, reverse=True):
        if gone.issuperset(node.users):
            gone.add(node)
        elif node not in gone and not is_view(node):
            return False

    early = _early_users(site, replacements)
    if any(node in site.added or not is_view(node) for node in early):
        return False

    for old, new in replacements.items():
        # With other strides a reshape may copy, and a write to it would be lost.
        restrided = not same_shape(val(old).stride(), val(new).stride())
        if restrided and is_written(derived_aliases(old), after=old):
            return False
    return True


def _early_users(site: Site, replacements: dict[Node, Node]) -> list[Node]:
    """Nodes that stay and need a replaced value before the anchor. They must move."""
    found: set[Node] = set()
    pending = list(replacements)
    while pending:
        users = [u for u in pending.pop().users if u < site.anchor and u not in found]
        found.update(users)
        pending += users
    needed = found - site.covered
    for node in sorted(found & site.covered, reverse=True):
        if node not in replacements and any(
            user in needed or (user > site.anchor and user not in replacements)
            for user in node.users
        ):
            needed.add(node)
    return sorted(needed)
