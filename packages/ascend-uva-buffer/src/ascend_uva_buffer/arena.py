"""Many small buffers that travel in one copy."""

from collections.abc import Mapping
from functools import lru_cache, partial

import torch

from ascend_uva_buffer.devices import Device
from ascend_uva_buffer.layout import Layout, Size
from ascend_uva_buffer.memory import Memory, Span
from ascend_uva_buffer.views import Views

# What the device allocators give a tensor of its own, so that no kernel can tell the difference.
ALIGNMENT = 512


class UvaArena:
    """Named, zeroed buffers at fixed device addresses. `fields` maps a name to (size, dtype).

    An arena is always a mirror, so the host can fill the next step while a graph reads this one.
    """

    @torch.inference_mode(False)
    def __init__(
        self, fields: Mapping[str, tuple[Size, torch.dtype]], device: Device = None
    ) -> None:
        places: dict[str, tuple[int, Layout]] = {}
        end = 0
        for name, spec in fields.items():
            try:
                size, dtype = spec
                layout = Layout(size, dtype)
            except (TypeError, ValueError) as error:
                raise type(error)(f"Field {name!r} is not a valid (size, dtype): {error}") from None
            start = end + -end % ALIGNMENT
            places[name] = start, layout
            end = start + layout.nbytes
        self._memory = memory = Memory(end, device, zero_copy=False)
        self.device = memory.device
        self._fields = {
            name: Views(memory, layout, start) for name, (start, layout) in places.items()
        }
        self._prefix = lru_cache(256, typed=True)(partial(_prefix, memory, places))

    def __getitem__(self, name: str) -> Views:
        return self._fields[name]

    def upload(self, through: str | None = None, n: int | None = None) -> None:
        """Queue one copy of all fields, or of those up to the first `n` rows of `through`."""
        span = self._prefix(through, n)
        memory = self._memory
        with memory.lock:
            memory.timeline.follow()
            memory.send(span)


def _prefix(
    memory: Memory, places: dict[str, tuple[int, Layout]], through: str | None, n: int | None
) -> Span:
    if through is None and n is None:
        return memory.span(0, len(memory.array))
    if through not in places:
        raise KeyError(f"`through` must be one of {list(places)}, not {through!r}.")
    start, layout = places[through]
    return memory.span(0, start + layout.prefix_bytes(n))
