"""The conformance suite and random cases against float64 torch, on every device."""

import random

import pytest
import torch

from ascend_attn_select import (
    Structure,
    attention_forward,
    configure,
    packed_attention,
    scaled_dot_product_attention,
)
from ascend_attn_select.candidates import bind_all, candidates
from ascend_attn_select.conformance import check_kernel
from ascend_attn_select.dispatch import describe
from ascend_attn_select.paged import DecodeShape, choose_decode
from ascend_attn_select.plans import plan_for
from ascend_attn_select.selector import kernels_for, selector

VENDOR_KERNELS = {
    "duo": {"prompt_flash_attn"},
    "a3": {"prompt_flash_attn", "fused_attn_score", "fused_infer_attn"},
    "a5": {"fused_attn_score", "fused_infer_attn"},
}
DEFAULTS = {
    "duo": "prompt_flash_attn/BNSD",
    "a3": "fused_attn_score/BNSD",
    "a5": "fused_attn_score/BNSD",
}


def random_mask(rng, batch, heads, q_len, kv_len, dtype):
    """The mask to pass, and the same as a tensor that is built without the product."""
    kind = rng.choice(["none", "bool", "additive", "structure", "structure", "structure"])
    if kind == "none":
        return None, None
    if kind != "structure":
        shape = [rng.choice([1, n]) for n in (batch, heads, q_len)] + [kv_len]
        mask = torch.rand(shape) < rng.choice([0.1, 0.8])
        if kind == "additive":
            mask = torch.randn(shape).masked_fill(~mask, -torch.inf).to(dtype)
        return mask, mask
    causal, window = rng.random() < 0.5, rng.choice([None, None, rng.randint(1, kv_len)])
    offset = rng.choice([0, kv_len - q_len, rng.randint(-q_len, kv_len)])
    lengths = [rng.choice([kv_len, rng.randint(0, kv_len)]) for _ in range(batch)]
    lengths = rng.choice([lengths, lengths[:1] * batch, [kv_len] * batch])
    starts = rng.choice([[0] * batch, [kv_len - n for n in lengths]])
    ahead = torch.arange(kv_len) - torch.arange(q_len)[:, None] - offset
    mask = torch.zeros(batch, 1, q_len, kv_len, dtype=torch.bool)
    for row, start, length in zip(mask, starts, lengths, strict=True):
        row[..., start : start + length] = True
    mask &= ((ahead <= 0) | (not causal)) & (ahead.abs() < (window or 10**6))
    options = {"causal": causal, "window": window, "offset": offset}
    return Structure.of(key_lengths=lengths, key_starts=starts, **options), mask


def assert_right(out, tensors, mask, scale, label):
    wide = [each.cpu().double() for each in tensors]
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    expected = torch.nn.functional.scaled_dot_product_attention(
        *wide, mask, scale=scale, enable_gqa=True
    )
    tolerance = max(4 * torch.finfo(out.dtype).eps, 2e-5)
    assert out.dtype == tensors[0].dtype, label
    torch.testing.assert_close(
        out.cpu().double(), expected, atol=tolerance, rtol=tolerance, msg=lambda m: f"{label}: {m}"
    )


def random_cases(device, seed, count, dtypes, longest=40):
    """Every candidate, not only a winner, and the default choice through the public functions."""
    rng, ran = random.Random(seed), set()
    torch.manual_seed(seed)
    configure(mode="static")
    for _ in range(count):
        batch, kv_heads, size = rng.randint(1, 3), rng.randint(1, 2), rng.choice([16, 24, 64, 128])
        heads, dtype = kv_heads * rng.randint(1, 3), rng.choice(dtypes)
        q_len, kv_len = rng.choice([1, rng.randint(2, longest)]), rng.randint(1, longest)
        scale, by_token = rng.choice([None, 0.05]), rng.random() < 0.5
        tensors = []
        for n, length in ((heads, q_len), (kv_heads, kv_len), (kv_heads, kv_len)):
            tensor = torch.randn(batch, length, n, size).to(dtype).to(device).transpose(1, 2)
            tensors.append(tensor if by_token else tensor.contiguous())
        mask, dense = random_mask(rng, batch, heads, q_len, kv_len, dtype)
        on_device = mask.to(device) if isinstance(mask, torch.Tensor) else None
        given = mask if on_device is None else on_device
        problem = describe(*tensors, given, scale, "BNSD")
        for name, run in bind_all(candidates(problem, kernels_for(device)))[0].items():
            assert_right(run(*tensors, on_device), tensors, dense, scale, (name, problem))
            ran.add(name.partition("/")[0])
        out = scaled_dot_product_attention(*tensors, given, scale=scale, enable_gqa=True)
        assert_right(out, tensors, dense, scale, problem)
        if dense is None or dense.dtype == torch.bool:
            out = attention_forward(*(x.transpose(1, 2) for x in tensors), given, scale)
            assert_right(out.transpose(1, 2), tensors, dense, scale, problem)
    return ran


