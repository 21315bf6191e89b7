"""The router against a plain statement of its rule, and the limits of dispatch against its page."""

import random

import pytest
import torch

from ascend_core import CHIPS


def by_hand(logits, top_k, sigmoid, renormalise, scale, groups, best_groups, bias):
    scores = logits.sigmoid() if sigmoid else logits.softmax(0)
    ranks = (scores if bias is None else scores + bias).tolist()
    size = len(ranks) // groups
    members = [range(start, start + size) for start in range(0, len(ranks), size)]
    counted = 1 if bias is None else 2
    members.sort(key=lambda group: -sum(sorted(ranks[e] for e in group)[-counted:]))
    eligible = [expert for group in members[:best_groups] for expert in group]
    chosen = sorted(eligible, key=lambda expert: -ranks[expert])[:top_k]
    total = scores[chosen].sum() if renormalise else 1
    return {expert: float(scores[expert] / total * scale) for expert in chosen}


@pytest.mark.parametrize("seed", range(60))
def test_every_kind_of_routing(npu, seed):
    from ascend_platform.moe.routing import Router

    chance = random.Random(seed)
    torch.manual_seed(seed)
    groups, size = chance.choice([1, 1, 2, 8]), chance.choice([2, 3, 20, 300])
    best_groups = chance.randint(1, groups)
    top_k = chance.randint(1, min(8, size * best_groups))
    bias = chance.choice([None, torch.randn(groups * size) * 0.1])
    rule = {
        "sigmoid": chance.random() < 0.5,
        "renormalise": chance.random() < 0.5,
        "scale": chance.choice([1.0, 2.5]),
        "groups": groups,
        "best_groups": best_groups,
    }
    logits = torch.randn(4, groups * size)
    router = Router(groups * size, top_k, **rule, bias=None if bias is None else bias.to(npu))
    for row, weights, ids in zip(logits, *router.choose(logits.to(npu)), strict=True):
        got = dict(zip(ids.tolist(), weights.tolist(), strict=True))
        assert got == pytest.approx(by_hand(row, top_k, **rule, bias=bias), rel=1e-4)


@pytest.mark.parametrize("chip", ["a2", "a3"])
@pytest.mark.parametrize("buffer", ["20", "200", "2048"])
def test_dispatch_is_used_exactly_as_far_as_it_is_allowed(npu, monkeypatch, chip, buffer):
    from ascend_platform.moe import exchange
    from ascend_sim import operators

    monkeypatch.setattr(exchange, "current_chip", lambda: CHIPS[chip])
    monkeypatch.setenv("HCCL_BUFFSIZE", buffer)
    device = operators.Device(chip, lambda tensor: tensor, lambda tensor: 2, None)
    schema = torch.ops.npu.npu_moe_distribute_dispatch_v2.default._schema

    def allowed(tokens, ranks, experts, top_k, hidden):
        x = torch.empty(tokens, hidden, dtype=torch.bfloat16, device="meta")
        ids = torch.empty(tokens, top_k, dtype=torch.int32, device="meta")
        try:
            operators.prepare(schema, (x, ids, "group", ranks, 0, experts), {}, device)
        except operators.ContractError:
            return False
        return True

    # DeepSeek-V3, Qwen3-235B, DeepSeek-V2-Lite, and one that is too narrow for A3.
    for model in ((256, 8, 7168), (128, 8, 4096), (64, 6, 2048), (96, 4, 512)):
        for ranks in (2, 4, 6, 8, 12, 16, 32, 64):
            limit = exchange.dispatch_limit(ranks, *model)
            assert limit == 0 or allowed(limit, ranks, *model)
            assert not allowed(limit + 1, ranks, *model)
