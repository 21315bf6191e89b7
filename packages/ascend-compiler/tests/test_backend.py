"""torch.compile(backend="ascend") on the default route."""

import logging
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import ascend_compiler
import ascend_sim
from ascend_compiler import Pattern
from ascend_core import mismatch


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_transformers_models_launch_at_most_half_the_kernels(npu, family):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config).to(npu, torch.bfloat16).eval()
    tokens = torch.randint(50, (2, 7)).to(npu)
    with torch.no_grad():
        with ascend_sim.count() as eager:
            expected = model(tokens).logits
        with ascend_sim.count() as fused:
            actual = torch.compile(model, backend="ascend", fullgraph=True)(tokens).logits
    assert mismatch(actual, expected) is None
    assert 2 * fused.launches.total() <= eager.launches.total()
    report = ascend_compiler.report()
    normed = 2 * (family == "Qwen3")
    names = ("rms_norm", "add_rms_norm", "swiglu", "rotary", "qk_norm + rotary")
    assert [report.fired[name] for name in names] == [5 + 2 * normed, 4, 2, 2, normed]


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


def constants(x):
    return x + torch.tensor([[1.5], [float("inf")]], device=x.device)


def branches(x):
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))


def narrower(x):
    with torch.autocast("npu", torch.bfloat16):
        product = x @ x.T
    return product, x @ x.T


@pytest.mark.parametrize(
    "function",
    [
        lambda x: {"a": [x + 1, None], "b": Pair(x * 2, x.shape[0] * 3)},
        lambda x: (x.add_(1)[0], x[1].mul_(2)),
        lambda x: x[x.shape[0] // 2 :].max(1),
        lambda x: x.masked_fill(x > 0, float("-inf")).to("cpu", torch.float64),
        lambda x: x[x > 0].sum() * x.sum().item(),
        lambda x: checkpoint(torch.sin, x, use_reentrant=False),
        constants,
        branches,
        narrower,
    ],
)
def test_a_second_compilation_loads_and_equals_eager(compare, function):
    x = torch.randn(2, 3)
    assert compare(function, x, dynamic=True).compiled == 1
    report = compare(function, x, dynamic=True)
    assert (report.compiled, report.loaded) == (0, 1)


def test_what_is_no_operator_still_happens(npu, caplog):
    side = torch.npu.Stream()

    def on_side_stream(x):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = x + 1
        torch.npu.current_stream().wait_stream(side)
        return y * 2

    x = torch.ones(2, device=npu)
    assert torch.compile(on_side_stream, backend="ascend")(x).tolist() == [4, 4]
    assert "Running a graph unfused" in caplog.text


def test_gradients(npu):
    def block(x, weight):
        return (F.silu(x * weight) * x * 0.5 + x).sum()

    inputs = [torch.randn(4, 4).to(npu).requires_grad_() for _ in range(2)]
    expected = torch.autograd.grad(block(*inputs), inputs)
    actual = torch.autograd.grad(torch.compile(block, backend="ascend")(*inputs), inputs)
    assert list(map(mismatch, actual, expected)) == [None, None]
    assert ascend_compiler.report().fired["multiply + add"] >= 1


def test_inference_mode_and_cpu_tensors():
    def block(x):
        return F.rms_norm(x.clone(), [4], x[0]) * 2 + x

    with torch.inference_mode():
        x = torch.randn(3, 4)
        assert torch.equal(torch.compile(block, backend="ascend")(x), block(x))


def test_silu_is_not_decomposed(npu):
    x = torch.randn(4).to(npu)
    with ascend_sim.count() as counts:
        torch.compile(lambda x: F.silu(x), backend="ascend")(x)
    assert counts.launches == {"aclnnSilu": 1}


LERP = Pattern(
    "lerp",
    search=lambda a, b, share: a + (b - a) * share,
    replace=lambda a, b, share: torch.lerp(a, b, share),
    example=(torch.empty(2), torch.empty(2), 0.5),
    when=lambda a, b, share: a.dtype == b.dtype,
)


def test_a_users_pattern(compare, fired):
    def blend(x, y):
        once = x + (y - x) * 0.25
        return once + (y - once) * 3, y + (y - x) * 0.25, x + (y.half() - x) * y

    inputs = torch.randn(2, 3, 4)
    found = fired(blend, *inputs, patterns=[LERP], fuse_muls_add=False)
    assert found == {"lerp": 2}
    assert fired(lambda x, y: x + (y - x) * 2, inputs[0], inputs[1].half(), patterns=[LERP]) == {
        "multiply + add": 1
    }
    report = compare(lambda x, y: x + (y - x) * 2, *inputs, patterns=[LERP])
    assert str(report).splitlines() == [
        "Graphs: 1 compiled, 0 loaded, 0 reused",
        "Kernels: 3 before, 1 after",
        "     1  lerp",
    ]


@pytest.mark.parametrize("asked_by", ["when", "replace"])
def test_a_pattern_for_one_size_is_not_applied_to_a_size_that_varies(fired, asked_by):
    pattern = Pattern(
        "rows",
        search=lambda x: x.sum(0),
        replace=lambda x: x[0] + x[1] if x.shape[0] % 2 == 0 else x[0] + x[1] + x[2],
        example=(torch.empty(2, 2),),
        when=(lambda x: x.shape[0] < 4) if asked_by == "when" else None,
    )
    assert fired(lambda x: x.sum(0), torch.randn(2, 5), patterns=[pattern]) == {"rows": 1}
    for rows in (2, 3, 4):
        assert (
            fired(lambda x: x.sum(0), torch.randn(rows, 5), dynamic=True, patterns=[pattern]) == {}
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"fuse_nrom": False}}, "fuse_nrom"),
        ({"options": {"route": "ge"}}, "'passes', 'npugraph_ex' or 'torchair'"),
        ({"options": {"route": "passes", "enable_npugraph_ex": True}}, "set only one"),
        (
            {"options": {"enable_static_kernel": True, "enable_npugraph_ex": False}},
            "needs npugraph",
        ),
        ({"options": {"patterns": ["math.pi"]}}, "instance of Pattern"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
        (
            {"options": {"patterns": [Pattern("p", torch.sin, torch.sum, (torch.empty(2),))]}},
            r"replace gives torch.float32 \[\] where search gives torch.float32 \[3\]",
        ),
        (
            {
                "options": {
                    "patterns": [
                        Pattern("p", lambda x, c: x * (c + 1), torch.mul, (torch.empty(2), 1))
                    ]
                }
            },
            "must pass argument 1",
        ),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x.sin(), backend="ascend", **settings)(torch.ones(3))


def test_each_outcome_is_logged(compare, caplog):
    with caplog.at_level(logging.INFO, "ascend_compiler"):
        for options in ({}, {}, {"cache": False}):
            compare(lambda x: x * 2 + x, torch.ones(3), **options)
    compiled, loaded, uncached = caplog.messages
    assert compiled.startswith("Compiled a graph (route passes; /")
    assert compiled.endswith("2 kernels became 1; multiply + add x1.")
    assert loaded == compiled.replace("Compiled", "Loaded")
    assert "(route passes; not cached)" in uncached
