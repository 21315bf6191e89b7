"""`scaled_dot_product_attention` means what torch's does."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ascend_attn_select import (
    ParametersInvalid,
    Structure,
    attention_forward,
    configure,
    packed_attention,
    reference,
)
from ascend_attn_select import scaled_dot_product_attention as attention


@pytest.fixture(autouse=True)
def untimed(table_path):
    configure(mode="static")


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "grouped"),
    [
        ((5, 16), (7, 16), (7, 8), (5, 7), False),
        ((3, 5, 16), (3, 7, 16), (3, 7, 16), (3, 1, 7), False),
        ((2, 3, 4, 5, 16), (2, 1, 4, 7, 16), (1, 3, 4, 7, 16), (3, 1, 5, 7), False),
        ((1, 4, 5, 16), (2, 4, 7, 16), (2, 4, 7, 16), (2, 1, 1, 7), False),
        ((2, 4, 5, 16), (2, 1, 7, 16), (2, 1, 7, 16), (4, 5, 1), False),
        ((2, 1, 5, 16), (4, 7, 16), (7, 16), (1, 7), False),
        ((2, 4, 5, 16), (2, 2, 7, 16), (2, 1, 7, 16), (2, 4, 1, 7), True),
        ((0, 4, 5, 16), (0, 4, 7, 16), (0, 4, 7, 16), (5, 7), False),
        ((2, 4, 0, 16), (2, 4, 7, 16), (2, 4, 7, 16), (0, 7), False),
        ((2, 4, 5, 16), (2, 4, 0, 16), (2, 4, 0, 16), (5, 0), False),
    ],
)
def test_broadcasting(device, assert_attention, query, key, value, mask, grouped):
    tensors = [torch.randn(shape).half().to(device) for shape in (query, key, value)]
    mask = (torch.rand(mask) < 0.7).to(device)
    out = attention(*tensors, mask, enable_gqa=grouped)
    assert_attention(out, *tensors, mask, enable_gqa=grouped)


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 9), (4, 2), (3, 9)])
def test_causal_counts_from_the_first_key(device, qkv, assert_attention, q_len, kv_len):
    tensors = qkv(device, q_len=q_len, kv_len=kv_len)
    assert_attention(attention(*tensors, is_causal=True), *tensors, is_causal=True)


def test_causal_from_the_last_key_zeroes_the_queries_before_the_first(device, qkv):
    query, key, value = qkv(device, q_len=4, kv_len=2)
    out = attention(query, key, value, Structure.of(causal=True, offset=-2)).cpu()
    assert not out[:, :, :2].any()
    torch.testing.assert_close(out[:, :, 2], value[:, :, 0].cpu())


def test_a_finite_additive_mask_is_added(device, qkv, assert_attention):
    tensors = qkv(device, kv_len=4)
    mask = torch.tensor([[0, 0, -10000, -10000]]).to(tensors[0])
    assert_attention(attention(*tensors, mask), *tensors, mask)


def test_a_mask_hides_keys_far_into_a_decode(device, qkv, assert_attention):
    tensors = qkv(device, batch=1, q_len=1, kv_len=4096)
    mask = (torch.arange(4096) % 700 < 3).view(1, 1, 1, -1).to(device)
    assert_attention(attention(*tensors, mask), *tensors, mask)


def test_gradients_are_torchs(qkv):
    tensors = [each.requires_grad_() for each in qkv(kv_heads=2)]
    structure = Structure.of(key_lengths=[9, 24], causal=True)
    ours = attention(*tensors, structure, enable_gqa=True)
    torchs = F.scaled_dot_product_attention(*tensors, structure.to_mask(24, 24), enable_gqa=True)
    gradients = [torch.autograd.grad(out.square().sum(), tensors) for out in (ours, torchs)]
    torch.testing.assert_close(*gradients)


def test_a_mask_alone_may_need_gradients(qkv):
    bias = torch.zeros(24, 24, requires_grad=True)
    attention(*qkv(), bias).square().sum().backward()
    assert bias.grad.any()


@pytest.mark.parametrize("mask", [None, Structure.of(key_lengths=[24, 24])])
def test_dropout_is_torchs(qkv, mask):
    tensors, outs = qkv(), []
    for function, given in ((attention, mask), (F.scaled_dot_product_attention, None)):
        torch.manual_seed(1)
        outs.append(function(*tensors, given, 0.5))
    torch.testing.assert_close(*outs)
    assert not torch.allclose(outs[0], attention(*tensors))


def test_autocast(device, qkv, assert_attention):
    tensors = qkv(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.float16):
        out = attention(tensors[0].half(), *tensors[1:])
    assert_attention(out, *(each.half() for each in tensors))


def test_a_known_shape_is_not_mistaken_for_another_kind_of_call(device, qkv):
    query, key, value = qkv(device)
    learned = query.clone().requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            assert not attention(learned, key, value).requires_grad
        assert attention(learned, key, value).requires_grad
        assert attention(query, key, value).dtype == query.dtype
        for dtype in (torch.float16, torch.bfloat16):
            with torch.autocast(device.type, dtype):
                assert attention(query, key, value).dtype == dtype
        assert attention(query, key, value[..., :16]).shape[-1] == 16
        with pytest.raises(ParametersInvalid):
            attention(query, key, value.bfloat16())
        with pytest.raises(ParametersInvalid):
            attention_forward(query, key, [1], head_first=True)


def test_vmap_and_meta_tensors_go_to_torch(qkv, assert_attention):
    tensors = qkv()
    assert_attention(torch.vmap(attention)(*(each[None] for each in tensors))[0], *tensors)
    assert attention(*(each.to("meta") for each in tensors)).shape == tensors[0].shape


def test_it_can_replace_torchs_function(monkeypatch, qkv):
    tensors = qkv()
    expected = F.scaled_dot_product_attention(*tensors, is_causal=True)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    torch.testing.assert_close(F.scaled_dot_product_attention(*tensors, is_causal=True), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: attention(q.char(), k.char(), v.char()), "floating dtype"),
        (lambda q, k, v: attention(q, k.half(), v), "floating dtype"),
        (lambda q, k, v: attention(q, k[:, :2], v[:, :2]), "enable_gqa"),
        (lambda q, k, v: attention(q, k[:, :3], v[:, :3], enable_gqa=True), "divide"),
        (lambda q, k, v: attention(q, k[..., :8], v), "do not fit"),
        (lambda q, k, v: attention(q, k, v[:, :, :5]), "do not fit"),
        (lambda q, k, v: attention(q, k, v, torch.ones(3, 24).bool()), "does not broadcast"),
        (lambda q, k, v: attention(q, k, v, torch.ones(24, 24).long()), "must be bool"),
        (lambda q, k, v: attention(q, k, v, [True]), "tensor or a Structure"),
        (lambda q, k, v: attention(q, k, v, Structure.of(key_lengths=[25])), "within 0 to 24"),
        (lambda q, k, v: attention(q, k, v, Structure.of(key_lengths=[-1])), "within 0 to 24"),
        (lambda q, k, v: attention(q, k, v, Structure.of(key_lengths=[1] * 3)), "3 sequences"),
        (lambda q, k, v: attention(q, k, v, Structure(), is_causal=True), "is_causal"),
        (lambda q, k, v: packed_attention(q[0], k[0], v[0], [0, 3]), "rise from 0 to the 4"),
        (lambda q, k, v: packed_attention(q[0], k[0], v[0], [0, 3, 2, 4]), "rise from 0"),
        (lambda q, k, v: packed_attention(q, k, v, [0, 2]), "TND"),
    ],
)
def test_bad_input_is_refused(qkv, change, message):
    with pytest.raises(ParametersInvalid, match=message):
        change(*qkv())


def test_the_reference_holds_a_bounded_part_of_the_scores(monkeypatch, qkv, assert_attention):
    monkeypatch.setattr(reference, "_SCORES", 4096)
    tensors, sizes = qkv(batch=1, heads=2, kv_heads=1, q_len=300, kv_len=300, size=8), []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        out = attention_forward(*tensors, Structure.of(causal=True), fused=False, head_first=True)
    assert max(sizes) == out.numel()
    assert_attention(out, *tensors, is_causal=True, enable_gqa=True)


def test_compiles_as_one_graph(device, qkv):
    configure(mode="runtime" if device.type == "cpu" else "static")

    def layers(query, key, value, mask):
        out = attention(query, key, value, mask, enable_gqa=True)
        out = attention(out, key, value, Structure.of(key_lengths=[5, 9]), enable_gqa=True)
        out = attention(out, key[:, :1], value[:, :1], is_causal=True)
        by_token = [each.transpose(1, 2) for each in (out, key, value)]
        out = attention_forward(*by_token, mask, opt_mode="static")
        return packed_attention(out[0], out[1], out[1], [0, 4, out.shape[1]], causal=True)

    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    for length in (24, 30, 33):
        tensors = qkv(device, kv_heads=2, q_len=length, kv_len=length)
        mask = (torch.rand(length, length) < 0.8).to(device)
        actual, expected = compiled(*tensors, mask), layers(*tensors, mask)
        torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=4e-3, rtol=4e-3)
    torch.compiler.reset()


def test_the_compiled_operator_keeps_its_promises(qkv):
    query, key, value = qkv()
    by_token = query.transpose(1, 2).contiguous().transpose(1, 2)
    arguments = (by_token, key, value[..., :32], None, [], None, "BNSD", "")
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(
        torch.ops.ascend_attn_select.attention, arguments, test_utils=checks
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("unlimited", [2**31 - 1, sys.maxsize])
def test_a_huge_window_hides_nothing(device, assert_attention, unlimited):
    tensors = torch.randn(3, 12, 2, 128).half().to(device)
    for before, after in ((3, unlimited), (unlimited, 1), (unlimited, unlimited)):
        out = packed_attention(*tensors, [0, 5, 12], window=(before, after))
        blocks = [torch.ones(n, n).triu(-min(before, n)).tril(min(after, n)) for n in (5, 7)]
        mask = torch.block_diag(*blocks).bool()
        assert_attention(out.transpose(0, 1), *tensors.transpose(1, 2), mask)
    assert Structure.of(window=unlimited).to_mask(4, 4, device).all()


def test_the_scale_may_be_any_number_that_torch_takes(qkv, assert_attention):
    tensors, held = qkv(), torch.tensor(0.5)
    for scale in (np.float32(0.25), held, held):
        assert_attention(attention(*tensors, scale=scale), *tensors, scale=float(scale))
        held /= 2
