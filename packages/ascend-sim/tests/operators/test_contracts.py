"""Planted mistakes: each is refused by name, and the call it was planted in is accepted."""

# ruff: noqa: C408, E501 (a table of keyword arguments, one case to a line)

from contextlib import contextmanager

import pytest
import torch
import torch_npu
from torch.utils._pytree import tree_map_only

import ascend_sim
from ascend_sim.operators import ContractError, NotModelledError

pytestmark = pytest.mark.simulator_only

CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def half(*shape):
    return torch.ones(shape, dtype=torch.half)


def int8(*shape):
    return torch.ones(shape, dtype=torch.int8)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


class OnDevice:
    """An argument that takes its form on the NPU."""

    def __init__(self, tensor, change):
        self.make = lambda: change(tensor.npu())


def nz(tensor):
    return OnDevice(tensor, lambda x: torch_npu.npu_format_cast(x, 29))


def strided(*shape):
    return OnDevice(half(*shape, 2), lambda x: x[..., 0])


# fmt: off
PAGED = dict(
    query=half(3, 4, 128), key=half(4, 128, 256), value=half(4, 128, 256), atten_mask=CAUSAL,
    block_table=int32([0, 1], [2, -1]), block_size=128, actual_seq_qlen=[2, 3],
    actual_seq_kvlen=[200, 9], num_query_heads=4, num_key_value_heads=2, input_layout="TND",
    sparse_mode=3,
)
PADDED = PAGED | dict(query=half(2, 2, 4, 128), input_layout="BSND", actual_seq_qlen=None)
DENSE = dict(query=half(1, 4, 2, 64), key=half(1, 4, 2, 64), value=half(1, 4, 2, 64), input_layout="BSND")
ROWS, GAMMA = half(2, 64), half(64)
RIGHT = {
    "paged": ("npu_fused_infer_attention_score_v2", PAGED),
    "padded": ("npu_fused_infer_attention_score_v2", PADDED),
    "prompt": ("npu_prompt_flash_attention", DENSE | dict(num_heads=2)),
    "incre": ("npu_incre_flash_attention", DENSE | dict(query=half(1, 1, 2, 64), num_heads=2)),
    "fusion": ("npu_fusion_attention", DENSE | dict(head_num=2)),
    "scatter": ("npu_scatter_pa_kv_cache", dict(
        key=half(2, 2, 32), value=half(2, 2, 32), key_cache=half(2, 16, 2, 32),
        value_cache=half(2, 16, 2, 32), slot_mapping=int32(0, 31), cache_mode="Norm")),
    "norm": ("npu_rms_norm", dict(input=ROWS, gamma=GAMMA)),
    "add_norm": ("npu_add_rms_norm", dict(x1=ROWS, x2=ROWS, gamma=GAMMA)),
    "norm_quant": ("npu_add_rms_norm_quant", dict(
        x1=ROWS, x2=ROWS, gamma=GAMMA, scales1=GAMMA.float(), zero_points1=None)),
    "dynamic": ("npu_dynamic_quant", dict(input=ROWS)),
    "quantize": ("npu_quantize", dict(
        input=ROWS, scales=GAMMA, zero_points=None, dtype=torch.qint8, axis=-1, div_mode=False)),
    "swiglu": ("npu_swiglu", dict(input=ROWS)),
    "swiglu_quant": ("npu_dequant_swiglu_quant", dict(x=ROWS, quant_mode=1)),
    "gelu_mul": ("npu_gelu_mul", dict(input=ROWS)),
    "mrope": ("npu_mrope", dict(
        positions=torch.tensor([0, 7]), query=ROWS, key=ROWS, cos_sin_cache=half(8, 64), head_size=64)),
    "rotary": ("npu_rotary_mul", dict(input=half(1, 3, 2, 128), r1=half(1, 3, 1, 128), r2=half(1, 3, 1, 128))),
    "rotate_both": ("npu_apply_rotary_pos_emb", dict(
        query=half(1, 3, 2, 64), key=half(1, 3, 2, 64), cos=half(1, 3, 1, 64), sin=half(1, 3, 1, 64))),
    "top_k": ("npu_top_k_top_p", dict(logits=half(1, 2000), p=half(1), k=int32(1024))),
    "w8a8": ("npu_quant_matmul", dict(
        x1=int8(2, 64), x2=int8(64, 32), scale=torch.ones(32), output_dtype=torch.half)),
    "w8a16": ("npu_weight_quant_batchmatmul", dict(
        x=ROWS, weight=int8(64, 32), antiquant_scale=half(2, 32), antiquant_group_size=32)),
    "grouped": ("npu_grouped_matmul", dict(
        x=[ROWS], weight=[half(2, 64, 32)], group_list=torch.tensor([1, 2]), split_item=2, group_type=0)),
    "gate_up": ("npu_grouped_matmul_swiglu_quant_v2", dict(
        x=int8(2, 64), weight=[nz(int8(2, 64, 64))], weight_scale=[torch.ones(2, 64)],
        x_scale=torch.ones(2), group_list=torch.tensor([1, 2]))),
    "route": ("npu_moe_init_routing_v2", dict(
        x=ROWS, expert_idx=int32([0], [3]), expert_num=4, expert_tokens_num_flag=True)),
    "unpermute": ("npu_moe_token_unpermute", dict(permuted_tokens=ROWS, sorted_indices=int32(1, 0))),
}

