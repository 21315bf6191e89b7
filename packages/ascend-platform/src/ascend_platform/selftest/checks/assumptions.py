"""Where we go beyond the vendor's pages. docs/simulator-operators.md has the evidence for each.

The stack relies on the vital ones. The others only make the simulator strict.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_platform.quantisation.packing import to_nz
from ascend_platform.selftest.checks import CHAINED, NPU, Checks, holds, random, same, swiglu

CHECKS = Checks()
_FUSED = "npu_fused_infer_attention_score_v2"
_STALE = 1000.0


def _assumes(what: str, needs: str, vital: bool = True) -> Callable[[Any], Any]:
    return CHECKS.add(f"assumed: {needs.split()[0]} {what}", needs, vital=vital)


def _full(value: float, *shape: int, dtype: torch.dtype) -> Tensor:
    return torch.full(shape, value, dtype=dtype).to(NPU)


def _skips_slot(cache: Tensor, write: Callable[[Tensor], Any]) -> None:
    """The cache has two blocks of 16 slots."""
    write(torch.tensor([-1, 3, -1], device=NPU))
    written = cache.cpu().view(32, -1).any(1).nonzero().flatten().tolist()
    holds(written == [3], f"slots {written} were written, and not only 3")


@_assumes("skips slot -1", "npu_scatter_pa_kv_cache")
def _scatter(dtype: torch.dtype) -> None:
    rows, caches = _full(1, 3, 1, 512, dtype=dtype), _full(0, 2, 2, 16, 1, 512, dtype=dtype)
    write = torch_npu.npu_scatter_pa_kv_cache
    _skips_slot(caches[0], lambda slots: write(rows, rows, *caches, slots, cache_mode="Norm"))


@_assumes("skips slot -1", "_npu_reshape_and_cache")
def _reshape(dtype: torch.dtype) -> None:
    rows = _full(1, 3, 1, 16, dtype=dtype)
    caches = [to_nz(_full(0, 2, 1, 16, 16, dtype=dtype)) for _ in range(2)]
    write = torch_npu._npu_reshape_and_cache
    _skips_slot(caches[0], lambda slots: write(rows, rows, *caches, slots.int()))


@_assumes("skips slot -1", "npu_kv_rmsnorm_rope_cache")
def _latent(dtype: torch.dtype) -> None:
    kv, angle = (_full(1, 3, 1, 1, size, dtype=dtype) for size in (576, 64))
    given = kv, _full(1, 512, dtype=dtype), angle, angle
    caches = [_full(0, 2, 16, 1, size, dtype=dtype) for size in (64, 512)]
    write = torch_npu.npu_kv_rmsnorm_rope_cache
    _skips_slot(caches[1], lambda slots: write(*given, slots, *caches, cache_mode="PA"))


def _means(cache: Tensor, table: list[list[int]], lengths: list[int], **options: Any) -> Tensor:
    """With zero queries, attention is the mean of the values seen. Gives it for one head."""
    count, cache = len(lengths), cache.to(NPU)
    packed = {
        "input_layout": "TND",
        "actual_seq_qlen": [*range(1, count + 1)],
        "atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(NPU),
        "sparse_mode": 3,
    }
    padded = "input_layout" in options
    out, _ = torch_npu.npu_fused_infer_attention_score_v2(
        cache.new_zeros((count, 1, 2, 128) if padded else (count, 2, 128)),
        *(cache, cache),
        block_table=torch.tensor(table, dtype=torch.int32, device=NPU),
        block_size=128,
        actual_seq_kvlen=lengths,
        num_query_heads=2,
        num_key_value_heads=1,
        **options if padded else packed | options,
    )
    return out.view(count, 2, 128)[:, 0]


def _in_both_layouts(cache: Tensor, table: list[list[int]]) -> None:
    expected = cache[0, :9].float().mean(0).expand(len(table), -1)
    same(_means(cache, table, [9] * len(table)), expected)
    same(_means(cache, table, [9] * len(table), input_layout="BSND"), expected)


@_assumes("lets requests share more blocks than the cache has", _FUSED)
def _shared_blocks(dtype: torch.dtype) -> None:
    _in_both_layouts(torch.rand(1, 128, 128).to(dtype), [[0]] * 3)


def _past_a_length(stale: float, block: int, dtype: torch.dtype) -> None:
    cache = torch.rand(1, 128, 128).to(dtype)
    cache[0, 9:] = stale
    _in_both_layouts(cache, [[0, block]])


# A kernel may read stale values and give them no weight. The stack leaves only numbers there.
_assumes("gives no weight to keys past a length", _FUSED)(partial(_past_a_length, _STALE, 0))
_assumes("reads nothing past a length", _FUSED, vital=False)(partial(_past_a_length, torch.nan, -1))


@_assumes("lets an empty request harm no other", _FUSED)
def _empty_request(dtype: torch.dtype) -> None:
    cache = torch.rand(2, 128, 128).to(dtype)
    same(_means(cache, [[0], [1]], [9, 0])[0], cache[0, :9].float().mean(0))


def _window(stale: float, dtype: torch.dtype) -> None:
    cache = torch.rand(9, 128, 128).to(dtype)
    cache[:4] = stale
    out = _means(cache, [list(range(9))], [1100], sparse_mode=4, pre_tokens=3, next_tokens=0)
    same(out[0], cache.flatten(0, 1)[1096:1100].float().mean(0))


_assumes("has pre_tokens + 1 keys in a window", _FUSED)(partial(_window, _STALE))
_assumes("skips far blocks in a window", _FUSED, vital=False)(partial(_window, torch.nan))


@_assumes("rounds half to even, and saturates", "npu_quantize", vital=False)
def _rounding(dtype: torch.dtype) -> None:
    x = torch.tensor([[0.5, 1.5, -2.5, 300.0] * 8]).to(NPU, dtype)
    scale = _full(1, 32, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
    got = torch_npu.npu_quantize(x, scale, None, torch.qint8, -1).cpu()[0, :4].tolist()
    holds(got == [0, 2, -2, 127], f"0.5, 1.5, -2.5 and 300 became {got}")


@_assumes("gives zeros for a row of zeros", "npu_dynamic_quant")
def _zeros(dtype: torch.dtype) -> None:
    values, scale = torch_npu.npu_dynamic_quant(_full(0, 2, 64, dtype=dtype))
    holds(not (values.cpu() * scale.cpu()[:, None]).any(), f"its scale is {scale[0].item()}")


@_assumes("returns 127 over the maximum", "npu_swiglu_quant", vital=False)
def _reciprocal(dtype: torch.dtype) -> None:
    (x,), (plain,) = random(dtype, (2, 64))
    _, scale = torch_npu.npu_swiglu_quant(x, activate_left=True, quant_mode=1)
    same(scale, 127 / swiglu(plain).abs().amax(1), CHAINED)


@_assumes("divides by its scale", "npu_rms_norm_quant", vital=False)
def _divides(dtype: torch.dtype) -> None:
    ones, offset = _full(1, 64, dtype=dtype), _full(0, 1, dtype=torch.int8)
    y = torch_npu.npu_rms_norm_quant(ones[None], ones * 8, ones * 0, ones[:1] * 2, offset)
    same(y, torch.full((1, 64), 4))


@CHECKS.add(
    "assumed: an int4 npu_grouped_matmul overwrites its input", "npu_dynamic_quant", vital=False
)
def _overwrites(dtype: torch.dtype) -> None:
    x = _full(37, 2, 256, dtype=torch.int8)
    torch_npu.npu_grouped_matmul(
        [x],
        [_full(0, 2, 256, 8, dtype=torch.int32)],
        bias=[_full(0, 2, 64, dtype=torch.float32)],
        scale=[_full(0, 2, 1, 64, dtype=torch.int64)],
        per_token_scale=[_full(1, 2, dtype=torch.float32)],
        group_list=_full(1, 2, dtype=torch.int64),
        group_list_type=1,
        split_item=2,
        group_type=0,
        output_dtype=dtype,
    )
    holds((x.cpu() != 37).any(), "the input is unchanged")


def _is_refused(call: Callable[[], Tensor]) -> None:
    try:
        call().cpu()
    except RuntimeError:
        return
    holds(False, "it is accepted")


# Last, since a refusal may leave its error on the device.


@_assumes("refuses NZ weights", "npu_weight_quant_batchmatmul with int4", vital=False)
def _nz_weights(dtype: torch.dtype) -> None:
    x, weight = _full(1, 2, 64, dtype=dtype), to_nz(_full(1, 64, 64, dtype=torch.int8))
    _is_refused(lambda: torch_npu.npu_weight_quant_batchmatmul(x, weight, x[0]))


@CHECKS.add("assumed: matrix products refuse float64", vital=False)
def _float64(_: torch.dtype) -> None:
    x = _full(1, 4, 4, dtype=torch.float64)
    _is_refused(lambda: x @ x)
