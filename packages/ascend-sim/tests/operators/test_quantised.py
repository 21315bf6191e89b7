import pytest
import torch
from torch.nn import functional

HALF = [torch.float16, torch.bfloat16]


def int8(*shape, limit=128):
    return torch.randint(-limit, limit, shape, dtype=torch.int8)


def assert_rounds(actual, exact):
    """Rounded to nearest and saturated, with room for the rounding of a 16-bit sum."""
    assert actual.dtype == torch.int8
    error = (actual - exact.clamp(-128, 127)).abs()
    assert error.max() < 1.1 and error.mean() < 0.3


def assert_per_token(y, scale, exact):
    torch.testing.assert_close(scale.double(), exact.abs().amax(-1) / 127, rtol=8e-3, atol=0)
    assert_rounds(y, exact / scale[..., None])


@pytest.mark.parametrize("dtype", HALF)
def test_quantise(ops, dtype):
    x, smooth = torch.randn(2, 8, 64).to(dtype), (torch.rand(64) / 20 + 0.01).to(dtype)
    assert_per_token(*ops.npu_dynamic_quant(x, smooth_scales=smooth), x.double() * smooth)
    zero = torch.randint(-9, 9, (64,), dtype=torch.int32)
    assert_rounds(
        ops.npu_quantize(x, smooth.float(), zero, torch.qint8, -1), x.double() / smooth + zero
    )
    y = ops.npu_quantize(x, 1 / smooth, zero.to(dtype), torch.qint8, -1, False)
    assert_rounds(y, x.double() * (1 / smooth) + zero)
    packed = ops.npu_quantize(x[0], torch.ones(1, dtype=dtype), None, torch.quint4x2, -1, False)
    assert torch.equal(packed, ops.npu_convert_weight_to_int4pack(x[0].round().int()))


@pytest.mark.parametrize("dtype", HALF)
def test_norm_then_quantise(ops, dtype):
    (x, residual), (gamma, beta) = torch.randn(2, 8, 64).to(dtype), torch.randn(2, 64).to(dtype)

    def normed(x):
        return functional.rms_norm(x.double(), (64,), gamma.double(), 1e-6) + beta

    y = ops.npu_rms_norm_quant(x, gamma, beta, torch.tensor([1 / 16]).to(dtype), int8(1) * 0 + 3)
    assert_rounds(y, normed(x) * 16 + 3)
    exact, wide = normed(x.double() + residual), dtype == torch.float16
    scale = torch.full((64,), 1 / 16, dtype=torch.float32 if wide else dtype)
    zero = torch.full((64,), 3, dtype=torch.int32 if wide else dtype)
    y, _, total = ops.npu_add_rms_norm_quant(x, residual, gamma, scale, zero, beta)
    assert_rounds(y, exact * 16 + 3)
    assert torch.equal(total, x + residual)
    y, *_ = ops.npu_add_rms_norm_quant(x, residual, gamma, 1 / scale, None, beta, div_mode=False)
    assert_rounds(y, exact * 16)
    for mask in (None, [True, False]):
        y, _, _, scale, _ = ops.npu_add_rms_norm_dynamic_quant(
            x, residual, gamma, beta=beta, output_mask=mask
        )
        assert_per_token(y, scale, exact)


def gated(x):
    left, right = x.double().chunk(2, -1)
    return functional.silu(left) * right


def test_swiglu_quant_returns_the_reciprocal_of_the_usual_scale(ops):
    x, smooth = torch.randn(6, 128).half(), torch.rand(1, 64) + 1
    y, scale = ops.npu_swiglu_quant(x, smooth_scales=smooth, activate_left=True, quant_mode=1)
    assert_per_token(y, 1 / scale, gated(x) * smooth)
    assert_per_token(*ops.npu_dequant_swiglu_quant(x, activate_left=True, quant_mode=1), gated(x))
    assert_per_token(*ops.npu_dequant_swiglu_quant(x, quant_mode=1), gated(x.roll(64, 1)))


def test_dequant_swiglu_quant_by_expert(ops):
    x, weight, token = int8(6, 128).int(), torch.rand(3, 128) / 9, torch.rand(6, 1)
    y, scale = ops.npu_dequant_swiglu_quant(
        x, weight_scale=weight, activation_scale=token, group_index=torch.tensor([2, 0, 3]),
        activate_left=True, quant_mode=1,
    )  # fmt: skip
    assert_per_token(y[:5], scale[:5], gated(x[:5] * weight[[0, 0, 2, 2, 2]] * token[:5]))


def test_quant_matmul(ops, nz, close):
    x, weight, bias = int8(5, 64), int8(64, 32), int8(32).int() * 99
    scale, token = torch.rand(32) / 500, torch.rand(5)
    exact = x.double() @ weight.double()
    assert torch.equal(
        ops.npu_quant_matmul(x, weight, scale, bias=bias, output_dtype=torch.int32), exact + bias
    )
    for factor in (scale, ops.npu_trans_quant_param(scale), scale.view(torch.int32).long()):
        y = ops.npu_quant_matmul(x, nz(weight), factor, bias=bias, output_dtype=torch.half)
        close(y, (exact + bias) * scale)
    late = torch.randn(32).bfloat16()
    y = ops.npu_quant_matmul(
        x, weight, scale, pertoken_scale=token, bias=late, output_dtype=torch.bfloat16
    )
    close(y, exact * scale * token[:, None] + late)
    offset = torch.full((32,), -5.0)
    assert_rounds(ops.npu_quant_matmul(x, weight, scale, offset=offset), exact * scale - 5)


