"""Grids, block sizes and row layouts that the kernels share."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# Elements in one tile. A few float32 tiles and their double buffers fill the 192 KiB on chip.
TILE = 4096


def grid(device: torch.device, items: int) -> tuple[int]:
    """Each program loops over its share of the items."""
    return (min(items, _programs(device)),)


@cache
def _programs(device: torch.device) -> int:
    if device.type == "npu":
        # An NPU runs surplus programs one after another, and pays to start each.
        return torch.get_device_module(device).get_device_properties(device).vector_core_num
    return 2**20


def padded(size: int) -> int:
    """The next power of two, as `tl.arange` needs."""
    return 1 << (max(size, 1) - 1).bit_length()


def contiguous(*tensors: Tensor | None) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


def dense_rows(x: Tensor) -> Tensor:
    """The kernels take any distance between rows, but none within one."""
    return x if x.stride(-1) == 1 else x.contiguous()
