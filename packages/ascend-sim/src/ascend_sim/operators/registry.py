"""Finds an operator's reference, binds a call to it and stores its results."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from ascend_sim.operators.contract import PLAIN_FORMATS, Call, Device, poison
from ascend_sim.operators.dtypes import lacking

# Gives the results in the schema's order; None stands for an undefined one.
Compute = Callable[[], Any]
Definition = TypeVar("Definition", bound=Callable[..., Compute])

EVERY_CHIP = "duo a2 a3 a5"
A2_ONWARD = "a2 a3 a5"


@dataclass(frozen=True)
class Operator:
    """`define(call, **arguments)` checks the metadata and returns the arithmetic."""

    define: Callable[..., Compute]
    modelled: frozenset[str]
    source: str
    chips: tuple[str, ...]
    nz: tuple[str, ...]
    host: tuple[str, ...]
    writes: tuple[str, ...]
    spelling: dict[str, str]
    renamed: dict[str, str]


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str,
    chips: str,
    *,
    source: str = "",
    also: str = "",
    nz: str = "",
    host: str = "",
    writes: str = "",
    spelling: dict[str, str] | None = None,
) -> Callable[[Definition], Definition]:
    """Register a reference for every overload of `name`.

    The reference models the arguments in its signature and those in `also`; any other must keep
    its default. Only those in `nz` may be in FRACTAL_NZ format and only those in `host` may be
    CPU tensors. `writes` lists the inputs it overwrites. `source` defaults to the page of that
    name in the Ascend/op-plugin documentation. `spelling` gives the schema's name for each
    parameter that it names differently, so that sibling operators can share a reference.
    """

    def register(define: Definition) -> Definition:
        OPERATORS[name if "::" in name else f"npu::{name}"] = Operator(
            define,
            frozenset(_taken(define) + also.split()),
            source or f"op-plugin torch_npu-{name}.md",
            chips=tuple(chips.split()),
            nz=tuple(nz.split()),
            host=tuple(host.split()),
            writes=tuple(writes.split()),
            spelling=spelling or {},
            renamed={theirs: ours for ours, theirs in (spelling or {}).items()},
        )
        return define

    return register


def find(name: str) -> Operator | None:
    """The reference for a name such as "npu::npu_rms_norm" or "npu::npu_x.out"."""
    return OPERATORS.get(name.partition(".")[0])


@dataclass(frozen=True)
class Kernel:
    """A call that passed its metadata checks. It can run many times, as in a graph."""

    call: Call
    compute: Compute

    def __call__(self, outputs: Any) -> None:
        """Read the inputs as they are now, and fill `outputs`: views of the call's results."""
        results = _flatten(self.compute())
        for index, output in enumerate(_flatten(outputs)):
            if not isinstance(output, Tensor):
                continue
            result = results[index] if index < len(results) else None
            if result is None:
                poison(output)
                continue
            if output.shape != result.shape or output.dtype != result.dtype:
                self.call.fail(
                    f"output {index}",
                    f"must be {result.dtype} of shape {tuple(result.shape)}",
                    f"{output.dtype} of shape {tuple(output.shape)}",
                )
            output.copy_(result)


def prepare(
    schema: torch.FunctionSchema, args: Sequence[Any], kwargs: dict[str, Any], device: Device
) -> Kernel:
    """Check all that can be known of a call without reading device memory."""
    op = OPERATORS[schema.name]
    call = Call(schema.name.partition("::")[2], op.source, device, op.spelling)
    if device.chip not in op.chips:
        call.fail("chip", f"must be one of {list(op.chips)}", device.chip)
    names, defaults, others = _parameters(schema)
    call.arguments = defaults.copy()
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        if name in others:
            call.models(not isinstance(value, Tensor) and value in (None, others[name]), name)
        elif (name := op.renamed.get(name, name)) in defaults:
            call.arguments[name] = _bind(call, op, name, value)
    return Kernel(call, op.define(call, **{n: call.arguments.get(n) for n in _taken(op.define)}))


def _bind(call: Call, op: Operator, name: str, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, (list, tuple)):
        if value and not isinstance(value[0], Tensor):
            return list(value)
        return [_bind(call, op, name, item) for item in value] or None
    if not isinstance(value, Tensor):
        return value
    if value.dtype in lacking(call.chip):
        call.fail(name, "must have a dtype that this chip supports", value.dtype)
    if value.device.type == "cpu":
        call.require(name in op.host, name, "must be on the NPU", "a CPU tensor")
        call.on_host.add(name)
        # The host reads it during the launch, so a graph keeps today's values.
        return value.clone()
    call.formats[name] = found = call.device.format_of(value)
    if found not in PLAIN_FORMATS and name not in op.nz:
        call.fail(name, "must be in ND format", f"format {found}")
    return call.device.view(value)


# All names in order, the modelled arguments' defaults, and the defaults that others must keep.
_Parameters = tuple[list[str], dict[str, Any], dict[str, Any]]
_SCHEMAS: dict[tuple[str, str], _Parameters] = {}


def _parameters(schema: torch.FunctionSchema) -> _Parameters:
    key = (schema.name, schema.overload_name)
    if key not in _SCHEMAS:
        op, defaults, others = OPERATORS[schema.name], {}, {}
        for argument in schema.arguments:
            if (name := op.renamed.get(argument.name, argument.name)) in op.modelled:
                defaults[name] = argument.default_value
            elif not argument.is_out:
                others[argument.name] = argument.default_value
        _SCHEMAS[key] = [argument.name for argument in schema.arguments], defaults, others
    return _SCHEMAS[key]


@cache
def _taken(define: Callable[..., Compute]) -> list[str]:
    return list(inspect.signature(define).parameters)[1:]


def _flatten(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]