def test_trans_quant_param_bits(ops):
    packed = ops.npu_trans_quant_param(torch.tensor([1 + 2**-10 + 2**-11]), torch.tensor([-1.0]))
    assert packed.item() == 1 << 46 | 0x1FF << 37 | 0x3F802000


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("transposed", [False, True])
def test_int4_weights_in_groups(ops, close, dtype, transposed):
    x, weight = torch.randn(5, 96).to(dtype), int8(96, 16, limit=8)
    scale, offset = (2.0 ** int8(3, 16, limit=3)).to(dtype), int8(3, 16, limit=4).to(dtype)
    stored = ops.npu_convert_weight_to_int4pack(
        (weight.T if transposed else weight).int().contiguous()
    ).npu()
    y = ops.npu_weight_quant_batchmatmul(
        x, stored.T if transposed else stored, scale, offset, antiquant_group_size=32
    )
    restored = (weight.view(3, 32, 16).double() + offset[:, None]) * scale[:, None]
    close(y, x.double() @ restored.view(96, 16))
    close(
        ops.npu_weight_quant_batchmatmul(x, weight, scale[0]),
        x.double() @ weight.double() * scale[0],
    )


COUNTS, EXPERT = torch.tensor([2, 0, 3]), [0, 0, 2, 2, 2]
GROUPED = {"split_item": 2, "group_type": 0, "group_list": COUNTS, "group_list_type": 1}


def by_expert(x, weight):
    return torch.einsum("mk,mkn->mn", x.double(), weight[EXPERT].double())


def test_grouped_matmul(ops, nz, close):
    x, weight, bias = (
        torch.randn(5, 32).bfloat16(),
        torch.randn(3, 32, 64).bfloat16(),
        torch.randn(3, 64),
    )
    cumulative = GROUPED | {"group_list": COUNTS.cumsum(0), "group_list_type": 0}
    for groups in (GROUPED, cumulative):
        (y,) = ops.npu_grouped_matmul([x], [weight], bias=[bias], **groups)
        close(y, by_expert(x, weight) + bias[EXPERT])
    weight, scale = int8(3, 32, 64), (2.0 ** int8(3, 64, limit=3)).bfloat16()
    (y,) = ops.npu_grouped_matmul(
        [x], [weight], antiquant_scale=[scale], antiquant_offset=[scale * 0 + 1], **GROUPED
    )
    close(y, by_expert(x, weight.double() + 1) * scale[EXPERT])
    x, token = int8(5, 32), torch.rand(5) / 999
    exact = by_expert(x, weight) * scale[EXPERT] * token[:, None]
    (y,) = ops.npu_grouped_matmul(
        [x],
        [nz(weight)],
        scale=[scale],
        per_token_scale=[token],
        output_dtype=torch.bfloat16,
        **GROUPED,
    )
    close(y, exact)
    results = ops.npu_grouped_matmul_swiglu_quant_v2(
        x, [nz(weight)], [scale.float()], token, COUNTS.cumsum(0)
    )
    assert_per_token(*results, gated(exact))


def test_grouped_matmul_with_int4_weights_needs_its_correction(ops, nz, close):
    x, weight, token = int8(5, 32), int8(3, 32, 64, limit=8), torch.rand(5) / 99
    scale = 2.0 ** int8(3, 64, limit=3)
    packed = nz(weight[..., ::2] & 15 | weight[..., 1::2] << 4).view(torch.int32)
    bits, correction = scale.view(torch.int32).long(), 8 * weight.sum(1) * scale
    exact = by_expert(x, weight) * scale[EXPERT] * token[:, None]
    (y,) = ops.npu_grouped_matmul(
        [x], [packed], scale=[bits[:, None]], bias=[correction], per_token_scale=[token],
        output_dtype=torch.bfloat16, **GROUPED,
    )  # fmt: skip
    close(y, exact)
    results = ops.npu_grouped_matmul_swiglu_quant_v2(
        x, [packed], [bits], token, COUNTS, weight_assist_matrix=[correction], group_list_type=1
    )
    assert_per_token(*results, gated(exact))


@pytest.mark.simulator_only
def test_undefined_results_hold_poison(ops):
    x = torch.randn(7, 128).half()
    (y,) = ops.npu_grouped_matmul([x], [torch.randn(3, 128, 16).half()], **GROUPED)
    assert y[:5].isfinite().all() and y[5:].isnan().all()
    y, scale = ops.npu_dequant_swiglu_quant(x, group_index=COUNTS, quant_mode=1)
    assert scale[5:].isnan().all() and (y[5:] == 127).all()
    _, second, _ = ops.npu_add_rms_norm_quant(x, x, x[0], torch.ones(128), None)
    assert (second == 127).all()
