"""Norms, activations, rotary embeddings, sampling and cache writes against float64."""

import pytest
import torch
import torch_npu
from torch.nn import functional

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms(ops, close, dtype):
    x, residual = torch.randn(2, 2, 3, 64).to(dtype)
    gamma, beta = torch.randn(2, 64).to(dtype)

    def rms(x, gamma):
        return functional.rms_norm(x.double(), (64,), gamma.double(), 0.1)

    y, rstd = ops.npu_rms_norm(x, gamma, 0.1)
    close(y, rms(x, gamma))
    close(rstd, (x.double().square().mean(-1, keepdim=True) + 0.1) ** -0.5)
    close(ops.npu_gemma_rms_norm(x, gamma, 0.1)[0], rms(x, gamma.double() + 1))
    y, _, total = ops.npu_add_rms_norm(x, residual, gamma, 0.1)
    close(y, rms(x.double() + residual, gamma))
    close(total, x.double() + residual)
    y, *_, total = ops.npu_add_layer_norm(x, residual, gamma, beta, 0.1, True)
    close(y, functional.layer_norm(total.double(), (64,), gamma.double(), beta.double(), 0.1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_activations(ops, close, dtype):
    x = torch.randn(4, 64).to(dtype)
    exact = x.double()
    left, right = exact.chunk(2, 1)
    close(ops.npu_swiglu(x), left * left.sigmoid() * right)
    close(ops.npu_swiglu(x, 0), functional.silu(exact[:2]) * exact[2:])
    close(ops.npu_silu(x), exact * exact.sigmoid())
    close(ops.npu_fast_gelu(x), exact / (1 + (-1.702 * exact).exp()))
    for number, kind in enumerate(["none", "tanh"]):
        close(ops.npu_gelu(x, approximate=kind), functional.gelu(exact, approximate=kind))
        close(
            ops.npu_gelu_mul(x, approximate=kind), functional.gelu(left, approximate=kind) * right
        )
        close(ops.npu_geglu(x, -1, number)[0], functional.gelu(right, approximate=kind) * left)


def turned(x, angle, interleaved=False):
    """Rotation as a complex product."""
    pairs = (
        x.double().unflatten(-1, (-1, 2)) if interleaved else x.double().unflatten(-1, (2, -1)).mT
    )
    pairs = torch.view_as_real(
        torch.view_as_complex(pairs.contiguous()) * (1j * angle.double()).exp()
    )
    return (pairs if interleaved else pairs.mT).flatten(-2)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul(ops, close, mode):
    x, angle = torch.randn(2, 5, 3, 64), torch.randn(1, 5, 1, 32)
    spread = angle.repeat(1, 1, 1, 2) if mode == "half" else angle.repeat_interleave(2, -1)
    close(ops.npu_rotary_mul(x, spread.cos(), spread.sin(), mode), turned(x, angle, mode != "half"))


def test_apply_rotary_pos_emb_overwrites_its_inputs(ops, npu, close):
    query, key, angle = torch.randn(5, 4, 64), torch.randn(5, 2, 64), torch.randn(5, 1, 32)
    spread, inputs = angle.repeat(1, 1, 2), (query.to(npu), key.to(npu))
    results = ops.npu_apply_rotary_pos_emb(*inputs, spread.cos(), spread.sin(), "TND")
    for before, after, result in zip((query, key), inputs, results, strict=True):
        close(after.cpu(), turned(before, angle))
        close(result, turned(before, angle))


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_mrope_on_part_of_each_head(ops, close, mode):
    query, key, angle = torch.randn(5, 4, 128), torch.randn(5, 2, 128), torch.randn(9, 32)
    positions, cache = torch.tensor([8, 0, 3, 3, 1]), torch.cat([angle.cos(), angle.sin()], 1)
    results = ops.npu_mrope(
        positions, query.flatten(1), key.flatten(1), cache, 128, rotary_mode=mode
    )
    for x, result in zip((query, key), results, strict=True):
        head = turned(x[..., :64], angle[positions, None], mode != "half")
        close(result, torch.cat([head, x[..., 64:]], 2).flatten(1))


@pytest.mark.parametrize(
    ("cache_mode", "axes"),
    [("default", [0] * 24 + [1] * 20 + [2] * 20), ("interleave", [0, 1, 2] * 20 + [0] * 4)],
)
def test_mrope_sections(ops, close, cache_mode, axes):
    x, angle, positions = torch.randn(5, 128), torch.randn(9, 64), torch.randint(9, (3, 5))
    cache = torch.cat([angle.cos(), angle.sin()], 1)
    out, _ = ops.npu_mrope(
        positions, x, x, cache, 128, mrope_section=[24, 20, 20], cache_mode=cache_mode
    )
    mixed = torch.stack([angle[positions[axis], n] for n, axis in enumerate(axes)], 1)
    close(out, turned(x, mixed))


def test_top_k_then_top_p(ops):
    logits = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15]).log().repeat(4, 1)
    p, k = torch.tensor([1, 0.75, 0.75, 0]), torch.tensor([4, 5, 3, 5], dtype=torch.int32)
    out = ops.npu_top_k_top_p(logits, p, k)
    kept = torch.tensor([[0, 1, 1, 1, 1], [0, 1, 0, 1, 1], [0, 1, 0, 1, 0], [0, 1, 0, 0, 0]])
    assert torch.equal(out, logits.masked_fill(kept == 0, -torch.inf))


@pytest.mark.parametrize("mode", ["Norm", "PA_NZ"])
def test_cache_write_touches_only_its_slots(ops, npu, mode):
    rows, slots = torch.randn(2, 3, 2, 32).half(), torch.tensor([17, 0, 47])
    expected = torch.zeros(2, 48, 2, 32).half().index_copy_(1, slots, rows).view(2, 3, 16, 2, 32)
    if mode == "PA_NZ":
        expected = expected.view(2, 3, 16, 4, 16).transpose(2, 3)
    caches = [torch.zeros(expected.shape[1:], dtype=torch.half, device=npu) for _ in "kv"]
    arguments = (*(x.to(npu) for x in rows), *caches, slots.to(npu))
    copies = torch.ops.npu.npu_scatter_pa_kv_cache_functional(*arguments, cache_mode=mode)
    assert torch.equal(torch.stack(copies).cpu(), expected)
    assert not torch.stack(caches).cpu().any()
    torch_npu.npu_scatter_pa_kv_cache(*arguments, cache_mode=mode)
    assert torch.equal(torch.stack(caches).cpu(), expected)


@pytest.mark.simulator_only  # A5 heeds the argument.
def test_aten_gelu_is_always_the_tanh_form(npu):
    x = torch.tensor([-2.7] * 32)
    assert (
        functional.gelu(x.to(npu)).cpu() - functional.gelu(x, approximate="tanh")
    ).abs().max() < 1e-5
