"""Planted mistakes of the kinds that a real NPU punishes, each beside its right version.

A case takes `wrong` and returns (actual, expected). The wrong version must differ from the
expected value, or raise the error named in its decorator.
"""

import contextlib
import ctypes
import random

import pytest
import torch
import torch_npu

import ascend_sim

pytestmark = pytest.mark.simulator_only
MISTAKES = []


def mistake(error=None):
    def register(case):
        MISTAKES.append(pytest.param(case, error, id=case.__name__))
        return case

    return register


def data(*shape):
    return torch.rand(*shape, random.randrange(2, 9) * 16) + 1


def capture(work):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        return graph, work()


@mistake()
def pinned_source_rewritten_during_its_upload(wrong):
    step = data()
    staging, done = step.pin_memory(), torch.npu.Event()
    uploaded = staging.to("npu", non_blocking=True)
    done.record()
    if not wrong:
        done.synchronize()
    staging.zero_()
    return uploaded, step


@mistake()
def double_buffer_waits_for_the_other_slot(wrong):
    steps = data(4)
    slots, events = steps[:2].pin_memory(), [torch.npu.Event() for _ in range(2)]
    uploaded = []
    for index, step in enumerate(steps):
        if index >= 2:
            events[index % 2].synchronize()
        slots[(index + wrong * (index == 2)) % 2].copy_(step)
        uploaded.append(slots[index % 2].to("npu", non_blocking=True))
        events[index % 2].record()
    return torch.stack(uploaded), steps


@mistake()
def download_read_before_its_event(wrong):
    counts, done = data(), torch.npu.Event()
    target = torch.zeros_like(counts).pin_memory().copy_(counts.npu(), non_blocking=True)
    done.record()
    if not wrong:
        done.synchronize()
    return target.clone(), counts


@mistake()
def event_recorded_before_the_download(wrong):
    counts, early, late = data(), torch.npu.Event(), torch.npu.Event()
    source = counts.npu()
    early.record()
    target = torch.zeros_like(counts).pin_memory().copy_(source, non_blocking=True)
    late.record()
    (early if wrong else late).synchronize()
    return target.clone(), counts


@mistake()
def host_waits_for_another_stream_than_the_downloads(wrong):
    counts, side = data(), torch.npu.Stream()
    source = counts.npu()
    with torch.npu.stream(side):
        target = torch.zeros_like(counts).pin_memory().copy_(source, non_blocking=True)
    (torch.npu.current_stream() if wrong else side).synchronize()
    return target.clone(), counts


@mistake()
def one_query_is_taken_for_a_wait(wrong):
    counts, done = data(), torch.npu.Event()
    target = torch.zeros_like(counts).pin_memory().copy_(counts.npu(), non_blocking=True)
    done.record()
    while not done.query() and not wrong:
        pass
    return target.clone(), counts


@mistake()
def fancy_indexing_unpins_an_upload_so_it_blocks(wrong):
    rows, dirty = data(8).pin_memory(), torch.tensor([1, 5])
    with ascend_sim.count() as counts:
        (rows[dirty] if wrong else rows[dirty].pin_memory()).to("npu", non_blocking=True)
    return counts.synchronisations.total(), 0


@mistake(r"aten::add.*test_mistakes.py:\d+.* races with aten::mul.*test_mistakes.py:\d+")
def read_on_another_stream_without_a_wait(wrong):
    x, side = data(), torch.npu.Stream()
    doubled = x.npu() * 2
    if not wrong:
        side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        return (doubled + 1).cpu(), x * 2 + 1


@mistake("zero_.* races with .*mul")
def overwritten_while_another_stream_reads(wrong):
    x, side = data(), torch.npu.Stream()
    source = x.npu()
    with torch.npu.stream(side):
        doubled = source * 2
    if not wrong:
        torch.npu.current_stream().wait_stream(side)
    source.zero_()
    side.synchronize()
    return doubled, x * 2


@mistake("races with")
def wait_issued_before_the_event_is_recorded(wrong):
    x, side, ready = data(), torch.npu.Stream(), torch.npu.Event()
    doubled = x.npu() * 2
    steps = [ready.record, lambda: side.wait_event(ready)]
    for step in reversed(steps) if wrong else steps:
        step()
    with torch.npu.stream(side):
        return doubled.cpu(), x * 2


@mistake("races with")
def freed_without_record_stream(wrong):
    x, side = data(), torch.npu.Stream()
    source = x.npu()
    with torch.npu.stream(side):
        target = torch.zeros_like(x).pin_memory().copy_(source, non_blocking=True)
    if not wrong:
        source.record_stream(side)
    del source
    _next_owners = [torch.zeros_like(x, device="npu") for _ in range(64)]
    side.synchronize()
    return target, x


@mistake("races with")
def two_streams_write_overlapping_columns(wrong):
    matrix, side = torch.zeros(4, 4).npu(), torch.npu.Stream()
    matrix[:, : 2 + wrong] = 1
    with torch.npu.stream(side):
        matrix[:, 2:] = 1
    side.synchronize()
    return matrix, torch.ones(4, 4)


