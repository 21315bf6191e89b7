"""Remembers which elements were written, and plans the cheapest single transfer for them."""

import numpy as np

INDEX_BYTES = 8
# Long runs travel as blocks of up to this many elements. Tables are padded to a multiple of it.
MAX_BLOCK = 256

# One plain copy of a slice of bytes, or the indices of blocks and the bytes in each.
Plan = slice | tuple[np.ndarray, int]


class Marks:
    def __init__(self, itemsize: int) -> None:
        self._itemsize = itemsize
        self._reach = self._worth(1) / itemsize  # elements of a plain copy that one cell pays for
        self.clear()

    def clear(self) -> None:
        self._runs: list[tuple[int, int]] = []  # (start, stop)
        self._batches: list[tuple[np.ndarray, int]] = []  # (starts, length)
        # The marks left before they are compacted, which bounds their memory between uploads.
        self._room = 1 << 16

    def add(self, starts: int | np.ndarray, length: int) -> None:
        if self._room < 0:
            self._compact()
        if isinstance(starts, int):
            runs, stop = self._runs, starts + length
            if runs and starts <= runs[-1][1] and runs[-1][0] <= stop:
                runs[-1] = min(starts, runs[-1][0]), max(stop, runs[-1][1])
            else:
                runs.append((starts, stop))
                self._room -= 1
        else:
            self._batches.append((starts, length))
            self._room -= len(starts)

    def plan(self) -> Plan | None:
        runs, batches, itemsize = self._runs, self._batches, self._itemsize
        if not batches and len(runs) <= 1:
            return slice(runs[0][0] * itemsize, runs[0][1] * itemsize) if runs else None
        if not runs and len(batches) == 1 and batches[0][1] == 1:
            cells = batches[0][0]
            # Two cells far enough apart rule out a plain copy, with no pass over the others.
            if abs(cells.item(0) - cells.item(-1)) > len(cells) * self._reach:
                return cells, itemsize
            cells.sort()
            return self._dense(cells.item(0), cells.item(-1) + 1, len(cells), 1) or (
                cells,
                itemsize,
            )

        starts, stops = self._merged()
        # The largest block that fits the runs exactly, unless rounding them outwards is cheaper.
        eighth = int((stops - starts).sum()) // (8 * len(starts))
        rounded = min(1 << (eighth >> 1).bit_length(), MAX_BLOCK)
        block = max(int(np.gcd.reduce(np.concatenate((starts, stops)))), rounded)
        firsts = starts // block
        counts = (stops + (block - 1)) // block - firsts
        ends = counts.cumsum()
        count = ends.item(-1)
        dense = self._dense(starts.item(0), stops.item(-1), count, block)
        return dense or (
            (firsts + counts - ends).repeat(counts) + np.arange(count),
            block * itemsize,
        )

    def _dense(self, start: int, stop: int, count: int, block: int) -> slice | None:
        itemsize = self._itemsize
        if (stop - start) * itemsize > count * self._worth(block):
            return None
        return slice(start * itemsize, stop * itemsize)

    def _worth(self, block: int) -> int:
        """A scatter gathers on the host and launches a kernel, so it has to save half the bytes."""
        return 2 * (INDEX_BYTES + block * self._itemsize)

    def _merged(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of sorted runs that do not touch."""
        runs = np.array(self._runs, np.int64).reshape(-1, 2)
        starts = np.concatenate([runs[:, 0], *(first for first, _ in self._batches)])
        stops = np.concatenate([runs[:, 1], *(first + length for first, length in self._batches)])
        # Sorted apart, a start beyond the preceding stop still means that every run has ended.
        starts.sort()
        stops.sort()
        gap = np.ones(len(starts) + 1, bool)
        np.greater(starts[1:], stops[:-1], out=gap[1:-1])
        return starts[gap[:-1]], stops[gap[1:]]

    def _compact(self) -> None:
        starts, stops = self._merged()
        lengths = stops - starts
        self.clear()
        self._batches = [(starts[lengths == n], n) for n in np.unique(lengths).tolist()]
        self._room += len(starts)
