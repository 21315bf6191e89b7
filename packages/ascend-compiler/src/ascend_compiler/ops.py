"""Our kernels as torch operators, so that they can be nodes of a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ascend_compiler.kernels import norm_quant, rope, swiglu

KERNELS = (rope.rope_kernel, swiglu.swiglu_kernel, norm_quant.norm_quant_kernel)

# The function behind each operator. Generated code calls it directly, which spares the dispatcher.
FUNCTIONS: dict[OpOverload, Callable[..., Any]] = {}


def define(
    function: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    mutates: Sequence[str] = (),
    opaque: bool = False,
) -> OpOverload:
    """An `opaque` operator has effects beyond its arguments, so nothing is moved across it."""
    library = "ascend_compiler_opaque" if opaque else "ascend_compiler"
    name = f"{library}::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=mutates))
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, fake)
    operator = getattr(getattr(torch.ops, library), function.__name__).default
    FUNCTIONS[operator] = function
    return operator


def fake_rope(q: Tensor, k: Tensor, *args: Any) -> tuple[Tensor, ...]:
    head_size = args[7]
    return tuple(x.new_empty((x.shape[0], x.shape[1] // head_size, head_size)) for x in (q, k))


def _fake_swiglu(gate: Tensor, up: Tensor, scale: Tensor | None, *_: Any) -> Tensor:
    return gate.new_empty(gate.shape, dtype=gate.dtype if scale is None else torch.int8)


ROPE = define(rope.rope, fake_rope)
ROPE_AND_CACHE = define(rope.rope_and_cache, fake_rope, mutates=("key_cache", "value_cache"))
SWIGLU = define(swiglu.swiglu, _fake_swiglu)
NORM_QUANT = define(
    norm_quant.norm_quant,
    lambda x, residual, weight, bias, eps, scale, *_: [
        out for out in norm_quant.outputs(x, residual, scale) if out is not None
    ],
)