@mistake("captured stream .* races with")
def branch_of_a_graph_is_used_before_its_join(wrong):
    x, side = data(), torch.npu.Stream()
    source = x.npu()

    def work():
        side.wait_stream(main := torch.npu.current_stream())
        with torch.npu.stream(side):
            doubled = source * 2
        try:
            return doubled + 1 if wrong else main.wait_stream(side) or doubled + 1
        finally:
            main.wait_stream(side)

    graph, result = capture(work)
    graph.replay()
    return result, x * 2 + 1


class Updatable:
    """A graph whose one task takes a number from the host."""

    def __init__(self, waits=True):
        self.x, self.event, self.side = data().npu(), torch.npu.ExternalEvent(), torch.npu.Stream()
        self.out = torch.empty_like(self.x)
        self.graph, self.handle = capture(lambda: self._record(waits))

    def _record(self, waits):
        stream = torch.npu.current_stream()
        if waits:
            self.event.wait(stream)
        torch.npu.graph_task_group_begin(stream)
        torch.mul(self.x, 0, out=self.out)
        return torch.npu.graph_task_group_end(stream)

    def update(self, factor, operator=torch.mul):
        with torch.npu.stream(self.side):
            torch.npu.graph_task_update_begin(self.side, self.handle)
            operator(self.x, factor, out=self.out)
            try:
                torch.npu.graph_task_update_end(self.side)
            finally:
                self.event.record(self.side)


@mistake("stopped before aten::mul.* by ExternalEvent.wait .*test_mistakes.py")
def replay_waits_for_an_update_nobody_issues(wrong):
    updatable = Updatable()
    updatable.graph.replay()
    if not wrong:
        updatable.update(3)
    return updatable.out.cpu(), updatable.x * 3


@mistake("task update.* races with a replay")
def update_overtakes_the_previous_replay(wrong):
    updatable = Updatable()
    for factor in (2, 3):
        if not wrong:
            updatable.side.wait_stream(torch.npu.current_stream())
        updatable.graph.replay()
        updatable.update(factor)
    return updatable.out, updatable.x * 3


@mistake("replay of the task group.* races with its task update")
def graph_does_not_wait_for_its_update(wrong):
    updatable = Updatable(waits=not wrong)
    updatable.update(3)
    updatable.graph.replay()
    return updatable.out, updatable.x * 3


@mistake("holds .*mul.* updated with .*add")
def update_launches_another_operator(wrong):
    updatable = Updatable()
    updatable.update(3, torch.add if wrong else torch.mul)
    updatable.graph.replay()
    return updatable.out, updatable.x * 3


@mistake()
def host_number_frozen_in_a_graph(wrong):
    x, length = data().npu(), torch.tensor(1.0, device="cpu" if wrong else "npu")
    graph, result = capture(lambda: x * length)
    length.fill_(5)
    graph.replay()
    return result, x * 5


@mistake()
def graph_input_rebound_in_place_of_being_filled(wrong):
    first, second = data(2).npu()
    graph, result = capture(lambda: first * 2)
    if not wrong:
        first.copy_(second)
    graph.replay()
    return result, second * 2


@mistake("not allowed during graph capture")
def blocking_upload_during_capture(wrong):
    x = data()
    source = x if wrong else x.pin_memory()
    graph, result = capture(lambda: source.to("npu", non_blocking=not wrong))
    graph.replay()
    return result.cpu(), x


@mistake("aten::sum.* since been freed or unmapped")
def graph_keeps_the_address_of_weights_that_were_reloaded(wrong):
    weights = torch.ones(6 << 20, device="npu")
    graph, total = capture(weights.sum)
    if wrong:
        del weights
        torch.npu.empty_cache()
        weights = torch.empty(6 << 20, device="npu")
    weights.fill_(2)
    graph.replay()
    return total, torch.tensor(12.0 * 2**20)


@mistake()
def dummy_run_uses_the_last_slot_mapping(wrong):
    live = data(2, 1).half()
    cache, slots = torch.zeros(2, 1, 128, *live.shape[1:]).half().npu(), torch.tensor([3, 4]).npu()

    def write(rows):
        torch_npu.npu_scatter_pa_kv_cache(rows, rows, *cache, slots, cache_mode="Norm")

    write(live.npu())
    if not wrong:
        slots.copy_(torch.tensor([126, 127]))
    write(torch.empty_like(live, device="npu"))
    return cache[0, 0, 3:5], live


@mistake()
def padding_rows_reach_a_block_scale(wrong):
    rows = data(3)
    bucket = torch.empty(4, rows.shape[1], device="npu")
    bucket[:3] = rows
    return (bucket if wrong else bucket[:3]).abs().amax(), rows.amax()


