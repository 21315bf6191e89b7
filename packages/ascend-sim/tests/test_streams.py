"""Correct programs on several streams give the right values and raise nothing."""

import random

import pytest
import torch

import ascend_sim


def run_program(seed):
    """Each step moves data between buffers, after waiting for the steps that it depends on."""
    choose = random.Random(seed)
    streams = [torch.npu.Stream() for _ in range(3)]
    expected = torch.arange(16.0).view(4, 4)
    buffers, downloads, last_use = expected.npu(), [], {}
    for _ in range(30):
        stream, (source, target) = choose.choice(streams), choose.sample(range(4), 2)
        for buffer in (source, target):
            if buffer in last_use:
                stream.wait_event(last_use[buffer])
        with torch.npu.stream(stream):
            kind = choose.randrange(3)
            if kind == 0:
                expected[target] += expected[source]
                buffers[target] += buffers[source]
            elif kind == 1:
                expected[target] = choose.random()
                buffers[target].copy_(expected[target].pin_memory(), non_blocking=True)
            else:
                pinned = torch.zeros(4).pin_memory().copy_(buffers[source], non_blocking=True)
                downloads.append((pinned, expected[source].clone()))
        last_use[source] = last_use[target] = stream.record_event()
        if choose.random() < 0.1:
            choose.choice([stream.synchronize, stream.query, last_use[source].query])()
    torch.npu.synchronize()
    return [(buffers.cpu(), expected), *downloads]


@pytest.mark.parametrize("seed", range(20))
def test_an_ordered_program_gives_the_sequential_result(npu, seed):
    for actual, expected in run_program(seed):
        assert torch.equal(actual, expected)


def test_indexed_writes_to_one_tensor_may_share_it(npu):
    cache, side = torch.zeros(4, 2).to(npu), torch.npu.Stream()
    rows, values = torch.tensor([[0], [3]]).to(npu), torch.ones(1, 2).to(npu)
    cache.index_copy_(0, rows[0], values)
    with torch.npu.stream(side):
        cache.index_copy_(0, rows[1], values)
        cache[2].fill_(5)
    side.synchronize()
    assert cache[:, 0].tolist() == [1, 0, 5, 1]


def test_polling_gets_nowhere_while_the_device_is_busy(npu):
    source, stream = torch.ones(4).pin_memory(), torch.accelerator.current_stream()
    with ascend_sim.busy():
        source.to(npu, non_blocking=True)
        done = stream.record_event()
        assert not any(done.query() or stream.query() for _ in range(5))
    assert any(stream.query() for _ in range(2))
    assert done.query()


@pytest.mark.simulator_only
def test_a_program_that_never_waits_does_not_queue_without_limit(npu):
    source, total = torch.ones(1).pin_memory(), torch.zeros(1, device=npu)
    total.copy_(source, non_blocking=True)
    done = torch.npu.current_stream().record_event()
    for _ in range(10_000):
        total.add_(1)
    assert done.query()
    assert total.item() == 10_001


def test_timed_events(npu):
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.ones(4, device=npu)
    end.record()
    assert start.elapsed_time(end) > 0
