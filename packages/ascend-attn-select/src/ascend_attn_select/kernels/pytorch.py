"""torch's own kernels. They are called directly: `sdpa_kernel` is slow, and global to threads."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ascend_attn_select.devices import Constant, upload
from ascend_attn_select.errors import require
from ascend_attn_select.kernels.base import HALVES, Kernel
from ascend_attn_select.problem import Problem, Run
from ascend_attn_select.structure import CAUSAL, NO_MASK

# Bound now, because a program may replace torch's function with ours.
torch_attention = torch._C._nn.scaled_dot_product_attention
_FLOATS = (*HALVES, torch.float32, torch.float64)


def _is_causal(p: Problem) -> bool:
    require(p.structure in (NO_MASK, CAUSAL), "it takes only a causal mask from the first key")
    return p.structure == CAUSAL


def _bind_default(p: Problem) -> Run:
    causal, scale, grouped = _is_causal(p), p.scale, p.heads != p.kv_heads
    # On the CPU a scale of 0 or less meets the causal mask's -inf, and gives NaN.
    require(scale > 0, "the scale must be positive")
    return lambda q, k, v, mask: torch_attention(
        q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=grouped
    )


def _bind_on_npu(p: Problem) -> Run:
    # In all other cases torch_npu calls an operator that is a candidate by itself.
    require(p.mask is not None and p.mask.dtype == p.dtype, "it is for additive masks only")
    return _bind_default(p)


def _bind_on_cuda(p: Problem) -> Run:
    # torch 2.11 can give NaN for a float32 mask beside 16-bit queries.
    require(p.mask is None or p.mask.dtype == p.dtype, "the mask must have the query's dtype")
    return _bind_default(p)


def _has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _require_fused_limits(p: Problem, largest_head: int) -> None:
    require(p.aligned and p.head_size % 8 == 0, "head size and strides must be multiples of 8")
    require(
        p.head_size == p.value_size <= largest_head, f"head sizes differ or pass {largest_head}"
    )
    require(p.scale > 0, "the scale must be positive")
    require(p.batch * p.kv_heads <= 65535, "batch * KV heads over 65535")


def _bind_cudnn(p: Problem) -> Run:
    _require_fused_limits(p, 128)
    require(p.kv_len > 1, "it needs two keys")
    causal, scale = _is_causal(p), p.scale
    operator = torch._scaled_dot_product_cudnn_attention
    return lambda q, k, v, _: operator(q, k, v, None, False, 0.0, causal, scale=scale)[0]


def _bind_efficient(p: Problem) -> Run:
    _require_fused_limits(p, 256)
    if p.mask is not None:
        require(p.mask.dtype == p.dtype, "the mask must have the query's dtype")
        require(p.mask.shape[3] % 16 == 0, "the mask's rows must be multiples of 16")
    causal, scale, full = _is_causal(p), p.scale, (p.batch, p.heads, p.q_len, p.kv_len)
    operator = torch._scaled_dot_product_efficient_attention

    def run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        bias = None if mask is None else mask.contiguous().expand(full)
        return operator(query, key, value, bias, False, 0.0, causal, scale=scale)[0]

    return run


def _flash(p: Problem, corner: int, q_len: int, kv_len: int) -> partial:
    """Its window counts from the diagonal `corner`; the lengths are those of the longest."""
    _require_fused_limits(p, 256)
    s = p.structure
    left = None if s.first is None else corner - s.first
    right = None if s.last is None else s.last - corner
    # It reads a negative side as unlimited, and unlimited as the number of keys.
    require(
        all(0 <= side < kv_len for side in (left, right) if side is not None), "window too wide"
    )
    require(left is None or right is not None or q_len <= kv_len, "more queries than keys")
    return partial(
        torch.ops.aten._flash_attention_forward.default,
        max_q=q_len,
        max_k=kv_len,
        dropout_p=0.0,
        is_causal=left is None and right == 0,
        return_debug_mask=False,
        scale=p.scale,
        window_size_left=left,
        window_size_right=right,
    )


def _bind_flash(p: Problem) -> Run:
    require(p.structure.keys is None and not p.structure.ragged, "it takes no lengths")
    flash = _flash(p, p.kv_len - p.q_len, p.q_len, p.kv_len)
    return lambda q, k, v, _: flash(q, k, v, None, None)[0]


def _bind_flash_varlen(p: Problem) -> Run:
    s = p.structure
    require(s.ragged, "it is for sequences of different lengths")
    require((p.layout == "TND") == (s.offsets is not None), "TND is for packed sequences")
    if s.offsets is None:
        return _bind_flash_padded(p)
    longest = (max(b - a for a, b in pairwise(each)) for each in s.offsets)
    flash = _flash(p, 0, *longest)
    edges = Constant(p.device, lambda: [upload(each, p.device) for each in s.offsets or ()])
    return lambda q, k, v, _: flash(q, k, v, *edges())[0]


def _bind_flash_padded(p: Problem) -> Run:
    """Leaves the padding in place: each sequence gets its start, and its length apart from that."""
    keys = p.structure.keys or ()
    require(all(len(spans) <= 1 for spans in keys), "the keys have gaps")
    stops = {stop for spans in keys for _, stop in spans}
    require(not p.structure.banded or len(stops) == 1, "a window needs the padding on the left")
    # In BNSD each KV head of each sequence is a sequence of its own, so the keys need no copy.
    split = p.kv_heads if p.layout == "BNSD" else 1
    spans = [each[0] if each else (0, 0) for each in keys for _ in range(split)]
    count, size = len(spans), p.head_size
    flash = _flash(p, max(stops) - p.q_len, p.q_len, max(b - a for a, b in spans))
    numbers = [
        *range(0, count * p.q_len + 1, p.q_len),
        *(n * p.kv_len + start for n, (start, _) in enumerate(spans)),
        count * p.kv_len,
        *(stop - start for start, stop in spans),
    ]
    edges = Constant(p.device, lambda: upload(numbers, p.device).split(count + 1))
    regroup = p.layout == "BNSD" and p.q_len > 1 and p.heads > p.kv_heads
    q_rows, kv_rows = (-1, p.heads // split, size), (-1, p.kv_heads // split, size)

    def run(query: Tensor, key: Tensor, value: Tensor, _: None) -> Tensor:
        row_edges, starts, lengths = edges()
        rows = query.view(count, -1, p.q_len, size).transpose(1, 2) if regroup else query
        tensors = rows.reshape(q_rows), key.view(kv_rows), value.view(kv_rows)
        out = flash(*tensors, row_edges, starts, seqused_k=lengths)[0]
        return (out.view(rows.shape).transpose(1, 2) if regroup else out).reshape(query.shape)

    return run


_torch = partial(Kernel, structures=True, zeros_empty_rows=True, trusted=True)
_default = partial(
    _torch,
    "torch",
    dtypes=_FLOATS,
    bool_masks=True,
    additive_masks=True,
    grouped=True,
    strided=True,
)

KERNELS = (
    _default(_bind_default, lambda device: device.type == "cpu"),
    # Given a bool mask, torch 2.11 makes cuDNN attend to everything in a row that is all hidden.
    _default(
        _bind_on_cuda, lambda device: device.type == "cuda", bool_masks=False, plans_each_shape=True
    ),
    _default(_bind_on_npu, lambda device: device.type == "npu", grouped=False),
    _torch(
        "cudnn", _bind_cudnn, _has_tensor_cores, grouped=True, strided=True, plans_each_shape=True
    ),
    _torch("flash", _bind_flash, _has_tensor_cores, ("BSND",), grouped=True, strided=True),
    _torch(
        "flash_varlen", _bind_flash_varlen, _has_tensor_cores, ("BSND", "BNSD", "TND"), grouped=True
    ),
    _torch(
        "efficient",
        _bind_efficient,
        _has_tensor_cores,
        dtypes=(*HALVES, torch.float32),
        additive_masks=True,
        strided=True,
    ),
)
