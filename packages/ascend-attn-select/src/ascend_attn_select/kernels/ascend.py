"""torch_npu's attention operators. The limits are those of each operator's page."""

from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor

from ascend_attn_select.devices import Constant
from ascend_attn_select.errors import require
from ascend_attn_select.kernels.base import HALVES, Kernel
from ascend_attn_select.problem import Problem, Run
from ascend_core import current_chip

UNLIMITED = 2**31 - 1
_LAYOUTS = ("BNSD", "BSND", "BSH")
_FIX_EMPTY_ROWS = 2  # inner_precise


def on_chips_with(operator: str) -> Callable[[torch.device], bool]:
    return lambda device: device.type == "npu" and current_chip().has(operator)


@cache
def triangle(device: torch.device) -> Constant:
    """The fixed mask that sparse modes 2 to 4 take, whatever the lengths."""
    return Constant(device, lambda: torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1))


def _entry_point(name: str) -> Callable[..., Any]:
    """`torch_npu.<name>` without its Python wrapper."""
    return getattr(torch.ops.npu, name).default._op


def _sparse(p: Problem) -> tuple[int, int, int]:
    """sparse_mode, pre_tokens and next_tokens."""
    s = p.structure
    require(not p.has_empty_rows, "the structure leaves a query without keys")
    if not s.banded:
        return 0, UNLIMITED, UNLIMITED
    if s.first is None and s.last == 0 and s.offsets is None:
        return 2, UNLIMITED, UNLIMITED
    # Modes 3 and 4 count from the last real key, which padding would move.
    require(s.keys is None, "with padding, only a causal mask from the first key is possible")
    corner = p.kv_len - p.q_len if s.offsets is None else 0
    if s.first is None and s.last == corner:
        return 3, UNLIMITED, UNLIMITED
    before = p.q_len + p.kv_len if s.first is None else corner - s.first
    after = p.q_len + p.kv_len if s.last is None else s.last - corner
    require(before >= 0 and after >= 0, "the window must hold the bottom right diagonal")
    return 4, before, after


def _key_lengths(p: Problem) -> list[int] | None:
    """For the layouts with a batch axis."""
    keys = p.structure.keys
    require(p.structure.offsets is None, "packed sequences need the TND layout")
    if keys is None:
        return None
    require(all(len(s) == 1 and s[0][0] == 0 for s in keys), "padding must follow the keys")
    return [spans[0][1] for spans in keys]


def _packed_ends(p: Problem, most: int) -> tuple[list[int], list[int]]:
    """For TND: where each sequence's queries and keys end."""
    s = p.structure
    require(s.ragged, "TND is for sequences of different lengths")
    if s.offsets is not None:
        # Sequences without queries or keys are dropped.
        ends = [b for a, b in pairwise(zip(*s.offsets, strict=True)) if a != b]
        rows, keys = map(list, zip(*ends, strict=True))
        require(len({0, *rows}) > len(rows), "a sequence has keys but no query")
    else:
        require(not s.banded, "padding cannot be packed under a causal or window mask")
        rows = list(accumulate([p.q_len] * p.batch))
        keys = list(accumulate(sum(b - a for a, b in spans) for spans in s.keys or ()))
    require(len(rows) <= most, f"more than {most} sequences")
    return rows, keys


def _finish(p: Problem, run: Run) -> Run:
    """Supplies the fixed mask, or packs padded keys for TND."""
    if p.structure.banded:
        fixed = triangle(p.device)
        return lambda query, key, value, _: run(query, key, value, fixed())
    if p.layout == "TND" and p.structure.keys is not None:
        paint = partial(p.structure.to_mask, 1, p.kv_len, p.device)
        total = sum(b - a for a, b in chain(*p.structure.keys))
        # A stable sort in place of nonzero(), which could not be captured.
        real = Constant(p.device, lambda: (~paint()).flatten().float().argsort(stable=True)[:total])

        def packing(query: Tensor, key: Tensor, value: Tensor, _: None) -> Tensor:
            index = real()
            return run(query, key.index_select(0, index), value.index_select(0, index), None)

        return packing
    return run


def _bind_fused_score(p: Problem) -> Run:
    require(p.head_size == p.value_size <= 768, "head sizes must be equal, and 768 at most")
    require(p.dtype != torch.float32 or p.head_size % 4 == 0, "float32 heads must divide by 4")
    require(p.heads <= 256, "more than 256 heads")
    tokens = max(p.q_len, p.kv_len) * (p.batch if p.layout == "TND" else 1)
    require(tokens <= 2**20, "more than 1M tokens")
    mode, before, after = _sparse(p)
    rows = keys = None
    if p.layout == "TND":
        rows, keys = _packed_ends(p, 1024)
    else:
        require(_key_lengths(p) is None, "it takes lengths only in the TND layout")
    operator = _entry_point("npu_fusion_attention")
    # From keep_prob on. By position and only if needed, as parsing them costs microseconds.
    rest: tuple[Any, ...] = ()
    if p.mask is not None:
        rest = (1.0, before, after, _FIX_EMPTY_ROWS)
    elif mode or rows:
        rest = (1.0, before, after, 0, None, rows, keys, mode)
    heads, layout, scale = p.heads, p.layout, p.scale
    return _finish(
        p, lambda q, k, v, mask: operator(q, k, v, heads, layout, None, None, mask, scale, *rest)[0]
    )


