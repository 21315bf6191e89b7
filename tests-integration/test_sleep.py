"""A model with experts and tiled weights sleeps, wakes and is reloaded under its graphs."""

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

MIB = 1 << 20
KV_BYTES = 64 * MIB
EXPERTS = {
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 4,  # With fewer, rounding decides between experts that nearly tie.
    "moe_intermediate_size": 1024,  # The experts fill a segment that holds nothing else.
    "initializer_range": 0.08,
}
BATCH = prompts(3, 40, 130)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", **EXPERTS)


@pytest.fixture(scope="module")
def llm(model):
    # As nearly every launch script for Ascend has it.
    torch.npu.memory._set_allocator_settings("expandable_segments:True")
    try:
        with engine(
            model,
            max_num_seqs=3,
            kv_cache_memory_bytes=KV_BYTES,
            enable_sleep_mode=True,
            additional_config={"weight_nz_mode": 2},
            **UNCOMPILED,
        ) as llm:
            yield llm
    finally:
        torch.npu.memory._set_allocator_settings("expandable_segments:False")


@pytest.fixture(scope="module")
def tokens(llm, model):
    tokens = generate(llm, BATCH, 6)
    assert_greedy(reference(model), BATCH, tokens)
    return tokens


def free_memory():
    torch.npu.empty_cache()
    return torch.npu.mem_get_info()[0]


def layout(llm):
    import torch_npu

    runner = runner_of(llm)
    tensors = [*runner.model.parameters(), *runner.model.buffers()]
    return sorted(
        (each.data_ptr(), each.shape, torch_npu.get_npu_format(each))
        for each in tensors
        if each.is_npu
    )


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_weights_and_cache_and_waking_restores_the_tokens(llm, tokens, level):
    weights = sum(each.nbytes for each in runner_of(llm).model.parameters())
    places, awake = layout(llm), free_memory()
    llm.sleep(level)
    asleep = free_memory()
    llm.wake_up(["weights"])
    assert asleep - free_memory() >= weights
    if level == 2:
        experts = runner_of(llm).model.model.layers[0].mlp.experts.parameters()
        assert not max(experts, key=torch.numel).cpu().any()
        llm.collective_rpc("reload_weights")
    assert free_memory() - awake >= KV_BYTES - 2 * MIB
    llm.wake_up(["kv_cache"])
    assert abs(free_memory() - awake) <= 2 * MIB
    assert layout(llm) == places
    assert generate(llm, BATCH, 6) == tokens
    assert runner_of(llm).cudagraph_manager.eager_decode_steps == 0


def test_every_weight_is_among_what_sleeps(llm):
    sleeper = llm.llm_engine.model_executor.driver_worker.worker.sleep_mode_backend
    held = set().union(*(tensors for _, tensors in sleeper._find(["weights"])))
    for name, weight in runner_of(llm).model.named_parameters():
        assert weight.untyped_storage().data_ptr() in held, name


def test_waking_into_a_full_npu_says_so_and_can_be_tried_again(llm, tokens):
    llm.sleep(1)
    trainer = torch.empty(free_memory() - KV_BYTES, dtype=torch.uint8, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match="call wake_up again"):
        llm.wake_up()
    del trainer
    llm.wake_up()
    assert generate(llm, BATCH, 6) == tokens


def test_graphs_follow_new_weights(llm, tokens, model, tmp_path):
    other = checkpoint(tmp_path, "qwen3_moe", **EXPERTS | {"initializer_range": 0.06})
    places = layout(llm)
    for path in (other, model):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        llm.reset_prefix_cache()
        now = generate(llm, BATCH, 6)
        assert (now == tokens) == (path == model)
        assert_greedy(reference(path), BATCH, now)
    assert layout(llm) == places


def test_writing_tiled_weights_directly_is_refused_instead_of_ignored(llm, tokens):
    weights = [
        ("lm_head.weight", torch.zeros_like(runner_of(llm).model.lm_head.weight, device="cpu"))
    ]
    with pytest.raises(ValueError, match="reload_weights"):
        runner_of(llm).model.load_weights(weights)
    with pytest.raises(ValueError, match="weight_nz_mode"):
        llm.collective_rpc("reload_weights", args=(weights, None, False))
    assert generate(llm, BATCH, 6) == tokens
