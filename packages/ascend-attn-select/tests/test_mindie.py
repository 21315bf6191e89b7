"""`attention_forward`: MindIE-SD's behaviours, without its faults."""

import json

import pytest
import torch

from ascend_attn_select import ParametersInvalid, attention_forward, configure
from ascend_attn_select.selector import selector
from ascend_attn_select.table import Entry, machine

MANUAL = {"opt_mode": "manual", "head_first": True}
MODES = [{"fused": False}, {"opt_mode": "static"}]


@pytest.fixture
def laser():
    """Stands in for MindIE-SD's operator, with the contract that its Python wrapper shows."""
    calls = []
    library = torch.library.Library("mindiesd", "FRAGMENT")
    library.define(
        "la(Tensor query, Tensor key, Tensor value, Tensor? atten_mask, Tensor? alibi_mask, "
        "Tensor? drop_mask, float scale_value, int head_num, str input_layout, float keep_prob, "
        "int pre_tokens, int next_tokens, bool is_highPrecision) -> (Tensor, Tensor)"
    )

    def run(query, key, value, _, __, ___, scale, heads, layout, keep, padding, *rest):
        assert query.shape[2] % 256 == key.shape[2] % 256 == query.shape[3] % 128 == 0
        assert value.dtype == torch.float16
        calls.append(padding)
        real = key.shape[2] - padding % (2**31 - 1)
        q, k, v = (each.cpu().float() for each in (query, key[:, :, :real], value[:, :, :real]))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)
        return query.new_empty(0), out.to(query.device)

    library.impl("la", run, "CompositeImplicitAutograd")
    yield calls
    library._destroy()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("shape", [(24, 24), (1, 1, 24, 24), (2, 1, 1, 24), (2, 4, 1, 24)])
def test_layouts_masks_and_grouped_heads(device, qkv, assert_attention, mode, head_first, shape):
    tensors, mask = qkv(device, kv_heads=2), torch.rand(shape) < 0.6
    mask[(0,) * (len(shape) - 1)] = False  # gives zeros, not NaN
    given = tensors if head_first else [each.transpose(1, 2).contiguous() for each in tensors]
    out = attention_forward(*given, mask.to(device), head_first=head_first, **mode)
    assert out.is_contiguous()
    assert_attention(out if head_first else out.transpose(1, 2), *tensors, mask, enable_gqa=True)


def test_the_fallback_keeps_the_layout(npu, qkv, assert_attention, caplog):
    tensors = qkv(npu, size=18, dtype=torch.float32)  # no operator takes this
    assert_attention(attention_forward(*tensors, head_first=True), *tensors)
    assert "the slow reference runs" in caplog.text


@pytest.mark.parametrize("mode", MODES)
def test_masks_that_are_not_bool(device, qkv, assert_attention, mode):
    tensors, keep = qkv(device), torch.ones(24, 24).tril().bool()
    for mask in (keep.float().log(), keep.float(), keep.int(), keep.float().log().clamp(min=-1e4)):
        out = attention_forward(*tensors, mask.to(device), head_first=True, **mode)
        assert_attention(out, *tensors, keep)
    with pytest.raises(ParametersInvalid, match="marks keys or is added"):
        attention_forward(*tensors, (keep * 2.0).to(device), head_first=True, **mode)


@pytest.mark.parametrize("mode", MODES)
def test_large_float16_inputs_do_not_overflow(device, mode):
    hundreds = torch.full((1, 8, 2, 64), 100.0).half()
    out = attention_forward(*[hundreds.to(device)] * 3, **mode)
    torch.testing.assert_close(out.cpu(), hundreds)


@pytest.mark.parametrize("name", ["fused_attn_score", "prompt_flash_attn", "fused_infer_attn"])
@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH"])
def test_manual_choice(npu, qkv, assert_attention, table_path, name, layout):
    tensors, mask = qkv(npu), (torch.rand(24, 24) < 0.6).to(npu)
    out = attention_forward(*tensors, mask, 0.3, op_type=name, layout=layout, **MANUAL)
    assert_attention(out, *tensors, mask, scale=0.3)
    assert not table_path.exists()


