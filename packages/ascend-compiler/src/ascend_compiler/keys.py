"""Everything that generated code depends on."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import sympy
import torch

from ascend_core import current_chip, digest, fingerprint

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Functions from anywhere else are traced through, and their code is in no fingerprint.
_VERSIONED = frozenset({"torch", "torch_npu", "builtins", "math", "operator", "_operator"})


def is_versioned(module: str) -> bool:
    return module.partition(".")[0] in _VERSIONED


def environment(device: torch.device) -> dict[str, Any]:
    """The chip, CANN, the libraries and this package's own code."""
    operators = sorted(current_chip().operators) if device.type == "npu" else []
    return fingerprint(device) | {"operators": operators, "ascend_compiler": _own_code()}


@cache
def _own_code() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])


def modes(device: torch.device) -> list[Any]:
    """Global state that changes what a graph traces to."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return [torch.get_default_dtype(), torch.is_grad_enabled(), autocast]


def describe(inputs: Sequence[Any], guards: Iterable[sympy.Basic]) -> str:
    """Types, sizes and strides, with symbols numbered by first use and given their ranges.

    `guards` is what else was assumed of them: `x[:m * n]` may be all of x under one, and not under
    the next.
    """
    symbols: dict[sympy.Symbol, sympy.Symbol] = {}
    ranges = []

    def number(value: Any) -> str:
        if not isinstance(value, _SYMBOLIC):
            return repr(value)
        node: Any = value.node
        expression = node.expr
        for symbol in sorted(expression.free_symbols - symbols.keys(), key=str):
            symbols[symbol] = sympy.Symbol(f"n{len(symbols)}")
            ranges.append(node.shape_env.var_to_range.get(symbol))
        return str(expression.xreplace(symbols))

    def one(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            layout = [*value.shape, *value.stride()] if value.layout == torch.strided else []
            return f"{value.dtype} {value.device!r} {value.requires_grad} {[*map(number, layout)]}"
        if isinstance(value, (*_SYMBOLIC, int, float, str, type(None))):
            return number(value)
        return type(value).__name__  # opaque, such as vLLM's layer names

    lines = [*map(one, inputs), str(ranges)]
    return "\n".join(lines + sorted(str(guard.xreplace(symbols)) for guard in guards))
