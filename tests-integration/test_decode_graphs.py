"""What the decode graphs hold, which one a step takes, and the memory they are given."""

import pytest
import torch
from engines import (
    UNCOMPILED,
    assert_greedy,
    checkpoint,
    engine,
    generate,
    prompts,
    reference,
    runner_of,
)

import ascend_sim


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return checkpoint(folder, "qwen3", head_dim=128, max_position_embeddings=2048)


def test_our_attention_serves_short_contexts_and_the_vendors_long_ones(model, monkeypatch):
    from ascend_attn_select.paged import DecodeChoice
    from ascend_platform.attention import metadata

    def on_this_chip(shape, device, group):
        return DecodeChoice("triton" if shape.context <= 1024 else "vendor", 1, "")

    monkeypatch.setattr(metadata, "choose_decode", on_this_chip)
    with engine(model, max_model_len=2048, max_num_seqs=2, **UNCOMPILED) as llm:
        batch = prompts(1020, 9)
        with ascend_sim.count() as counts:
            outputs = generate(llm, batch[:1], 10)
        assert_greedy(reference(model), batch, outputs + generate(llm, batch[1:], 5))
    # Of nine decode steps, those at lengths 1021 to 1024 need no re-binding in the two layers.
    assert counts.replayed["attend_pages"] == 4 * 2
    assert counts.task_updates == 5 * 2
    for fused in ("aclnnAddRmsNorm", "aclnnSwiGlu", "aclnnRopeWithSinCosCache"):
        assert sum(n for name, n in counts.replayed.items() if name.startswith(fused)) >= 9 * 2


def _zero_copy_engine_sized_by_profiling(model, batch):
    from ascend_uva_buffer import default_mode

    sizing = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.5}
    with engine(model, env={"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}, **sizing) as llm:
        outputs = generate(llm, batch, [12, 3, 20, 6, 9, 9, 4, 15])
        worker = llm.llm_engine.model_executor.driver_worker.worker
        free, total = torch.npu.mem_get_info()
        cache = sum(layer.nbytes for layer in runner_of(llm).kv_caches)
        shares = (total - free) / total, cache / total
        return default_mode().zero_copy, outputs, worker.cudagraph_memory_estimate, shares


def test_zero_copy_buffers_and_a_kv_cache_that_leaves_room_for_graphs(model):
    batch = prompts(3, 127, 40, 200, 5, 128, 17, 2)
    zero_copy, outputs, for_graphs, (used, cache) = ascend_sim.run(
        _zero_copy_engine_sized_by_profiling,
        model,
        batch,
        env={"PYTORCH_NPU_ALLOC_CONF": "pinned_mem_register:True"},
    )
    assert zero_copy
    assert_greedy(reference(model), batch, outputs)
    assert for_graphs > 40 << 20  # more than is kept without graphs
    assert 0.4 < cache < used <= 0.5
