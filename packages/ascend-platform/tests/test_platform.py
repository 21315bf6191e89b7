import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch

import ascend_sim

START = [sys.executable, "-c", "from vllm import LLM; LLM('HuggingFaceTB/SmolLM2-135M-Instruct')"]


def test_vllm_finds_the_platform(npu):
    from vllm.platforms import current_platform as platform

    assert platform.is_out_of_tree()
    assert (platform.device_type, platform.dispatch_key) == ("npu", "PrivateUse1")
    assert platform.ray_device_key == "NPU"
    assert platform.get_device_name().startswith("Ascend")
    assert platform.get_device_capability() is None


def test_memory_in_use_leaves_out_an_earlier_peak(npu):
    from vllm.platforms import current_platform as platform

    before = platform.get_current_memory_usage(npu)
    torch.empty(64 << 20, dtype=torch.uint8, device=npu)
    kept = torch.empty(4 << 20, dtype=torch.uint8, device=npu)
    assert kept.nbytes <= platform.get_current_memory_usage(npu) - before < 8 << 20


def test_a_stateless_group_reduces_and_keeps_its_timeout(npu):
    from vllm.platforms import current_platform as platform

    store = torch.distributed.PrefixStore("test", torch.distributed.HashStore())
    group = platform.stateless_init_device_torch_dist_pg("hccl", store, 0, 1, timedelta(seconds=77))
    assert group._get_backend(npu).options._timeout == timedelta(seconds=77)
    values = torch.arange(4.0, device=npu)
    group.allreduce([values]).wait()
    assert values.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("scope", ["inspecting_models", "building_runner", "capturing_graphs"])
def test_patches_are_undone_even_after_an_error(npu, scope):
    from ascend_platform import patches

    with getattr(patches, scope)():
        modules = [m for name, m in sys.modules.items() if name.startswith(("vllm", "torch.cuda"))]

    def state():
        return [{name: id(value) for name, value in vars(module).items()} for module in modules]

    before = state()
    with pytest.raises(KeyError), getattr(patches, scope)():
        assert state() != before
        raise KeyError
    assert state() == before


@pytest.mark.skipif(not torch.version.cuda, reason="needs PyPI's torch, which is built for CUDA")
def test_without_cann_or_the_cpu_torch_there_is_one_message():
    bare = {name: os.environ[name] for name in ("PATH", "HOME", "VLLM_NO_USAGE_STATS")}
    child = subprocess.run(START, env=bare, capture_output=True, text=True, check=False)
    assert child.returncode == 1
    assert "Traceback" not in child.stderr
    assert "set_env.sh" in child.stderr
    assert "torch==2.14.0+cpu" in child.stderr


def test_without_an_npu_vllm_does_not_run_on_the_cpu():
    env = ascend_sim.environment(devices=1) | {"ASCEND_RT_VISIBLE_DEVICES": "5"}
    child = subprocess.run(START, env=env, capture_output=True, text=True, check=False)
    assert child.returncode == 1
    assert "No Ascend NPU was found" in child.stderr
    assert "ASCEND_RT_VISIBLE_DEVICES is '5'" in child.stderr
