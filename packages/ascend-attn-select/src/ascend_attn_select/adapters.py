"""Makes up for what a kernel lacks: a layout, grouped heads, a mask form, zeros for empty rows."""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_attn_select.devices import Constant
from ascend_attn_select.errors import require
from ascend_attn_select.kernels.base import Kernel
from ascend_attn_select.layouts import convert, in_order
from ascend_attn_select.problem import MaskForm, Problem, Run, dtype_name
from ascend_attn_select.structure import NO_MASK

MAX_MASK_BYTES = 1 << 31  # of a mask that we write out in full


class MaskRecipe(NamedTuple):
    """Turns a mask in torch's meaning into what an adapted kernel takes."""

    new_axes: int = 0
    shape: tuple[int, ...] | None = None  # inverted and written out to this, for Ascend's operators
    guard: bool = False  # empty rows are opened, and reported so that they can be zeroed
    additive: torch.dtype | None = None  # from bool

    def __call__(self, mask: Tensor) -> Any:
        new_axes, shape, guard, additive = self
        if new_axes:
            mask = mask[(None,) * new_axes]
        if guard:
            boolean = mask.dtype == torch.bool
            empty = ~(mask if boolean else mask != -torch.inf).any(-1, keepdim=True)
            mask = mask | empty if boolean else mask.masked_fill(empty, 0)
        if additive is not None:
            zero, minus_infinity = _zero_and_minus_infinity(additive, mask.device)()
            mask = torch.where(mask, zero, minus_infinity)
        if shape is not None:
            mask = mask.logical_not()
            mask = (mask if mask.shape == shape else mask.expand(shape)).contiguous()
        return (mask, empty) if guard else mask


@cache
def _zero_and_minus_infinity(dtype: torch.dtype, device: torch.device) -> Constant:
    """Python numbers would cost `where` a launch each."""
    make = partial(torch.full, (), dtype=dtype, device=device)
    return Constant(device, lambda: (make(0), make(-torch.inf)))


def adapt(
    kernel: Kernel, layout: str, p: Problem, *, empty_rows: bool = True
) -> tuple[Run, MaskRecipe | None]:
    """The kernel as a function of the caller's tensors and of the recipe's result."""
    require(p.dtype in kernel.dtypes, f"it takes only {', '.join(map(dtype_name, kernel.dtypes))}")
    if p.structure != NO_MASK:
        require(kernel.structures, "it takes no structure")
        require(kernel.zeros_empty_rows or not p.has_empty_rows, "a query is left without keys")
    if p.heads != p.kv_heads and not kernel.grouped:
        return _ungrouped(kernel, layout, p, empty_rows)

    recipe, inner = MaskRecipe(), replace(p, layout=layout)
    if p.mask is not None:
        recipe = _recipe(kernel, p, p.mask, empty_rows)
        shape = (1, 1, *recipe.shape)[-4:] if recipe.shape else p.mask.shape
        inner = replace(inner, mask=MaskForm(shape, recipe.additive or p.mask.dtype))
    run = _laid_out(kernel.bind(inner), kernel, layout, p)
    return (_zeroing(run, p) if recipe.guard else run), (recipe if any(recipe) else None)


def _recipe(kernel: Kernel, p: Problem, mask: MaskForm, empty_rows: bool) -> MaskRecipe:
    boolean = mask.dtype == torch.bool
    takes = kernel.additive_masks or (boolean and kernel.bool_masks)
    require(takes, f"it takes no {'bool' if boolean else 'additive'} mask")
    recipe = MaskRecipe(4 - mask.dims, guard=empty_rows and not kernel.zeros_empty_rows)
    if boolean and not kernel.bool_masks:
        return recipe._replace(additive=p.dtype)
    if not (boolean and kernel.ascend_masks):
        return recipe
    batch, heads = mask.shape[:2]
    shape = (batch if heads == 1 else p.batch, heads, p.q_len, p.kv_len)
    require(torch.Size(shape).numel() <= MAX_MASK_BYTES, "the full mask would pass 2 GiB")
    if mask.dims == 2 and p.q_len > 1 and not recipe.guard:
        return MaskRecipe(shape=shape[2:])  # which saves a view
    return recipe._replace(shape=shape)


def _laid_out(run: Run, kernel: Kernel, layout: str, p: Problem) -> Run:
    if not kernel.strided:
        dense = run

        def run(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
            return dense(query.contiguous(), key.contiguous(), value.contiguous(), mask)

    # The result is stored like the query whichever kernel wins, so a caller's view() keeps working.
    follows_query = kernel.strided and not kernel.ascend_masks
    reorder = not follows_query and (layout == "BNSD") != (p.q_order == "BNSD")
    reorder = reorder and p.q_len > 1 and p.heads > 1
    if layout == p.layout and not reorder:
        return run
    source, batch, size = p.layout, p.batch, p.value_size

    def converted(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        out = run(
            convert(query, source, layout, batch, 0),
            convert(key, source, layout, batch, 0),
            convert(value, source, layout, batch, 0),
            mask,
        )
        out = convert(out, layout, source, batch, size)
        return in_order(out, source, p.q_order) if reorder else out

    return converted


def _zeroing(run: Run, p: Problem) -> Run:
    def zeroed(query: Tensor, key: Tensor, value: Tensor, masks: tuple[Tensor, Tensor]) -> Tensor:
        mask, empty = masks
        empty = convert(empty, "BNSD", p.layout, p.batch, 0)
        return run(query, key, value, mask).masked_fill_(empty, 0)

    return zeroed


def _ungrouped(
    kernel: Kernel, layout: str, p: Problem, empty_rows: bool
) -> tuple[Run, MaskRecipe | None]:
    group, axis = p.heads // p.kv_heads, p.layout.index("N")
    same_for_heads = p.mask is None or p.mask.shape[1] == 1
    if p.q_len == 1 and p.layout == "BNSD" and same_for_heads and p.structure == NO_MASK:
        # One token's heads can be the rows of their KV head, which copies no keys.
        folded = replace(p, heads=p.kv_heads, q_len=group, q_order="BNSD")
        run, recipe = adapt(kernel, layout, folded, empty_rows=empty_rows)
        rows, shape = (p.batch, p.kv_heads, group, -1), (p.batch, p.heads, 1, -1)
        return lambda q, k, v, mask: run(q.reshape(rows), k, v, mask).reshape(shape), recipe

    def repeated(tensor: Tensor) -> Tensor:
        return torch.stack([tensor] * group, axis + 1).flatten(axis, axis + 1)

    run, recipe = adapt(kernel, layout, replace(p, kv_heads=p.heads), empty_rows=empty_rows)
    return lambda q, k, v, mask: run(q, repeated(k), repeated(v), mask), recipe
