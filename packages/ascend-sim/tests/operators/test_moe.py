import pytest
import torch


def test_softmax_gating(ops, close):
    x = torch.randn(5, 16)
    weights, ids, rows = ops.npu_moe_gating_top_k_softmax(x, k=3)
    expected = x.double().softmax(1).topk(3)
    close(weights, expected.values)
    assert torch.equal(ids, expected.indices)
    finished = ops.npu_moe_gating_top_k_softmax(x, torch.arange(5) == 4, k=3)[1]
    assert torch.equal(finished[:4], ids[:4]) and (finished[4] == 16).all()
    assert rows[1].tolist() == [1, 6, 11]
    close(ops.npu_moe_gating_top_k(x, 3, routed_scaling_factor=2.0)[0], expected.values * 2)


def test_grouped_gating_selects_with_the_bias_and_weighs_without(ops, close):
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.1, 0.6, 0.5, 0.2, 0.1]])
    bias = torch.tensor([0, 0, 0, 0, 0, 0, 0.35, 0])
    options = {"bias": bias, "group_count": 2, "norm_type": 1}
    weights, ids, _ = ops.npu_moe_gating_top_k(scores.logit(), 2, group_select_mode=1, **options)
    assert ids.tolist() == [[4, 6]]
    close(weights, torch.tensor([[0.75, 0.25]]))
    assert ops.npu_moe_gating_top_k(scores.logit(), 1, group_select_mode=0, **options)[1] == 0


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (7, 2), (33, 4)])
def test_routing_there_and_back_equals_a_dense_mixture(ops, close, tokens, top_k):
    x, experts = torch.randn(tokens, 32), torch.randn(8, 32, 16)
    weights, ids = torch.rand(tokens, 8).topk(top_k)
    rows, index, counts, _ = ops.npu_moe_init_routing_v2(
        x, ids.int(), expert_num=8, expert_tokens_num_flag=True, active_expert_range=[0, 8]
    )
    (y,) = ops.npu_grouped_matmul([rows], [experts], group_list=counts, split_item=2, group_type=0)
    expected = torch.einsum("th,tkhn,tk->tn", x.double(), experts[ids].double(), weights.double())
    close(ops.npu_moe_token_unpermute(y, index, weights), expected)
    close(ops.npu_moe_finalize_routing(y, None, None, None, weights, index, None, 2), expected)
    skip, bias, by_column = (
        torch.randn(tokens, 16),
        torch.randn(8, 16),
        index.view(-1, top_k).T.flatten(),
    )
    out = ops.npu_moe_finalize_routing(y, skip, None, bias, weights, by_column, ids.int())
    close(out, expected + skip + (bias[ids] * weights[..., None]).sum(1))


def test_routing_to_some_of_the_experts(ops):
    x, ids = torch.randn(3, 32).half(), torch.tensor([[3, 0], [2, 3], [5, 1]], dtype=torch.int32)
    options = {"expert_num": 6, "active_expert_range": [2, 5], "expert_tokens_num_flag": True}
    rows, index, counts, scale = ops.npu_moe_init_routing_v2(
        x, ids, expert_tokens_num_type=1, quant_mode=1, **options
    )
    assert index.tolist() == [1, -1, 0, 2, -1, -1]
    assert counts.tolist() == [1, 2, 0]
    torch.testing.assert_close(rows[:3] * scale[:3, None], x[[1, 0, 1]].float(), atol=0.02, rtol=0)
    assert ops.npu_moe_init_routing_v2(x, ids, row_idx_type=1, **options)[1][:3].tolist() == [
        2,
        0,
        3,
    ]
