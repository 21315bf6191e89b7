"""Runs a Triton kernel in Triton's interpreter, in place on device memory.

The interpreter's own launcher copies the arguments, which breaks tables of pointers. It also
checks no address.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

from ascend_sim import shim, triton_arithmetic
from ascend_sim.errors import SimulationError
from ascend_sim.memory import Operand
from ascend_sim.shim import Memory

_MISSING = interpreter._MISSING

# From (owner's id, attribute) to (owner, value while interpreting, value otherwise).
_patches: dict[tuple[int, str], tuple[Any, Any, Any]] = {}
_patched_modules: set[str] = set()


class _Accesses:
    """Checks each load and store of one launch, and notes which arguments were written."""

    def __init__(self, storages: dict[Operand, range]) -> None:
        self.storages = storages
        self.written: set[Operand] = set()
        self.made_pointers = False

    def check(self, pointers: Any, mask: Any, writes: bool) -> None:
        addresses = pointers.data if mask is None else pointers.data[mask.data.astype(bool)]
        if not addresses.size:
            return
        first, last = int(addresses.min()), int(addresses.max())
        kinds = {shim.library.sim_memory_kind(address) for address in (first, last)}
        if not kinds <= {Memory.DEVICE, Memory.MAPPED}:
            raise SimulationError(f"{first:#x} to {last:#x} is not memory that the device can use.")
        if writes:
            self.written.update(o for o in self.storages if o.start <= first < o.end)
            held = all(any(a in r for r in self.storages.values()) for a in (first, last))
            if not (held or self.made_pointers):
                raise SimulationError(
                    f"A store to {first:#x} to {last:#x} is outside every tensor."
                )


def interpret(
    function: Any,
    grid: tuple[int, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    storages: dict[Operand, range],
) -> list[Operand]:
    """Returns the arguments that the kernel wrote."""
    bound = function.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    grid = (*grid, 1, 1)[:3]
    builder.accesses = accesses = _Accesses(storages)
    with _interpreting(), np.errstate(all="ignore"):
        body = _body(function.fn)
        arguments = {
            parameter.name: value if parameter.is_constexpr else _to_triton(value, parameter)
            for parameter, value in zip(function.params, bound.arguments.values(), strict=True)
        }
        builder.set_grid_dim(*grid)
        builder.execute_with_sub_vec_simulation(body, arguments, grid)
    return list(accesses.written)


@contextmanager
def _interpreting() -> Iterator[None]:
    """Apply the interpreter's patches of the language, which it would work out at every launch."""
    if not _patches:
        _mend_builder()
    for (_, name), (owner, value, _) in _patches.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for (_, name), (owner, _, original) in _patches.items():
            delattr(owner, name) if original is _MISSING else setattr(owner, name, original)


@cache
def _body(source: Callable[..., Any]) -> Callable[..., Any]:
    languages = (v for v in source.__globals__.values() if inspect.ismodule(v))
    if source.__module__ not in _patched_modules and {tl, tl.core} & set(languages):
        _patched_modules.add(source.__module__)
        for owner, name, original in interpreter._patch_lang(source)._changes:
            _patch(owner, name, getattr(owner, name), original)
        _patch(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    return interpreter.FunctionRewriter(source).rewrite_ast()


def _patch(owner: Any, name: str, value: Any, original: Any = None) -> None:
    original = getattr(owner, name, _MISSING) if original is None else original
    _patches[id(owner), name] = (owner, value, _patches.get((id(owner), name), [original])[-1])


def _to_triton(value: Any, parameter: Any) -> Any:
    if isinstance(value, bool):
        return tl.tensor(builder.get_int1(value), tl.int1)
    if isinstance(value, float):
        return tl.tensor(builder.get_fp32(value), tl.float32)
    if isinstance(value, int) and parameter.annotation_type == "i64":
        return tl.tensor(builder.get_int64(value), tl.int64)
    return interpreter._implicit_cvt(value)


def _mend_builder() -> None:
    _patch(triton.JITFunction, "__call__", lambda f, *args, **kw: _body(f.fn)(*args, **kw))
    for repair in triton_arithmetic.repairs():
        _patch(*repair)
    _patch(builder, "create_int_to_ptr", _make_pointers)
    for name, mask_position in (
        ("create_masked_load", 0),
        ("create_masked_store", 1),
        ("create_atomic_rmw", 1),
    ):
        _patch(builder, name, _checked(getattr(builder, name), mask_position))


def _checked(access: Callable[..., Any], mask_position: int) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        pointers, *rest = (arg for arg in args if isinstance(arg, TensorHandle))
        builder.accesses.check(pointers, rest[mask_position], writes=mask_position > 0)
        return access(*args)

    return checked


def _make_pointers(addresses: Any, kind: Any) -> Any:
    builder.accesses.made_pointers = True
    return builder.create_bitcast(addresses, kind)
