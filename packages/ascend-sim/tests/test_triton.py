"""Triton launches, through a kernel's torch reference or the interpreter."""

import pytest
import torch

import ascend_sim

triton = pytest.importorskip("triton")
tl = triton.language
libdevice = pytest.importorskip("triton.language.extra.cann.libdevice")


@triton.jit
def _square(x):
    return x * x


@triton.jit
def normalise(source, target, epsilon, WIDTH: tl.constexpr):
    offsets = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    x = tl.load(source + offsets)
    total = tl.sum(_square(x).to(tl.float32)) + epsilon
    tl.store(target + offsets, tl.where(x < 0, -x, x + x) / total)


@triton.jit
def gather_through_table(table, target, count):
    for row in range(count):
        source = tl.load(table + row).to(tl.pointer_type(tl.int32))
        tl.store(target + row, tl.load(source))


@triton.jit
def multiply(a, b, product, sums, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(product + offsets, tl.dot(tl.load(a + offsets), tl.load(b + offsets)))
    tl.store(sums + tl.arange(0, SIZE), tl.sum(tl.load(a + offsets), 1))


@triton.jit
def increment(x, offset, BLOCK: tl.constexpr):
    pointers = x + offset + tl.arange(0, BLOCK)
    tl.store(pointers, tl.load(pointers) + 1)


@triton.jit
def soft_cap(x, BLOCK: tl.constexpr):
    pointers = x + tl.arange(0, BLOCK)
    values = tl.load(pointers)
    tl.store(pointers, libdevice.log1p(libdevice.pow(libdevice.tanh(values), 2.0)))


def test_library_functions(npu):
    x = torch.linspace(-2, 2, 8)
    soft_cap[(1,)](capped := x.to(npu), 8)
    torch.testing.assert_close(capped.cpu(), x.tanh().square().log1p())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_arithmetic_is_right_in_each_float_type(npu, dtype):
    x = torch.randn(3, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    target = torch.empty_like(x, device=npu)
    normalise[lambda meta: (96 // meta["WIDTH"],)](x.to(npu), target, 0.5, WIDTH=32)
    expected = torch.where(x < 0, -x, x + x) / ((x * x).float().sum(1, keepdim=True) + 0.5)
    torch.testing.assert_close(target.cpu(), expected.to(dtype))


def test_bf16_products_and_sums(npu):
    a, b = torch.randint(-4, 5, (2, 16, 16), generator=torch.Generator().manual_seed(0)).bfloat16()
    product, sums = torch.empty(16, 16, device=npu), torch.empty(16, device=npu)
    multiply[(1,)](a.to(npu), b.to(npu), product, sums, 16)
    assert torch.equal(product.cpu(), a.float() @ b.float())
    assert torch.equal(sums.cpu(), a.float().sum(1))


def test_a_table_of_device_pointers(npu):
    rows = [torch.tensor([value], dtype=torch.int32, device=npu) for value in (7, 9)]
    table = torch.tensor([row.data_ptr() for row in rows], dtype=torch.uint64, device=npu)
    target = torch.empty(2, dtype=torch.int32, device=npu)
    gather_through_table[(1,)](table, target, 2)
    assert target.tolist() == [7, 9]


def test_a_launch_is_captured_and_counted(npu):
    x, graph = torch.zeros(4, device=npu), torch.npu.NPUGraph()
    with ascend_sim.count() as counts:
        increment[(1,)](x, 0, 4)
        with torch.npu.graph(graph):
            increment[(1,)](x, 0, 4)
        graph.replay()
        graph.replay()
    assert x.tolist() == [3] * 4
    assert counts.launches == counts.captured == {"increment": 1}


@pytest.mark.simulator_only
def test_a_reference_runs_in_place_of_the_kernel(npu):
    seen = []

    def reference(grid, x, offset, BLOCK):
        seen.append((grid, x.device.type, offset, BLOCK))
        x += 10

    kernel, x = triton.jit(increment.fn), torch.zeros(4, device=npu)
    kernel.torch_reference = reference
    kernel[lambda meta: (meta["BLOCK"], 2)](x, 0, BLOCK=4, num_warps=4)
    assert x.tolist() == [10] * 4
    assert seen == [((4, 2), "cpu", 0, 4)]


@pytest.mark.simulator_only
@pytest.mark.parametrize(
    ("device", "offset", "message"),
    [
        ("npu", 2, "outside every tensor"),
        ("npu", 1 << 40, "not memory that the device can use"),
        ("cpu", 0, "cannot address"),
    ],
)
def test_bad_addresses_are_errors(npu, device, offset, message):
    with pytest.raises(ascend_sim.SimulationError, match=message):
        increment[(1,)](torch.zeros(4, device=device), offset, 4)


@pytest.mark.simulator_only
@pytest.mark.parametrize("reference", [None, lambda grid, x, offset, BLOCK: x[:BLOCK].add_(1)])
def test_what_a_kernel_writes_is_known_to_races_and_faults(npu, reference):
    kernel, x = triton.jit(increment.fn), torch.zeros(4).to(npu)
    kernel.torch_reference = reference
    with ascend_sim.inject("wrong:increment"):
        kernel[(1,)](x, 0, 4)
    with (
        pytest.raises(RuntimeError, match="races with increment"),
        torch.npu.stream(torch.npu.Stream()),
    ):
        x.sum()
    assert x.tolist() != [1] * 4


def test_an_autotuned_kernel_runs(npu):
    configs = [triton.Config({"BLOCK": size}) for size in (2, 4)]
    tuned, x = (
        triton.autotune(configs, key=[], restore_value=["x"])(increment),
        torch.zeros(4).to(npu),
    )
    tuned[(1,)](x, 0)
    assert x[:2].tolist() == [1, 1]
