"""Capture, replay and task update through the real NPUGraph."""

import threading

import pytest
import torch
import torch_npu

import ascend_sim


def capture(work, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = work()
    return graph, result


def test_capture_runs_nothing_and_replay_reads_the_inputs_again(npu):
    x = torch.ones(4, device=npu)
    graph, y = capture(lambda: x.add_(1) * 2)
    assert x.tolist() == [1] * 4
    for value in (3, 5):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [2 * value + 2] * 4


def test_host_scalars_are_frozen_and_pinned_memory_is_not(npu):
    scale, pinned = torch.tensor(2.0), torch.ones(4).pin_memory()
    graph, y = capture(lambda: pinned.to(npu, non_blocking=True) * scale)
    scale.fill_(100)
    pinned.fill_(3)
    graph.replay()
    assert y.tolist() == [6] * 4


def test_replays_draw_the_random_numbers_of_eager_calls(npu):
    def draw():
        return torch.cat([torch.rand(8, device=npu), torch.randn(8, device=npu)])

    graph, drawn = capture(draw)
    torch.npu.manual_seed(3)
    eager = [draw().tolist() for _ in range(2)]
    torch.npu.manual_seed(3)
    assert [graph.replay() or drawn.tolist() for _ in range(2)] == eager
    assert eager[0] != eager[1]


@pytest.mark.simulator_only
@pytest.mark.parametrize(
    "call",
    ["x.sum().item()", "x.tolist()", "x.nonzero()", "torch.npu.synchronize()", "x.new_tensor([1])"],
)
def test_the_host_cannot_wait_during_capture(npu, call):
    x = torch.ones(4, device=npu)
    with pytest.raises(RuntimeError, match="graph capture"):
        capture(lambda: eval(call, {"x": x, "torch": torch}))


def test_a_second_stream_can_fork_and_join(npu):
    x, side = torch.ones(4, device=npu), torch.npu.Stream()

    def work():
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            tripled = x * 3
        doubled = x * 2
        torch.npu.current_stream().wait_stream(side)
        return tripled + doubled

    graph, y = capture(work)
    graph.replay()
    assert y.tolist() == [5] * 4


class Attention:
    """Decode attention, whose lengths are a host list that a graph would freeze."""

    def __init__(self, npu):
        generator = torch.Generator().manual_seed(0)
        self.query = torch.randn(1, 2, 1, 128, generator=generator).half().to(npu)
        self.key = torch.randn(1, 2, 32, 128, generator=generator).half().to(npu)
        self.out = [torch.empty_like(self.query), self.query.new_empty(1)]
        self.event, self.side = torch.npu.ExternalEvent(), torch.npu.Stream()

    def launch(self, length, operator=None, **options):
        return (operator or torch_npu.npu_fused_infer_attention_score)(
            *(self.query, self.key, self.key),
            num_heads=2,
            input_layout="BNSD",
            scale=0.1,
            actual_seq_lengths_kv=[length],
            **options,
        )[0]

    def launch_into_out(self, length):
        self.launch(length, torch_npu.npu_fused_infer_attention_score.out, out=self.out)

    def captured(self):
        stream = torch.npu.current_stream()
        self.event.wait(stream)
        self.event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        self.launch_into_out(32)
        self.handle = torch.npu.graph_task_group_end(stream)
        return self.out[0] * 2

    def update(self, length):
        with torch.npu.stream(self.side):
            torch.npu.graph_task_update_begin(self.side, self.handle)
            self.launch_into_out(length)
            torch.npu.graph_task_update_end(self.side)
            self.event.record(self.side)


@pytest.mark.parametrize("order", ["before", "after", "from a thread"])
def test_a_task_update_changes_the_lengths(npu, order):
    attention = Attention(npu)
    graph, doubled = capture(attention.captured)
    for length in (5, 17):
        if order == "before":
            attention.update(length)
        graph.replay()
        if order == "after":
            attention.update(length)
        if order == "from a thread":
            threading.Timer(0.05, attention.update, [length]).start()
        torch.testing.assert_close(doubled.cpu(), attention.launch(length).cpu() * 2)


def test_updates_may_run_ahead_of_the_host_if_the_streams_are_ordered(npu):
    attention = Attention(npu)
    graph, doubled = capture(attention.captured)
    results = [torch.empty(doubled.shape, dtype=doubled.dtype).pin_memory() for _ in range(3)]
    for length, result in enumerate(results, start=4):
        attention.side.wait_stream(torch.npu.current_stream())
        graph.replay()
        attention.update(length)
        result.copy_(doubled, non_blocking=True)
    torch.npu.synchronize()
    for length, result in enumerate(results, start=4):
        torch.testing.assert_close(result, attention.launch(length).cpu() * 2)


def test_automatic_task_update(npu):
    attention = Attention(npu)
    graph, result = capture(lambda: attention.launch(32), auto_dispatch_capture=True)
    for length in (5, 17):
        graph.update([{"actual_seq_lengths_kv": [length]}])
        graph.replay()
        torch.testing.assert_close(result.cpu(), attention.launch(length).cpu())


def test_counts_tell_captures_replays_and_updates_apart(npu):
    attention = Attention(npu)
    with ascend_sim.count() as capturing:
        graph, _ = capture(attention.captured)
    with ascend_sim.count() as step:
        graph.replay()
        attention.update(3)
    assert capturing.captured.total() == 2 and not capturing.launches
    assert (step.replays, step.task_updates, step.updated.total()) == (1, 1, 1)
    assert step.replayed == capturing.captured
    assert not step.launches and not step.synchronisations
