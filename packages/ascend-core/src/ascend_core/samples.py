"""Launches a kernel's samples on a device, and compares the results with its reference's."""

import pkgutil
from typing import Any

import torch

from ascend_core.compare import mismatch


def fault_of_named(name: str, device: torch.device) -> str:
    return find_fault(pkgutil.resolve_name(name), device)


def find_fault(kernel: Any, device: torch.device, triton: bool = True) -> str:
    """Returns "" if all samples match. Without `triton`, the device runs the reference too."""
    for number, launch in enumerate(kernel.samples()):
        copies: dict[int, torch.Tensor] = {}
        args = [_copied(value, device, copies) for value in launch.args]
        kwargs = {name: _copied(value, device, copies) for name, value in launch.kwargs.items()}
        if triton:
            kernel.jit[launch.grid](*args, **kwargs)
        else:
            kernel.run_reference(launch.grid, *args, **kwargs)
        kernel.run_reference(launch.grid, *launch.args, **launch.kwargs)
        pairs = zip([*args, *kwargs.values()], [*launch.args, *launch.kwargs.values()], strict=True)
        for position, (actual, expected) in enumerate(pairs):
            if isinstance(actual, torch.Tensor) and (difference := mismatch(actual, expected)):
                return f"in argument {position} of sample {number}, {difference}"
    return ""


def _copied(value: Any, device: torch.device, copies: dict[int, torch.Tensor]) -> Any:
    """Copies the whole storage, to keep strides, offsets and aliasing as the sample has them."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    if storage.data_ptr() not in copies:
        whole = torch.empty(0, dtype=value.dtype).set_(storage)
        copies[storage.data_ptr()] = whole.to(device, copy=True)
    whole = copies[storage.data_ptr()].view(value.dtype)
    return whole.as_strided(value.shape, value.stride(), value.storage_offset())
