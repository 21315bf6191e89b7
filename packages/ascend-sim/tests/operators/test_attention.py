import random
from itertools import accumulate

import pytest
import torch
import torch_npu
from torch.nn.functional import scaled_dot_product_attention

CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
SCALE = 0.2


def rand(*shape):
    return torch.randn(shape).half()


def plain(query, key, value, visible=None):
    """(S, N, D) each; `visible` is PyTorch's kind of mask."""
    query, key, value = (x.double().transpose(0, 1) for x in (query, key, value))
    out = scaled_dot_product_attention(query, key, value, visible, scale=SCALE, enable_gqa=True)
    return out.transpose(0, 1)


def window(queries, keys, before=10**6):
    return (
        torch.ones(queries, keys, dtype=torch.bool)
        .tril(keys - queries)
        .triu(keys - queries - before)
    )


def paginate(sequences, size):
    """Scatter (S, N, D) sequences over shuffled blocks. Every unused slot holds NaN."""
    counts = [-(-len(x) // size) for x in sequences]
    order = random.Random(0).sample(range(sum(counts) + 1), sum(counts))
    cache = torch.full((sum(counts) + 1, size, *sequences[0].shape[1:]), torch.nan).half()
    table = torch.full((len(counts), max(counts) + 1), -7, dtype=torch.int32)
    for row, sequence in enumerate(sequences):
        for column, part in enumerate(sequence.split(size)):
            table[row, column] = block = order.pop()
            cache[block, : len(part)] = part
    return cache, table


@pytest.mark.parametrize("seed", range(12))
def test_paged_batches_of_mixed_lengths(ops, close, seed):
    pick = random.Random(seed).choice
    size, kv_heads, block = pick([64, 128]), pick([1, 2]), pick([16, 128])
    before = pick([10**6, 10**6, 0, 40])
    lengths = [pick([1, 1, 1, 5, 300]) for _ in range(pick([1, 3, 9]))]
    contexts = [n + pick([0, 1, 127, 700]) for n in lengths]
    queries = [rand(n, 4, size) for n in lengths]
    keys, values = ([rand(n, kv_heads, size) for n in contexts] for _ in "kv")
    (key_cache, table), (value_cache, _) = paginate(keys, block), paginate(values, block)
    arrange = pick([lambda x: x.flatten(2), lambda x: x.transpose(1, 2).contiguous()])
    out, lse = ops.npu_fused_infer_attention_score_v2(
        torch.cat(queries),
        arrange(key_cache),
        arrange(value_cache),
        atten_mask=CAUSAL,
        block_table=table,
        block_size=block,
        actual_seq_qlen=list(accumulate(lengths)),
        actual_seq_kvlen=contexts,
        num_query_heads=4,
        num_key_value_heads=kv_heads,
        softmax_scale=SCALE,
        input_layout="TND",
        return_softmax_lse=True,
        **(
            {"sparse_mode": 3}
            if before > 40
            else {"sparse_mode": 4, "pre_tokens": before, "next_tokens": 0}
        ),
    )
    for q, k, v, rows, sums in zip(
        queries, keys, values, out.split(lengths), lse.split(lengths), strict=True
    ):
        visible = window(len(q), len(k), before)
        close(rows, plain(q, k, v, visible))
        scores = torch.einsum(
            "qnd,knd->qnk", q.double(), k.double().repeat_interleave(4 // kv_heads, 1)
        )
        scores = (scores * SCALE).masked_fill(~visible[:, None], -torch.inf)
        close(sums, scores.logsumexp(2, keepdim=True), roundings=100)


ARRANGE = {
    "BSND": lambda x: x,
    "BSH": lambda x: x.flatten(2),
    "BNSD": lambda x: x.transpose(1, 2).contiguous(),
    "SBH": lambda x: x.flatten(2).transpose(0, 1).contiguous(),
    "TND": lambda x: x.flatten(0, 1),
    "NTD": lambda x: x.flatten(0, 1).transpose(0, 1).contiguous(),
    "NBSD": lambda x: x.permute(2, 0, 1, 3),
}


def batch(queries=5, keys=7, size=128, kv_heads=2):
    return rand(2, queries, 4, size), rand(2, keys, kv_heads, size), rand(2, keys, kv_heads, size)


def plain_batch(tensors, visible=None):
    return torch.stack([plain(*parts, visible) for parts in zip(*tensors, strict=True)])


@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND", "TND", "NTD", "NTD_TND"])
def test_every_layout(ops, close, layout):
    tensors, (given, _, wanted) = batch(), layout.partition("_")
    packed = "T" in layout
    out, _ = ops.npu_fused_infer_attention_score(
        *map(ARRANGE[given], tensors),
        actual_seq_lengths=[5, 10] if packed else None,
        actual_seq_lengths_kv=[7, 14] if packed else None,
        num_heads=4,
        num_key_value_heads=2,
        scale=SCALE,
        input_layout=layout,
    )
    close(out, ARRANGE[wanted or given](plain_batch(tensors)))


HOLES = torch.tensor([[0, 1, 0, 0, 1, 0, 1]] * 5, dtype=torch.bool)
MODES = [
    (0, None, {}, None),
    (0, HOLES, {}, ~HOLES),
    (0, HOLES, {"next_tokens": 1}, (~HOLES).tril(1)),
    (1, HOLES, {"next_tokens": 1}, ~HOLES),
    (2, CAUSAL, {}, torch.ones(5, 7, dtype=torch.bool).tril()),
    (3, CAUSAL, {}, window(5, 7)),
    (4, CAUSAL, {"pre_tokens": 2, "next_tokens": 0}, window(5, 7, 2)),
]


@pytest.mark.parametrize(("mode", "mask", "band", "visible"), MODES)
def test_sparse_modes_of_all_four_operators(ops, close, mode, mask, band, visible):
    tensors = batch()
    expected = plain_batch(tensors, visible)
    band = {"next_tokens": 2**31 - 1} | band
    common = {"atten_mask": mask, "sparse_mode": mode, "input_layout": "BSND"}
    heads = {"num_heads": 4, "num_key_value_heads": 2} | common | band
    close(ops.npu_fused_infer_attention_score(*tensors, scale=SCALE, **heads)[0], expected)
    close(ops.npu_prompt_flash_attention(*tensors, scale_value=SCALE, **heads), expected)
    common |= {name.replace("tok", "tock"): value for name, value in band.items()}
    for fusion in (ops.npu_fusion_attention, ops.npu_fusion_attention_v3):
        close(fusion(*tensors, 4, scale=SCALE, **common)[0], expected)


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BNSD", "TND"])
def test_fusion_attention_layouts_and_statistics(ops, close, layout):
    query, key, _ = tensors = batch(kv_heads=4)
    ends = {"actual_seq_qlen": [5, 10], "actual_seq_kvlen": [7, 14]} if layout == "TND" else {}
    out, peak, total, *_ = ops.npu_fusion_attention(
        *map(ARRANGE[layout], tensors), 4, layout, scale=SCALE, **ends
    )
    close(out, ARRANGE[layout](plain_batch(tensors)))
    scores = torch.einsum("bqnd,bknd->bnqk", query.double(), key.double()) * SCALE
    close((peak + total.log()).view(2, 4, 5, 8)[..., 0], scores.logsumexp(3), roundings=100)


def test_fusion_attention_ignores_the_sparse_mode_without_a_mask(ops, close):
    tensors = batch()
    close(
        ops.npu_fusion_attention(*tensors, 4, "BSND", scale=SCALE, sparse_mode=2)[0],
        plain_batch(tensors),
    )


def test_position_bias_is_scaled_only_in_fusion_attention(ops, close):
    tensors, bias = batch(), rand(1, 4, 5, 7)
    out, _ = ops.npu_fused_infer_attention_score(
        *tensors,
        pse_shift=bias,
        num_heads=4,
        num_key_value_heads=2,
        scale=SCALE,
        input_layout="BSND",
    )
    close(out, plain_batch(tensors, bias[0].double()))
    out = ops.npu_fusion_attention(*tensors, 4, "BSND", pse=bias, scale=SCALE)[0]
    close(out, plain_batch(tensors, bias[0].double() * SCALE))


def test_a_sink_takes_its_share_of_the_softmax(ops, close):
    query, key, value = (x[0].bfloat16() for x in batch(size=64))
    sink = torch.randn(4).bfloat16()
    out, _ = ops.npu_fused_infer_attention_score_v2(
        query, key, value, learnable_sink=sink, actual_seq_qlen=[5], actual_seq_kvlen=[7],
        num_query_heads=4, num_key_value_heads=2, softmax_scale=SCALE, input_layout="TND",
    )  # fmt: skip
    key, value = (torch.cat([x, torch.zeros(1, 2, 64)]) for x in (key, value))
    bias = torch.zeros(4, 5, 8).double()
    bias[..., -1] = sink[:, None]
    close(out, plain(query, key, value, bias))


def test_incremental_attention_over_pages(ops, close):
    query, keys, values = rand(2, 1, 4, 80), *([rand(n, 2, 80) for n in (3, 40)] for _ in "kv")
    (key, table), (value, _) = paginate(keys, 16), paginate(values, 16)
    out = ops.npu_incre_flash_attention(
        query, key.flatten(2), value.flatten(2), block_table=table, block_size=16,
        actual_seq_lengths=[3, 40], num_heads=4, num_key_value_heads=2, scale_value=SCALE,
        input_layout="BSND",
    )  # fmt: skip
    close(out, plain_batch((query, keys, values)))


@pytest.mark.parametrize("fractal", [False, True])
def test_latent_attention_adds_the_rope_scores(ops, close, fractal):
    query, latents = rand(2, 3, 4, 576) / 4, [rand(n, 1, 576) for n in (20, 150)]
    cache, table = paginate(latents, 128)
    latent, rope = (
        (x.unflatten(3, (-1, 16)).permute(0, 2, 3, 1, 4) if fractal else x.flatten(2)).contiguous()
        for x in cache.split([512, 64], 3)
    )
    nope, query_rope = (x.contiguous() for x in query.split([512, 64], 3))
    out, _ = ops.npu_fused_infer_attention_score_v2(
        nope, latent, latent, query_rope=query_rope, key_rope=rope, atten_mask=CAUSAL,
        sparse_mode=3, block_table=table, block_size=128, actual_seq_kvlen=[20, 150],
        num_query_heads=4, num_key_value_heads=1, softmax_scale=SCALE, input_layout="BSND_NBSD",
    )  # fmt: skip
    expected = [
        plain(q, k, k[..., :512], window(3, len(k))) for q, k in zip(query, latents, strict=True)
    ]
    close(out, ARRANGE["NBSD"](torch.stack(expected)))


@pytest.mark.parametrize("version", ["", "_v2"])
def test_out_overload_with_a_workspace(ops, npu, close, version):
    tensors, name = batch(kv_heads=4), f"npu_fused_infer_attention_score{version}"
    options = (
        {"num_query_heads": 4, "softmax_scale": SCALE}
        if version
        else {"num_heads": 4, "scale": SCALE}
    )
    inputs, options = [x.to(npu) for x in tensors], options | {"input_layout": "BSND"}
    workspace = getattr(torch_npu, f"_{name}_get_max_workspace")(*inputs, **options)
    out = [torch.empty_like(inputs[0]), torch.empty(1, device=npu)]
    getattr(torch_npu, name).out(*inputs, workspace=workspace, out=out, **options)
    close(out[0].cpu(), plain_batch(tensors))


@pytest.mark.simulator_only
def test_rows_without_a_defined_result_hold_poison(ops, close):
    tensors = batch(kv_heads=4)
    options = {"num_heads": 4, "scale": SCALE, "input_layout": "BSND"}
    out, _ = ops.npu_fused_infer_attention_score(
        *tensors, actual_seq_lengths=[3, 5], actual_seq_lengths_kv=[7, 0], **options
    )
    close(out[0, :3], plain_batch(tensors)[0, :3])
    assert out[0, 3:].isnan().all() and out[1].isnan().all()
    options["atten_mask"] = torch.ones(5, 7, dtype=torch.bool)
    assert ops.npu_fused_infer_attention_score(*tensors, **options)[0].isnan().all()
    assert not ops.npu_fused_infer_attention_score(*tensors, inner_precise=2, **options)[0].any()