@mistake()
def accumulates_into_empty_memory(wrong):
    x = data()
    torch.zeros_like(x, device="npu")  # The allocator will hand these zeros out again.
    total = (torch.empty_like if wrong else torch.zeros_like)(x, device="npu")
    return total.add_(x.npu()), x


@mistake("out of range")
def empty_memory_is_used_as_indices(wrong):
    table = data(4)
    indices = (torch.empty if wrong else torch.zeros)(2, dtype=torch.int32, device="npu")
    return table.npu().index_select(0, indices), table[[0, 0]]


@mistake()
def woken_memory_is_trusted_to_hold_its_old_bytes(wrong):
    acl, size = ctypes.CDLL("libascendcl.so"), ctypes.c_size_t(2 << 20)
    address, handle, zero = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(0)
    on_device_zero = (ctypes.c_int * 8)(0, 0, 0, 0, 1)

    def wake():
        assert not acl.aclrtMallocPhysical(ctypes.byref(handle), size, on_device_zero, zero)
        assert not acl.aclrtMapMem(address, size, zero, handle, zero)

    def sleep():
        torch.npu.synchronize()
        assert not acl.aclrtUnmapMem(address) and not acl.aclrtFreePhysical(handle)

    x = data()
    weights = x.npu()
    assert not acl.aclrtReserveMemAddress(ctypes.byref(address), size, zero, None, zero)
    wake()
    weights.set_(
        torch_npu._C._construct_storage_from_data_pointer(address.value, weights.device, x.nbytes)
    )
    weights.copy_(x)
    sleep()
    wake()
    result = (weights if wrong else weights.copy_(x)).cpu()
    sleep()
    return result, x


@mistake()
def failing_kernel_has_no_fallback(wrong):
    x, result = data(2), torch.zeros(())
    with ascend_sim.inject("fail:rsqrt"), contextlib.suppress(RuntimeError):
        result = x.npu().rsqrt() if wrong else 1 / x.npu().sqrt()
    return result, x.rsqrt()


@mistake()
def wrong_kernel_is_trusted(wrong):
    x = data(2)
    with ascend_sim.inject("wrong:npu_rms_norm"):
        fused = torch_npu.npu_rms_norm(x.npu(), torch.ones_like(x[0]).npu())[0]
        plain = x.npu() * x.npu().square().mean(1, keepdim=True).rsqrt()
    return fused if wrong else plain, torch.rms_norm(x, x.shape[1:])


@mistake("out of memory")
def warm_start_assumes_the_memory_of_the_last_run(wrong):
    torch.npu.empty_cache()
    last_run = torch.npu.mem_get_info()[0] - (64 << 20)
    _neighbour = torch.empty(256 << 20, dtype=torch.uint8, device="npu")
    size = last_run if wrong else torch.npu.mem_get_info()[0] - (64 << 20)
    return torch.empty(size, dtype=torch.uint8, device="npu").numel(), size


@mistake("out of memory")
def allocates_after_start_up(wrong):
    torch.npu.empty_cache()
    with ascend_sim.inject("oom:2"):
        held = [torch.empty(64 << 20, dtype=torch.uint8, device="npu") for _ in range(1 + wrong)]
    return len(held), 1


@mistake("npu_rms_norm on a2.*gamma")
def weight_left_in_another_dtype(wrong):
    x = data(2).bfloat16()
    gamma = torch.ones_like(x[0], dtype=torch.half if wrong else None)
    return torch_npu.npu_rms_norm(x.npu(), gamma.npu())[0], torch.rms_norm(x, x.shape[1:])


@mistake("atten_mask")
def mask_relies_on_broadcasting_over_queries(wrong):
    query, mask = data(1, 2, 4).half(), torch.zeros(1, 2, 1 if wrong else 4, 4, dtype=torch.bool)
    arguments = (*[query.npu()] * 3, 2, "BNSD")
    result = torch_npu.npu_fusion_attention(*arguments, atten_mask=mask.npu(), scale=0.1)[0]
    return result, torch.nn.functional.scaled_dot_product_attention(*[query] * 3, scale=0.1)


@mistake("float8_e4m3fn")
def computes_in_a_dtype_that_the_chip_lacks(wrong):
    x = torch.ones(4)
    return x.npu().to(torch.float8_e4m3fn if wrong else torch.half).float(), x


def agree(actual, expected):
    actual, expected = (torch.as_tensor(value).cpu().double() for value in (actual, expected))
    return torch.allclose(actual, expected, rtol=1e-2)


@pytest.fixture(params=range(2), autouse=True)
def seed(request, npu):
    state = random.getstate()
    random.seed(request.param)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(request.param)
        yield
    random.setstate(state)


@pytest.mark.parametrize(("case", "error"), MISTAKES)
def test_the_right_version_passes(case, error):
    assert agree(*case(False))


@pytest.mark.parametrize(("case", "error"), MISTAKES)
def test_the_mistake_is_caught(case, error):
    if error is None:
        assert not agree(*case(True))
    else:
        with pytest.raises((RuntimeError, IndexError), match=error):
            agree(*case(True))