# chip, the right call, what the error must say, the mistake
MISTAKES = [
    ("a2", "norm", "`input` must be torch.float16", dict(input=int8(2, 64))),
    ("a2", "norm", "`gamma` must have shape", dict(gamma=half(32))),
    ("a2", "norm", "`input` must be in ND format", dict(input=nz(half(32, 64)))),
    ("a2", "add_norm", "`x2` must be torch.float16", dict(x2=ROWS.bfloat16())),
    ("a2", "add_norm", "`x1` must not be empty", dict(x1=half(0, 64), x2=half(0, 64))),
    ("a2", "norm_quant", "`scales1` must be torch.float32", dict(scales1=GAMMA)),
    ("a2", "norm_quant", "`scales1` must have shape", dict(scales1=torch.ones(1))),
    ("a2", "dynamic", "`input` must be", dict(input=ROWS.float())),
    ("a2", "quantize", "`scales` must be torch.float16", dict(scales=GAMMA.float())),
    ("a2", "swiglu", "`input` must be contiguous", dict(input=strided(2, 64))),
    ("a2", "swiglu_quant", "`quant_scale` is required", dict(quant_mode=0)),
    ("a2", "gelu_mul", "`input` needs a last axis from 2 to 1024", dict(input=half(1, 2048))),
    ("a2", "paged", "`query` must have 8 heads", dict(num_query_heads=8)),
    ("a2", "paged", "`num_key_value_heads` must divide", dict(num_key_value_heads=3)),
    ("a2", "paged", "`query` must be contiguous", dict(query=strided(3, 4, 128))),
    ("a2", "paged", "`block_size` needs", dict(key=half(4, 7, 256), value=half(4, 7, 256), block_size=7)),
    ("a2", "paged", "`key` must have shape", dict(key=half(4, 128, 2, 128), value=half(4, 128, 2, 128))),
    ("a2", "paged", "`atten_mask` is required", dict(atten_mask=None)),
    ("a2", "paged", "`atten_mask` must have shape", dict(atten_mask=CAUSAL[:512, :512].clone())),
    ("a2", "paged", "`atten_mask` must hide", dict(atten_mask=~CAUSAL)),
    ("a2", "paged", "`atten_mask` must hide", dict(atten_mask=~CAUSAL.T.contiguous())),
    ("a2", "paged", "`atten_mask` must be torch.bool", dict(atten_mask=CAUSAL.half())),
    ("a2", "paged", "`actual_seq_qlen` must be running totals", dict(actual_seq_qlen=[2, 1])),
    ("a2", "paged", "`actual_seq_kvlen` must hold lengths", dict(actual_seq_kvlen=[257, 9])),
    ("a2", "paged", "`block_table` must be torch.int32", dict(block_table=torch.zeros(2, 2).long())),
    ("a2", "paged", "`block_table` must hold values from 0 to 3", dict(actual_seq_kvlen=[200, 129])),
    ("a2", "paged", "`block_table` must have shape", dict(block_table=int32([0, 1]))),
    ("a2", "paged", "`query` needs (key, value) head sizes", dict(
        query=half(3, 4, 512), key=half(4, 128, 1024), value=half(4, 128, 1024))),
    ("a2", "padded", "`block_size` needs", dict(key=half(4, 64, 256), value=half(4, 64, 256), block_size=64)),
    ("a2", "padded", "`sparse_mode` has no effect", dict(query=half(2, 1, 4, 128), sparse_mode=4)),
    ("a2", "padded", "`key` needs blocks", dict(
        query=half(2, 2, 4, 96), key=half(2, 128, 192), value=half(2, 128, 192))),
    ("a2", "fusion", "`atten_mask` must have shape", dict(atten_mask=CAUSAL[None, None, :1, :4].clone())),
    ("a2", "scatter", "`key_cache` must have shape", dict(cache_mode="PA_NZ")),
    ("a2", "scatter", "`slot_mapping` must hold values", dict(slot_mapping=int32(0, 32))),
    ("a2", "scatter", "`slot_mapping` must not repeat", dict(slot_mapping=int32(5, 5))),
    ("a2", "scatter", "`key` must be contiguous", dict(key=strided(2, 2, 32))),
    ("a2", "mrope", "`positions` must hold values", dict(positions=torch.tensor([0, 8]))),
    ("a2", "mrope", "`head_size` needs", dict(query=half(2, 80), key=half(2, 80), head_size=80)),
    ("a2", "rotary", "`r1` must have shape", dict(r1=half(1, 3, 1, 64), r2=half(1, 3, 1, 64))),
    ("a2", "rotate_both", "`rotary_mode` must be one of", dict(rotary_mode="interleave")),
    ("a2", "top_k", "`k` must hold values from 1 to 1024", dict(k=int32(2000))),
    ("a2", "top_k", "`p` must be torch.float16", dict(p=torch.ones(1))),
    ("a2", "w8a8", "`x2` must have 64 rows", dict(x2=int8(32, 32))),
    ("a2", "w8a8", "`bias` must be torch.int32", dict(bias=half(32))),
    ("a2", "w8a16", "`antiquant_scale` must have shape", dict(antiquant_scale=half(32, 2))),
    ("a2", "grouped", "`group_list` must hold running totals", dict(group_list=torch.tensor([2, 0]))),
    ("a2", "grouped", "`group_list` must be torch.int64", dict(group_list=int32(1, 2))),
    ("a2", "gate_up", "`weight` must be in FRACTAL_NZ", dict(weight=[int8(2, 64, 64)])),
    ("a2", "route", "`expert_idx` must hold values", dict(expert_idx=int32([0], [4]))),
    ("a2", "unpermute", "`sorted_indices` must hold values", dict(sorted_indices=int32(-1, 0))),
    ("duo", "norm", "`input` must have a dtype that this chip", dict(input=ROWS.bfloat16())),
    ("duo", "norm", "`gamma` must be torch.float16", dict(gamma=GAMMA.float())),
    ("duo", "prompt", "`num_key_value_heads` must be one of", dict(num_key_value_heads=2)),
    ("duo", "rotary", "`input` must have shape", dict(input=half(1, 3, 2, 64), r1=half(1, 3, 1, 64), r2=half(1, 3, 1, 64))),
    ("duo", "w8a8", "`pertoken_scale` must be None", dict(pertoken_scale=torch.ones(2))),
    ("duo", "w8a8", "`x2` must be the transpose", dict(x2=nz(int8(64, 32)))),
    ("duo", "route", "`expert_tokens_num_type` must be one of", dict(expert_tokens_num_type=1)),
]
ON_DUO = (
    "prompt incre norm add_norm norm_quant quantize swiglu gelu_mul rotary rotate_both w8a8 w8a16 "
    "grouped route"
)
# fmt: on