def random_packed_cases(device, seed, count, dtype):
    rng = random.Random(seed)
    for number in range(count):
        configure(mode="static" if number else "runtime")
        q_lens = [rng.randint(1, 20), *(rng.randint(0, 20) for _ in range(rng.randint(0, 3)))]
        kv_lens = rng.choice([q_lens, [n + rng.randint(0, 9) for n in q_lens], q_lens[::-1]])
        causal, window = rng.random() < 0.5, rng.choice([None, (3, 2), (-1, 1)])
        query = torch.randn(sum(q_lens), 4, 128).to(dtype).to(device)
        key, value = torch.randn(2, sum(kv_lens), 2, 128).to(dtype).to(device)
        offsets = [torch.tensor([0, *lens]).cumsum(0).tolist() for lens in (q_lens, kv_lens)]
        out = packed_attention(query, key, value, *offsets, causal=causal, window=window)
        before, after = (n if n >= 0 else 99 for n in window or (-1, -1))
        blocks = [
            torch.ones(q, k).tril(k - q + (0 if causal else after)).triu(k - q - before)
            for q, k in zip(q_lens, kv_lens, strict=True)
        ]
        tensors = [each.transpose(0, 1) for each in (query, key, value)]
        mask = torch.block_diag(*blocks).bool()
        assert_right(out.transpose(0, 1), tensors, mask, None, (offsets, causal, window))


def conform(device):
    for kernel in kernels_for(device):
        results = check_kernel(kernel, device)
        assert [(r.candidate, r.problem.key, r.fault) for r in results if r.fault] == []


def exercise_npu(chip):
    device = torch.device("npu", 0)
    dtypes = [torch.float16, torch.float16, torch.float32] + [torch.bfloat16] * (chip != "duo")
    if chip != "a3":  # it has the A2's kernels
        conform(device)
    random_packed_cases(device, chip, 4, torch.float16)
    ran = random_cases(device, len(chip) + ord(chip[1]), 16, dtypes)
    tensors = torch.randn(3, 1, 2, 8, 64).half().to(device)
    static = attention_forward(*tensors, head_first=True, opt_mode="static")
    named = attention_forward(
        *tensors, head_first=True, opt_mode="manual", op_type="prompt_flash_attn"
    )
    for out in (static, named):
        assert_right(out, tensors, None, None, chip)
    assert plan_for(describe(*tensors, None, None, "BNSD"), "static").name == DEFAULTS[chip]
    assert any("not available here" in each for each in selector()._warned) == (chip == "a5")
    decode = choose_decode(DecodeShape(torch.float16, 4, 2, 128, 128, 1), device)
    return ran - {"torch", "triton_spans"}, decode.kernel


@pytest.mark.simulator_only
@pytest.mark.parametrize("chip", ["duo", "a3", "a5"])
def test_other_chips(chip):
    import ascend_sim

    assert ascend_sim.run(exercise_npu, chip, chip=chip) == (VENDOR_KERNELS[chip], "vendor")


def test_every_kernel_conforms(device):
    conform(device)


def test_random_cases(device):
    dtypes = [torch.float16, torch.float32]
    count, longest = (25, 40) if device.type == "npu" else (60, 300)
    assert random_cases(device, 1, count, dtypes, longest)
    random_packed_cases(device, 1, 8, torch.float16)
