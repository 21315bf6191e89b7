"""ascend-compiler inside real engines."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from engines import assert_greedy, checkpoint, engine, generate, prompts, reference
from vllm import distributed
from vllm.compilation.counter import compilation_counter
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config

import ascend_compiler
import ascend_sim
from ascend_compiler.vllm.passes import AscendPassManager
from ascend_core import mismatch

LAYERS = 8  # more than any kernel runs outside the layers in one step
PER_LAYER = {"aclnnAddRmsNorm": 2, "aclnnMatmul": 4, "rope_kernel": 1, "aclnnSwiGlu": 1}
DECODE_ONLY = {"cudagraph_mode": "FULL_DECODE_ONLY"}


@pytest.fixture(autouse=True)
def _empty_report():
    ascend_compiler.report(reset=True)


def check_tokens(llm, model):
    inputs = prompts(1, 7, 170)
    assert_greedy(reference(model), inputs, generate(llm, inputs, 5))


def kernels_per_layer(llm):
    """In the decode graph, with attention under one name."""
    with ascend_sim.count() as counts:
        generate(llm, prompts(3, 4), 4)
    runs = counts.replayed["aclnnSwiGlu"]  # layers x steps
    return {
        "attention" if "Attention" in name else name: count // runs
        for name, count in counts.replayed.items()
        if count >= runs
    }


@pytest.mark.parametrize(("family", "keeps_its_trace"), [("qwen3", True), ("llama", False)])
def test_nine_kernels_a_layer_and_a_warm_start_compiles_nothing(tmp_path, family, keeps_its_trace):
    model = checkpoint(tmp_path, family, num_hidden_layers=LAYERS, head_dim=128)
    with engine(model, max_num_seqs=2, compilation_config=dict(DECODE_ONLY)) as llm:
        cold = ascend_compiler.report(reset=True)
        check_tokens(llm, model)
        assert kernels_per_layer(llm) == PER_LAYER | {"attention": 1}
    # The pieces before, between and after the attention calls.
    assert (cold.compiled, cold.loaded, cold.reused) == (3, 0, LAYERS - 2)
    assert cold.fired["rotary + KV write"] == LAYERS
    assert cold.fired["qk_norm + rotary"] == LAYERS * (family == "qwen3")

    with (
        compilation_counter.expect(num_aot_artifacts_loaded=int(keeps_its_trace)),
        engine(model, max_num_seqs=2, compilation_config=dict(DECODE_ONLY)) as llm,
    ):
        check_tokens(llm, model)
    warm = ascend_compiler.report()
    assert (warm.compiled, warm.loaded, warm.fired) == (0, 3, cold.fired)


def on_npugraph_ex(model):
    settings = {"enable_npugraph_ex": True, "fuse_qknorm_rope": False}
    options = {
        "additional_config": {"ascend_compilation_config": settings},
        "max_num_seqs": 2,
        "compilation_config": {"compile_sizes": [2], "cudagraph_mode": "PIECEWISE"},
    }
    reports = []
    for _ in ("cold", "warm"):
        with engine(model, **options) as llm:
            check_tokens(llm, model)
        reports.append(ascend_compiler.report(reset=True))
    return reports


def on_rank(rank, model):
    """Which fused kernels a row-parallel layer launches, for a prefill and for a decode step."""
    torch.npu.set_device(rank)
    torch.manual_seed(rank)
    with set_current_vllm_config(config := VllmConfig(ModelConfig(model, dtype="float16"))):
        distributed.init_distributed_environment(2, rank, f"file://{model}/store", rank, "hccl")
        distributed.initialize_model_parallel(2)
        (manager := AscendPassManager()).configure(config)

    def layer(x, weight):
        summed = distributed.tensor_model_parallel_all_reduce(F.linear(x, weight))
        return summed, distributed.tensor_model_parallel_reduce_scatter(F.linear(x, weight), 0)

    def backend(graph, inputs):
        return manager.compiler().compile(graph, inputs, None)[0]

    found = []
    for tokens in (1024, 8):
        inputs = torch.randn(tokens, 256).half().npu(), torch.randn(16, 256).half().npu()
        with ascend_sim.count() as counts:
            actual = torch.compile(layer, backend=backend, fullgraph=True, dynamic=False)(*inputs)
        assert list(map(mismatch, actual, layer(*inputs))) == [None, None]
        found.append(sum("MatmulAll" in name or "MatmulReduce" in name for name in counts.launches))
    return found


def in_a_child(model):
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as ranks:
        fused = list(ranks.map(on_rank, (0, 1), (model, model)))
    return fused, on_npugraph_ex(model)


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    """Ranks and npugraph_ex need a fresh process, and share one because importing vLLM is slow."""
    model = checkpoint(tmp_path_factory.mktemp("compiler"), "qwen3", head_dim=128)
    return ascend_sim.run(in_a_child, model, chip="a2", devices=2)


@pytest.mark.simulator_only
def test_vllms_collectives_overlap_their_matmuls_in_prefill_only(child):
    assert child[0] == [[2, 0], [2, 0]]


@pytest.mark.simulator_only
def test_ascend_compilation_config_with_a_fixed_size_and_piecewise_graphs(child):
    cold, warm = child[1]
    assert (cold.compiled, warm.compiled, warm.loaded) == (6, 0, 6)
    assert "rotary + KV write" not in cold.fired
