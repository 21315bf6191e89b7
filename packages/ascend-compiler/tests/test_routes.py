"""Every route on every chip. In child processes, because a vendor backend cannot be unloaded."""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import fx
from torch.utils import _pytree as pytree

import ascend_compiler
import ascend_sim
from ascend_compiler import options
from ascend_compiler.compiler import Compiler
from ascend_compiler.options import Options
from ascend_core import CHIPS, Store, current_chip, mismatch

# torchair cannot be imported after npugraph_ex.
ROUTES = ("passes", "torchair", "npugraph_ex")


def norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotate(x, cos, sin):
    return x * cos + torch.cat((-x[..., 64:], x[..., :64]), -1) * sin


def block(x, cos, sin, steps, weight, qk, gate_up, scale):
    x = (x * 0.5 + x.sin()).tanh()
    q, k = F.linear(norm(x, weight), qk).view(1, -1, 2, 128).chunk(2, 2)
    q, k = (rotate(norm(y, weight), cos, sin) for y in (q, k))
    total = x + q.view(-1, 128)
    gate, up = F.linear(norm(total, weight), gate_up).chunk(2, -1)
    steps.add_(1)
    result = {"total": total, "more": [F.silu(gate) * up, k, None]}
    if scale is not None:
        result["int8"] = torch.ops.npu.npu_quantize(norm(x + total, weight), scale, None, 12, -1)
    return result


def run_block(route, folder):
    """Compiles once, and compares with eager mode at two lengths."""
    ascend_compiler.report(reset=True)
    compiled = torch.compile(
        block, backend="ascend", fullgraph=True, options={"route": route, "cache_dir": folder}
    )
    torch.manual_seed(0)
    weights = [(torch.randn(shape) / 9).half().npu() for shape in (128, (256, 128), (64, 128))]
    scale = (torch.rand(128) / 50 + 0.01).npu() if current_chip().has("npu_quantize") else None
    for tokens in (3, 5):
        x = torch.randn(tokens, 128).half().npu()
        cos, sin = (torch.rand(1, tokens, 1, 128).half().npu() for _ in range(2))
        for tensor, dim in ((x, 0), (cos, 1), (sin, 1)):
            torch._dynamo.mark_dynamic(tensor, dim)
        steps = torch.zeros(1).npu()
        actual, expected = (f(x, cos, sin, steps, *weights, scale) for f in (compiled, block))
        assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
        for got, wanted in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
            assert got is wanted is None or mismatch(got, wanted) is None
        assert steps.item() == 2
    return ascend_compiler.report()


def on_each_route(function, *args):
    return {route: function(route, *args) for route in ROUTES}


def in_two_processes(function, folder):
    """The modules are imported before forking, which is as far as the processes share anything."""
    for module in ("torch._dynamo", "ascend_compiler.backend", "torchair", "npugraph_ex"):
        importlib.import_module(module)
    reports = []
    for second in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            reports.append(process.submit(function, folder, second).result())
    return reports


def run_blocks(folder, second):
    torch.npu.set_device(int(second))  # another rank
    return on_each_route(run_block, folder)


EVERYWHERE = {"multiply + add": 1, "swiglu": 1}
FIRED = {
    "a2": {"add_rms_norm": 2, "rotary": 1, "qk_norm + rotary": 1, "add_rms_norm + static quant": 1},
    "a5": {"add_rms_norm": 1, "rotary": 1, "qk_norm + rotary": 1},
    "duo": {"add_rms_norm": 2, "rotary": 2, "add_rms_norm + static quant": 1},
}
FIRED["a3"] = FIRED["a2"]


@pytest.mark.simulator_only
@pytest.mark.parametrize("chip", CHIPS)
def test_compiled_equals_eager_fresh_and_loaded(chip, tmp_path):
    fresh, loaded = ascend_sim.run(in_two_processes, run_blocks, tmp_path, chip=chip, devices=2)
    for route in ROUTES:
        assert (fresh[route].compiled, fresh[route].loaded) == (1, 0)
        assert (loaded[route].compiled, loaded[route].loaded) == (0, 1)
        fired = {name: n for name, n in fresh[route].fired.items() if not name.startswith("no-op")}
        assert fired == EVERYWHERE | FIRED[chip] | {"rms_norm": 4 + (chip != "a5")}
        assert loaded[route].fired == fresh[route].fired


@triton.jit
def times(x, out, FACTOR: tl.constexpr):
    tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) * FACTOR)