@pytest.mark.parametrize(
    ("options", "dtype", "message"),
    [
        ({"op_type": "quick"}, torch.float16, "use fused_attn_score, fused_infer_attn"),
        ({"layout": "SBH"}, torch.float16, "use BNSD, BSND, BSH"),
        ({"op_type": "prompt_flash_attn"}, torch.float32, "only float16, bfloat16.*These can"),
        ({"opt_mode": "auto"}, torch.float16, "runtime, static or manual"),
        ({"scale": "1"}, torch.float16, "scale must be a number"),
        ({"fused": 0}, torch.float16, "fused must be a bool"),
        ({}, torch.int8, "dequantise"),
    ],
)
def test_errors_list_what_is_valid(npu, qkv, options, dtype, message):
    with pytest.raises(ParametersInvalid, match=message):
        attention_forward(*qkv(npu, dtype=dtype), **(MANUAL | options))


def test_the_environment_overrides_only_manual_mode(monkeypatch, toy_kernel, qkv):
    calls = toy_kernel("mine")
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", "mine")
    attention_forward(*qkv(), op_type="torch", use_env_override=False, **MANUAL)
    attention_forward(*qkv(), opt_mode="static")
    assert not calls
    attention_forward(*qkv(), op_type="torch", **MANUAL)
    assert len(calls) == 1


@pytest.mark.parametrize("mode", [None, "runtime", "static"])
def test_a_pinned_kernel_holds_whatever_the_mode(toy_kernel, qkv, table_path, mode):
    calls = toy_kernel("mine")
    configure(kernel="mine")
    attention_forward(*qkv(), opt_mode=mode)
    assert len(calls) == 1
    assert not table_path.exists()


def test_the_reference_can_be_named(qkv, assert_attention):
    tensors = qkv()
    assert_attention(attention_forward(*tensors, op_type="reference", **MANUAL), *tensors)


def test_ignored_arguments_are_reported(qkv, caplog):
    attention_forward(*qkv(), layout="BSH", causal=True)
    assert "only with opt_mode='manual'" in caplog.text
    assert "unknown arguments causal" in caplog.text


def test_static_mode_reads_the_table(toy_kernel, qkv, table_path):
    calls = toy_kernel("mine")
    attention_forward(*qkv())
    data = json.loads(table_path.read_text())
    for section in data["machines"].values():
        for entry in section.values():
            entry["winner"] = "mine/BNSD"
    table_path.write_text(json.dumps(data))
    configure()
    calls.clear()
    attention_forward(*qkv(), opt_mode="static")
    attention_forward(*qkv(batch=5), opt_mode="static")
    assert len(calls) == 1


def test_laser_attention_is_padded_to_its_tiles(npu, laser, qkv, assert_attention):
    tensors = qkv(npu, 1, 1, 1, 2050, 2100, 80, torch.bfloat16)
    out = attention_forward(*tensors, op_type="ascend_laser_attention", **MANUAL)
    assert laser == [204]
    assert_attention(out, *tensors)


def test_laser_limits_hold_in_every_mode(npu, laser, qkv, assert_attention, caplog):
    tensors = qkv(npu, q_len=3, kv_len=3)
    out = attention_forward(*tensors, op_type="ascend_laser_attention", **MANUAL)
    assert_attention(out, *tensors)
    assert "2048 or more" in caplog.text
    with pytest.raises(ParametersInvalid, match="head size"):
        attention_forward(*qkv(npu, size=192), op_type="ascend_laser_attention", **MANUAL)

    attention_forward(*tensors, head_first=True)
    section = selector().table.machines[machine(tensors[0].device)]
    section.update(dict.fromkeys(section, Entry("ascend_laser_attention/BNSD", {}, {})))
    assert_attention(attention_forward(*tensors, head_first=True, opt_mode="static"), *tensors)
    assert not laser


def test_a_retired_kernel_is_replaced_with_a_warning(npu, qkv, assert_attention, caplog):
    tensors = qkv(npu)
    out = attention_forward(*tensors, op_type="ascend_laser_attention", **MANUAL)
    assert_attention(out, *tensors)
    assert "not available here" in caplog.text
