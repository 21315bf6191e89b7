import pytest
import torch
from torch.nn import functional


def rand(*shape):
    return torch.randn(shape).bfloat16()


def rms(x, gamma):
    return functional.rms_norm(x.double(), gamma.shape, gamma.double(), 1e-5)


def roped(x, cos, sin):
    even, odd = x.double()[..., ::2], x.double()[..., 1::2]
    return torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin


def caches():
    return [torch.zeros(2, 16, 1, size, dtype=torch.bfloat16).npu() for size in (512, 64)]


def stored(cache, slots, fractal=False):
    cache = cache.cpu()
    return (cache.view(2, -1, 16, 16).transpose(1, 2) if fractal else cache).reshape(32, -1)[slots]


def test_interleave_rope(ops, close):
    x, (cos, sin) = rand(3, 4, 1, 64), rand(2, 3, 1, 1, 64)
    close(ops.npu_interleave_rope(x, cos, sin), roped(x, cos, sin))


@pytest.mark.parametrize("mode", ["PA", "PA_NZ"])
@pytest.mark.parametrize("version", ["", "_v2", "_v2_functional"])
def test_kv_rmsnorm_rope_cache(ops, close, mode, version):
    kv, gamma, (cos, sin) = rand(3, 1, 1, 576), rand(512), rand(2, 3, 1, 1, 64)
    (latent, rope), slots = caches(), torch.tensor([20, 3, 31])
    results = getattr(ops, f"npu_kv_rmsnorm_rope_cache{version}")(
        kv, gamma, cos, sin, slots, rope, latent, cache_mode=mode, is_output_kv=True
    )
    if version == "_v2_functional":
        assert not latent.cpu().any()
        rope, latent = results[2:]
    expected = roped(kv[..., 512:], cos, sin), rms(kv[..., :512], gamma)
    outputs = results[:2] if version else results[2:]
    for output, cache, exact in zip(outputs, (rope, latent), expected, strict=True):
        close(output, exact)
        close(stored(cache, slots, mode == "PA_NZ"), exact.view(3, -1))


@pytest.mark.parametrize("quantised", [False, True])
def test_mla_prolog(ops, nz, close, quantised):
    x, down, kv_down, absorb = rand(3, 1024), rand(1024, 1536), rand(1024, 576), rand(2, 128, 512)
    up, up_scale = torch.randint(-9, 9, (1536, 2 * 192)), torch.rand(1, 2 * 192) / 4 + 1
    query_gamma, kv_gamma, angle = rand(1536) / 8 + 1, rand(512), rand(3, 32).repeat(1, 2)
    cos, sin = angle.cos(), angle.sin()
    (latent, rope), slots = caches(), torch.tensor([20, 3, 31])
    options = {"weight_quant_mode": 1, "dequant_scale_w_uq_qr": up_scale} if quantised else {}
    nope, query_rope, *_ = ops.npu_mla_prolog_v3(
        x, nz(down), nz(up.to(torch.int8 if quantised else torch.bfloat16)), absorb, nz(kv_down),
        query_gamma, kv_gamma, sin, cos, latent, rope, cache_index=slots, **options,
    )  # fmt: skip
    query = rms(x.double() @ down.double(), query_gamma) @ up.double()
    query = (query * up_scale if quantised else query).view(3, 2, 192)
    roundings = 8 if quantised else 4  # An int8 row carries about 1% of noise.
    close(nope, torch.einsum("tnd,ndc->tnc", query[..., :128], absorb.double()), roundings)
    close(query_rope, roped(query[..., 128:], cos[:, None], sin[:, None]), roundings)
    kv = x.double() @ kv_down.double()
    close(stored(latent, slots), rms(kv[:, :512], kv_gamma))
    close(stored(rope, slots), roped(kv[:, 512:], cos, sin))


def test_transpose_batchmatmul(ops, close):
    x, weight = rand(5, 2, 32), rand(2, 32, 16)
    y = ops.npu_transpose_batchmatmul(x, weight, perm_x1=[1, 0, 2], perm_y=[1, 0, 2])
    close(y, torch.einsum("mbk,bkn->mbn", x.double(), weight.double()))


def test_attention_update_joins_partial_softmaxes(ops, close):
    scores, values = torch.randn(6, 10), torch.randn(10, 16)
    parts = list(zip(scores.split([3, 7], 1), values.split([3, 7]), strict=True))
    out, lse = ops.npu_attention_update(
        [s.logsumexp(1) for s, _ in parts], [s.softmax(1) @ v for s, v in parts], 1
    )
    close(out, scores.double().softmax(1) @ values.double())
    close(lse, scores.double().logsumexp(1))
