import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ascend_uva_buffer import UvaBuffer, default_mode, device_view, mapping, modes

FLAG = "pinned_mem_register:True"


@pytest.fixture
def undecided():
    modes._decide.cache_clear()
    yield
    modes._decide.cache_clear()


@pytest.fixture
def unregistered(npu, undecided):
    if default_mode(npu).zero_copy:
        pytest.skip("this process registers pinned memory")
    modes._decide.cache_clear()
    return npu


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        (FLAG, True),
        ("pinned_mem_register: True", True),
        (f"expandable_segments:True , {FLAG},roundup_power2_divisions:[256:1,>:4]", True),
        (f"{FLAG},pinned_mem_register:False", False),
        (f"not_{FLAG}", False),
        ("expandable_segments:True", False),
        ("", False),
    ],
)
def test_the_flag_is_read_as_torch_reads_it(settings, asked):
    assert modes.asks_for_registration(settings) == asked


def test_triton_versions():
    for version in ("3.2.1", "3.2.2", "3.2.2+cann9", "3.2.1.post1", "3.2.2rc1"):
        assert "triton-ascend/issues/783" in modes.triton_fault(version)
    for version in ("none", "3.2.0", "3.2.10", "3.2.3", "3.6.0.post4"):
        assert modes.triton_fault(version) is None


def test_the_mode_is_decided_once(unregistered, monkeypatch):
    buffer = UvaBuffer(2, torch.int32)
    assert str(buffer.mode).startswith("mirror") and FLAG in buffer.mode.reason
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", FLAG)
    buffer.np[0] = 4
    assert buffer.uva().tolist() == [4, 0] and default_mode() is buffer.mode


@pytest.mark.parametrize("variable", ["PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_a_flag_that_is_not_in_effect_proves_nothing(unregistered, monkeypatch, caplog, variable):
    torch.zeros(1, device=unregistered)  # torch_npu has read its settings now.
    monkeypatch.setenv(variable, FLAG)
    for _ in range(3):
        buffer = UvaBuffer(2, torch.int32, unregistered)
        buffer.np[0] = 4
        assert buffer.uva().tolist() == [4, 0] and not buffer.mode.zero_copy
    assert caplog.text.count("CANN has not registered") == 1
    with pytest.raises(RuntimeError, match="CANN has not registered"):
        UvaBuffer(2, torch.int32, unregistered, zero_copy=True)
    with pytest.raises(RuntimeError, match=FLAG):
        device_view(buffer.cpu)


def test_a_faulty_triton_warns_once(npu, undecided, monkeypatch, caplog):
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", FLAG)
    monkeypatch.setattr(modes, "fingerprint", lambda device: {"triton": "3.2.2+cann9"})
    for _ in range(3):
        assert "3.2.2+cann9" in UvaBuffer(2, torch.int32, npu).mode.reason
    assert caplog.text.count("issues/783") == 1


def test_a_mapping_that_goes_stale_is_not_used(npu, undecided, monkeypatch):
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", FLAG)
    monkeypatch.setattr(modes, "device_view", lambda host, on: torch.ones_like(host, device=on))
    assert "wrong values" in default_mode(npu).reason and not default_mode(npu).zero_copy


def test_a_block_with_no_address_is_mirrored(npu, monkeypatch):
    def refuse(address):
        raise mapping.NotMappedError("no address")

    monkeypatch.setattr(modes, "_decide", lambda device: modes.Mode(True, "assumed"))
    monkeypatch.setattr(mapping, "_npu_address", refuse)
    buffer = UvaBuffer(2, torch.int32, npu)
    buffer.np[1] = 3
    assert buffer.uva().tolist() == [0, 3] and buffer.mode == modes.Mode(False, "no address")


def test_a_device_view_shares_a_strided_tensor(accelerator, zero_copy):
    if not zero_copy:
        with pytest.raises(ValueError, match="pin_memory"):
            device_view(torch.ones(1), accelerator)
        return
    host = torch.zeros(4, 6).pin_memory()
    view = device_view(host[1:, ::2], accelerator)
    host[1, 2] = 5
    assert view.device.type == accelerator.type and view.clone()[0].tolist() == [0, 5, 0]
    view[2].add_(1)
    torch.accelerator.synchronize()
    assert host[3].tolist() == [1, 0] * 3
    assert device_view(host[:0], accelerator).shape == (0, 6)


@pytest.mark.simulator_only
def test_everything_again_with_registration_on():
    selection = ["-k", "npu and zero_copy and not mirror"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *selection, Path(__file__).parent],
        env=os.environ | {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False, " + FLAG},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr
