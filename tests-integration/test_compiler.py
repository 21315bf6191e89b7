"""ascend-compiler inside real engines."""

import pytest
from engines import assert_greedy, checkpoint, engine, generate, prompts, reference
from vllm.compilation.counter import compilation_counter

import ascend_compiler
import ascend_sim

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
    with engine(model, compilation_config=dict(DECODE_ONLY)) as llm:
        cold = ascend_compiler.report(reset=True)
        check_tokens(llm, model)
        assert kernels_per_layer(llm) == PER_LAYER | {"attention": 1}
    # The pieces before, between and after the attention calls.
    assert (cold.compiled, cold.loaded, cold.reused) == (3, 0, LAYERS - 2)
    assert cold.fired["rotary + KV write"] == LAYERS
    assert cold.fired["qk_norm + rotary"] == LAYERS * (family == "qwen3")

    with (
        compilation_counter.expect(num_aot_artifacts_loaded=int(keeps_its_trace)),
        engine(model, compilation_config=dict(DECODE_ONLY)) as llm,
    ):
        check_tokens(llm, model)
    warm = ascend_compiler.report()
    assert (warm.compiled, warm.loaded, warm.fired) == (0, 3, cold.fired)


def on_npugraph_ex(model):
    settings = {"enable_npugraph_ex": True, "fuse_qknorm_rope": False}
    options = {
        "additional_config": {"ascend_compilation_config": settings},
        "compilation_config": {"compile_sizes": [2], "cudagraph_capture_sizes": [2, 4]},
    }
    reports = []
    for _ in ("cold", "warm"):
        with engine(model, **options) as llm:
            check_tokens(llm, model)
        reports.append(ascend_compiler.report(reset=True))
    return reports


def test_ascend_compilation_config_with_a_fixed_size_and_piecewise_graphs(tmp_path):
    # In a process of its own, because npugraph_ex cannot be unloaded.
    cold, warm = ascend_sim.run(on_npugraph_ex, checkpoint(tmp_path, "qwen3", head_dim=128))
    assert (cold.compiled, warm.compiled, warm.loaded) == (6, 0, 6)
    assert "rotary + KV write" not in cold.fired
