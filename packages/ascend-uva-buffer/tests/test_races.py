"""The host runs ahead of the device, of other streams and of other threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ascend_uva_buffer import UvaArena, UvaBuffer, UvaRing, UvaTable, staging

LENGTH = 4096


def writers(device, length):
    """Functions that put a value in the first and last element, upload, and give the view."""
    buffer = UvaBuffer(length, torch.int32, device, zero_copy=False)
    table = UvaTable(length, torch.int32, device, zero_copy=False)
    arena = UvaArena({"a": (length, torch.int32)}, device)

    def plain(value):
        buffer.np[:] = value
        return buffer.uva()

    def dense(value):
        table[:] = value
        return table.uva()

    def sparse(value):
        table[[0, -1]] = value
        return table.uva()

    def packed(value):
        arena["a"].np[:] = value
        arena.upload()
        return arena["a"].gpu

    return {write.__name__: write for write in (plain, dense, sparse, packed)}


def ends(tensors):
    return [(tensor[0].item(), tensor[-1].item()) for tensor in tensors]


@pytest.mark.parametrize(("length", "steps"), [(LENGTH, 70), (1 << 19, 5)])
@pytest.mark.parametrize("name", ["plain", "dense", "sparse", "packed"])
def test_each_upload_delivers_its_own_values(accelerator, busy, name, length, steps):
    write = writers(accelerator, length)[name]
    seen = torch.zeros(steps, length, dtype=torch.int32, device=accelerator)
    seen[0].copy_(write(-1))  # A kernel's first launch may synchronise.
    with busy() as kernel:
        for step in range(steps):
            seen[step].copy_(write(step))
        assert not kernel.query(), "an upload waited for the device"
    assert ends(seen) == [(step, step) for step in range(steps)]


def test_a_bare_copy_does_race(accelerator, busy):
    host = torch.ones(LENGTH, dtype=torch.int32).pin_memory()
    target = torch.zeros_like(host, device=accelerator)
    with busy():
        target.copy_(host, non_blocking=True)
        host.fill_(2)
    assert (target == 2).all()


@pytest.mark.parametrize("name", ["plain", "dense"])
def test_large_uploads_on_an_idle_stream_keep_their_values(accelerator, name):
    write = writers(accelerator, 1 << 21)[name]
    seen = []
    for step in range(0, 4, 2):
        torch.accelerator.synchronize()
        seen += [write(step).clone(), write(step + 1).clone()]
    assert [tensor.unique().tolist() for tensor in seen] == [[0], [1], [2], [3]]


def test_a_host_far_ahead_waits_and_stays_right(accelerator, monkeypatch, busy):
    monkeypatch.setattr(staging, "MAX_PENDING_BYTES", 0)
    write = writers(accelerator, LENGTH)["plain"]
    steps = staging.BANK_SLOTS * (staging.MIN_PENDING_BANKS + 2)
    with busy() as kernel:
        seen = [write(step).clone() for step in range(steps)]
        assert kernel.query()
    assert ends(seen) == [(step, step) for step in range(steps)]


def test_a_ring_protects_queued_readers(accelerator, zero_copy, busy):
    ring = UvaRing(LENGTH, torch.int32, accelerator, depth=3, zero_copy=zero_copy)
    seen = torch.zeros(8, LENGTH, dtype=torch.int32, device=accelerator)
    with busy() as kernel:
        for step in range(8):
            buffer = ring.next()
            assert kernel.query() == (zero_copy and step >= 3)
            buffer.np[:] = step
            seen[step].copy_(buffer.uva())
    assert ends(seen) == [(step, step) for step in range(8)]


def test_a_ring_takes_turns():
    ring = UvaRing(1, torch.int32, "cpu")
    first, second, third, fourth = (ring.next() for _ in range(4))
    assert first is third and second is fourth and first is not second
    with pytest.raises(ValueError, match="depth"):
        UvaRing(1, torch.int32, "cpu", depth=0)


def test_a_dropped_buffer_outlives_its_readers(accelerator, zero_copy, busy):
    def make(value):
        buffer = UvaBuffer(LENGTH, torch.int32, accelerator, zero_copy=zero_copy)
        buffer.np[:] = value
        return buffer.uva()

    view = make(1)
    torch.accelerator.synchronize()
    others = [make(2) for _ in range(3)]
    with busy():
        seen = view.clone()
        del view
        others += [make(3) for _ in range(3)]
    assert ends([seen, *others]) == [(value, value) for value in (1, 2, 2, 2, 3, 3, 3)]


def test_another_stream_sees_an_upload_that_is_still_queued(accelerator, busy):
    table = UvaTable(LENGTH, torch.int32, accelerator, zero_copy=False)
    module = torch.get_device_module(accelerator)
    side = module.Stream()
    seen = torch.zeros_like(table.gpu)
    with busy():
        table[:] = 5
        table.uva()
        with module.stream(side):
            seen.copy_(table.uva())
            side.synchronize()
    assert (seen == 5).all()


def test_a_graph_reads_what_was_uploaded_before_each_replay(accelerator, zero_copy):
    buffer = UvaBuffer(4, torch.int32, accelerator, zero_copy=zero_copy)
    table = UvaTable(4, torch.int32, accelerator, zero_copy=zero_copy)
    arena = UvaArena({"skip": (1, torch.int8), "a": (4, torch.int32)}, accelerator)
    module = torch.get_device_module(accelerator)
    graph = getattr(module, f"{accelerator.type.upper()}Graph")()
    table[1] = 100
    with module.graph(graph):
        for upload in (buffer.uva, table.uva, arena.upload):
            with pytest.raises(RuntimeError, match="before each replay"):
                upload()
        total = buffer.gpu + table.gpu + arena["a"].gpu
    for step in (1, 2):
        buffer.np[0] = table[2] = arena["a"].np[3] = step
        buffer.uva(), table.uva(), arena.upload()
        graph.replay()
        assert total.tolist() == [step, 100, step, step]


def test_writes_during_an_upload_are_not_lost(device):
    table = UvaTable((4, 600), torch.int32, device, zero_copy=False)

    def work(row):
        for column in range(0, 600, 3):
            table[row, column] = 1
            if column % 30 == 0:
                table.uva()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert np.array_equal(table.uva().cpu(), table) and table.np.sum() == 800