@triton.jit
def plus(x, out, FACTOR: tl.constexpr):
    tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + FACTOR)


def run_triton(route, folder, kernels):
    results = []
    ascend_compiler.report(reset=True)
    for kernel, factor in kernels:

        def launch(x, kernel=kernel, factor=factor):
            out = torch.empty_like(x)
            kernel[(1,)](x, out, FACTOR=factor)
            return out + 1

        torch._dynamo.reset()
        settings = {"route": route, "cache_dir": folder}
        compiled = torch.compile(launch, backend="ascend", fullgraph=True, options=settings)
        results.append(compiled(torch.full((4,), 2.0).npu())[0].item())
    return results, ascend_compiler.report().compiled


def run_tritons(folder, second):
    kernels = [(times, 5), (plus, 5)]
    return on_each_route(run_triton, folder, kernels[::-1] if second else kernels)


def vendor_behaviours(route, folder):
    vendor, x = importlib.import_module(route), torch.ones(2).npu()

    def compiled(function, name):
        graph = fx.symbolic_trace(function)
        return Compiler(Options(route=route)).compile(graph, [x], Store(folder / route / name))

    torch.npu.set_compile_mode(jit_compile=True)
    for _ in ("fresh", "loaded"):
        assert compiled(lambda x: {"y": x + 1}, "shapes")[0](x)["y"].tolist() == [2, 2]
        assert compiled(lambda x: x + 1, "shapes")[0](x).tolist() == [2, 2]
        assert type(compiled(lambda x: [x + 1], "shapes")[0](x)) is list
    assert torch.npu.is_jit_compile_false()
    sized = torch.compile(
        lambda x: x + int(len(x) ** 0.5), backend="ascend", dynamic=True, options={"route": route}
    )
    assert sized(x).tolist() == [2, 2]

    generator = sys.modules[f"{route}._acl_concrete_graph.fx2acl_converter"].AclConcreteGraph
    failing = mock.patch.object(generator, "codegen", side_effect=ImportError("inside"))
    with failing, pytest.raises(Exception, match="inside"):
        compiled(lambda x: x + 1, "failed")
    graph_class = vendor.npu_fx_compiler._CompiledFxGraph
    with mock.patch.object(graph_class, "get_code", lambda self: lambda x: (x + 7,)):
        function, key = compiled(lambda x: x + 7, "runner")
        assert (function(x).tolist(), key) == ([8, 8], None)
    assert [path.name for path in (folder / route).iterdir()] == ["shapes"]

    built = []
    module = sys.modules[f"{route}._acl_concrete_graph.acl_graph"]
    settings = {"route": route, "enable_static_kernel": True, "static_kernel_sizes": [2, 4]}
    with mock.patch.object(module, "compile_static_kernel", lambda _, *a, **k: built.append(a[0])):
        for function in (lambda x: x.sin(), lambda x: x.add_(1)):
            for _ in ("fresh", "loaded"):
                torch._dynamo.reset()
                run = torch.compile(function, backend="ascend", dynamic=True, options=settings)
                for size in (2, 3, 4, 4):
                    run(torch.ones(size).npu())
    assert built == [2, 4, 2, 4]


def all_behaviours(folder):
    fresh, loaded = in_two_processes(run_tritons, folder / "triton")
    for route in ROUTES:
        assert fresh[route][0] == [11, 8]
        assert loaded[route] == ([8, 11], 0)
    for route in ROUTES[1:]:
        vendor_behaviours(route, folder)


def test_triton_kernels_outputs_failures_and_static_kernels(tmp_path):
    ascend_sim.run(all_behaviours, tmp_path)


@pytest.mark.parametrize(
    ("settings", "missing", "route"),
    [
        ({}, "", "passes"),
        ({"enable_npugraph_ex": False}, "", "passes"),
        ({"enable_npugraph_ex": True}, "", "npugraph_ex"),
        ({"enable_static_kernel": True}, "", "npugraph_ex"),
        ({"enable_npugraph_ex": True}, "npugraph_ex", "torchair"),
        ({"route": "npugraph_ex"}, "npugraph_ex", None),
    ],
)
def test_the_route_is_chosen_before_compiling(monkeypatch, settings, missing, route):
    monkeypatch.setattr(options, "find_spec", lambda name: name != f"torch_npu.dynamo.{missing}")
    if route is None:
        with pytest.raises(ValueError, match="built without npugraph_ex"):
            Options(**settings).chosen_route()
    else:
        assert Options(**settings).chosen_route() == route
