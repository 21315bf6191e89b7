"""What CANN is asked to do, and what only other chips and a second device can show."""

import numpy as np
import pytest
import torch

from ascend_uva_buffer import UvaArena, UvaBuffer, UvaTable, default_mode

ascend_sim = pytest.importorskip("ascend_sim")
pytestmark = pytest.mark.simulator_only


def steady(step):
    """The counts of 50 steps, on a device that is always one step behind the host."""
    step(0)
    allocated = torch.npu.memory_stats()["allocation.all.allocated"]
    pinned = torch.npu.host_memory_stats()["allocations.allocated"]
    with ascend_sim.count() as counts:
        for i in range(50):
            behind = torch.npu.current_stream().record_event()
            step(i)
            behind.synchronize()
    assert counts.synchronisations == {"event": 50}  # The loop's own.
    assert torch.npu.memory_stats()["allocation.all.allocated"] == allocated
    assert torch.npu.host_memory_stats()["allocations.allocated"] == pinned
    return counts


def test_an_arena_step_is_one_copy_and_nothing_else(npu):
    arena = UvaArena({str(i): (128, torch.int32) for i in range(20)}, npu)
    counts = steady(lambda i: arena.upload())
    assert counts.copies == {"host_to_device": 50} and not counts.launches


def test_a_sparse_step_is_one_copy_and_one_kernel(npu):
    table = UvaTable((256, 2048), torch.int32, npu, zero_copy=False)

    def step(i):
        table[np.arange(64) * 4, np.full(64, i)] = i
        table.uva()

    counts = steady(step)
    assert counts.copies == {"host_to_device": 50} and counts.launches.total() == 50
    assert counts.copied_bytes.total() == 50 * 64 * 12


def use_a_second_device():
    torch.npu.set_device(1)
    buffer, table = UvaBuffer(2, torch.uint64), UvaTable(999, torch.int64)
    torch.npu.set_device(0)
    for value in range(40):
        buffer.np[1] = table[[1, 998]] = value
        views = buffer.uva().view(torch.int64), table.uva()
    results = [(str(view.device), view.cpu().sum().item()) for view in views]
    return results, torch.npu.current_device(), default_mode()


def test_a_duo_mirrors_despite_the_flag_and_buffers_stay_on_their_device():
    flag = {"PYTORCH_NPU_ALLOC_CONF": "pinned_mem_register:True"}
    results, current, mode = ascend_sim.run(use_a_second_device, chip="duo", devices=2, env=flag)
    assert results == [("npu:1", 39), ("npu:1", 78)] and current == 0
    assert not mode.zero_copy and "CANN has not registered" in mode.reason
