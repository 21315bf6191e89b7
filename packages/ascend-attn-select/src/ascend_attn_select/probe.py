"""Checks a candidate against the reference, on made-up inputs of the problem's shape.

The caller's own tensors will not do: a warm-up pass of zeros would let any kernel through.
"""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from ascend_attn_select.layouts import allocate, convert
from ascend_attn_select.problem import Problem, Run
from ascend_attn_select.reference import reference
from ascend_core import mismatch

_PERIOD = 262139  # a prime, so that rows of any width differ
_EDGE_ROWS = 16
_OTHER_ROWS = 96
_SCORE_SPREAD = 1.5  # enough for one key to matter among thousands


def noise(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    """Normal values. It leaves the caller's random generators alone, and is quick at any size."""
    count = torch.Size(shape).numel()
    block = _noise_block(seed)[:count].to(dtype).to(device)
    return block.repeat(-(-count // _PERIOD))[:count].view(tuple(shape))


@cache
def _noise_block(seed: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(_PERIOD, generator=generator, dtype=torch.float32, device="cpu")


def sample_inputs(p: Problem) -> tuple[Tensor, Tensor, Tensor]:
    def make(seed: int, order: str, *shape: int) -> Tensor:
        values = partial(noise, dtype=p.dtype, device=p.device, seed=seed)
        return allocate(values, (p.batch, *shape), p.layout, order)

    spread = abs(p.scale) * p.head_size**0.5
    query = make(0, p.q_order, p.heads, p.q_len, p.head_size)
    return (
        query.mul_(min(_SCORE_SPREAD / spread, 100) if spread else 1),
        make(1, p.kv_order, p.kv_heads, p.kv_len, p.head_size),
        make(2, p.kv_order, p.kv_heads, p.kv_len, p.value_size),
    )


def _sample_masks(p: Problem) -> list[Tensor | None]:
    """Random, and with a row that hides every key."""
    if p.mask is None:
        return [None]
    boolean = p.mask.dtype == torch.bool
    values = noise(p.mask.shape, torch.float16 if boolean else p.mask.dtype, p.device, 3)
    mask = values > -0.5 if boolean else values.masked_fill(values < -0.5, -torch.inf)
    with_empty_row = mask.clone() if mask.numel() == mask.shape[3] else mask
    with_empty_row[0, 0, 0] = False if boolean else -torch.inf
    masks = [mask] if with_empty_row is mask else [mask, with_empty_row]
    return [each.view(p.mask.shape[4 - p.mask.dims :]) for each in masks]


class Probe:
    def __init__(self, problem: Problem) -> None:
        p = self._problem = problem
        self._inputs = sample_inputs(p)
        ends = [*range(p.q_len)[:_EDGE_ROWS], *range(p.q_len)[-_EDGE_ROWS:]]
        rows = sorted({*ends, *(n * _PERIOD % p.q_len for n in range(_OTHER_ROWS))})
        self._rows = torch.tensor(rows, dtype=torch.int32, device="cpu").to(p.device)
        self._cases = [
            (mask, reference(p, *self._inputs, mask, self._rows)) for mask in _sample_masks(p)
        ]

    def fault(self, run: Run) -> str | None:
        """How the candidate's result differs, or None."""
        p = self._problem
        shape = (*self._inputs[0].shape[:-1], p.value_size)
        for mask, expected in self._cases:
            out = run(*self._inputs, mask)
            if (out.shape, out.dtype, out.device) != (shape, p.dtype, p.device):
                return f"it gives {out.dtype} {list(out.shape)} on {out.device}"
            actual = convert(out, p.layout, "BNSD", p.batch, 0).index_select(2, self._rows)
            if fault := rows_differ(actual, convert(expected, p.layout, "BNSD", p.batch, 0)):
                return fault
            if not out.sum(-1, dtype=torch.float32).isfinite().all():
                return "it gives values that are not finite"
        return None


def rows_differ(actual: Tensor, expected: Tensor) -> str | None:
    """Each row is held to its own size: one that averages many keys is small, and so its errors."""
    actual, expected = actual.cpu(), expected.cpu()
    size = expected.square().mean(-1, keepdim=True).sqrt()
    size = torch.where(size > 0, size.clamp(min=float(size.median())), 1e-3)
    return mismatch((actual / size).to(actual.dtype), expected / size)
