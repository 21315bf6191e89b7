"""Sleep mode's memory, without an engine."""

import pytest
import torch

from ascend_platform import virtual_memory
from ascend_platform.platform import AscendPlatform
from ascend_platform.sleep import Sleeper


def free_memory():
    torch.npu.empty_cache()
    return torch.npu.mem_get_info()[0]


def refuse(monkeypatch, function, error):
    def call(name, *args, call=virtual_memory._call):
        if name == function:
            raise error
        call(name, *args)

    monkeypatch.setattr(virtual_memory, "_call", call)


def test_memory_is_given_back_when_its_tensors_go_awake_or_asleep(npu):
    sleeper, before = Sleeper(), free_memory()
    with sleeper.holding("weights"):
        kept, scratch = (torch.ones(1 << 23, device=npu) for _ in range(2))
    del scratch
    assert kept.nbytes <= before - free_memory() < 2 * kept.nbytes
    sleeper.suspend()
    del kept
    sleeper.resume()
    assert free_memory() == before


def test_dropping_the_cache_alone_leaves_the_weights(npu):
    sleeper = Sleeper()
    with sleeper.holding("weights"):
        weights = torch.ones(8, device=npu)
    with sleeper.holding("kv_cache"):
        cache = torch.ones(8, device=npu)
    sleeper.discard(["kv_cache"])
    assert weights.sum() == 8
    sleeper.resume(["kv_cache"])
    assert (weights.sum(), cache.sum()) == (8, 0)


def test_a_host_with_no_room_for_the_copy_loses_nothing(npu, monkeypatch):
    sleeper = Sleeper()
    with sleeper.holding("weights"):
        weights = torch.ones(8, device=npu)
    refuse(monkeypatch, "aclrtMallocHost", MemoryError())
    with pytest.raises(MemoryError, match="Use level 2"):
        sleeper.suspend()
    assert weights.sum() == 8


def test_weights_that_do_not_fit_raise_the_usual_error(npu):
    with pytest.raises(torch.OutOfMemoryError), Sleeper().holding("weights"):
        torch.empty(2 * torch.npu.mem_get_info()[1], dtype=torch.uint8, device=npu)


def test_sleep_is_offered_only_where_cann_and_the_driver_have_it(npu, monkeypatch):
    device = torch.device("npu", torch.npu.current_device())
    assert AscendPlatform().is_sleep_mode_available()
    Sleeper.check_driver(device)
    refuse(monkeypatch, "aclrtReserveMemAddress", RuntimeError("CANN error 207000"))
    with pytest.raises(ValueError, match=r"207000.* leave --enable-sleep-mode out"):
        Sleeper.check_driver(device)
    monkeypatch.setattr(virtual_memory, "_library", object)
    assert not AscendPlatform().is_sleep_mode_available()
