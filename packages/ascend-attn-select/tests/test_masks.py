"""Recognising masks, and never believing an analysis that is out of date."""

import contextlib
import random

import pytest
import torch

from ascend_attn_select import Structure, analyse_mask, routing
from ascend_attn_select import scaled_dot_product_attention as attention
from ascend_attn_select.analysis import Analysis
from ascend_attn_select.proof import find_difference
from ascend_attn_select.table import Entry

KNOWN = {
    "all true": Structure(),
    "padding": Structure.of(key_lengths=[7, 40]),
    "left padding": Structure.of(key_lengths=[7, 30], key_starts=[33, 10]),
    "gap": Structure((((0, 3), (9, 40)), ((0, 40),))),
    "causal": Structure.of(causal=True),
    "causal, padded": Structure.of(causal=True, key_lengths=[7, 40]),
    "causal, left padded": Structure.of(causal=True, key_lengths=[2, 30], key_starts=[38, 10]),
    "sliding window": Structure.of(causal=True, window=5),
    "two-sided window": Structure.of(window=5),
}


@pytest.fixture
def analyses(monkeypatch):
    """Lets the structure win every race, and lists the analyses made."""
    made = []
    entry = Entry(routing.BY_STRUCTURE, {routing.AS_GIVEN: 900, routing.BY_STRUCTURE: 100}, {})
    monkeypatch.setattr(routing, "race", lambda device, rivals: (entry, True))
    monkeypatch.setattr("ascend_attn_select.plans.Plan.decide", lambda *arguments: True)

    def analyse(mask):
        analysis = Analysis(mask)
        made.append(analysis.structure)
        return analysis

    monkeypatch.setattr(routing, "Analysis", analyse)
    return made


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("small", [0, 2**20])  # proved on the device, and on the host
def test_known_masks_are_recognised(device, monkeypatch, name, small):
    monkeypatch.setattr("ascend_attn_select.analysis._SMALL_BYTES", small)
    expected = KNOWN[name].fitted(2, 40, 40)
    mask = KNOWN[name].to_mask(40, 40).expand(2, 3, 40, 40)
    additive = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)
    for form in (mask, mask.contiguous(), additive, additive.half()):
        assert analyse_mask(form.to(device)) == expected


def test_whatever_is_recognised_is_exact():
    rng, recognised = random.Random(0), 0
    for _ in range(400):
        q_len, kv_len = rng.randint(1, 70), rng.randint(2, 70)
        spans = [sorted(rng.randint(0, kv_len) for _ in range(2)) for _ in range(2)]
        first, last = (rng.choice([None, rng.randint(-q_len, kv_len)]) for _ in range(2))
        structure = Structure(tuple((tuple(span),) for span in spans), first, last)
        mask = structure.to_mask(q_len, kv_len).expand(2, 2, q_len, kv_len).clone()
        assert structure.fitted(2, q_len, kv_len).to_mask(q_len, kv_len).eq(mask).all()
        recognised += analyse_mask(mask) is not None
        for _ in range(2):
            found = analyse_mask(mask)
            assert found is None or found.to_mask(q_len, kv_len).eq(mask).all()
            mask.view(-1)[rng.randrange(mask.numel())] ^= True
    assert recognised > 380


def test_only_values_that_really_hide_count_as_hidden():
    causal = torch.ones(6, 6).tril().bool()
    lowest = torch.finfo(torch.float32).min
    assert analyse_mask(torch.where(causal, 0, lowest)) == Structure.of(causal=True)
    assert analyse_mask(torch.where(causal, 0, -10000.0)) is None
    assert analyse_mask(torch.where(causal, 0, torch.nan)) is None
    assert analyse_mask(torch.where(causal, 1, -torch.inf)) is None
    # A row that is lowest throughout averages all values in torch; it does not give zeros.
    assert analyse_mask(torch.where(causal.tril(-1), 0, lowest)) is None


@pytest.mark.parametrize("rebuilt", [False, True])
def test_layers_share_one_analysis(device, qkv, assert_attention, analyses, rebuilt):
    tensors, mask = qkv(device), Structure.of(causal=True).to_mask(24, 24, device)[0, 0]
    for _ in range(24):
        out = attention(*tensors, mask.clone() if rebuilt else mask)
    assert analyses == [Structure.of(causal=True)]
    assert_attention(out, *tensors, mask)


def test_two_masks_may_alternate(device, qkv, assert_attention, analyses):
    tensors = qkv(device)
    masks = [KNOWN[name].to_mask(24, 24, device) for name in ("causal", "sliding window")]
    for mask in masks * 3:
        assert_attention(attention(*tensors, mask), *tensors, mask)
    assert len(analyses) == 2


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("length", [24, 520])  # compared on the host, and on the device
def test_a_change_in_place_is_seen(device, qkv, assert_attention, analyses, mode, length):
    with mode():
        tensors = qkv(device, batch=1, heads=1, kv_heads=1, q_len=length, kv_len=length, size=16)
        for through_data in (False, True):  # which does not move the version counter
            mask = Structure.of(causal=True).to_mask(length, length, device)
            attention(*tensors, mask)
            assert_attention(attention(*tensors, mask), *tensors, mask)
            (mask.data if through_data else mask)[0, 0, 0, -1] = True
            assert_attention(attention(*tensors, mask), *tensors, mask)
    assert analyses == [Structure.of(causal=True), None] * 2


def test_another_mask_that_differs_by_one_cell(device, qkv, assert_attention, analyses):
    tensors, mask = qkv(device), Structure.of(causal=True).to_mask(24, 24, device)
    attention(*tensors, mask)
    other = mask.clone()
    other[0, 0, 1, 0] = False
    assert_attention(attention(*tensors, other), *tensors, other)
    assert analyses == [Structure.of(causal=True), None]


def test_analyses_that_never_pay_stop(qkv, analyses):
    tensors = qkv()
    for _ in range(200):
        attention(*tensors, torch.rand(24, 24) < 0.5)
    assert 0 < len(analyses) <= 5


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.bfloat16])
def test_a_proof_sees_any_one_cell(accelerator, monkeypatch, triton, dtype):
    monkeypatch.setattr("ascend_attn_select.analysis._SMALL_BYTES", 0)
    monkeypatch.setattr(find_difference, "usable", lambda device: triton)
    right = KNOWN["causal, left padded"].to_mask(40, 40).repeat(1, 2, 1, 1)

    def stored(mask):
        mask = mask if dtype == torch.bool else mask.float().log().to(dtype)
        return mask.mT.contiguous().to(accelerator).mT

    analysis, rng = Analysis(stored(right)), random.Random(0)
    for cell in [0, right.numel() - 1, *rng.sample(range(right.numel()), 4)]:
        changed = right.clone()
        changed.view(-1)[cell] ^= True
        assert analysis.if_equal(stored(changed), lambda: "same") is None
        assert analysis.if_equal(stored(right), lambda: "same") == "same"
