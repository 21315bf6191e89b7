"""The ways to compute one problem: each kernel, in each layout, with each form of the mask.

kernel/LAYOUT        as it is, or else without the keys that are hidden from all sequences
kernel/LAYOUT+each   one call per sequence, each cut to its own keys
kernel/LAYOUT+dense  the structure written out as a mask tensor, once
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_attn_select.adapters import MAX_MASK_BYTES, MaskRecipe, adapt
from ascend_attn_select.devices import Constant
from ascend_attn_select.errors import Unsupported, require
from ascend_attn_select.kernels.base import Kernel
from ascend_attn_select.layouts import allocate
from ascend_attn_select.problem import MaskForm, Problem, Run
from ascend_attn_select.structure import NO_MASK, Piece, Span, Structure

_MAX_PLANS = 4  # new shapes that one call may bring to a kernel that plans for each


class Candidate(NamedTuple):
    kernel: Kernel
    bind: Callable[[], Run]  # raises Unsupported
    cuts: bool  # the lengths that the kernel sees follow the mask


def candidates(p: Problem, kernels: Iterable[Kernel]) -> dict[str, Candidate]:
    """In the order of preference when nothing has been timed."""
    forms: dict[str, Callable[[Kernel, str, Problem], Run]] = {"": _direct}
    if p.structure.ragged:
        forms["+each"] = _each
    if p.structure != NO_MASK:
        forms["+dense"] = _dense
    cuts = {"": p.structure.keys is not None, "+each": True, "+dense": False}
    return {
        f"{kernel.name}/{layout}{suffix}": Candidate(
            kernel, partial(form, kernel, layout, p), cuts[suffix]
        )
        for suffix, form in forms.items()
        for kernel in kernels
        for layout in kernel.layouts
        if layout != "TND" or not suffix
    }


def bind_all(offered: dict[str, Candidate]) -> tuple[dict[str, Run], dict[str, str]]:
    """Those that can take the problem, and why the others cannot."""
    bound, refused = {}, {}
    for name, candidate in offered.items():
        try:
            bound[name] = candidate.bind()
        except Unsupported as reason:
            refused[name] = str(reason)
    return bound, refused


def _direct(kernel: Kernel, layout: str, p: Problem) -> Run:
    try:
        run, recipe = adapt(kernel, layout, p)
    except Unsupported:
        if p.structure == NO_MASK or p.structure.ragged:
            raise
        return _each(kernel, layout, p)
    if recipe is None or p.mask is None:
        return run
    if recipe == MaskRecipe(shape=p.mask.shape[4 - p.mask.dims :]):  # the usual case, made short
        return lambda q, k, v, mask: run(q, k, v, mask.logical_not().contiguous())
    return lambda query, key, value, mask: run(query, key, value, recipe(mask))


def _each(kernel: Kernel, layout: str, p: Problem) -> Run:
    shapes = {(piece.rows[1] - piece.rows[0], _count(piece.keys)) for piece in p.pieces}
    require(not kernel.plans_each_shape or len(shapes) <= _MAX_PLANS, "too many lengths to plan")
    runs = [_piece(kernel, layout, p, piece) for piece in p.pieces]
    if len(runs) == 1 and not p.has_empty_rows:
        return runs[0]
    targets = [_cutter(p, piece.batch, (piece.rows,), p.q_len) for piece in p.pieces]
    shape = (p.batch, p.heads, p.q_len, p.value_size)

    def assembled(query: Tensor, key: Tensor, value: Tensor, _: None) -> Tensor:
        make = query.new_zeros if p.has_empty_rows else query.new_empty
        out = allocate(make, shape, p.layout, p.q_order)
        for run, target in zip(runs, targets, strict=True):
            target(out).copy_(run(query, key, value, None))
        return out

    return assembled


def _piece(kernel: Kernel, layout: str, p: Problem, piece: Piece) -> Run:
    part = replace(
        p,
        batch=_count([piece.batch]),
        q_len=_count([piece.rows]),
        kv_len=_count(piece.keys),
        structure=Structure(None, piece.first, piece.last),
    )
    run, _ = adapt(kernel, layout, part)
    if (part.batch, part.q_len, part.kv_len) == (p.batch, p.q_len, p.kv_len):
        return run
    rows = _cutter(p, piece.batch, (piece.rows,), p.q_len)
    keys = _cutter(p, piece.batch, piece.keys, p.kv_len)
    return lambda query, key, value, _: run(rows(query), keys(key), keys(value), None)


def _cutter(
    p: Problem, batch: Span, spans: tuple[Span, ...], length: int
) -> Callable[[Tensor], Tensor]:
    axis = max(p.layout.find("S"), 0)
    (start, stop), sequences = spans[0], batch[1] - batch[0]

    def cut(tensor: Tensor) -> Tensor:
        if sequences < p.batch:
            tensor = tensor.narrow(0, batch[0], sequences)
        if len(spans) > 1:
            return torch.cat([tensor.narrow(axis, a, b - a) for a, b in spans], axis)
        return tensor if stop - start == length else tensor.narrow(axis, start, stop - start)

    return cut


def _count(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def _dense(kernel: Kernel, layout: str, p: Problem) -> Run:
    s = p.structure
    if not s.ragged and not (kernel.plans_each_shape and s.keys):
        direct, _ = bind_all({"": Candidate(kernel, partial(_direct, kernel, layout, p), True)})
        require(not direct, "it takes this structure without a mask")
    shape = (len(s.keys or [()]), 1, p.q_len if s.banded or s.offsets else 1, p.kv_len)
    require(torch.Size(shape).numel() <= MAX_MASK_BYTES, "the full mask would pass 2 GiB")
    masked = replace(p, mask=MaskForm(shape, torch.bool), structure=NO_MASK)
    run, recipe = adapt(kernel, layout, masked, empty_rows=p.has_empty_rows)
    mask = _written_out(s, p.q_len, p.kv_len, p.device, recipe)
    return lambda query, key, value, _: run(query, key, value, mask())


@lru_cache(64)
def _written_out(
    structure: Structure, q_len: int, kv_len: int, device: torch.device, recipe: MaskRecipe | None
) -> Constant:
    def make() -> Any:
        mask = structure.to_mask(q_len, kv_len, device)
        return mask if recipe is None else recipe(mask)

    return Constant(device, make)
