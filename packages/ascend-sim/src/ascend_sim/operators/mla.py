"""What surrounds attention in multi-head latent attention (MLA)."""

import torch
from torch import Tensor

from ascend_sim.operators.contract import BF16, F32, FLOAT, HALF, I8, I64, Call
from ascend_sim.operators.kv_cache import on_copies, write_slots
from ascend_sim.operators.matmul import dequantised_product, product
from ascend_sim.operators.norm import normalise
from ascend_sim.operators.quantise import per_token
from ascend_sim.operators.registry import A2_ONWARD, Compute, operator
from ascend_sim.operators.rotary import rotate

LATENT, ROPE = 512, 64


def _rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate adjacent pairs, leaving their first members in the first half."""
    return rotate(x.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin)


def _pages(cache: Tensor, fractal: bool) -> Tensor:
    """View (blocks, size, 1, D) as pages. PA_NZ stores (blocks, D / 16, size, 16) there."""
    return cache.view(len(cache), -1, cache.shape[1], 16).transpose(1, 2) if fractal else cache


@operator("npu_interleave_rope", A2_ONWARD)
def interleave_rope(call: Call, x: Tensor, cos: Tensor, sin: Tensor) -> Compute:
    call.dtype("x", *HALF)
    call.dtype("cos sin", x.dtype)
    call.contiguous("x cos sin")
    call.shape("x", (None, None, None, ROPE))
    call.shape("cos", (len(x), 1, x.shape[2], ROPE), (len(x), 1, 1, ROPE))
    call.shape("sin", cos.shape)
    return lambda: _rotate_pairs(x, cos, sin).to(x.dtype)


_WRITE = "kv gamma cos sin index k_cache ckv_cache epsilon cache_mode is_output_kv"
_WRITE_PAGE = "op-plugin torch_npu-npu_kv_rmsnorm_rope_cache.md"
_CACHES = "k_cache ckv_cache"


@operator(
    "npu_kv_rmsnorm_rope_cache_v2", A2_ONWARD, source=_WRITE_PAGE, also=_WRITE, writes=_CACHES
)
def kv_rmsnorm_rope_cache_v2(call: Call) -> Compute:
    kv, gamma, cos, sin, index, k_cache, ckv_cache, epsilon, mode, is_output_kv = (
        call.arguments[name] for name in _WRITE.split()
    )
    call.models(not mode.startswith("PA_BLK"), "cache_mode", mode)
    call.among("cache_mode", ("Norm", "PA", "PA_BNSD", "PA_NZ"))
    call.dtype("kv", *HALF)
    call.dtype("gamma cos sin k_cache ckv_cache", kv.dtype)
    call.dtype("index", I64)
    call.contiguous(_CACHES)
    call.shape("kv", (None, 1, None, LATENT + ROPE))
    batch, _, length, _ = kv.shape
    call.shape("gamma", (LATENT,))
    call.shape("cos sin", (batch, 1, length, ROPE))
    paged = mode != "Norm"
    call.shape("index", (batch * length,) if paged else (batch, length))
    call.shape("k_cache", (None, None, 1, ROPE) if paged else (batch, 1, None, ROPE))
    call.shape("ckv_cache", (*k_cache.shape[:3], LATENT))
    pages = [_pages(c, mode == "PA_NZ") if paged else c[:, 0] for c in (k_cache, ckv_cache)]

    def compute() -> tuple[Tensor | None, ...]:
        rope = _rotate_pairs(kv[..., LATENT:], cos, sin).to(kv.dtype)
        latent = normalise(kv[..., :LATENT], gamma, epsilon)[0].to(kv.dtype)
        slots = index
        if not paged:
            call.indices("index", index, 0, k_cache.shape[2])
            slots = (index + torch.arange(batch)[:, None] * k_cache.shape[2]).flatten()
        rows = (x.flatten(0, 2) for x in (rope, latent))
        write_slots(call, "index", slots, *zip(rows, pages, strict=True))
        return (rope, latent) if is_output_kv and paged else (None, None)

    return compute


@operator("npu_kv_rmsnorm_rope_cache", A2_ONWARD, also=_WRITE, writes=_CACHES)
def kv_rmsnorm_rope_cache(call: Call, k_cache: Tensor, ckv_cache: Tensor) -> Compute:
    write = kv_rmsnorm_rope_cache_v2(call)
    return lambda: (k_cache, ckv_cache, *write())


@operator("npu_kv_rmsnorm_rope_cache_v2_functional", A2_ONWARD, source=_WRITE_PAGE, also=_WRITE)
def kv_rmsnorm_rope_cache_v2_functional(call: Call) -> Compute:
    return on_copies(call, _CACHES, lambda: kv_rmsnorm_rope_cache_v2(call))


_WEIGHTS = "weight_dq weight_uq_qr weight_dkv_kr"
_PROLOG_TENSORS = (
    f"token_x {_WEIGHTS} weight_uk rmsnorm_gamma_cq rmsnorm_gamma_ckv rope_sin rope_cos kv_cache "
    "kr_cache cache_index dequant_scale_x dequant_scale_w_dq dequant_scale_w_uq_qr "
    "dequant_scale_w_dkv_kr smooth_scales_cq"
)
_PROLOG = (
    f"{_PROLOG_TENSORS} rmsnorm_epsilon_cq rmsnorm_epsilon_ckv cache_mode query_norm_flag "
    "weight_quant_mode"
)
_INPUT_SCALES = "dequant_scale_x dequant_scale_w_dq dequant_scale_w_dkv_kr"


def _check_prolog(call: Call) -> None:
    given = call.arguments
    x, mode = given["token_x"], given["weight_quant_mode"]
    call.models(mode in (0, 1, 2), "weight_quant_mode", "8-bit floating weights")
    call.models(given["cache_mode"] in ("PA_BSND", "PA_NZ"), "cache_mode", given["cache_mode"])
    call.contiguous(_PROLOG_TENSORS)
    call.nz(_WEIGHTS)
    call.dtype("token_x weight_dq weight_dkv_kr", I8 if mode == 2 else BF16)
    call.dtype("weight_uq_qr", I8 if mode else BF16)
    call.dtype("weight_uk rmsnorm_gamma_cq rmsnorm_gamma_ckv rope_sin rope_cos", BF16)
    call.dtype("kv_cache kr_cache", BF16)
    call.dtype(f"{_INPUT_SCALES} dequant_scale_w_uq_qr smooth_scales_cq", F32)
    call.dtype("cache_index", I64)
    when = f"with weight_quant_mode {mode}"
    (call.given if mode == 2 else call.absent)(_INPUT_SCALES, when)
    (call.given if mode else call.absent)("dequant_scale_w_uq_qr", when)
    if not mode:
        call.absent("smooth_scales_cq", when)
    call.given("cache_index", "with a paged cache")
    call.rank("token_x", 2, 3)
    tokens, hidden = x.shape[:-1], x.shape[-1]
    sizes = (*range(1024, 8193, 1024), 7680)
    call.require(hidden in sizes, "token_x", f"needs a hidden size among {sizes}", hidden)
    call.shape("weight_dq", (hidden, 1536), (hidden, 2048))
    call.shape("weight_uk", (None, 128, LATENT), (None, 192, LATENT))
    rank, (heads, size, _) = given["weight_dq"].shape[1], given["weight_uk"].shape
    call.require(
        heads in [2**n for n in range(8)], "weight_uk", "needs 1, 2, 4 to 128 heads", heads
    )
    call.shape("weight_uq_qr", (rank, heads * (size + ROPE)))
    call.shape("weight_dkv_kr", (hidden, LATENT + ROPE))
    call.shape("rmsnorm_gamma_cq", (rank,))
    call.shape("rmsnorm_gamma_ckv", (LATENT,))
    call.shape("rope_sin rope_cos", (*tokens, ROPE))
    call.shape("cache_index", tokens)
    call.shape("kv_cache", (None, None, 1, LATENT))
    call.shape("kr_cache", (*given["kv_cache"].shape[:3], ROPE))
    call.size("kv_cache", "a block size", given["kv_cache"].shape[1], 16, 1024, 16)
    call.shape("dequant_scale_x", (tokens.numel(), 1))
    call.shape("dequant_scale_w_dq smooth_scales_cq", (1, rank))
    call.shape("dequant_scale_w_uq_qr", (1, heads * (size + ROPE)))
    call.shape("dequant_scale_w_dkv_kr", (1, LATENT + ROPE))


@operator("npu_mla_prolog_v3", A2_ONWARD, also=_PROLOG, nz=_WEIGHTS, writes="kv_cache kr_cache")
def mla_prolog(call: Call) -> Compute:
    _check_prolog(call)
    given = call.arguments
    tokens, up = given["token_x"].shape[:-1], given["weight_uk"]
    x, cos, sin = (given[name].flatten(0, -2) for name in ("token_x", "rope_cos", "rope_sin"))
    pages = [
        _pages(given[name], given["cache_mode"] == "PA_NZ") for name in ("kv_cache", "kr_cache")
    ]

    def project(rows: Tensor, row_scale: Tensor | None, name: str) -> Tensor:
        weight, scale = given[f"weight_{name}"], given[f"dequant_scale_w_{name}"]
        if scale is None:
            return product(rows, weight).to(BF16)
        return dequantised_product(rows, weight, scale, row_scale, None, F32)

    def compress(rows: Tensor, name: str) -> Tensor:
        return normalise(rows, given[f"rmsnorm_gamma_{name}"], given[f"rmsnorm_epsilon_{name}"])[0]

    def compute() -> tuple[Tensor | None, ...]:
        low = compress(project(x, given["dequant_scale_x"], "dq"), "cq")
        low, low_scale = (
            per_token(low, given["smooth_scales_cq"])
            if given["weight_quant_mode"]
            else (low.to(BF16), None)
        )
        query = project(low, low_scale, "uq_qr").unflatten(1, (len(up), -1))
        absorbed = product(query[..., :-ROPE].to(BF16).transpose(0, 1), up).transpose(0, 1)
        rope = _rotate_pairs(query[..., -ROPE:], cos[:, None], sin[:, None])
        kv = project(x, given["dequant_scale_x"], "dkv_kr")
        rows = compress(kv[:, :LATENT], "ckv"), _rotate_pairs(kv[:, LATENT:], cos, sin)
        pairs = zip((part.to(BF16) for part in rows), pages, strict=True)
        write_slots(call, "cache_index", given["cache_index"].flatten(), *pairs)
        results = [part.to(BF16).unflatten(0, tokens) for part in (absorbed, rope)]
        if not given["query_norm_flag"]:
            return *results, None, None, None
        low_scale = None if low_scale is None else low_scale[:, None]
        return *results, None, low.unflatten(0, tokens), low_scale

    return compute


@operator(
    "npu_mla_prolog_v3_functional",
    A2_ONWARD,
    source="op-plugin torch_npu-npu_mla_prolog_v3.md",
    also=_PROLOG,
    nz=_WEIGHTS,
)
def mla_prolog_functional(call: Call) -> Compute:
    return on_copies(call, "kv_cache kr_cache", lambda: mla_prolog(call))


@operator("npu_attention_update", A2_ONWARD)
def attention_update(
    call: Call, lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> Compute:
    call.size("lse", "a length", len(lse), 1, 16)
    call.require(len(local_out) == len(lse), "local_out", f"must have {len(lse)} tensors")
    call.dtype("lse", F32)
    call.dtype("local_out", *FLOAT)
    call.dtype("local_out", local_out[0].dtype)
    call.rank("local_out", 2)
    call.shape("local_out", local_out[0].shape)
    call.shape("lse", local_out[0].shape[:1])
    call.size("local_out", "a head size", local_out[0].shape[1], 8, 512, 8)
    call.among("update_type", (0, 1))

    def compute() -> tuple[Tensor, Tensor | None]:
        parts = torch.stack(lse)
        out = (torch.stack(local_out) * parts.softmax(0)[..., None]).sum(0)
        return out.to(local_out[0].dtype), parts.logsumexp(0) if update_type else None

    return compute
