"""One call of the Triton paged decode kernel."""

import torch
from torch import Tensor

from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.paged.triton_kernels import (
    MAX_SPLITS,
    NO_WINDOW,
    attend_launch,
    attend_pages,
    merge_launch,
    merge_splits,
)

MAX_HEAD_SIZE = 256


def paged_decode(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    splits: int = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Causal attention of each request's newest tokens over its pages. It can be captured.

    query        [requests * tokens per request, heads, head size]; any stride between tokens
    caches       [blocks, block size, KV heads * head size], contiguous; unused slots are not read
    block_table  [requests, max blocks], int32
    lengths      [requests], on the device, counting the new tokens; 0 gives zeros
    window       keys that a query sees, counting its own
    splits       programs that share a request's keys; more than 1 adds a second launch
    """
    out = query.new_empty(query.shape) if out is None else out
    _check(query, key_cache, value_cache, block_table, lengths, out)
    if not 1 <= splits <= MAX_SPLITS or (window is not None and window < 1):
        raise ParametersInvalid(
            f"splits must be 1 to {MAX_SPLITS} and window None or positive, "
            f"not {splits} and {window}"
        )
    parts, log_sums = out, None
    if splits > 1:
        parts = query.new_empty((splits, *query.shape), dtype=torch.float32)
        log_sums = parts.new_empty(parts.shape[:-1])
    scale = query.shape[2] ** -0.5 if scale is None else float(scale)
    window = min(window or NO_WINDOW, NO_WINDOW)
    launch = attend_launch(
        query, key_cache, value_cache, block_table, lengths, parts, log_sums, scale, window
    )
    attend_pages[launch.grid](*launch.args, **launch.kwargs)
    if log_sums is not None:
        launch = merge_launch(parts, log_sums, out)
        merge_splits[launch.grid](*launch.args, **launch.kwargs)
    return out


def _check(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    """The kernel does pointer arithmetic, so a wrong shape would read foreign memory."""
    if (query.dim(), keys.dim(), table.dim(), lengths.dim()) != (3, 3, 2, 1):
        fault = "query and the caches need 3 dimensions, block_table 2 and lengths 1"
    elif keys.shape != values.shape or out.shape != query.shape:
        fault = "the caches must have one shape, and out the query's"
    elif not query.dtype == keys.dtype == values.dtype == out.dtype:
        fault = "query, the caches and out must have one dtype"
    elif table.dtype != torch.int32 or lengths.dtype not in (torch.int32, torch.int64):
        fault = "block_table must be int32, and lengths int32 or int64"
    elif any(each.device != query.device for each in (keys, values, table, lengths, out)):
        fault = "every tensor, lengths too, must be on the query's device"
    elif not 0 < len(table) == len(lengths) or not len(query) or len(query) % len(table):
        fault = "every request needs a table row, a length and the same number of query tokens"
    elif keys.shape[2] % query.shape[2] or query.shape[1] * query.shape[2] % keys.shape[2]:
        fault = "a cache row must hold whole KV heads, whose number divides the query's"
    elif keys.shape[1] % 16 or query.shape[2] > MAX_HEAD_SIZE:
        fault = f"the block size must be a multiple of 16 and the head size {MAX_HEAD_SIZE} at most"
    elif not all(each.is_contiguous() for each in (query[0], keys, values, table[0], lengths, out)):
        fault = "only the first dimensions of query and block_table may be strided"
    else:
        return
    shapes = ", ".join(str(list(each.shape)) for each in (query, keys, values, table, lengths))
    raise ParametersInvalid(f"paged_decode: {fault}; the shapes are {shapes}")
