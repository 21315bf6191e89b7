"""Experts and MLA on two and four ranks: tensor, expert and data parallel."""

from pathlib import Path

import pytest
from async_engines import async_engine, completions, serve_each
from engines import assert_greedy, prompts, reference
from expert_models import COUNTS, LENGTHS, assert_nearly_greedy, tiny
from quantisers import AWQ, PROJECTIONS, gptq_or_awq, modelslim

pytestmark = [pytest.mark.simulator_only, pytest.mark.timeout(1500)]

TP2, TP4 = {"tensor_parallel_size": 2}, {"tensor_parallel_size": 4}
DP2, EP = {"data_parallel_size": 2}, {"enable_expert_parallel": True}
# Steps with more than two requests have no graph, so one engine runs both ways.
FEW_GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "max_decode_cudagraph_capture_requests": 2}
COMPILED = {
    "compilation_config": {
        "max_decode_cudagraph_capture_requests": 2,
        "max_prefill_cudagraph_capture_tokens": 8,
    }
}
CASES = {
    "qwen3_moe-dp2": ("qwen3_moe", DP2),
    "qwen3_moe-tp4-ep": ("qwen3_moe", TP4 | EP),
    "deepseek_v2-tp2-ep": ("deepseek_v2", TP2 | EP),
    "deepseek_v2-tp4": ("deepseek_v2", TP4),
    "deepseek_v3-tp2": ("deepseek_v3", TP2),
    "deepseek_v3-dp2-tp2-ep": ("deepseek_v3", DP2 | TP2 | EP | COMPILED),
    "modelslim-tp2": ("modelslim", TP2),
    "modelslim-dp2-ep": ("modelslim", DP2 | EP),
    "awq-tp2": ("awq", TP2),
}


async def _serve(model, options):
    defaults = {
        "max_num_batched_tokens": 1024,  # more than dispatch takes
        "compilation_config": FEW_GRAPHS | {"mode": 0},
        "worker_extension_cls": "expert_models.Counting",
        "enable_prefix_caching": False,
    }
    # With data parallelism: one rank idle throughout, and then unequal batches.
    plans = [[0] * 6, [1, 0, 1, 1, 1, 0]] if "data_parallel_size" in options else [[None] * 6]
    with async_engine(model, **defaults | options) as llm:
        await llm.collective_rpc("begin_count")
        rounds = [await completions(llm, prompts(*LENGTHS), COUNTS, ranks) for ranks in plans]
        return rounds, (await llm.collective_rpc("end_count"))[0]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("parallel")
    folders = {
        kind: tiny(root / kind, kind) for kind in ("qwen3_moe", "deepseek_v2", "deepseek_v3")
    }
    rules = {PROJECTIONS: "W8A8", r"mlp.*_proj$": "W8A8_DYNAMIC", r"\d\.down_proj$": "W4A8_DYNAMIC"}
    modelslim([(folders["deepseek_v3"], root / "modelslim", rules)])
    folders["modelslim"] = str(root / "modelslim")
    folders["awq"] = gptq_or_awq(folders["qwen3_moe"], root / "awq", **AWQ)
    cases = {name: (folders[kind], options) for name, (kind, options) in CASES.items()}
    return folders, serve_each(_serve, cases, devices=4)


@pytest.mark.parametrize("name", CASES)
def test_tokens_are_those_of_transformers(served, name):
    (folders, result), (kind, options) = served, CASES[name]
    rounds, kernels = result(name)
    for answers in rounds:
        tokens = [list(answer.token_ids) for answer in answers]
        if Path(meant := f"{folders[kind]}-float").exists():
            assert_nearly_greedy(meant, tokens)
        else:
            assert_greedy(reference(folders[kind]), prompts(*LENGTHS), tokens)

    def ran(part, where):
        return any(part in kernel for kernel in kernels[where])

    assert ran("GroupedMatmul", "eager") and ran("GroupedMatmul", "replayed")
    dispatches = options.items() >= (DP2 | EP).items()
    assert ran("MoeDistributeDispatch", "replayed") == dispatches
    assert ran("MoeInitRouting", "replayed") != dispatches
    assert ran("MoeInitRouting", "eager")
