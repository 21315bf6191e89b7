"""Arithmetic that Triton's interpreter lacks, or does on bf16 and fp8 as if they were integers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cann import libdevice as cann_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_ARITHMETIC = "binary_op ternary_op unary_op create_fma create_erf create_rsqrt create_sort"
_LIKE_TORCH = """
    acos asin atan atan2 ceil cos cosh erf exp exp2 expm1 floor fmod isinf isnan log log10 log1p
    log2 pow rsqrt sin sinh sqrt tan tanh trunc
"""
_LIBDEVICE = {
    **{name: getattr(torch, name) for name in _LIKE_TORCH.split()},
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    "round": lambda x: (x.double().abs() + 0.5).floor().copysign(x),
}


def repairs() -> Iterator[tuple[Any, str, Any]]:
    """The attributes to set while a kernel is interpreted: (owner, name, value)."""
    for name in _ARITHMETIC.split():
        yield builder, name, _in_float32(getattr(builder, name))
    yield builder, "get_bf16", lambda value: _narrow(builder.get_fp32(value), tl.bfloat16)
    yield builder, "cast_impl", _cast
    yield builder, "create_fp_to_fp", _cast
    dot = builder.create_dot
    yield builder, "create_dot", lambda a, b, *rest: dot(_widen(a), _widen(b), *rest)
    yield interpreter.ReduceScanOpInterface, "apply", _reduce
    for module in (libdevice, cann_libdevice, tl.math):
        for name, function in _LIBDEVICE.items():
            if hasattr(module, name) and (module is not tl.math or name == "tanh"):
                yield module, name, partial(_elementwise, function)


def _elementwise(function: Callable[..., torch.Tensor], *args: Any) -> Any:
    tensors = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
    values = function(*(torch.from_numpy(_widen(t.handle).data.copy()) for t in tensors))
    dtype = tl.int1 if values.dtype == torch.bool else tensors[0].dtype
    handle = _cast(TensorHandle(values.float().numpy(), tl.float32), dtype)
    shape = list(values.shape) if any(t.shape for t in tensors) else None
    return tl.tensor(handle, tl.block_type(dtype, shape) if shape else dtype)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _NARROW


def _widen(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    values = torch.from_numpy(value.data.copy()).view(_NARROW[value.dtype.scalar.name])
    return TensorHandle(values.float().numpy(), tl.float32)


def _narrow(value: Any, dtype: Any) -> Any:
    values = torch.from_numpy(value.data.astype(np.float32)).to(_NARROW[dtype.name])
    bits = values.view(torch.uint16 if values.itemsize == 2 else torch.uint8)
    return TensorHandle(bits.numpy(), dtype)


def _cast(value: Any, kind: Any, rounding: Any = None) -> Any:
    dtype, value = kind.scalar, _widen(value)
    if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        return type(builder).create_fp_to_fp(builder, value, kind, rounding)
    if dtype.name in _NARROW:
        return _narrow(value, dtype)
    return TensorHandle(value.data.astype(interpreter._get_np_dtype(dtype)), dtype)


def _in_float32(operation: Callable[..., Any]) -> Callable[..., Any]:
    def widened(*args: Any) -> Any:
        narrow = next(filter(_is_narrow, args), None)
        if narrow is None:
            return operation(*args)
        result = operation(*map(_widen, args))
        return result if result.data.dtype == bool else _narrow(result, narrow.dtype.scalar)

    return widened


def _reduce(operation: Any, tensors: Any) -> Any:
    """Reductions and scans, of one tensor or a tuple."""
    if not isinstance(tensors, tuple):
        return _reduce(operation, (tensors,))[0]
    wide = tuple(t.to(tl.float32) if _is_narrow(t.handle) else t for t in tensors)
    operation.check_tensor(wide)
    results = operation.apply_impl(wide)
    results = results if isinstance(results, list | tuple) else (results,)
    return tuple(
        result.to(tensor.dtype) if _is_narrow(tensor.handle) else result
        for result, tensor in zip(results, tensors, strict=True)
    )
