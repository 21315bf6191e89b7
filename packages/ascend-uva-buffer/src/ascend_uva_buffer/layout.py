"""A checked shape and dtype, and typed views of raw bytes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

Size = int | Sequence[int]

# Past any machine's pinned memory. A typo is refused before the allocator tries to honour it.
MAX_BYTES = 1 << 40


class Layout:
    def __init__(self, size: Size, dtype: torch.dtype) -> None:
        self.shape = _shape(size)
        self.dtype = dtype
        self.np_dtype = _numpy_dtype(dtype)
        self.numel = math.prod(self.shape)
        self.nbytes = self.numel * dtype.itemsize
        self._row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        if self.nbytes > MAX_BYTES:
            raise ValueError(f"Size {self.shape} of {dtype} is past the limit of 1 TiB a buffer.")

    def tensor(self, raw: torch.Tensor) -> torch.Tensor:
        return raw[: self.nbytes].view(self.dtype).view(self.shape)

    def array(self, raw: np.ndarray) -> np.ndarray:
        return raw[: self.nbytes].view(self.np_dtype).reshape(self.shape)

    def prefix_bytes(self, n: int | None) -> int:
        """The bytes in the first `n` rows, or in all of them for None."""
        if n is None:
            return self.nbytes
        if isinstance(n, bool) or not hasattr(n, "__index__"):
            raise TypeError(f"The number of rows must be an integer or None, not {n!r}.")
        if not self.shape or not 0 <= n <= self.shape[0]:
            raise IndexError(f"Cannot take the first {n} rows of a buffer of size {self.shape}.")
        return operator.index(n) * self._row_bytes


def _shape(size: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, size if np.iterable(size) else [size]))
    except TypeError:
        raise TypeError(f"Size must be an integer or a sequence of them, not {size!r}.") from None
    if any(length < 0 for length in shape):
        raise ValueError(f"Size must not be negative, but is {size!r}.")
    return shape


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype such as torch.int32, not {dtype!r}.")
    name = str(dtype).removeprefix("torch.")
    scalar = getattr(np, name, None)
    # ml_dtypes has bfloat16 and the float8 types under torch's names. Its int4 is not torch's.
    if scalar is None and (dtype.is_floating_point or dtype.is_complex):
        scalar = getattr(ml_dtypes, name, None)
    if scalar is None:
        raise TypeError(f"NumPy cannot represent {dtype}. Store its bytes as torch.uint8.")
    return np.dtype(scalar)