def _require_inference_limits(p: Problem) -> None:
    require(p.heads <= 256 and p.heads // p.kv_heads <= 64, "over 256 heads, or 64 per KV head")
    require(p.head_size <= 512 and p.head_size % 16 == 0, "head size over 512, or not 16-aligned")
    require(p.head_size == p.value_size, "the value's head size differs")
    require(p.batch <= 65536, "batch over 65536")
    require(p.layout == "BNSD" or p.heads * p.head_size < 65535, "heads * head size over 65534")
    require(p.mask is None or p.mask.shape[1] == 1, "the mask must be the same for all heads")


def _bind_fused_infer(p: Problem) -> Run:
    _require_inference_limits(p)
    require(p.q_len > 1 or p.kv_len <= 262144, "a single query takes 262144 keys at most")
    mode, before, after = _sparse(p)
    options: dict[str, Any] = {
        "num_query_heads": p.heads,
        "num_key_value_heads": p.kv_heads,
        "softmax_scale": p.scale,
        "input_layout": p.layout,
    }
    if mode:
        options |= {"sparse_mode": mode, "pre_tokens": before, "next_tokens": after}
    if p.layout == "TND":
        sizes = (64, 128, 192) if p.heads == p.kv_heads else (128,)
        require(p.head_size in sizes, f"in TND the head size must be one of {sizes}")
        options["actual_seq_qlen"], options["actual_seq_kvlen"] = _packed_ends(p, 4096)
    elif lengths := _key_lengths(p):
        options["actual_seq_kvlen"] = lengths
    operator = _entry_point("npu_fused_infer_attention_score_v2")
    return _finish(p, lambda q, k, v, mask: operator(q, k, v, atten_mask=mask, **options)[0])


def _bind_prompt_flash(p: Problem) -> Run:
    _require_inference_limits(p)
    mode, before, after = _sparse(p)
    options: dict[str, Any] = {
        "num_heads": p.heads,
        "scale_value": p.scale,
        "input_layout": p.layout,
        "next_tokens": after,  # the default, 0, would make every masked call causal
    }
    if mode:
        options |= {"sparse_mode": mode, "pre_tokens": before}
    if p.heads != p.kv_heads:
        options["num_key_value_heads"] = p.kv_heads
    if lengths := _key_lengths(p):
        options["actual_seq_lengths_kv"] = lengths
    operator = _entry_point("npu_prompt_flash_attention")
    return _finish(p, lambda q, k, v, mask: operator(q, k, v, atten_mask=mask, **options))


def _bind_basic_prompt_flash(p: Problem) -> Run:
    require(p.batch <= 128, "batch over 128")
    require(max(p.q_len, p.kv_len) <= 65535, "more than 65535 tokens")
    return _bind_prompt_flash(p)


_has_prompt_flash = on_chips_with("npu_prompt_flash_attention")
# The inference operator is built on the full prompt flash, so they come together.
_has_full_prompt_flash = on_chips_with("npu_fused_infer_attention_score")
_operator = partial(Kernel, bool_masks=True, ascend_masks=True, trusted=True)

# In the order of preference when nothing has been timed.
KERNELS = (
    _operator(
        "fused_attn_score",
        _bind_fused_score,
        on_chips_with("npu_fusion_attention"),
        (*_LAYOUTS, "TND"),
        (*HALVES, torch.float32),
        structures=True,
        grouped=True,
        zeros_empty_rows=True,
        strided=True,
        capturable=False,
    ),
    _operator(
        "fused_infer_attn",
        _bind_fused_infer,
        on_chips_with("npu_fused_infer_attention_score_v2"),
        (*_LAYOUTS, "TND"),
        structures=True,
        grouped=True,
    ),
    _operator(
        "prompt_flash_attn",
        _bind_prompt_flash,
        _has_full_prompt_flash,
        _LAYOUTS,
        structures=True,
        grouped=True,
    ),
    _operator(
        "prompt_flash_attn",
        _bind_basic_prompt_flash,
        lambda device: _has_prompt_flash(device) and not _has_full_prompt_flash(device),
        _LAYOUTS,
        (torch.float16,),
    ),
)
