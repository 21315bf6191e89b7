"""Where the simulator goes beyond the vendor's pages. On a real NPU, a failure refutes one.

docs/simulator-operators.md gives the evidence for each.
"""

import pytest
import torch
import torch_npu
from torch.nn import functional

CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def decode(ops, cache, table, lengths, layout="TND", **options):
    """With zero queries, attention is the mean of the values seen. Gives it for head 0."""
    count, size = len(lengths), cache.shape[2]
    query = torch.zeros((count, 2, size) if layout == "TND" else (count, 1, 2, size)).half()
    if layout == "TND":
        options = {
            "actual_seq_qlen": [*range(1, count + 1)],
            "atten_mask": CAUSAL,
            "sparse_mode": 3,
        } | options
    out, _ = ops.npu_fused_infer_attention_score_v2(
        query, cache, cache, block_table=torch.tensor(table, dtype=torch.int32), block_size=128,
        actual_seq_kvlen=lengths, num_query_heads=2, num_key_value_heads=1, input_layout=layout,
        **options,
    )  # fmt: skip
    return out.view(count, 2, size)[:, 0]


def test_slot_minus_one_is_skipped(ops, npu):
    slots = torch.tensor([-1, 3, -1], device=npu)
    caches = torch.zeros(4, 2, 16, 1, 512, dtype=torch.half, device=npu).unbind()
    rows = torch.ones(3, 1, 512, dtype=torch.half, device=npu)
    torch_npu.npu_scatter_pa_kv_cache(rows, rows, *caches[:2], slots, cache_mode="Norm")
    torch_npu._npu_reshape_and_cache(rows, rows, caches[2], caches[2].clone(), slots.int())
    kv = torch.ones(3, 1, 1, 576).half()
    angle, rope = kv[..., :64].clone(), torch.zeros(2, 16, 1, 64).half()
    ops.npu_kv_rmsnorm_rope_cache(
        kv, rows[0, 0], angle, angle, slots, rope, caches[3], cache_mode="PA"
    )
    for cache in caches:
        assert cache.cpu().view(32, -1).any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("size", [32, 64, 80, 96, 256])
def test_tnd_takes_any_head_size_up_to_256(ops, close, size):
    cache = torch.rand(1, 128, size).half()
    close(decode(ops, cache, [[0]], [9]), cache[:, :9].double().mean(1))


@pytest.mark.parametrize("layout", ["TND", "BSND"])
def test_requests_may_share_more_blocks_than_the_cache_has(ops, close, layout):
    cache = torch.rand(1, 128, 128).half()
    close(
        decode(ops, cache, [[0]] * 3, [9] * 3, layout), cache[:, :9].double().mean(1).expand(3, -1)
    )


@pytest.mark.parametrize("layout", ["TND", "BSND"])
def test_nothing_past_a_length_is_read(ops, close, layout):
    cache = torch.rand(1, 128, 128).half()
    cache[0, 9:] = torch.nan
    close(decode(ops, cache, [[0, -1]], [9], layout), cache[:, :9].double().mean(1))


def test_an_empty_request_harms_no_other(ops, close):
    cache = torch.rand(2, 128, 128).half()
    close(decode(ops, cache, [[0], [1]], [9, 0])[0], cache[0, :9].double().mean(0))


def test_a_window_holds_pre_tokens_plus_one_keys_and_skips_far_blocks(ops, close):
    cache = torch.rand(9, 128, 128).half()
    cache[:4] = torch.nan
    out = decode(ops, cache, [list(range(9))], [1100], sparse_mode=4, pre_tokens=3, next_tokens=0)
    close(out[0], cache.flatten(0, 1)[1096:1100].double().mean(0))


def test_rows_after_the_last_group_are_allowed(ops):
    x, weight = torch.ones(4, 32).half(), torch.ones(2, 32, 16).half()
    (y,) = ops.npu_grouped_matmul(
        [x], [weight], group_list=torch.tensor([1, 3]), split_item=2, group_type=0
    )
    assert (y[:3] == 32).all()


def test_quantising_rounds_half_to_even_and_saturates(ops):
    x = torch.tensor([0.5, 1.5, -2.5, 300.0] * 8).half()[None]
    y = ops.npu_quantize(x, torch.ones(32), None, torch.qint8, -1)
    assert y[0, :4].tolist() == [0, 2, -2, 127]


def test_a_row_of_zeros_quantises_to_zeros(ops):
    y, scale = ops.npu_dynamic_quant(torch.zeros(2, 64).half())
    assert not y.any() and not scale.any()


def test_swiglu_quant_returns_127_over_the_maximum(ops, close):
    x = torch.full((2, 64), 2.0).half()
    _, scale = ops.npu_swiglu_quant(x, quant_mode=1)
    close(scale, (127 / (functional.silu(torch.tensor(2.0)) * 2)).expand(2), roundings=100)


def test_rms_norm_quant_divides_by_its_scale(ops):
    ones = torch.ones(64).half()
    y = ops.npu_rms_norm_quant(ones[None], ones * 8, ones * 0, ones[:1] * 2, torch.zeros(1).char())
    assert (y == 4).all()


def test_an_int4_expert_product_overwrites_its_input(ops, npu):
    x = torch.full((2, 256), 37, dtype=torch.int8, device=npu)
    ops.npu_grouped_matmul(
        [x], [torch.zeros(2, 256, 8).int()], bias=[torch.zeros(2, 64)],
        scale=[torch.zeros(2, 1, 64).long()], per_token_scale=[torch.ones(2)],
        group_list=torch.tensor([1, 1]), group_list_type=1, split_item=2, group_type=0,
        output_dtype=torch.half,
    )  # fmt: skip
    assert (x.cpu() != 37).any()


def test_weight_only_products_refuse_nz_weights(ops, nz):
    x, weight = torch.ones(2, 64).half(), torch.ones(64, 64, dtype=torch.int8)
    with pytest.raises(RuntimeError):
        ops.npu_weight_quant_batchmatmul(x, nz(weight), x[0])


def test_float64_products_are_refused(npu):
    x = torch.ones(4, 4, dtype=torch.float64).to(npu)
    with pytest.raises(RuntimeError):
        (x @ x).cpu()
