"""The pieces that patterns are written with, added to those of torch's pattern matcher.

They match by schema, so that an argument at its default equals one that is spelt out. How many
users a node has is left to `fusing`, which knows what a rewrite replaces.
"""

import operator
from typing import Any

from torch._inductor.pattern_matcher import (
    FailedMatch,
    KeywordArg,
    Match,
    MatchContext,
    PatternExpr,
)
from torch._ops import OpOverload
from torch.fx import Node

from ascend_compiler.nodes import arguments, aten, name_of, same_shape, schema, val

Result = Match | FailedMatch
NO_MATCH = FailedMatch("no match")


class Call(PatternExpr):
    """A call of `library::operator` in any overload. Arguments not given must be at their default.

    Naming operators by text lets a pattern mention those of a library that is not installed.
    """

    def __init__(self, name: str | OpOverload, /, *args: Any, **kwargs: Any) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs

    def _match(self, node: Any, ctx: MatchContext) -> Result:
        if not isinstance(node, Node) or self.name not in (name_of(node), node.target):
            return NO_MATCH
        parameters = schema(node).arguments
        if len(self.args) > len(parameters):
            return NO_MATCH
        rest = (self.kwargs.get(p.name, p.default_value) for p in parameters[len(self.args) :])
        wanted = [*self.args, *rest]
        return _covering(node, _each(self, wanted, list(arguments(node).values()), ctx))


class Item(PatternExpr):
    """One of an operator's several results."""

    def __init__(self, pattern: PatternExpr, index: int) -> None:
        self.pattern, self.index = pattern, index

    def _match(self, node: Any, ctx: MatchContext) -> Result:
        if getattr(node, "target", None) is not operator.getitem or node.args[1] != self.index:
            return NO_MATCH
        return _covering(node, self.pattern._match(node.args[0], ctx))


class AnyOf(PatternExpr):
    """The first of several spellings that matches."""

    def __init__(self, *patterns: PatternExpr) -> None:
        self.patterns = patterns

    def _match(self, node: Any, ctx: MatchContext) -> Result:
        return next(
            filter(None, (pattern._match(node, ctx) for pattern in self.patterns)), NO_MATCH
        )


class Named(PatternExpr):
    """Also captures the node that `pattern` matches."""

    def __init__(self, name: str, pattern: PatternExpr) -> None:
        self.parts = (pattern, KeywordArg(name))

    def _match(self, node: Any, ctx: MatchContext) -> Result:
        return _each(self, self.parts, (node, node), ctx)


class Reshaped(PatternExpr):
    """`pattern` behind any number of reshapes, none included."""

    def __init__(self, pattern: PatternExpr, *, keeping_rows: bool = False) -> None:
        self.pattern, self.keeping_rows = pattern, keeping_rows

    def _match(self, node: Any, ctx: MatchContext) -> Result:
        if getattr(node, "target", None) not in (aten.reshape.default, aten.contiguous.default):
            return self.pattern._match(node, ctx)
        if self.keeping_rows and not same_shape(val(node).shape[-1:], val(node.args[0]).shape[-1:]):
            return NO_MATCH
        return _covering(node, self._match(node.args[0], ctx))


def either_way(name: str, a: PatternExpr, b: PatternExpr) -> AnyOf:
    """An operator whose two operands may come in any order."""
    return AnyOf(Call(name, a, b), Call(name, b, a))


def maybe_cast(pattern: PatternExpr, dtype: str) -> AnyOf:
    """Captures the type under the name `dtype`, if there is a cast."""
    return AnyOf(Call(aten.to.dtype, pattern, KeywordArg(dtype)), pattern)


def _covering(node: Node, match: Result) -> Result:
    if isinstance(match, Match):
        match.nodes.append(node)
    return match


def _each(parent: PatternExpr, patterns: Any, values: Any, ctx: MatchContext) -> Result:
    if not isinstance(values, list | tuple) or len(patterns) != len(values):
        return NO_MATCH
    match = Match(ctx, parent)
    for pattern, value in zip(patterns, values, strict=True):
        if isinstance(pattern, list | tuple):
            part = _each(parent, pattern, value, ctx)
        elif isinstance(pattern, PatternExpr):
            part = pattern._match(value, ctx)
        elif isinstance(value, Node) or value != pattern:
            return NO_MATCH
        else:
            continue
        if not isinstance(part, Match):
            return NO_MATCH
        try:
            match.extend(part)
        except FailedMatch:  # one name was captured for two different nodes
            return NO_MATCH
    return match
