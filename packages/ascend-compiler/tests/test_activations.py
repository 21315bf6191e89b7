import pytest
import torch
import torch.nn.functional as F
import torch_npu
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ascend_sim

PROPERTY = settings(
    max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def bf16(*shape):
    return torch.randn(shape).bfloat16()


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def launched(function, *args):
    compiled = torch.compile(function, backend="ascend", fullgraph=True)
    args = [x.npu() for x in args]
    with ascend_sim.count() as counts:
        compiled(*args)
    return dict(counts.launches)


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (swiglu, "aclnnSwiGlu"),
        (lambda x: x[..., 32:] * F.silu(x[..., :32]), "aclnnSwiGlu"),
        (lambda x: F.silu(x.narrow(2, 0, 32)) * x[..., -32:], "aclnnSwiGlu"),
        (lambda x: F.silu(x[..., 32:]) * x[..., :32], "swiglu_kernel"),
        (lambda x: F.silu(x[0]) * x[1], "swiglu_kernel"),
        (lambda x: x * x.sigmoid() * x, "swiglu_kernel"),
    ],
)
def test_spellings_of_swiglu(fired, function, kernel):
    assert fired(function, bf16(2, 3, 64)) == {"swiglu": 1}
    assert launched(function, bf16(2, 3, 64)) == {kernel: 1}


@PROPERTY
@given(
    gate=st.sampled_from([(0, 32, 1), (32, 64, 1), (1, 33, 1), (0, 64, 2)]),
    up=st.sampled_from([(32, 64, 1), (0, 32, 1), (1, 64, 2), (40, 41, 1)]),
    activation=st.sampled_from([F.silu, F.silu, F.gelu, torch.sigmoid]),
    dim=st.sampled_from([-1, 0]),
    kept=st.booleans(),
)
def test_near_misses_of_swiglu(fired, gate, up, activation, dim, kept):
    def layer(x):
        a, b = (x[:, slice(*part)] if dim else x[slice(*part)] for part in (gate, up))
        activated = activation(a)
        return activated * b, activated if kept else None

    fuses = activation is F.silu and not kept and up != (40, 41, 1)
    assert fired(layer, bf16(64, 64)) == ({"swiglu": 1} if fuses else {})


@pytest.mark.parametrize("width", [64, 2 * 14336])
def test_swiglu_and_dynamic_quant(compare, width):
    def layer(x):
        quantized, scales = torch_npu.npu_dynamic_quant(swiglu(x))
        return quantized, scales.half()  # eager rounds to half precision before it takes the scale

    report = compare(layer, torch.randn(2, 3, width).half())
    assert report.fired["swiglu + dynamic quant"] == 1
    assert report.kernels_after == 2


@pytest.mark.parametrize("function", [swiglu, lambda x: F.silu(x[0, :, :32]) * x[1, :, :32]])
def test_swiglu_and_static_quant(compare, function):
    def layer(x, scale, offset):
        return torch_npu.npu_quantize(function(x), scale, offset, torch.qint8, -1, False)

    report = compare(layer, bf16(2, 3, 64), torch.rand(32).bfloat16() * 9, bf16(32))
    assert report.fired["swiglu + static quant"] == 1
    assert report.kernels_after == 1


def in_place(x, y, factor):
    routed = x.sin()
    routed *= factor
    routed += y
    return routed


@pytest.mark.parametrize("factor", [2.5, -1 / 3, 16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, c: x * c + y,
        lambda x, y, c: y + c * x,
        lambda x, y, c: x[0].mul(c).add(y),
        in_place,
    ],
)
def test_multiply_and_add_with_any_constant(fired, function, factor):
    assert fired(function, bf16(3, 8), bf16(3, 8), factor) == {"multiply + add": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * y + y,
        lambda x, y: x * 2.5 + 1.0,
        lambda x, y: torch.add(y, x * 2.5, alpha=3),
        lambda x, y: x * 2.5 + y.float(),
        lambda x, y: x.long() * 2.5 + y.float(),
        lambda x, y: (scaled := x * 2.5, scaled + y),
        lambda x, y: x.mul_(2.5) + y,
        lambda x, y: (x * 1e-3).half() * 1e5 + y.half(),
        lambda x, y: (x * 2.5).add(x.zero_()),
    ],
)
def test_multiply_and_add_look_alikes(fired, function):
    assert fired(function, bf16(3, 8), bf16(3, 8)) == {}


@pytest.mark.parametrize("factor", [1e5, 100_000])
def test_a_factor_that_varies_may_pass_float16(fired, factor):
    x, y = torch.randn(2, 8).half()
    assert fired(lambda x, y, c: x * c + y, x / 1000, y, factor, dynamic=True) == {}


def test_a_fusion_gives_way_where_it_cannot_spell_its_shape(fired):
    def layer(x):
        torch._dynamo.mark_static(x, 2)
        return torch_npu.npu_dynamic_quant(swiglu(x.repeat(2, 2, 1)))[0]

    assert fired(layer, torch.randn(2, 3, 64).half(), dynamic=True) == {"swiglu": 1}
