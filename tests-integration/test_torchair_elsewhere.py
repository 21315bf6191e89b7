"""TorchAir with data parallelism, quantised on several ranks, and on chips that it cannot serve."""

import json
import os
from unittest import mock

import pytest
from async_engines import async_engine, completions, serve_each
from drafters import Mtp, texts
from engines import UNCOMPILED, assert_greedy, engine, generate, prompts, reference, runner_of
from expert_models import assert_nearly_greedy, tiny
from graph_engines import INT4, INT8, OVERLAP, assert_whole
from quantisers import modelslim

import ascend_sim

pytestmark = [pytest.mark.simulator_only, pytest.mark.timeout(1500)]

BATCH, COUNTS = texts(3, 20, 126), (12, 7, 11)
TP2, DP2 = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}
EP = {"enable_expert_parallel": True}
DRAFTS = {"speculative_config": Mtp.config | {"num_speculative_tokens": 2}}
SECTION = {"enabled": True, "graph_batch_sizes": [3]} | OVERLAP
# vllm-ascend 0.11's command for DeepSeek on two nodes, with fewer ranks and without V3.2's indexer.
OLD_COMMAND = {
    "enable_prefix_caching": False,
    "additional_config": {
        "ascend_scheduler_config": {"enabled": True},
        "torchair_graph_config": {"enabled": True, "graph_batch_sizes": [3]},
    },
}
GATHERED, DISPATCHED = {"HcomAllGather", "HcomReduceScatter"}, {"MoeDistributeDispatchV2"}
# The model, the options, operators that its graphs must have, and whether they were stored already.
CASES = {
    "dp2": ("qwen3_moe", DP2, GATHERED, False),
    "dp2-tp2-ep": ("deepseek_v3", DP2 | TP2 | EP | OLD_COMMAND, {"HcomAllReduce"}, False),
    "dp2-ep-mtp": ("target", DP2 | EP | DRAFTS, DISPATCHED, False),
    "w8a8-dp2-ep": ("w8a8", DP2 | EP, DISPATCHED, False),
    "w8a8-dp2-ep-again": ("w8a8", DP2 | EP, DISPATCHED, True),
    "w8a8-small-buffer": ("w8a8", DP2 | EP | {"env": {"HCCL_BUFFSIZE": "4"}}, GATHERED, False),
    "dense-dp2": ("qwen3", DP2, set(), False),
    "w4a8-tp2": ("w4a8", TP2, {"HcomAllReduce", "QuantBatchMatmulV3"}, False),
}


async def _serve(model, options):
    defaults = UNCOMPILED | {
        "max_num_seqs": 3,
        "additional_config": {"torchair_graph_config": SECTION},
        "worker_extension_cls": "graph_engines.Reporting",
    }
    # One rank idle throughout, and then unequal batches.
    plans = [[0, 0, 0], [1, 0, 1]] if "data_parallel_size" in options else [[None] * 3]
    options = defaults | options
    with mock.patch.dict(os.environ, options.pop("env", {})), async_engine(model, **options) as llm:
        await llm.collective_rpc("forget_warm_up")
        rounds = [await completions(llm, BATCH, COUNTS, ranks) for ranks in plans]
        return rounds, await llm.collective_rpc("report_graphs")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("elsewhere")
    for name in ("qwen3", "qwen3_moe"):
        tiny(root / name, name)
    deepseek = tiny(root / "deepseek_v3", "deepseek_v3")
    modelslim([(deepseek, root / "w8a8", INT8), (deepseek, root / "w4a8", INT4)])
    Mtp(root, experts=True)
    cases = {name: (root / model, options) for name, (model, options, *_) in CASES.items()}
    env = {"TORCHAIR_CACHE_HOME": str(root / "cache")}
    return root, serve_each(_serve, cases, devices=4, env=env)


@pytest.mark.parametrize("name", CASES)
def test_ranks_decode_in_graphs(served, name):
    (root, result), (model, options, operators, stored) = served, CASES[name]
    rounds, reports = result(name)
    drafts = "speculative_config" in options
    for answers in rounds:
        tokens = [list(answer.token_ids) for answer in answers]
        if (meant := root / f"{model}-float").exists():
            assert_nearly_greedy(meant, tokens, BATCH)
        else:
            assert_greedy(reference(root / model), BATCH, tokens, 0.1 if drafts else 0.02)
    for found in map(json.loads, reports):
        assert_whole(found, layers=1 if drafts else 2)
        assert operators <= found["operators"][0].keys()
        assert (found["made"][0] == 0) == stored


def test_replicas_of_a_dense_model_keep_their_own_entries(served):
    """Each is rank 0 of its own world, and may have another amount of memory."""
    root, result = served
    result("dense-dp2")
    facts = {file: json.loads(file.read_text()) for file in root.rglob("configuration.json")}
    folders = [file.parent for file in facts if facts[file]["model"] == str(root / "qwen3")]
    entries = [entry.name for folder in folders for entry in folder.rglob("*.entry")]
    assert sorted(name.partition("-")[0] for name in entries) == ["rank0", "rank1"]


def serve_with_captured_graphs(model):
    from ascend_torchair_models.weight_format import cast_experts

    additional = {"torchair_graph_config": SECTION}
    with engine(model, additional_config=additional, max_num_seqs=3, **UNCOMPILED) as llm:
        with ascend_sim.count() as counts:
            tokens = generate(llm, prompts(3, 126), 6)
        runner = runner_of(llm)
        sizes = [graph.num_reqs for graph in runner.cudagraph_manager.graphs]
        return tokens, sizes, dict(counts.replayed), cast_experts(runner.get_model(), 29)


def test_the_300i_duo_decodes_in_captured_graphs_with_nz_experts(tmp_path):
    model = tiny(tmp_path, "qwen3_moe")
    tokens, sizes, replayed, not_nz = ascend_sim.run(serve_with_captured_graphs, model, chip="duo")
    assert_greedy(reference(model), prompts(3, 126), tokens)
    assert any("GroupedMatmul" in kernel for kernel in replayed)
    assert (sizes, not_nz) == ([3], 0)
