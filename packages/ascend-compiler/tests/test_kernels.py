import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ascend_compiler
import ascend_sim
from ascend_compiler.kernels import norm_quant, rope, swiglu
from ascend_compiler.ops import KERNELS
from ascend_core import mismatch
from ascend_core.samples import find_fault
from ascend_sim import triton_check

PROPERTY = settings(
    max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


@pytest.fixture(autouse=True)
def _triton_code(monkeypatch):
    """The simulator would run the kernels' references in their place."""
    for kernel in KERNELS:
        monkeypatch.delattr(kernel.jit, "torch_reference")


def on_npu(*values):
    return [x.npu() if torch.is_tensor(x) else x for x in values]


def to_int8(y):
    return y.round().clamp(-128, 127).to(torch.int8)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_samples_match_the_reference(npu, kernel):
    assert find_fault(kernel, npu) == ""


@PROPERTY
@given(
    dtype=DTYPES,
    tokens=st.sampled_from([0, 1, 2, 45]),
    heads=st.sampled_from([(1, 1), (5, 1), (18, 6)]),
    sizes=st.sampled_from([(16, 16), (80, 48), (128, 128), (256, 64)]),
    interleaved=st.booleans(),
    normed=st.booleans(),
)
def test_rope_against_complex_numbers(npu, dtype, tokens, heads, sizes, interleaved, normed):
    (head, rotary), half = sizes, sizes[1] // 2
    widths = [heads[0] * head, heads[1] * head, heads[1] * head]
    qkv, table = torch.randn(tokens, sum(widths)).to(dtype), torch.rand(9, rotary).to(dtype)
    weights = torch.randn(2, head).to(dtype) if normed else (None, None)
    positions, slots = torch.randint(9, (tokens,)), torch.randperm(49)[:tokens] - 1
    caches = torch.zeros(2, 3, 16, widths[1], dtype=dtype)

    q, k, v = qkv.npu().split(widths, -1)
    written = caches.npu()
    args = on_npu(table, None, positions, *weights, 0.1, 0.2, head, rotary, interleaved)
    actual = rope.rope_and_cache(q, k, *args, v, *written, slots.npu())

    turns = torch.complex(*table.double()[positions, None].chunk(2, -1))
    first = torch.arange(half) * (1 + interleaved)
    second = first + (1 if interleaved else half)
    *expected, values = qkv.double().split(widths, -1)
    for index, (weight, eps) in enumerate(zip(weights, (0.1, 0.2), strict=True)):
        x = expected[index].reshape(tokens, heads[index], head).clone()
        x = F.rms_norm(x, [head], weight.double(), eps) if normed else x
        turned = torch.complex(x[..., first], x[..., second]) * turns
        x[..., first], x[..., second] = turned.real, turned.imag
        assert mismatch(actual[index], x) is None
    for cache, rows in zip(caches.flatten(1, 2), (actual[1].cpu().flatten(1), values), strict=True):
        cache[slots[slots >= 0]] = rows[slots >= 0].to(dtype)
    assert torch.equal(written.cpu(), caches)


@PROPERTY
@given(
    dtype=DTYPES,
    shape=st.sampled_from([(0, 8), (3, 2), (2, 21, 100), (2, 4100)]),
    scales=st.sampled_from([None, "one", "each"]),
    divide=st.booleans(),
)
def test_swiglu_and_norm_quant_against_float64(npu, dtype, shape, scales, divide):
    x, y = torch.randn(2, *shape).to(dtype)
    weight, bias = torch.randn(2, shape[-1]).to(dtype)
    count = 1 if scales == "one" else shape[-1]
    scale = scales and (torch.rand(count) + 1) * (0.02 if divide else 25)
    offset = scales and torch.randint(-9, 9, (count,), dtype=torch.int8)

    def static(z):
        return to_int8((z / scale if divide else z * scale) + offset)

    gated = F.silu(x.double()) * y.double()
    actual = swiglu.swiglu(*on_npu(x, y, scale, offset, divide))
    assert mismatch(actual, static(gated) if scales else gated) is None

    total = x.double() + y.double()
    normed = F.rms_norm(total, shape[-1:], weight.double(), 0.1) + bias
    step = normed.abs().amax(-1, keepdim=True) / 127
    expected = [static(normed)] if scales else [to_int8(normed / step), step[..., 0]]
    actual = norm_quant.norm_quant(*on_npu(x, y, weight, bias, 0.1, scale, offset, divide))
    assert list(map(mismatch, actual, [*expected, total])) == [None] * (len(expected) + 1)


def test_quantising_rounds_half_to_even(npu):
    up = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 300, -300, 126.5]])
    gate, scale = torch.full_like(up, 64), torch.tensor([64.0])
    actual = swiglu.swiglu(*on_npu(gate, up, scale, None, True))
    assert actual.tolist() == [[0, 2, 2, 0, -2, 127, -128, 126]]


def largest_launches():
    """Each kernel at the limits that its fusions allow."""
    rows, index = torch.zeros(2, 8192), torch.zeros(2, dtype=torch.int64)
    head = rows[0, : rope.MAX_HEAD_SIZE]
    for table, interleaved in ((rows[:, :512], False), (rows[:, :16], True)):
        settings = (head, head, 0.1, 0.1, len(head), table.shape[1], interleaved)
        cache = (rows, rows, rows, index)
        yield rope.rope_kernel, rope._launch(rows, rows, table, None, index, *settings, *cache)
    yield swiglu.swiglu_kernel, swiglu._launch(rows, rows, rows[0], rows[0], True)
    for x in (rows.bfloat16(), rows[:, :4096]):
        assert norm_quant.fits_on_chip(x.shape[1], *[x] * 7)
        launch = norm_quant._launch(x, x, x[0], x[0], 0.1, x[0], x[0], True)
        yield norm_quant.norm_quant_kernel, launch
    assert not norm_quant.fits_on_chip(8192, *[rows] * 7)


@pytest.mark.simulator_only
def test_kernels_compile_for_every_chip():
    for kernel, launch in largest_launches():
        triton_check.check(kernel.jit, *launch.args)


def with_a_wrong_kernel():
    def gated(gate, up):
        return F.silu(gate) * up

    inputs = torch.randn(2, 3, 8).npu()
    with ascend_sim.count() as counts:
        actual = torch.compile(gated, backend="ascend")(*inputs)
    return mismatch(actual, gated(*inputs)), set(counts.launches), ascend_compiler.report().fired


@pytest.mark.simulator_only
def test_a_kernel_that_fails_its_check_is_not_used(capfd):
    setup = {"faults": ["wrong:swiglu_kernel"], "env": {"ASCEND_TRITON_KERNELS": "check"}}
    assert ascend_sim.run(with_a_wrong_kernel, **setup) == (None, {"aclnnSilu", "aclnnMul"}, {})
    assert "Not using Triton kernel" in capfd.readouterr().err
