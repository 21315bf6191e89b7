import pytest
import torch
import torch.nn.functional as F
import torch_npu
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

PROPERTY = settings(
    max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def bf16(*shape):
    return torch.randn(shape).bfloat16()


def llama_norm(x, weight, eps=1e-6):
    wide = x.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return weight * wide.to(x.dtype)


def olmo_norm(x, weight):
    wide = x.float()
    return (weight * (wide * torch.rsqrt(wide.square().mean(2, keepdim=True) + 1e-5))).type_as(x)


def gemma_norm(x, weight):
    normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    return (normed * (1.0 + weight.float())).type_as(x)


def divided_norm(x, weight):
    return x / torch.sqrt(0.5 + (x * x).mean(dim=[-1], keepdim=True)) * weight


@pytest.mark.parametrize(
    ("norm", "dtype"),
    [
        (llama_norm, torch.bfloat16),
        (llama_norm, torch.float16),
        (llama_norm, torch.float32),
        (olmo_norm, torch.bfloat16),
        (gemma_norm, torch.bfloat16),
        (divided_norm, torch.float32),
        (lambda x, weight: F.rms_norm(x, [64], weight, 0.25), torch.float16),
        (lambda x, weight: F.rms_norm(x * 1e-3, [64], weight), torch.bfloat16),
    ],
)
def test_spellings_of_rms_norm(fired, norm, dtype):
    assert fired(norm, torch.randn(2, 3, 64).to(dtype), torch.randn(64).to(dtype)) == {
        "rms_norm": 1
    }


@pytest.mark.parametrize("eps", [1e-6, 1e-5, 0.0, 1, 3.5])
@pytest.mark.parametrize("dynamic", [False, True])
def test_add_and_norm_with_any_epsilon(compare, eps, dynamic):
    def layer(x, residual, weight):
        total = x + residual
        return llama_norm(total, weight, eps), total

    report = compare(layer, bf16(5, 64), bf16(5, 64), bf16(64), dynamic=dynamic)
    assert report.fired["add_rms_norm"] == 1
    assert report.kernels_after == 1


@PROPERTY
@given(data=st.data())
def test_near_misses_of_add_and_norm(fired, data):
    changes = [
        *("power", "dim", "sum", "other_input", "no_root", "eps_outside", "tensor_eps"),
        *("weight_per_row", "rounded_to_half", "variance_kept", "written_between"),
    ]
    add_changes = ["alpha", "broadcast", "sum_read_early", "wider_residual"]
    chosen = data.draw(st.sets(st.sampled_from(changes + add_changes), max_size=2))

    def layer(x, residual, weight, other):
        residual = residual[0] if "broadcast" in chosen else residual
        residual = residual.float() if "wider_residual" in chosen else residual
        total = torch.add(x, residual, alpha=2 if "alpha" in chosen else 1)
        early = total.sin() if "sum_read_early" in chosen else None
        wide = total.float()
        squares = (other.float() if "other_input" in chosen else wide).pow(
            4 if "power" in chosen else 2
        )
        reduce = torch.sum if "sum" in chosen else torch.mean
        variance = reduce(squares, 0 if "dim" in chosen else -1, keepdim=True)
        if "written_between" in chosen:
            total.mul_(2)
        eps = other[:, :1].float().abs() if "tensor_eps" in chosen else 0.01
        root = torch.reciprocal if "no_root" in chosen else torch.rsqrt
        scale = root(variance) + eps if "eps_outside" in chosen else root(variance + eps)
        normed = (wide * scale).to(torch.float16 if "rounded_to_half" in chosen else x.dtype)
        result = normed * (other if "weight_per_row" in chosen else weight)
        return result, total, early, variance if "variance_kept" in chosen else None

    found = fired(layer, bf16(8, 8), bf16(8, 8), bf16(8), bf16(8, 8))
    if chosen & {*changes, "wider_residual"}:
        assert found == {}
    else:
        assert found == ({"rms_norm": 1} if chosen else {"rms_norm": 1, "add_rms_norm": 1})


@pytest.mark.parametrize("shape", [(0, 64), (64,)])
def test_shapes_beyond_the_operator_are_left_alone(fired, shape):
    assert fired(llama_norm, bf16(*shape), bf16(64)) == {}


def static(y, scale, offset, divide=False):
    return torch_npu.npu_quantize(y, scale, offset, torch.qint8, -1, divide)


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "offset_dtype", "scales", "divide"),
    [
        (torch.bfloat16, torch.bfloat16, torch.bfloat16, 64, False),
        (torch.float16, torch.float32, torch.int32, 64, True),
        (torch.float16, torch.float16, None, 1, False),
    ],
)
def test_norm_and_static_quant(
    compare, added, biased, dtype, scale_dtype, offset_dtype, scales, divide
):
    def layer(x, residual, weight, bias, scale, offset):
        total = x + residual if added else x
        y = llama_norm(total, weight)
        return static((y + bias if biased else y).view(-1, 64), scale, offset, divide), total

    scale = (torch.rand(scales) + 1) * (0.1 if divide else 5)
    offset = offset_dtype and torch.randint(-9, 9, (scales,)).to(offset_dtype)
    inputs = [*torch.randn(2, 2, 3, 64).to(dtype), *torch.randn(2, 64).to(dtype)]
    report = compare(layer, *inputs, scale.to(scale_dtype), offset)
    assert report.fired[f"{'add_' * added}rms_norm + static quant"] == 1
    assert report.kernels_after == 1


