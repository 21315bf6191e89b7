"""From any FX graph or function to a graph of operators, without running anything.

Tracing stops above the dispatcher and decomposes nothing: `silu`, `linear` and attention stay the
single operators that eager mode launches, and in-place operators stay in place.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, tracing
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._ops import HigherOrderOperator, OperatorBase, OpOverloadPacket
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

# vLLM's overloads that may reuse their inputs' memory. Their callers use only the results.
_DONATING = re.compile(r"vllm_ir\.\w+\.maybe_inplace")
# Functions that may yield no tensor, but whose effect is recorded or is none at run time.
_UNDERSTOOD = {
    getattr,
    operator.getitem,
    operator.setitem,
    torch.Size,
    torch._C._log_api_usage_once,
    torch._C._set_grad_enabled,
    torch._check,
    torch._check_is_size,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
}


class UntraceableError(Exception):
    """The graph does something that is no operator, such as switching streams."""


def is_wrapper(target: Any) -> bool:
    """Checkpointing, custom autograd functions and the like, which only AOT autograd unwraps."""
    traceable = (torch.ops.higher_order.cond, triton_kernel_wrapper_mutation)
    return isinstance(target, HigherOrderOperator) and target not in traceable


def faked(inputs: Sequence[Any]) -> tuple[FakeTensorMode, list[Any]]:
    """The inputs in one fake mode. vLLM makes a new mode for each size that it compiles."""
    modes = (x.fake_mode for x in inputs if isinstance(x, FakeTensor))
    context = TracingContext.try_get()
    found = next(modes, context.fake_mode if context else None)
    mode = found or FakeTensorMode(shape_env=ShapeEnv())

    fakes: list[Any] = []
    seen = set()
    for x in inputs:
        if isinstance(x, torch.Tensor):
            if getattr(x, "fake_mode", None) is not mode:
                x = mode.from_tensor(x, static_shapes=True)
            if id(x) in seen:  # the tracer would take the two inputs for one
                x = x.detach().requires_grad_(x.requires_grad)
            seen.add(id(x))
        fakes.append(x)
    return mode, fakes


@contextmanager
def pretending(mode: FakeTensorMode) -> Iterator[None]:
    """Operators called inside work out shapes only."""
    assert mode.shape_env is not None
    with (
        tracing(TracingContext(mode)),
        mode,
        patch.object(mode, "allow_non_fake_inputs", True),  # tensors that a graph holds itself
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        enable_python_dispatcher(),
    ):
        yield


def trace(
    function: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode
) -> fx.GraphModule:
    """The traced graph returns the leaves of the function's result, as a tuple."""
    call = _Runner(function).run if isinstance(function, fx.GraphModule) else function

    def flat(*args: Any) -> tuple[Any, ...]:
        return tuple(pytree.tree_leaves(call(*args)))

    # Restores the gradient mode, which a graph may switch for good.
    with pretending(mode), torch.set_grad_enabled(torch.is_grad_enabled()):
        traced = proxy_tensor.make_fx(flat, pre_dispatch=True)(*inputs)
    traced.graph.set_codegen(fx.CodeGen())
    for placeholder, value in zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True):
        placeholder.meta["val"] = value
    output: Any = traced.graph.output_node()
    output.args = (tuple(output.args[0]),)
    return traced


def _is_side_effect(node: fx.Node) -> bool:
    values = pytree.tree_leaves(node.meta.get("example_value", node.meta.get("val")))
    if any(isinstance(value, torch.Stream | torch.Event) for value in values):
        return True
    recorded = isinstance(node.target, OperatorBase | OpOverloadPacket)
    if node.op != "call_function" or node.users or recorded or node.target in _UNDERSTOOD:
        return False
    return not any(isinstance(value, (torch.Tensor, *py_sym_types)) for value in values)


class _Runner(fx.Interpreter):
    """Runs a graph under the tracer, and sees to it that no node is lost."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        # Looked for first, because running such a node would take effect here and now.
        for node in module.graph.nodes:
            if is_wrapper(node.target) or _is_side_effect(node):
                raise UntraceableError(node.format_node())

    @property
    def tracer(self) -> Any:
        return cast(Any, proxy_tensor.get_proxy_mode()).tracer

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        fakes = (x for x in pytree.tree_leaves(result) if isinstance(x, FakeTensor))
        if not all(proxy_tensor.has_proxy_slot(x, self.tracer) for x in fakes):
            raise UntraceableError(node.format_node())
        return result

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The method would vanish on a fake tensor that looks contiguous, but torch_npu's operators
        # do not always give their results the strides that torch predicts.
        if target == "contiguous":
            return torch.ops.aten.contiguous.default(*args, **kwargs)
        return super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
            target = torch.ops.aten.detach.default
        elif _DONATING.fullmatch(str(target)):
            target = target.overloadpacket.default
        elif target is triton_kernel_wrapper_mutation:  # has no rule for this kind of tracing
            proxies = pytree.tree_map(self.tracer.unwrap_proxy, (args, dict(kwargs)))
            self.tracer.create_proxy("call_function", target, *proxies)
            return None
        return super().call_function(target, args, kwargs)
