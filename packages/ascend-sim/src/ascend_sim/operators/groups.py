"""Rows sorted by expert: which rows each group owns, and the undefined rows after them."""

from torch import Tensor

from ascend_sim.operators.contract import Call, undefined


def group_sizes(call: Call, name: str, cumulative: bool, rows: int) -> Tensor:
    groups = call.arguments[name].long()
    sizes = groups.diff(prepend=groups.new_zeros(1)) if cumulative else groups
    kind = "running totals" if cumulative else "counts"
    valid = sizes.min() >= 0 and sizes.max() <= rows and sizes.sum() <= rows
    call.require(valid, name, f"must hold {kind} of at most {rows} rows", groups)
    return sizes


def pad_undefined(live: Tensor, rows: int) -> Tensor:
    if len(live) == rows:
        return live
    whole = undefined((rows, *live.shape[1:]), live.dtype)
    whole[: len(live)] = live
    return whole
