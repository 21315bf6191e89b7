import importlib
import sys

import pytest
import torch

from ascend_core import Kernel, Store, check_kernels, kernels, language

# Each kernel doubles its input; `jit` is replaced by a launch that behaves as the name says.
SOURCE = """
import os, signal, time, torch
from ascend_core import Launch, kernel

def double(grid, x):
    x.mul_(2)

class Launcher:
    def __init__(self, launch):
        self.launch = launch
    def __getitem__(self, grid):
        return self.launch

def behaving(launch):
    made = kernel(double, lambda: [Launch((1,), (torch.arange(8.0)[::2],))])(launch)
    made.jit = Launcher(launch)
    return made

@behaving
def crashes(x):
    os.abort()

@behaving
def wrong(x):
    x.mul_(3)

@behaving
def right(x):
    x.add_(x)

@behaving
def hangs(x):
    time.sleep(100)

@behaving
def short_of_memory(x):
    raise torch.OutOfMemoryError("full")

@behaving
def short_of_workspace(x):
    raise RuntimeError("call failed, error code is 207001")

@behaving
def killed(x):
    os.kill(os.getpid(), signal.SIGKILL)

@behaving
def interrupted(x):
    raise KeyboardInterrupt
"""
NAMES = ["crashes", "wrong", "right", "hangs", "short_of_memory"]


@pytest.fixture
def planted(tmp_path, monkeypatch):
    (tmp_path / "planted_kernels.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ASCEND_STACK_CACHE", str(tmp_path))
    monkeypatch.delenv("ASCEND_TRITON_KERNELS", raising=False)
    yield importlib.import_module("planted_kernels")
    del sys.modules["planted_kernels"]


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(kernels.logger, "warning", lambda text, *args: lines.append(text % args))
    return lines


def test_only_a_right_kernel_is_used_and_verdicts_are_kept(planted, npu, warnings, monkeypatch):
    # Apart, so that a busy machine cannot make the others overrun its limit.
    check_kernels([planted.hangs], npu, timeout=1)
    check_kernels([getattr(planted, name) for name in NAMES], npu)
    assert [name for name in NAMES if getattr(planted, name).usable(npu)] == ["right"]
    causes = ["hung for 1 s", "crashed", "values differ", "OutOfMemoryError"]
    assert all(cause in line for cause, line in zip(causes, warnings, strict=True))
    values = torch.ones(3, device=npu)
    planted.wrong[(1,)](values, num_warps=1)
    assert values.tolist() == [2, 2, 2]

    asked = []
    monkeypatch.setattr(
        kernels, "check_in_child", lambda names, *_: asked.extend(names) or [(names[0], "", True)]
    )
    importlib.reload(planted)
    check_kernels([getattr(planted, name) for name in NAMES], npu)
    assert asked == ["planted_kernels:short_of_memory"]
    assert not planted.crashes.usable(npu)


def test_no_verdict_is_kept_from_a_check_that_was_cut_short(planted, npu, warnings, tmp_path):
    cut_short = [planted.short_of_workspace, planted.killed, planted.interrupted]
    check_kernels(cut_short, npu)
    assert not any(each.usable(npu) for each in cut_short)
    causes = ["207001", "was stopped", "was stopped"]
    assert all(cause in line for cause, line in zip(causes, warnings, strict=True))
    assert Store(tmp_path / "verdicts").keys() == []


def devices_at_launch():
    seen = []
    made = Kernel(devices_at_launch, lambda grid, x: None, list)
    made.jit = {(1,): lambda x: seen.append(torch.npu.current_device())}
    for index in (0, 1):
        made[(1,)](torch.ones(1, device=f"npu:{index}"))
    return seen, torch.npu.current_device()


@pytest.mark.simulator_only
def test_a_kernel_is_launched_on_its_tensors_device():
    import ascend_sim

    found = ascend_sim.run(devices_at_launch, devices=2, env={"ASCEND_TRITON_KERNELS": "on"})
    assert found == ([0, 1], 0)


def test_a_kernel_is_checked_once_the_device_is_in_use(planted, npu):
    torch.zeros(1, device=npu)
    assert planted.right.usable(npu)


def test_the_setting_pins_the_answer(planted, npu, monkeypatch):
    monkeypatch.setenv("ASCEND_TRITON_KERNELS", "OFF")
    assert not planted.right.usable(npu)
    monkeypatch.setenv("ASCEND_TRITON_KERNELS", "on")
    assert planted.wrong.usable(npu)
    assert not planted.wrong.usable(torch.device("cpu"))
    monkeypatch.setenv("ASCEND_TRITON_KERNELS", "yes")
    with pytest.raises(ValueError, match="check, on or off"):
        planted.hangs.usable(npu)


HELPERS = {
    "inner_helper": "@helper\ndef inner(x):\n    return x + 1\n",
    "outer_helper": "from inner_helper import inner\n@helper\ndef outer(x):\n    return inner(x)\n",
    "helped": "from outer_helper import outer\n"
    "@kernel(lambda grid, x: None, list)\ndef helped(x):\n    tl.store(x, outer(tl.load(x)))\n",
}


@pytest.fixture
def helpers(tmp_path, monkeypatch):
    imports = "from ascend_core import kernel\nfrom ascend_core.language import helper, tl\n"
    for name, text in HELPERS.items():
        (tmp_path / f"{name}.py").write_text(imports + text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in HELPERS:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("edited", HELPERS)
def test_an_edit_to_a_helper_needs_a_new_verdict(helpers, edited):
    pytest.importorskip("triton")
    helped, cpu = importlib.import_module("helped").helped, torch.device("cpu")
    before = helped.key(cpu)
    assert helped.key(cpu) == before
    with (helpers / f"{edited}.py").open("a") as file:
        file.write("EDITED = True\n")
    assert helped.key(cpu) != before


def test_kernels_and_helpers_import_without_triton(helpers, monkeypatch):
    monkeypatch.setattr(language, "tl", None)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert importlib.import_module("helped").outer(1) == 2
