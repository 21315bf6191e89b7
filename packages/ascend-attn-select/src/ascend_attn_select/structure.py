"""A mask described by a few numbers, which kernels can take in place of a tensor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_attn_select.devices import upload
from ascend_attn_select.errors import ParametersInvalid

Span = tuple[int, int]  # start, stop
FAR = 2**29  # a side of the band that is beyond any key


class Piece(NamedTuple):
    """A part of the attention in which every query sees a key, and every key is seen."""

    batch: Span
    rows: Span
    keys: tuple[Span, ...]
    first: int | None  # the band, counted from the piece's own corner
    last: int | None


@dataclass(frozen=True)
class Structure:
    """Query i sees key j when j lies in one of its sequence's spans and first <= j - i <= last.

    `keys` has the spans of each sequence, or one item for all. None means no limit, everywhere.
    `offsets` cuts queries and keys into packed sequences; j - i is then 0 at each one's last pair.
    """

    keys: tuple[tuple[Span, ...], ...] | None = None
    first: int | None = None
    last: int | None = None
    offsets: tuple[tuple[int, ...], tuple[int, ...]] | None = None

    @staticmethod
    def of(
        *,
        key_lengths: Sequence[int] | None = None,
        key_starts: Sequence[int] | None = None,
        causal: bool = False,
        window: int | None = None,
        offset: int = 0,
    ) -> "Structure":
        """Query i stands at key i + `offset`: pass keys - queries when there is a KV cache.

        Each sequence has `key_lengths` real keys from `key_starts` (0) on. A query sees keys that
        are fewer than `window` positions away, and with `causal` none after its own.
        """
        if window is not None and window < 1:
            raise ParametersInvalid(f"window must be at least 1, not {window}")
        keys = None
        if key_starts is not None and (key_lengths is None or len(key_lengths) != len(key_starts)):
            raise ParametersInvalid("key_starts needs key_lengths, with as many items")
        if key_lengths is not None:
            starts = [0] * len(key_lengths) if key_starts is None else key_starts
            pairs = zip(starts, key_lengths, strict=True)
            keys = tuple([((int(start), int(start + length)),) for start, length in pairs])
        reach = None if window is None else offset + window - 1
        first = None if window is None else offset - window + 1
        return Structure(keys, first, offset if causal else reach)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:  # every call looks the structure up, and `keys` grows with the batch
        return hash((self.keys, self.first, self.last, self.offsets))

    @property
    def banded(self) -> bool:
        return self.first is not None or self.last is not None

    @property
    def ragged(self) -> bool:
        """Whether the sequences differ."""
        return self.offsets is not None or (self.keys is not None and len(self.keys) > 1)

    def edges(self, kv_len: int) -> list[list[int]]:
        """Starts and stops of the key spans, as many for each sequence."""
        keys = self.keys or (((0, kv_len),),)
        most = max(1, *map(len, keys))
        return [[*chain(*spans), *[0, 0] * (most - len(spans))] for spans in keys]

    def fitted(self, batch: int, q_len: int, kv_len: int) -> "Structure":
        """Checked against a shape, and without the limits that hide nothing there."""
        if self.offsets is not None:
            return self._fitted_packed(batch, q_len, kv_len)
        keys, first, last = self.keys or (((0, kv_len),),), self.first, self.last
        if self.keys is not None and len(self.keys) not in (1, batch):
            raise ParametersInvalid(f"The mask has {len(self.keys)} sequences, the batch {batch}")
        low = 0 if first is None else max(first, 0)
        high = kv_len if last is None else min(q_len + last, kv_len)
        keys = tuple([self._clipped(spans, low, high, kv_len) for spans in keys])
        if len(set(keys)) == 1:
            keys = keys[:1]
        edges = [edge for spans in keys for span in spans for edge in span] or [0]
        first, last = _binding(first, last, q_len, min(edges), max(edges))
        return Structure(None if keys == (((0, kv_len),),) else keys, first, last)

    def _clipped(
        self, spans: tuple[Span, ...], low: int, high: int, kv_len: int
    ) -> tuple[Span, ...]:
        if len(spans) == 1 and low <= spans[0][0] < spans[0][1] <= high:
            return spans
        if not _ascending([0, *chain(*spans), kv_len]):
            raise ParametersInvalid(f"Key spans {spans} must ascend within 0 to {kv_len}")
        if self.banded and len(spans) > 1:
            raise ParametersInvalid("A causal or windowed mask takes one span per sequence")
        return tuple((max(a, low), min(b, high)) for a, b in spans if max(a, low) < min(b, high))

    def _fitted_packed(self, batch: int, q_len: int, kv_len: int) -> "Structure":
        assert self.offsets is not None
        rows, keys = self.offsets
        if batch != 1 or self.keys is not None or len(rows) != len(keys):
            raise ParametersInvalid("Packed queries and keys need as many offsets, and no padding")
        for offsets, total in ((rows, q_len), (keys, kv_len)):
            if offsets[:1] != (0,) or offsets[-1] != total or not _ascending(offsets):
                raise ParametersInvalid(
                    f"Offsets must rise from 0 to the {total} tokens; got {str(offsets)[:200]}"
                )
        if len(rows) > 2:
            # Callers write "no limit" as a huge window, which kernels would count past int32.
            first = None if self.first is None or self.first <= -kv_len else self.first
            last = None if self.last is None or self.last >= q_len else self.last
            return replace(self, first=first, last=last)
        return Structure(None, *_shifted(self.first, self.last, kv_len - q_len)).fitted(
            1, q_len, kv_len
        )

    def pieces(self, batch: int, q_len: int, kv_len: int) -> list[Piece]:
        """The work that is left when hidden keys and empty rows are cut away."""
        blocks = self._blocks(batch, q_len, kv_len)
        if not self.banded and self.offsets is None:
            return [block for block in blocks if block.keys]
        found = []
        for sequences, (top, bottom), spans, first, last in blocks:
            if not spans or (first is not None and last is not None and first > last):
                continue
            start, stop = spans[0][0], spans[-1][1]
            if last is not None:
                top, stop = max(top, start - last), min(stop, bottom + last)
            if first is not None:
                bottom, start = min(bottom, stop - first), max(start, top + first)
            if top < bottom and start < stop:
                band = _binding(*_shifted(first, last, top - start), bottom - top, 0, stop - start)
                keys = spans if len(spans) > 1 else ((start, stop),)
                found.append(Piece(sequences, (top, bottom), keys, *band))
        return found

    def _blocks(self, batch: int, q_len: int, kv_len: int) -> Iterator[Piece]:
        if self.offsets is not None:
            for rows, keys in zip(*map(pairwise, self.offsets), strict=True):
                band = _shifted(self.first, self.last, keys[1] - rows[1])
                yield Piece((0, 1), rows, (keys,), *band)
            return
        keys_of_each = self.keys or (((0, kv_len),),)
        done = 0
        for spans, alike in groupby(keys_of_each * (batch // len(keys_of_each))):
            count = len(list(alike))
            yield Piece((done, done + count), (0, q_len), spans, self.first, self.last)
            done += count

    def painter(self, kv_len: int, device: torch.device) -> Callable[[Tensor], Tensor]:
        """From int32 query numbers to their part of the bool mask, [B or 1, 1, rows or 1, keys]."""
        column = torch.arange(kv_len, dtype=torch.int32, device=device)
        real = None
        if self.keys is not None:
            edges = upload([*chain(*self.edges(kv_len))], device).view(len(self.keys), 1, -1, 2, 1)
            real = ((column >= edges[..., 0, :]) & (column < edges[..., 1, :])).any(2, keepdim=True)
        if self.offsets is not None:
            row_edges, key_edges = (upload(each, device) for each in self.offsets)

        def paint(rows: Tensor) -> Tensor:
            limits = [] if real is None else [real]
            own = rows.view(1, 1, -1, 1)
            if self.offsets is not None:
                following = (rows[:, None] >= row_edges).sum(1)
                stop = key_edges[following].view_as(own)
                limits += [column >= key_edges[following - 1].view_as(own), column < stop]
                own = own + stop - row_edges[following].view_as(own)
            if self.first is not None:
                limits.append(column >= own + _near(self.first))
            if self.last is not None:
                limits.append(column <= own + _near(self.last))
            mask = limits.pop() if limits else (column >= 0).view(1, 1, 1, -1)
            while limits:
                mask = mask & limits.pop()
            return mask

        return paint

    def to_mask(self, q_len: int, kv_len: int, device: torch.device | str = "cpu") -> Tensor:
        """As a bool tensor that broadcasts to [B, N, queries, keys]. True attends."""
        rows = torch.arange(q_len, dtype=torch.int32, device=device)
        return self.painter(kv_len, rows.device)(rows)


NO_MASK = Structure()
CAUSAL = Structure(last=0)


def _ascending(values: Sequence[int]) -> bool:
    return all(a <= b for a, b in pairwise(values))


def _near(side: int) -> int:
    """A side of the band that hides the same keys, and can be added to a position in int32."""
    return max(-FAR, min(side, FAR))


def _shifted(first: int | None, last: int | None, by: int) -> tuple[int | None, int | None]:
    return None if first is None else first + by, None if last is None else last + by


def _binding(
    first: int | None, last: int | None, q_len: int, start: int, stop: int
) -> tuple[int | None, int | None]:
    """The band's sides that hide any of the keys from `start` to `stop`."""
    return (
        None if first is None or first + q_len - 1 <= start else first,
        None if last is None or last >= stop - 1 else last,
    )
