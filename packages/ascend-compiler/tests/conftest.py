import pytest
import torch
from torch.utils import _pytree as pytree

import ascend_compiler
from ascend_compiler.ops import KERNELS
from ascend_core import mismatch

NO_OPS = ("no-op view", "no-op clone", "self-copy")


@pytest.fixture(autouse=True)
def _fresh(monkeypatch, tmp_path):
    # test_kernels.py checks the kernels; a check in every test would start a process each time.
    monkeypatch.setenv("ASCEND_TRITON_KERNELS", "on")
    monkeypatch.setenv("ASCEND_STACK_CACHE", str(tmp_path / "stack"))
    for kernel in KERNELS:
        monkeypatch.setattr(kernel, "_usable", {})
    torch.manual_seed(0)
    ascend_compiler.report(reset=True)
    yield
    torch._dynamo.reset()


def _on_npu(value):
    return value.to("npu", copy=True) if isinstance(value, torch.Tensor) else value


def _sharing(values):
    """For each tensor, the first one that it shares memory with."""
    places = [x.untyped_storage().data_ptr() for x in values if torch.is_tensor(x) and x.numel()]
    return [places.index(place) for place in places]


def _compiled_equals_eager(function, *args, dynamic=False, **options):
    torch._dynamo.reset()
    ascend_compiler.report(reset=True)
    compiled = torch.compile(
        function, backend="ascend", fullgraph=True, dynamic=dynamic, options=options or None
    )
    outcomes = []
    for run in (compiled, function):
        inputs = pytree.tree_map(_on_npu, args)
        with torch.no_grad():
            outcomes.append(pytree.tree_flatten((inputs, run(*inputs))))
    (actual, structure), (expected, expected_structure) = outcomes
    assert structure == expected_structure
    assert _sharing(actual) == _sharing(expected)
    for got, wanted in zip(actual, expected, strict=True):
        if torch.is_tensor(wanted):
            assert got.dtype == wanted.dtype
            assert mismatch(got, wanted) is None
        else:
            assert got == wanted
    return ascend_compiler.report()


@pytest.fixture
def compare(npu):
    """Runs a function both ways on NPU copies of the arguments, and returns the report.

    Results, written inputs and which of them share memory must all agree.
    """
    return _compiled_equals_eager


@pytest.fixture
def fired(compare):
    """`compare`, returning how often each fusion fired."""

    def run(*args, **kwargs):
        counts = compare(*args, **kwargs).fired
        return {name: count for name, count in counts.items() if name not in NO_OPS}

    return run