@pytest.mark.parametrize("added", [False, True])
def test_norm_and_dynamic_quant(compare, added):
    def layer(x, residual, weight):
        total = x + residual if added else x
        return *torch_npu.npu_dynamic_quant(llama_norm(total, weight).flatten(0, 1)), total

    def scales_in_half(*args):  # eager rounds the norm to half precision before it takes the scale
        quantized, scales, total = layer(*args)
        return quantized, scales.half(), total

    report = compare(scales_in_half, *torch.randn(2, 2, 3, 64).half(), torch.randn(64).half())
    assert report.fired[f"{'add_' * added}rms_norm + dynamic quant"] == 1
    assert report.kernels_after == 2


@pytest.mark.parametrize(
    "quantize",
    [
        lambda y, s: (static(y, s, None), y),
        lambda y, s: static(y.view(-1, 32), s[:32], None),
        lambda y, s: static(y + y[:, :1], s, None),
        lambda y, s: torch_npu.npu_quantize(y, s.float(), None, torch.qint8, 0, True),
        lambda y, s: torch_npu.npu_dynamic_quant(y, smooth_scales=s)[0],
        lambda y, s: torch_npu.npu_dynamic_quant(y.view(-1, 32))[0],
    ],
    ids=["norm kept", "other rows", "not a bias", "by row", "smoothed", "other tokens"],
)
def test_quant_look_alikes(fired, quantize):
    def layer(x, weight, scale):
        return quantize(llama_norm(x, weight), scale)

    inputs = torch.randn(64, 64), torch.randn(64), torch.rand(64) + 1
    assert fired(layer, *(x.half() for x in inputs)) == {"rms_norm": 1}


def test_a_row_too_wide_for_the_chip_is_not_quantised_in_our_kernel(fired):
    def layer(x, weight):
        return torch_npu.npu_dynamic_quant(llama_norm(x, weight))[0]

    assert fired(layer, bf16(2, 8200), bf16(8200)) == {"rms_norm": 1}


def test_switches(fired):
    def layer(x, weight):
        return torch_npu.npu_dynamic_quant(llama_norm(x, weight))[0]

    assert fired(layer, bf16(2, 64), bf16(64), fuse_norm_quant=False) == {"rms_norm": 1}
    assert fired(layer, bf16(2, 64), bf16(64), fuse_norm=False) == {}
