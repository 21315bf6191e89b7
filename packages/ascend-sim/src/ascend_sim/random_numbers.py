"""Random operators draw on the CPU, from a seed that the NPU generator's seed and offset decide."""

from collections.abc import Callable
from typing import Any

import torch

from ascend_sim.tasks import Task

_OFFSET_STEP = 12  # What most of torch_npu's random operators add to the offset.


class Draw:
    """One launch of a random operator. It takes the NPU generator out of the arguments."""

    def __init__(
        self, compute: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        npu = torch.npu  # type: ignore[attr-defined]
        self.compute, self.source = compute, npu.default_generators[npu.current_device()]
        for index, value in enumerate(args):
            if isinstance(value, torch.Generator):
                self.source, args[index] = value, None
        if kwargs.get("generator"):
            self.source, kwargs["generator"] = kwargs["generator"], None
        self.seed = 0

    def current_seed(self, later_draws: int = 0) -> int:
        offset = self.source.get_offset() - _OFFSET_STEP * later_draws
        return hash((self.source.initial_seed(), offset))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Not every operator takes a generator.
        hosts = torch.default_generator.get_state()
        torch.default_generator.manual_seed(self.seed)
        try:
            return self.compute(*args, **kwargs)
        finally:
            torch.default_generator.set_state(hosts)


def reseed(draws: list[Draw]) -> Task:
    """Starts a replay, for which torch_npu has just moved the generators past every draw."""
    seeds = [draw.current_seed(later) for later, draw in enumerate(reversed(draws))]

    def run() -> None:
        for draw, seed in zip(reversed(draws), seeds, strict=True):
            draw.seed = seed

    return Task("seeding", run)
