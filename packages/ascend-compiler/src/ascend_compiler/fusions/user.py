"""Turns a user's Pattern into a fusion."""

import inspect
import operator
from functools import partial
from itertools import chain
from types import CodeType
from typing import Any, cast

import torch
from torch import fx
from torch._inductor.pattern_matcher import KeywordArg
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    _ShapeEnvGuardError,
)

from ascend_compiler.fusing import Fusion, Replacements, Site
from ascend_compiler.keys import is_versioned
from ascend_compiler.matching import Call, Item, Named
from ascend_compiler.nodes import arguments, is_tensor, same_shape, val
from ascend_compiler.patterns import Pattern
from ascend_compiler.simplify import simplify
from ascend_compiler.source import render
from ascend_compiler.tracing import trace


def as_fusion(pattern: Pattern) -> tuple[Fusion, list[str]]:
    """Also returns text that changes when the pattern does, for cache keys."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    # Each number is traced as a value that occurs nowhere else, and found again by that value.
    inputs = [
        mode.from_tensor(x.detach(), static_shapes=True) if torch.is_tensor(x) else _marker(index)
        for index, x in enumerate(pattern.example)
    ]
    search, replacement = (trace(f, inputs, mode) for f in (pattern.search, pattern.replace))
    simplify(search.graph, mode)
    results: Any = search.graph.output_node().args[0]
    if len(results) != 1 or not is_tensor(results[0]) or results[0].op != "call_function":
        raise ValueError(f"Pattern {pattern.name!r}: search must compute and return one tensor")
    names: dict[Any, str] = {}
    for index, node in enumerate(search.graph.find_nodes(op="placeholder")):
        names[node if is_tensor(node) else _marker(index)] = str(index)
    used: set[str] = set()
    expression = _expression(results[0], names, used)
    if unused := [int(name) for name in names.values() if name not in used]:
        raise ValueError(
            f"Pattern {pattern.name!r}: search must pass argument {unused[0]} to a torch operator "
            "as it is, so that a match can tell its value"
        )
    code = [_code(function, set()) for function in (pattern.replace, pattern.when)]
    identity = [pattern.name, render(search).text, render(replacement).text, *code]
    return Fusion(pattern.name, None, expression, partial(_rewrite, pattern)), identity


def _marker(index: int) -> float:
    return 0.31830988 + index / 1024


def _code(value: Any, seen: set[Any]) -> str:
    """A function with its defaults, the values that it reads and the functions that it calls."""
    if isinstance(value, partial):
        parts = [value.func, *value.args, *chain(*value.keywords.items())]
    elif inspect.ismethod(value):
        parts = [value.__func__, value.__self__]
    elif inspect.iscode(value):
        parts = [value.co_code, value.co_names, *value.co_consts]
    elif (
        inspect.isfunction(value) and value not in seen and not is_versioned(value.__module__ or "")
    ):
        seen.add(value)
        scope = value.__globals__
        parts = [value.__code__, *(value.__defaults__ or ()), value.__kwdefaults__]
        parts += [cell.cell_contents for cell in value.__closure__ or ()]
        parts += [scope[name] for name in _names(value.__code__) if name in scope]
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    else:
        return str(getattr(value, "__name__", None) or repr(value))
    return f"({', '.join(_code(part, seen) for part in parts)})"


def _names(code: CodeType) -> list[str]:
    inner = (_names(constant) for constant in code.co_consts if inspect.iscode(constant))
    return [*code.co_names, *chain(*inner)]


def _expression(node: Any, names: dict[Any, str], used: set[str]) -> Any:
    if isinstance(node, list | tuple):
        return [_expression(item, names, used) for item in node]
    if node in names:
        used.add(names[node])
        return KeywordArg(names[node])
    if not isinstance(node, fx.Node):
        return node
    if node.target is operator.getitem:
        return Named(
            node.name, Item(_expression(node.args[0], names, used), cast(int, node.args[1]))
        )
    if not isinstance(node.target, OpOverload):
        raise ValueError(f"A pattern's search cannot contain {node.target}; use torch operators")
    given = {name: _expression(x, names, used) for name, x in arguments(node).items()}
    return Named(node.name, Call(node.target, **given))


def _rewrite(pattern: Pattern, site: Site, **captured: Any) -> Replacements | None:
    found = [captured[str(index)] for index in range(len(pattern.example))]
    values = [val(node) for node in found]
    if any(map(operator.ne, map(torch.is_tensor, values), map(torch.is_tensor, pattern.example))):
        return None
    assert site.mode.shape_env is not None
    try:
        # vLLM would drop a guard, so the answers must hold for every size that the graph may see.
        with site.mode.shape_env.error_on_new_guards():
            if pattern.when is not None and not pattern.when(*values):
                return None
            graph = trace(pattern.replace, values, site.mode).graph
    except (_ShapeEnvGuardError, GuardOnDataDependentSymNode):
        return None
    nodes = dict(zip(graph.find_nodes(op="placeholder"), found, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            raise ValueError(f"Pattern {pattern.name!r}: replace may use only tensors it is given")
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), nodes.__getitem__)
            nodes[node] = site.call(node.target, *args, **kwargs)
    new, old = nodes[graph.output_node().all_input_nodes[0]], val(site.anchor)
    if val(new).dtype != old.dtype or not same_shape(val(new).shape, old.shape):
        raise ValueError(
            f"Pattern {pattern.name!r}: replace gives {val(new).dtype} {list(val(new).shape)} "
            f"where search gives {old.dtype} {list(old.shape)}. Refuse such inputs with `when`."
        )
    return {site.anchor: new}
