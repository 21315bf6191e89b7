"""How a kernel describes itself."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ascend_attn_select.problem import Problem, Run

HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Kernel:
    """`bind(problem)` returns `run(query, key, value, mask)`, or raises `Unsupported(reason)`.

    The defaults promise least. What a kernel lacks is made up for around it, within its time.
    """

    name: str
    bind: Callable[[Problem], Run]
    available: Callable[[torch.device], bool] = lambda device: True
    layouts: tuple[str, ...] = ("BNSD",)  # each is a candidate; `problem.layout` says which
    dtypes: tuple[torch.dtype, ...] = HALVES
    bool_masks: bool = False  # takes a 4-D mask that broadcasts
    additive_masks: bool = False  # in the query's dtype, or float32 if the caller's mask is
    structures: bool = False  # `bind` reads `problem.structure`, and refuses what it cannot do
    grouped: bool = False  # takes fewer KV heads than query heads
    zeros_empty_rows: bool = False  # gives zeros for a query that sees no key
    strided: bool = False  # takes tensors that are not contiguous
    ascend_masks: bool = False  # True hides, and the query and key axes do not broadcast
    capturable: bool = True
    trusted: bool = False  # may run as the default, before it has been checked
    plans_each_shape: bool = False  # its first call with new lengths takes milliseconds
