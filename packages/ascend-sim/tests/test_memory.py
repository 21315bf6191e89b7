"""Memory, formats and limits, on chips and allocator settings that need a process of their own."""

import ctypes
import resource

import pytest
import torch
import torch_npu

import ascend_sim

GIB = 1 << 30


def outcome(function):
    try:
        return function()
    except RuntimeError as error:
        return str(error)


def multiply_in_nz():
    torch.npu.config.allow_internal_format = True
    x, weight = (
        torch.arange(72.0).view(3, 24).half() % 5,
        torch.arange(960.0).view(24, 40).half() % 7,
    )
    packed = torch_npu.npu_format_cast(weight.npu(), 29)
    unpacked = torch_npu.npu_format_cast_(packed.clone(), 2)
    same = torch.equal((x.npu() @ packed).cpu(), x @ weight) and torch.equal(unpacked.cpu(), weight)
    return int(torch_npu.get_npu_format(packed)), packed.untyped_storage().nbytes(), same


def triton_is_active():
    return pytest.importorskip("triton").backends.backends["ascend"].driver.is_active()


def on_two_large_devices():
    found = {"name": torch.npu.get_device_name(), "nz": multiply_in_nz()}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cache = torch.zeros(40 * GIB, dtype=torch.uint8, device="npu")
    found["zeros"] = cache[:: GIB // 2 - 1].sum().item()
    found["growth"] = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    found["free"] = [torch.npu.mem_get_info(index)[0] // GIB for index in range(2)]
    found["full"] = outcome(lambda: torch.empty(40 * GIB, dtype=torch.uint8, device="npu"))
    del cache
    torch.npu.empty_cache()
    found["released"] = torch.npu.mem_get_info()[0] // GIB
    found["crossed"] = ((torch.arange(3, device="npu:0") * 2).to("npu:1") + 1).tolist()

    pinned, address = torch.ones(4).pin_memory(), ctypes.c_void_p()
    host = ctypes.c_void_p(pinned.data_ptr())
    ctypes.CDLL("libascendcl.so").aclrtHostGetDevicePointer(host, ctypes.byref(address), 0)
    mapped = torch.empty(0, device="npu")
    mapped.set_(torch_npu._C._construct_storage_from_data_pointer(address.value, mapped.device, 16))
    doubled = mapped * 2
    pinned.fill_(5)
    return found | {"mapped": doubled.tolist(), "triton": triton_is_active()}


@pytest.fixture(scope="module")
def large():
    allocator = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True,pinned_mem_register:True"}
    return ascend_sim.run(on_two_large_devices, chip="a3", devices=2, memory="64GiB", env=allocator)


def test_a_huge_zeroed_cache_takes_no_host_memory(large):
    assert large["zeros"] == 0
    assert large["growth"] < GIB // 4


def test_each_device_has_its_own_memory_and_gives_it_back(large):
    assert large["free"] == [23, 64]
    assert "NPU out of memory" in large["full"]
    assert large["released"] >= 63


def test_a_copy_between_devices(large):
    assert large["crossed"] == [1, 3, 5]


def test_a_kernel_reads_registered_host_memory_late(large):
    assert large["mapped"] == [10] * 4


def capture_graphs(count):
    x, graphs = torch.ones(1, device="npu"), [torch.npu.NPUGraph() for _ in range(count)]
    for graph in graphs:
        with torch.npu.graph(graph):
            x.add_(1)
    for graph in graphs:
        graph.reset()
    return count


def on_a_duo():
    return {
        "name": torch.npu.get_device_name(),
        "nz": multiply_in_nz(),
        "triton": triton_is_active(),
        "bf16": outcome(lambda: torch.ones(2).bfloat16().npu() + 1),
        "graphs": [outcome(lambda n=count: capture_graphs(n)) for count in (3, 3, 4)],
    }


@pytest.fixture(scope="module")
def duo():
    return ascend_sim.run(on_a_duo, chip="duo", graph_streams=3)


def test_each_chip_has_its_name_and_its_abilities(large, duo):
    assert (large["name"], large["triton"]) == ("Ascend910_9382", True)
    assert (duo["name"], duo["triton"]) == ("Ascend310P3", False)
    assert "bfloat16, which this chip cannot compute with" in duo["bf16"]


def test_nz_weights_are_padded_and_multiply_rightly(large, duo):
    assert large["nz"] == (29, 32 * 48 * 2, True)
    assert duo["nz"][::2] == (29, True) and duo["nz"][1] >= 32 * 48 * 2


def test_graphs_beyond_the_stream_budget_are_refused(duo):
    assert duo["graphs"][:2] == [3, 3]
    assert "207008" in duo["graphs"][2] and "No stream is left" in duo["graphs"][2]


@pytest.mark.simulator_only
@pytest.mark.parametrize("size", [5, 20 << 20])
def test_new_memory_is_poisoned_whatever_it_last_held(npu, size):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        torch.zeros(size, dtype=dtype, device=npu)
        assert torch.empty(size, dtype=dtype, device=npu)[:: size // 5].isnan().all()


@pytest.mark.simulator_only
def test_an_operator_without_arithmetic_is_named(npu):
    with pytest.raises(ascend_sim.SimulationError, match=r"npu::npu_one_hot.*no arithmetic"):
        torch_npu.npu_one_hot(torch.ones(2, dtype=torch.int32, device=npu), depth=3)
