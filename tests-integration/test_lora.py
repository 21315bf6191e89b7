"""Several adapters in one batch of a compiled engine with graphs, against peft."""

import shutil

import pytest
from adapters import LINEARS, adapter, assert_each_follows_its_adapter, base
from engines import assert_greedy, checkpoint, engine, generate, prompts, runner_of

import ascend_sim

TABLES = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"), "qwen3", head_dim=32, num_hidden_layers=3)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [
        base(model),
        adapter(model, folder, 1, LINEARS, rank=8),
        adapter(model, folder, 2, ["q_proj", "v_proj", "up_proj"], rank=4),
        adapter(model, folder, 3, [*TABLES, "down_proj"], rank=8),
    ]


@pytest.fixture(scope="module")
def llm(model):
    with engine(
        model,
        max_num_seqs=4,
        max_num_batched_tokens=32,
        enable_lora=True,
        max_loras=2,
        max_cpu_loras=4,
        max_lora_rank=8,
        lora_target_modules=LINEARS + TABLES,
        enable_sleep_mode=True,
    ) as llm:
        yield llm


def test_more_adapters_than_slots_share_batches(llm, adapters):
    same = prompts(9) * 4
    answers = assert_each_follows_its_adapter(llm, same, adapters, [6] * 4)
    assert len(set(map(tuple, answers))) == 4
    mixed = [adapters[number] for number in (3, 0, 1, 2, 3, 1, 0)]
    batch = prompts(40, 3, 17, 1, 8, 33, 5, seed=1)
    assert_each_follows_its_adapter(llm, batch, mixed, [3, 9, 5, 7, 4, 2, 8])
    manager = runner_of(llm).cudagraph_manager
    assert manager.eager_decode_steps == manager.eager_prefill_steps == 0


@pytest.mark.simulator_only
def test_decoding_launches_nothing_outside_graphs_and_adapters_cost_only_when_used(llm, adapters):
    def decode_costs(chosen):
        costs = []
        for count in (3, 3, 5):  # The first run loads the adapters.
            with ascend_sim.count() as counts:
                assert_each_follows_its_adapter(llm, prompts(4, 5), chosen, [count] * 2)
            costs.append(counts)
        *_, short, long = costs
        assert long.launches.total() == short.launches.total()
        return (long.replayed.total() - short.replayed.total()) // 2

    layers, linears, launches = 3, 4, 3
    extra = decode_costs(adapters[1:3]) - decode_costs([adapters[0]] * 2)
    assert extra == layers * linears * launches


def test_loading_others_mid_request_does_not_take_its_adapter_away(llm, adapters):
    from vllm import SamplingParams

    core, (prompt,) = llm.llm_engine, prompts(6, seed=3)
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=10)
    core.add_request("a", {"prompt_token_ids": prompt}, params, lora_request=adapters[1].request)
    for _ in range(4):
        core.step()
    for other in adapters[2:]:
        assert core.add_lora(other.request)
    while core.has_unfinished_requests():
        outputs = core.step()
    assert_greedy(adapters[1].judge, [prompt], [list(outputs[0].outputs[0].token_ids)])


def test_a_broken_adapter_cannot_reach_other_requests(llm, adapters, tmp_path):
    from safetensors.torch import load_file, save_file
    from vllm.lora.request import LoRARequest

    folder = shutil.copytree(adapters[1].request.lora_path, tmp_path / "broken")
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file({name: weight * 1e30 for name, weight in weights.items()}, file)
    assert llm.llm_engine.add_lora(LoRARequest("broken", 9, str(folder)))
    assert_each_follows_its_adapter(llm, prompts(5, 6), [adapters[0], adapters[2]], [4, 4])


def test_adapters_and_graphs_outlive_sleep_and_reload(llm, adapters):
    batch = prompts(5, 6, 7, seed=4)
    before = assert_each_follows_its_adapter(llm, batch, adapters[:3], [5] * 3)
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        assert assert_each_follows_its_adapter(llm, batch, adapters[:3], [5] * 3) == before
    assert generate(llm, batch[:1], 5) == before[:1]
