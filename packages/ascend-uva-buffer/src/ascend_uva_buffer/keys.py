"""Writes to an array through a NumPy index, and says which elements that touched."""

import math
from typing import Any

import numpy as np
import torch

# The flat start of each run, and their common length, which is below 1 if there are none.
Runs = tuple[int | np.ndarray, int]

_PLAIN = frozenset((int, slice, np.ndarray, type(None), type(...)))


def normalise(key: Any) -> tuple[Any, ...]:
    """The same index as a tuple of ints, slices, arrays, None and Ellipsis."""
    if not isinstance(key, tuple):
        key = (key,)
    if _PLAIN.issuperset(map(type, key)):
        return key
    return tuple(part if type(part) in _PLAIN else _plain(part) for part in key)


def _plain(part: Any) -> int | np.ndarray:
    # NumPy would take a mask tensor of one element for the integer 0 or 1.
    if isinstance(part, torch.Tensor):
        return part.numpy(force=True)
    if hasattr(part, "__index__") and not isinstance(part, bool | np.bool_ | np.ndarray):
        return part.__index__()
    array = np.asarray(part)
    return array if array.size or array.dtype == bool else array.astype(np.intp)


class Writer:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._flat = array.reshape(-1)
        self._shape = shape = array.shape
        # _sizes[k] is the number of elements left when k axes are fixed.
        self._sizes = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]

    def write(self, key: Any, value: Any) -> Runs:
        """Do `array[key] = value`. The keys of a serving loop take short cuts."""
        shape = self._shape
        if type(key) is slice and key.step is None:
            self._array[key] = value
            start, stop, _ = key.indices(shape[0])
            return start * self._sizes[1], (stop - start) * self._sizes[1]
        if type(key) is tuple and len(key) == len(shape) == 2:
            row, column = key
            if type(row) is int and type(column) is slice and column.step is None:
                self._array[key] = value
                start, stop, _ = column.indices(shape[1])
                return row % shape[0] * shape[1] + start, stop - start
            if (
                type(row) is type(column) is np.ndarray
                and row.dtype.kind == column.dtype.kind == "i"
            ):
                try:
                    cells = np.ravel_multi_index(key, shape)
                except ValueError:
                    pass  # Negative or wrong: the general way handles both.
                else:
                    self._flat[cells] = value
                    return cells.ravel(), 1 if cells.size else 0
        key = normalise(key)
        self._array[key] = value
        return self._locate(key)

    def _locate(self, key: tuple[Any, ...]) -> Runs:
        """`key` is normalised, and NumPy has accepted it."""
        shape, sizes = self._shape, self._sizes
        offset = 0
        steps = []  # (count, stride) for each slice
        picks: list[Any] | None = None  # a coordinate for each axis, once there is an array
        for axis, part in enumerate(key):
            kind = type(part)
            if kind is int:
                offset += part % shape[axis] * sizes[axis + 1]
            elif kind is slice:
                start, stop, step = part.indices(shape[axis])
                count = len(range(start, stop, step))
                if not count:
                    return 0, 0
                if step < 0:
                    start, step = start + (count - 1) * step, -step
                offset += start * sizes[axis + 1]
                steps.append((count, step * sizes[axis + 1]))
            elif kind is np.ndarray and part.dtype.kind != "b":
                if not part.size:
                    return 0, 0
                picks = picks or [0] * len(shape)
                picks[axis] = part
            else:
                return self._locate_expanded(key)

        length = sizes[len(key)]
        while steps and steps[-1][1] == length:
            length *= steps.pop()[0]
        if not length or (picks is None and not steps):
            return offset, length
        starts = np.ravel_multi_index(picks or [0] * len(shape), shape, "wrap").ravel()
        if offset:
            starts += offset
        for count, stride in steps:
            starts = np.add.outer(starts, np.arange(count) * stride).ravel()
        return starts, length

    def _locate_expanded(self, key: tuple[Any, ...]) -> Runs:
        """Rewrite masks, None and Ellipsis, so that each part stands for one axis."""
        parts: list[Any] = []
        gap = None
        for part in key:
            if part is ...:
                gap = len(parts)
            elif type(part) is np.ndarray and part.dtype.kind == "b":
                if not part.any():
                    return 0, 0
                parts += part.nonzero() if part.ndim else ()
            elif part is not None:
                parts.append(part)
        if gap is not None:
            parts[gap:gap] = [slice(None)] * (len(self._shape) - len(parts))
        return self._locate(tuple(parts))
