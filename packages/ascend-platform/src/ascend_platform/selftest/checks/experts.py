"""Routing, sorting by expert, and the grouped products."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_core import current_chip
from ascend_platform.moe.experts import Sorted
from ascend_platform.moe.routing import Router
from ascend_platform.quantisation.experts import Projection
from ascend_platform.quantisation.formats import MODELSLIM, Format
from ascend_platform.quantisation.packing import to_nz
from ascend_platform.selftest.checks import (
    CHAINED,
    NPU,
    QUANTISED,
    Checks,
    random,
    same,
    same_quantised,
    swiglu,
)
from ascend_platform.selftest.checks.products import AWQ, random_weights, uploaded

CHECKS = Checks()
_COUNTS = torch.tensor([5, 0, 17, 2])  # of each expert's rows
_OWNERS = torch.arange(4).repeat_interleave(_COUNTS)
_OUTPUTS, _INPUTS = 256, 512
_COUNTING = "npu_moe_init_routing_v2 with counts and ranges"


def _route(dtype: torch.dtype, bias: Tensor | None = None, **options: Any) -> None:
    # Far enough apart that rounding changes no choice.
    logits = (torch.stack([torch.randperm(64) for _ in range(9)]) / 16 - 2).to(dtype)
    make = partial(Router, 64, 4, **options)
    weights, ids = make(bias=None if bias is None else bias.to(NPU)).choose(logits.to(NPU))
    plain = make(bias=bias)
    plain.plain = plain.grouped = False
    expected, expected_ids = plain.choose(logits.float())
    spread = torch.zeros(logits.shape).scatter
    actual = spread(1, ids.cpu().long().clamp(0, 63), weights.cpu().float())
    same(actual, spread(1, expected_ids.long(), expected), CHAINED)


CHECKS.operator("npu_moe_gating_top_k_softmax")(partial(_route, sigmoid=False, renormalise=True))


@CHECKS.operator("npu_moe_gating_top_k")
def _route_in_groups(dtype: torch.dtype) -> None:
    groups: dict[str, Any] = {"groups": 8, "best_groups": 3, "scale": 2.5}
    _route(dtype, sigmoid=False, renormalise=False, **groups)
    _route(dtype, torch.randn(64) * 0.1, sigmoid=True, renormalise=True, **groups)


def _sort(x: Tensor, ids: Tensor, first: int, end: int, **options: Any) -> Any:
    ranged = {"expert_num": 8, "expert_tokens_num_flag": True, "active_expert_range": [first, end]}
    return torch_npu.npu_moe_init_routing_v2(x, ids.int().to(NPU), **ranged | options)


@CHECKS.operator("npu_moe_init_routing_v2")
def _sorted(dtype: torch.dtype) -> None:
    ((x,), (plain,)), ids = random(dtype, (11, _INPUTS)), torch.rand(11, 8).topk(2).indices
    order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=8)
    rows, places, ends, _ = _sort(x, ids, 0, 8, expert_tokens_num_type=0, quant_mode=-1)
    same(rows, plain[order // 2])
    same(places, order.argsort())
    same(ends, counts.cumsum(0))
    if current_chip().has(_COUNTING):
        rows, _, groups, scales = _sort(x, ids, 2, 6, expert_tokens_num_type=1, quant_mode=1)
        mine = order[counts[:2].sum() : counts[:6].sum()]
        same(groups, counts[2:6])
        same_quantised(rows[: len(mine)], scales[: len(mine)], plain[mine // 2])


@CHECKS.operator("npu_moe_finalize_routing")
def _unsorted(dtype: torch.dtype) -> None:
    (y, shared, weights), plain = random(dtype, (22, _INPUTS), (11, _INPUTS), (11, 2))
    places = torch.randperm(22).int()
    # Mode 3 is for a rank that holds only some experts, whose other places are -1.
    for mode, rows in ((2, y), (3, y.view(2, 11, -1))):
        places[: 5 * (mode == 3)] = -1
        terms = (plain[0][places] * (places >= 0)[:, None]).view(11, 2, -1) * plain[2][..., None]
        given = rows, shared, None, None, weights, places.to(NPU), None, mode
        same(torch_npu.npu_moe_finalize_routing(*given), terms.sum(1) + plain[1], CHAINED)


def _rows(dtype: torch.dtype, int8: bool = False) -> tuple[Sorted, Tensor]:
    """With three rows after the last expert's, as a rank with only some experts has."""
    (x,), (plain,) = random(dtype, (len(_OWNERS) + 3, _INPUTS))
    counting = current_chip().has(_COUNTING)
    groups = (_COUNTS if counting else _COUNTS.cumsum(0)).to(NPU)
    x, scale = torch_npu.npu_dynamic_quant(x) if int8 else (x, None)
    return Sorted(x, scale, groups, int(counting)), plain[: len(_OWNERS)]


def _each_by_its_own(x: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("ti,toi->to", x, weights[_OWNERS])


@CHECKS.operator("npu_grouped_matmul")
def _float_product(dtype: torch.dtype) -> None:
    (rows, x), ((weight,), (plain,)) = _rows(dtype), random(dtype, (4, _OUTPUTS, _INPUTS))
    forms = [to_nz(weight)] if current_chip().needs_nz_weights else [weight, to_nz(weight)]
    for form in forms:
        same(rows.times(form.mT)[: len(x)], _each_by_its_own(x, plain))


def _experts(scheme: Format, dtype: torch.dtype, scale: torch.dtype) -> tuple[Any, Any, Tensor]:
    """The projection, a layer that holds its tensors, and the weights that they stand for."""
    projection = Projection("", scheme, _OUTPUTS, _INPUTS, scale)
    weights = [random_weights(scheme, _OUTPUTS, _INPUTS) for _ in _COUNTS]
    prepared = [projection.prepare(uploaded(each), dtype) for each in weights]
    tensors = {name: torch.stack([each[name] for each in prepared]) for name in prepared[0]}
    if projection.takes_int8:
        tensors["weight"] = to_nz(tensors["weight"])
    layer = SimpleNamespace(params_dtype=dtype, **tensors)
    return projection, layer, torch.stack([each.dequantised() for each in weights])


def _quantised_product(scheme: Format, dtype: torch.dtype) -> None:
    scale = dtype if dtype == torch.bfloat16 else torch.float32
    projection, layer, plain = _experts(scheme, dtype, scale)
    rows, x = _rows(dtype, projection.takes_int8)
    same(projection.multiply(layer, rows)[: len(x)], _each_by_its_own(x, plain), QUANTISED)


def _fused_product(scheme: Format, dtype: torch.dtype) -> None:
    projection, layer, plain = _experts(scheme, dtype, torch.float32)
    rows, x = _rows(dtype, int8=True)
    values, scales = (each[: len(x)] for each in projection.multiply_and_gate(layer, rows))
    same(values.cpu() * scales.cpu()[:, None], swiglu(_each_by_its_own(x, plain)), 2 * QUANTISED)


for _scheme in (MODELSLIM["W8A8_DYNAMIC"], MODELSLIM["W4A8_DYNAMIC"], MODELSLIM["W8A16"], AWQ):
    _add = partial(CHECKS.add, needs="npu_dynamic_quant")
    _add(f"npu_grouped_matmul with {_scheme.name}")(partial(_quantised_product, _scheme))
    if _scheme.activations == "dynamic":
        _name = f"npu_grouped_matmul_swiglu_quant_v2 with {_scheme.name}"
        _add(_name)(partial(_fused_product, _scheme))
