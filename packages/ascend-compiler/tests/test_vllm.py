"""The adapter, called directly. tests-integration/test_compiler.py runs it in engines."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch import fx, nn
from torch._dynamo.comptime import comptime
from torch._guards import TracingContext, tracing
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import ascend_compiler

pytest.importorskip("vllm")

from vllm import ir
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.config import CompilationConfig, VllmConfig
from vllm.config.utils import Range
from vllm.platforms import current_platform

from ascend_compiler.vllm import config, configure, layers
from ascend_compiler.vllm.compiler import AscendCompiler
from ascend_compiler.vllm.passes import AscendPassManager

RANGE = Range(1, 8)


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "WORLD" not in k})
    os.environ.pop("VLLM_USE_MEGA_AOT_ARTIFACT", None)


def vllm_config(ranks=1, replicas=1, drafts=0, sizes=(1, 2, 4, 8, 16), passes=None, **settings):
    return SimpleNamespace(
        additional_config={"ascend_compilation_config": settings},
        compilation_config=SimpleNamespace(
            cudagraph_capture_sizes=sizes, inductor_compile_config=passes or {}
        ),
        parallel_config=SimpleNamespace(local_world_size=ranks, data_parallel_size_local=replicas),
        scheduler_config=SimpleNamespace(max_num_seqs=4),
        num_speculative_tokens=drafts,
    )


def compiler_config(**changes):
    manager = AscendPassManager()
    manager.configure(vllm_config(**changes))
    return {current_platform.pass_key: manager}


def adapter(folder, rank=0, disabled=False):
    compiler = AscendCompiler()
    compiler.compile_factors(vllm_config())
    compiler.initialize_cache(f"{folder}/rank_{rank}_0/backbone", disabled, "backbone")
    return compiler


def captured(function, *args):
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(*args)
    return graphs[0]


def test_a_handle_loads_on_another_rank_from_a_moved_folder(tmp_path):
    graph, x = fx.symbolic_trace(lambda x: x * 1 + 1), torch.ones(1)
    code = graph.code
    _, handle = adapter(tmp_path / "a").compile(graph, [x], compiler_config(), RANGE, "key")
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert adapter(tmp_path / "b", rank=1).load(handle, graph, [x], 0, RANGE)(x).item() == 2
    assert (ascend_compiler.report().compiled, ascend_compiler.report().loaded) == (1, 1)
    assert graph.recompile().src == code

    shutil.rmtree(tmp_path / "b")
    assert adapter(tmp_path / "b").load(handle, graph, [x], 0, RANGE)(x).item() == 2


def test_calls_in_any_order_miss_and_write_nothing(tmp_path):
    graph, x = fx.symbolic_trace(lambda x: x + 1), torch.ones(1)
    assert adapter(tmp_path).load(None, graph, [x], 0, RANGE) is None
    assert AscendCompiler().load(("key", "[]"), graph, [x], 0, RANGE) is None
    disabled = adapter(tmp_path, disabled=True)
    assert disabled.load(("key", "[]"), graph, [x], 0, RANGE) is None
    for compiler in (AscendCompiler(), disabled):
        function, handle = compiler.compile(graph, [x], compiler_config(), RANGE)
        assert (function(x).item(), handle) == (2, None)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="get_pass_manager_cls must return"):
        AscendCompiler().compile(graph, [x], {}, RANGE)


def test_inputs_of_another_fake_mode():
    graph = fx.symbolic_trace(lambda x, y: x - y)
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.ones(2)
    with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv()))):
        function, _ = AscendCompiler().compile(graph, [x, x], compiler_config(), RANGE)
    assert function(torch.ones(2), torch.zeros(2)).tolist() == [1, 1]


def sin_to_cos(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default


def test_factors_cover_passes_route_chip_and_cann():
    custom = {current_platform.pass_key: CallableInductorPass(sin_to_cos)}
    variants = [{}, {"fuse_norm_quant": False}, {"route": "torchair"}, {"passes": custom}]
    factors = [AscendCompiler().compile_factors(vllm_config(**variant)) for variant in variants]
    assert len({each["passes"] for each in factors}) == len(variants)
    assert {"route", "chip", "cann", "torch_npu", "triton", "ascend_compiler"} <= factors[0].keys()

    graph, x = fx.symbolic_trace(lambda x: x.sin()), torch.zeros(1)
    function, _ = AscendCompiler().compile(graph, [x], compiler_config(passes=custom), RANGE)
    assert function(x).item() == 1


def test_static_kernels_are_for_decode_sizes_only():
    def sizes(**changes):
        options = config.options_from(vllm_config(enable_static_kernel=True, **changes))
        return options.static_kernel_sizes

    assert sizes() == (1, 2, 4)
    assert sizes(drafts=2) == (4, 8)
    with pytest.raises(ValueError, match="needs a graph capture size from 1 to 4"):
        sizes(sizes=None)


def test_local_world_size_follows_each_engine_unless_the_user_set_it():
    compiler_config(ranks=2)
    assert "LOCAL_WORLD_SIZE" not in os.environ
    for ranks, replicas, size in ((2, 1, "2"), (4, 2, "8")):
        compiler_config(ranks=ranks, replicas=replicas, enable_static_kernel=True)
        assert os.environ["LOCAL_WORLD_SIZE"] == size
    os.environ["LOCAL_WORLD_SIZE"] = "16"
    compiler_config(ranks=2, enable_static_kernel=True)
    assert os.environ["LOCAL_WORLD_SIZE"] == "16"


def unresolved(settings, **compilation):
    """A config as `apply_config_platform_defaults` sees it."""
    return SimpleNamespace(
        additional_config={"ascend_compilation_config": settings},
        compilation_config=CompilationConfig(backend="ours", **compilation),
        optimization_level=VllmConfig.optimization_level,
    )


def test_configure_fills_only_what_is_unset(monkeypatch):
    warnings = []
    monkeypatch.setattr(config.logger, "warning", lambda text, *args: warnings.append(text % args))
    configure(default := unresolved({"enable_npu_graph_ex": True}))
    assert "Did you mean enable_npugraph_ex?" in warnings[0]
    assert default.compilation_config.ir_enable_torch_wrap is True
    assert "vllm::unified_attention_with_output" in default.compilation_config.splitting_ops
    assert "vllm::unified_kv_cache_update" not in default.compilation_config.splitting_ops

    configure(chosen := unresolved({}, splitting_ops=[], ir_enable_torch_wrap=False))
    assert chosen.compilation_config.splitting_ops == []
    assert chosen.compilation_config.ir_enable_torch_wrap is False

    configure(unresolved({"fuse_rope": False}, mode=0))
    assert "compilation is off" in warnings[1]
    with pytest.raises(ValueError, match="fuse_rope"):
        configure(unresolved({"fuse_rope": "perhaps"}))
    os.environ["VLLM_USE_MEGA_AOT_ARTIFACT"] = "1"
    with pytest.raises(ValueError, match="unset it"):
        configure(unresolved({}))


@pytest.mark.parametrize(("variance_size", "count"), [(None, 1), (32, 0)])
def test_ir_operators(fired, variance_size, count):
    def layer(x, residual, weight, positions, table):
        x, residual = ir.ops.fused_add_rms_norm.torch_op(x, residual, weight, 0.1, variance_size)
        q, k = x.view(3, 2, 32).split(1, 1)
        q, k = (ir.ops.rms_norm.torch_op(y, weight[:32], 0.2) for y in (q, k))
        return ir.ops.rotary_embedding.torch_op(positions, q, k, 32, table, False), residual

    inputs = (*torch.randn(2, 3, 64), torch.randn(64), torch.tensor([4, 0, 2]), torch.rand(5, 16))
    found = fired(layer, *inputs)
    assert found.pop("add_rms_norm", 0) == count
    assert found == {"rms_norm": 2, "qk_norm + rotary": 1}


@triton.jit
def times(x, out, FACTOR: tl.constexpr):
    tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) * FACTOR)


def test_triton_kernels_in_a_graph_from_vllms_own_cache(tmp_path, npu, monkeypatch):
    def launch(x):
        out = torch.empty_like(x)
        times[(1,)](x, out, FACTOR=5)
        return (out,)

    x = torch.ones(4, device=npu)
    graph = captured(launch, x)
    _, handle = adapter(tmp_path).compile(graph, [x], compiler_config(), RANGE)
    for table in ("id_to_kernel", "kernel_to_id", "constant_args"):  # as in a new process
        monkeypatch.setattr(kernel_side_table, table, {})
    kernel_side_table.add_kernel(object())
    with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv()))):
        loaded = adapter(tmp_path).load(handle, graph, [x], 0, RANGE)
        with pytest.raises(RuntimeError, match="without tracing the model"):
            adapter(tmp_path).compile(graph, [x], compiler_config(), RANGE)
    assert loaded(x)[0].tolist() == [5] * 4
    assert ascend_compiler.report().loaded == 1


TRACED = []


def count_trace(_):
    TRACED.append(None)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.Buffer(torch.randn(4))


class Layer(nn.Module):
    def __init__(self, table, factor=2.0, activation=torch.sin, width=4):
        super().__init__()
        self.table, self.factor, self.activation = table, factor, activation
        self.weight = nn.Parameter(torch.randn(width), requires_grad=False)

    def forward(self, x):
        comptime(count_trace)
        return self.activation(x * self.weight + self.table.values) * self.factor


def test_layers_are_reused_only_when_nothing_differs():
    local, other = Table(), Table()
    stack = nn.ModuleList(
        [
            *(Layer(table) for table in (local, other, local, other, local, other, local)),
            Layer(local, factor=3.0),
            Layer(local, activation=torch.cos),
            Layer(local, width=1),
            Layer(Table()),
        ]
    )

    def model(x):
        for layer in stack:
            x = layer(x)
        return x

    x, forward, graphs = torch.randn(4), Layer.forward, []
    TRACED.clear()
    with layers.regions(stack):
        actual = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)(x)
    assert torch.equal(actual, model(x))
    assert Layer.forward is forward
    activations = graphs[0].graph.find_nodes(op="call_function", target=torch.sin)
    assert len(activations) == 10
    assert len(TRACED) == 6


class Idle(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, x):
        return x[:], self.weight


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Idle() for _ in range(4))
        self.aot_compile = self._compiled_callable = torch.compile(
            self.forward, backend="eager", fullgraph=True
        )

    def forward(self, x):
        for layer in self.layers:
            x, weight = layer(x)
            x = x + weight
        return x


def test_layers_that_cannot_be_regions_are_traced_as_usual():
    model = Stack()
    compiled = model._compiled_callable
    layers._on_first_trace(model)
    assert model._compiled_callable(torch.zeros(1)).item() == 4
    assert model._compiled_callable is model.aot_compile is compiled
