"""CPU views of device memory, which is host memory at the same address."""

import numpy as np
import torch
from torch import Tensor

from ascend_sim import shim
from ascend_sim.errors import SimulationError
from ascend_sim.shim import Memory

CPU = torch.device("cpu")
_CACHE_LIMIT = 1 << 16


class Operand:
    """The bytes of one tensor. Like a kernel's argument, it does not keep them allocated."""

    __slots__ = ("end", "kind", "start", "view")

    def __init__(
        self, start: int, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        self.start = start
        self.end = start + (span * dtype.itemsize if all(shape) else 0)
        self.kind = shim.library.sim_memory_kind(start) if all(shape) else Memory.DEVICE
        storage = torch._C._construct_storage_from_data_pointer(start, CPU, self.end - start)
        # An inference tensor could not be written once the program had left inference mode.
        with torch._C._InferenceMode(False):
            self.view = torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape, stride)

    def is_mapped(self) -> bool:
        ends = (self.start, self.end - 1) if self.end > self.start else ()
        return all(map(shim.library.sim_memory_kind, ends))

    def shares_bytes(self, other: "Operand") -> bool:
        """Exact, so that two columns of one matrix do not."""
        overlap = self.start < other.end and other.start < self.end
        return overlap and np.shares_memory(self._bytes(), other._bytes())

    def covers(self, other: "Operand") -> bool:
        inside = self.start <= other.start < other.end <= self.end
        return inside and self.view.is_contiguous()

    def _bytes(self) -> np.ndarray:
        return self.view.unsqueeze(-1).view(torch.uint8).numpy()


_operands: dict[tuple[object, ...], Operand] = {}
_unmappings = 0


def operand(tensor: Tensor) -> Operand:
    """Cached, because an allocator hands out the same addresses step after step."""
    global _unmappings
    if _unmappings != shim.state.unmappings or len(_operands) > _CACHE_LIMIT:
        _unmappings = shim.state.unmappings
        _operands.clear()
    key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    found = _operands.get(key)
    if found is None:
        found = Operand(*key)
        if tensor.is_cpu and found.kind == Memory.UNKNOWN:
            return found
        if not found.is_mapped():
            raise SimulationError(
                f"The memory of a {tensor.dtype} tensor of shape {tuple(tensor.shape)} at "
                f"{found.start:#x} was freed or unmapped, or was never the device's."
            )
        _operands[key] = found
    return found


def raw(start: int, count: int, dtype: torch.dtype = torch.uint8) -> Operand:
    return Operand(start, (count,), (1,), dtype)


def view(tensor: Tensor) -> Tensor:
    return operand(tensor).view


def fill(target: Operand, *, poison: bool) -> None:
    """Write poison or zeros over a dense operand. A large one takes no host memory."""
    shim.library.sim_fill(target.start, target.end - target.start, poison)
