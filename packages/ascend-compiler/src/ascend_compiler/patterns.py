"""How a user describes a fusion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Pattern:
    """Wherever a graph computes `search(*args)`, compute `replace(*args)` instead.

    Both return one tensor. `example` holds arguments to trace them with. Each of its tensors stands
    for any tensor and each of its numbers for any number; numbers written inside `search` must
    match exactly. `when` gets the arguments that were found, without data, and may refuse them.
    A match is also refused if the answer depends on a size that varies from call to call.
    """

    name: str
    search: Callable[..., Any]
    replace: Callable[..., Any]
    example: tuple[Any, ...]
    when: Callable[..., bool] | None = None