@contextmanager
def internal_formats():
    before = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT")
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = before == b"enable"


def launch(right, change):
    name, arguments = RIGHT[right]
    arguments = tree_map_only(torch.Tensor, lambda x: x.npu(), arguments | change)
    with internal_formats():
        arguments = tree_map_only(OnDevice, lambda x: x.make(), arguments)
    getattr(torch.ops.npu, name)(**arguments)
    torch.npu.synchronize()


def refusal(function, *args):
    try:
        function(*args)
        torch.npu.synchronize()
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return None


def double(dtype):
    x = torch.ones(4, 4).to(dtype).npu()
    return x + x


def survey(chip):
    outcomes = {right: refusal(launch, right, {}) for right in RIGHT}
    for number, (where, right, _, change) in enumerate(MISTAKES):
        if where == chip:
            outcomes[number] = refusal(launch, right, change)
    return outcomes | {dtype: refusal(double, dtype) for dtype in (torch.half, torch.bfloat16)}


@pytest.fixture(scope="module")
def surveys():
    others = {chip: ascend_sim.run(survey, chip, chip=chip) for chip in ("duo", "a5")}
    return others | {"a2": survey("a2")}


@pytest.mark.parametrize("number", range(len(MISTAKES)))
def test_a_planted_mistake_is_named(surveys, number):
    chip, right, words, _ = MISTAKES[number]
    assert surveys[chip][right] is None
    error = str(surveys[chip][number])
    assert error.startswith("ContractError") and "(see " in error
    assert f"{RIGHT[right][0]} on {chip}: {words}" in error


def test_each_chip_has_its_own_operators(surveys):
    accepted = {
        chip: {right for right in RIGHT if not seen[right]} for chip, seen in surveys.items()
    }
    assert accepted["a2"] == set(RIGHT)
    assert accepted["duo"] == set(ON_DUO.split())
    assert set(RIGHT) - accepted["a5"] == {"prompt", "incre", "gate_up"}


def test_aten_refuses_a_dtype_that_the_chip_lacks(surveys):
    assert "on duo: a tensor is torch.bfloat16" in surveys["duo"][torch.bfloat16]
    assert surveys["duo"][torch.half] is surveys["a2"][torch.bfloat16] is None
    with pytest.raises(ContractError, match="float8_e4m3fn"):
        double(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("right", "change"),
    [
        ("fusion", {"keep_prob": 0.5}),
        ("paged", {"quant_scale_out": torch.ones(1)}),
        ("route", {"drop_pad_mode": 1, "expert_capacity": 1}),
    ],
)
def test_an_argument_that_is_not_modelled_raises(right, change):
    with pytest.raises(NotModelledError, match=next(iter(change))):
        launch(right, change)


def test_a_replay_checks_the_values_it_then_reads(npu):
    arguments = tree_map_only(torch.Tensor, lambda x: x.to(npu), RIGHT["mrope"][1])
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        torch_npu.npu_mrope(**arguments)
    assert refusal(graph.replay) is None
    arguments["positions"].fill_(8)
    assert "`positions` must hold values from 0 to 7" in refusal(graph.replay)
