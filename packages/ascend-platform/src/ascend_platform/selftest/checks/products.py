"""Quantised and tiled linear layers."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.functional import linear

from ascend_platform.quantisation.formats import MODELSLIM, Awq, Format, Weights
from ascend_platform.quantisation.matmuls import choose_matmul
from ascend_platform.quantisation.packing import from_nz, to_nz
from ascend_platform.selftest.checks import CHAINED, NPU, QUANTISED, Checks, random, same

CHECKS = Checks()
AWQ = Awq("AWQ", "float", bits=4, group=32)
_OUTPUTS, _INPUTS = 256, 512


def random_weights(scheme: Format, outputs: int, inputs: int) -> Weights:
    """They keep the size of what they multiply."""
    top, groups = 1 << scheme.bits - 1, scheme.groups(inputs)[0]
    values = torch.randint(-top, top, (outputs, inputs), dtype=torch.int8)
    scale = (torch.rand(outputs, groups) + 0.5) * 2 / top * inputs**-0.5
    zero = torch.randint(-2, 3, scale.shape).float() if scheme.group else None
    weights = Weights(values, scale, zero)
    if scheme.activations != "static":
        return weights
    input_scale, offset = torch.full((outputs,), 2**-5), torch.full((outputs,), 3.0)
    bias = -3 * values.sum(1, dtype=torch.int32)
    return replace(weights, input_scale=input_scale, input_offset=offset, integer_bias=bias)


def uploaded(weights: Weights) -> Weights:
    return Weights(**{name: x.to(NPU) for name, x in vars(weights).items() if x is not None})


def _linear(scheme: Format, dtype: torch.dtype) -> None:
    weights = random_weights(scheme, _OUTPUTS, _INPUTS)
    (x, bias), (plain, plain_bias) = random(dtype, (19, _INPUTS), (_OUTPUTS,))
    expected = linear(plain, weights.dequantised(), plain_bias)
    for nz in (False, True):
        matmul = choose_matmul(scheme, _OUTPUTS, _INPUTS, dtype, nz)
        layer = SimpleNamespace(**matmul.prepare(uploaded(weights)))
        share = CHAINED if scheme.activations == "float" else QUANTISED
        same(matmul.multiply(layer, x, bias), expected, share)


for _name, _needs, _scheme in (
    ("npu_quant_matmul after npu_dynamic_quant", "npu_dynamic_quant", MODELSLIM["W8A8_DYNAMIC"]),
    ("npu_quant_matmul after npu_quantize and npu_trans_quant_param", "", MODELSLIM["W8A8"]),
    ("npu_weight_quant_batchmatmul with int8", "", MODELSLIM["W8A16"]),
    ("npu_weight_quant_batchmatmul with 4 bits", "", MODELSLIM["W4A8_DYNAMIC"]),
    ("npu_weight_quant_batchmatmul with 4 bits in groups", "", AWQ),
):
    CHECKS.add(_name, _needs or _name.split()[0])(partial(_linear, _scheme))


@CHECKS.add("npu_format_cast, and linear with a FRACTAL_NZ weight")
def _tiled(dtype: torch.dtype) -> None:
    (x, weight), plain = random(dtype, (19, _INPUTS), (_OUTPUTS + 8, _INPUTS))
    same(from_nz(to_nz(weight)), plain[1])
    same(linear(x, to_nz(weight)), linear(*plain))
