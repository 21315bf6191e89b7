"""Who wins, what is remembered, and what happens in a graph."""

import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import ascend_attn_select as select
from ascend_attn_select import ParametersInvalid, Structure, timing
from ascend_attn_select import scaled_dot_product_attention as attention
from ascend_attn_select.conformance import check_kernel
from ascend_attn_select.selector import kernels_for, selector
from ascend_attn_select.table import Entry, machine, read_table

CPU = torch.device("cpu")


def entries(path):
    return [entry for section in read_table(path).values() for entry in section.values()]


class Clock:
    """Passes only when it is read or a slow kernel runs, so a busy machine changes no winner."""

    seconds = 0.0

    @classmethod
    def perf_counter(cls):
        cls.seconds += 1e-4
        return cls.seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock)


def slowly(out):
    Clock.seconds += 0.002
    return out


@pytest.fixture
def no_builtins():
    select.unregister_kernel("torch")


def test_the_fastest_wins_and_is_the_only_one_called(no_builtins, toy_kernel, qkv, table_path):
    slow, quick = toy_kernel("slow", slowly), toy_kernel("quick")
    attention(*qkv())
    before = len(slow), len(quick)
    attention(*qkv())
    assert (len(slow), len(quick)) == (before[0], before[1] + 1)
    [entry] = entries(table_path)
    assert entry.winner == "quick/BNSD"
    assert entry.microseconds["slow/BNSD"] > 2000


@pytest.mark.parametrize("spoil", [lambda x: x * torch.nan, lambda x: x * 1.01, torch.zeros_like])
def test_a_wrong_kernel_never_wins(no_builtins, toy_kernel, qkv, assert_attention, caplog, spoil):
    toy_kernel("wrong", spoil)
    toy_kernel("right", slowly)
    attention(*map(torch.zeros_like, qkv()))  # on which even the wrong one is right
    tensors = qkv()
    assert_attention(attention(*tensors), *tensors)
    assert "wrong/BNSD: wrong result" in caplog.text


def test_a_kernel_that_ignores_a_few_padded_keys_is_caught(qkv, table_path):
    def bind(problem):
        return lambda q, k, v, mask: torch.nn.functional.scaled_dot_product_attention(q, k, v)

    select.register_kernel(
        select.Kernel("careless", bind, dtypes=(torch.bfloat16,), structures=True)
    )
    tensors = qkv(batch=1, q_len=64, kv_len=2000, dtype=torch.bfloat16)
    attention(*tensors, Structure.of(key_lengths=[1990]))
    assert "wrong result" in entries(table_path)[0].rejected["careless/BNSD"]


def test_the_conformance_suite_finds_a_false_promise(toy_kernel):
    toy_kernel("boastful", lambda out: out + (out == 0), additive_masks=True, zeros_empty_rows=True)
    results = check_kernel(kernels_for(CPU)[-1], "cpu")
    assert {bool(each.fault) for each in results} == {True, False}
    assert all(r.problem.mask or r.problem.has_empty_rows for r in results if r.fault)


def test_what_changes_the_choice_changes_the_key(qkv, assert_attention, table_path):
    query, key, value = qkv()
    masks = [torch.rand(shape) < 0.5 for shape in ((24, 24), (2, 4, 24, 24))]
    calls = [(key, value, None), (key[:, :2], value[:, :2], None), (key, value[..., :32], None)]
    for arguments in calls + [(key, value, mask) for mask in masks]:
        out = attention(query, *arguments, enable_gqa=True)
        assert_attention(out, query, *arguments, enable_gqa=True)
    assert len(entries(table_path)) == 5


def test_running_out_of_memory_is_not_remembered(no_builtins, toy_kernel, qkv, table_path, caplog):
    failures = [torch.OutOfMemoryError("out of memory")]

    def fail_once(out):
        if failures:
            raise failures.pop()
        return out

    toy_kernel("quick", fail_once)
    toy_kernel("slow", slowly)
    attention(*qkv())
    assert "out of memory" in caplog.text
    assert not table_path.exists()
    attention(*qkv())
    assert entries(table_path)[0].winner == "quick/BNSD"


def test_a_lasting_shortage_is_retried_ever_more_rarely(toy_kernel, qkv, assert_attention):
    def fail(out):
        raise torch.OutOfMemoryError("out of memory")

    calls, tensors = toy_kernel("greedy", fail), qkv()
    for _ in range(60):
        out = attention(*tensors)
    assert len(calls) == 3
    assert_attention(out, *tensors)


def test_lengths_share_a_bucket_and_a_lone_kernel_is_not_timed(no_builtins, toy_kernel, qkv):
    calls = toy_kernel("only")
    for kv_len in range(40, 50):
        attention(*qkv(kv_len=kv_len))
    assert len(calls) == 10 + 1  # and one check


def test_a_winner_that_fails_elsewhere_in_its_bucket_gives_way(no_builtins, toy_kernel, qkv):
    def even_only(out):
        assert out.shape[2] % 2 == 0
        return out

    toy_kernel("quick", even_only)
    slow = toy_kernel("slow", slowly)
    attention(*qkv(q_len=24))
    slow.clear()
    attention(*qkv(q_len=23))
    assert len(slow) == 1


def test_a_new_kernel_gets_its_chance(no_builtins, toy_kernel, qkv, table_path):
    toy_kernel("slow", slowly)
    attention(*qkv())
    toy_kernel("quick")
    attention(*qkv())
    assert entries(table_path)[0].winner == "quick/BNSD"


def test_planning_is_spared_for_lengths_that_do_not_return(no_builtins, toy_kernel, qkv):
    planner, steady = toy_kernel("planner", plans_each_shape=True), toy_kernel("steady", slowly)
    tensors = qkv()
    attention(*tensors, Structure.of(key_lengths=[20]))
    planner.clear(), steady.clear()
    for _ in range(60):
        attention(*tensors, Structure.of(key_lengths=[19]))
    assert 0 < len(steady) < 40 and len(planner) == 60 - len(steady)


def test_one_outlier_does_not_decide(monkeypatch):
    times = {"steady": itertools.repeat(50), "jolted": iter([10, 10, 9000, 10, 10, 10])}
    monkeypatch.setattr(timing, "_microseconds", lambda device, run, repeats: next(times[run()]))
    entry, lasting = timing.race(CPU, {name: lambda name=name: name for name in times})
    assert (entry, lasting) == (Entry("jolted", {"steady": 50, "jolted": 10}, {}), True)


def test_tuning_leaves_the_random_generator_alone(device, qkv):
    tensors = qkv(device)
    state = torch.get_rng_state()
    attention(*tensors, is_causal=True)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_empty_registry_is_an_error(no_builtins, qkv):
    with pytest.raises(RuntimeError, match="No attention kernel is registered"):
        attention(*qkv())


def test_bad_settings_and_kernels_are_refused(monkeypatch, toy_kernel, qkv):
    with pytest.raises(ParametersInvalid, match="unregister it first"):
        toy_kernel("torch")
    with pytest.raises(ParametersInvalid, match="layouts"):
        toy_kernel("odd", layouts=("SBH",))
    select.configure(kernel="quick/BNSD")
    with pytest.raises(ParametersInvalid, match="use torch"):
        attention(*qkv())
    with monkeypatch.context() as patch, pytest.raises(ParametersInvalid, match="runtime, static"):
        patch.setenv("ASCEND_ATTN_MODE", "fast")
        select.configure()


def test_a_winner_written_by_hand_stands(toy_kernel, qkv, table_path):
    calls = toy_kernel("slow", slowly)
    attention(*qkv())
    data = json.loads(table_path.read_text())
    [section] = data["machines"].values()
    section.update({key: {"winner": "slow/BNSD"} for key in section})
    table_path.write_text(json.dumps(data))
    select.configure()
    calls.clear()
    attention(*qkv())
    assert len(calls) == 1


RANK = """
import os, sys
sys.modules["torch_npu"] = sys.modules["vllm"] = sys.modules["triton"] = None
import torch, torch.distributed as dist
import ascend_attn_select as select
from ascend_attn_select import probe, timing
from ascend_attn_select.selector import selector
timing._microseconds = probe.Probe.__init__ = None
query = torch.randn(2, 4, 24, 64)
select.scaled_dot_product_attention(query, query, query, select.Structure.of(key_lengths=[5, 9]))
dist.init_process_group("gloo", init_method=sys.argv[1], rank=0, world_size=2)
select.agree()
dist.destroy_process_group()
os._exit(0)  # A gloo thread that outlives the interpreter can abort the process.
"""


def test_a_second_process_times_nothing_and_ranks_agree(qkv, table_path, tmp_path, monkeypatch):
    """It has no torch_npu, vLLM or Triton either."""
    attention(*qkv(), Structure.of(key_lengths=[5, 9]))
    [(key, first)] = read_table(table_path)[machine(CPU)].items()
    select.configure(table=tmp_path / "other.json")
    selector().table.add({machine(CPU): {key: first._replace(winner=first.ranking[1])}})

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    meeting = f"file://{tmp_path}/meeting"
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    environment.pop("ASCEND_SIM", None)
    with subprocess.Popen([sys.executable, "-c", RANK, meeting], env=environment) as rank:
        timeout = dist.default_pg_timeout / 20
        dist.init_process_group("gloo", meeting, timeout, rank=1, world_size=2)
        try:
            select.agree()
        finally:
            dist.destroy_process_group()
    assert rank.returncode == 0
    assert selector().table.get(CPU, key).winner == first.winner
    assert entries(tmp_path / "other.json")[0].winner == first.winner


def capture(device, function):
    module = torch.get_device_module(device)
    graph = module.NPUGraph() if device.type == "npu" else module.CUDAGraph()
    with module.graph(graph):
        out = function()
    return graph, out


@pytest.mark.parametrize("warm", [False, True])
def test_graphs_follow_the_masks_later_contents(
    accelerator, qkv, assert_attention, table_path, warm
):
    tensors, mask = qkv(accelerator), Structure.of(causal=True).to_mask(24, 24, accelerator)
    structure = Structure.of(causal=True, key_lengths=[5 + warm, 20], key_starts=[19 - warm, 4])

    def layers():
        return attention(*tensors, mask), attention(*tensors, structure)

    if warm:
        layers()
    graph, outs = capture(accelerator, layers)
    assert table_path.exists() == warm
    mask.copy_(torch.rand(mask.shape) < 0.5)
    tensors[0].mul_(-1)
    graph.replay()
    assert_attention(outs[0], *tensors, mask)
    assert_attention(outs[1], *tensors, structure.to_mask(24, 24))
    assert_attention(layers()[1], *tensors, structure.to_mask(24, 24))


@pytest.mark.simulator_only
def test_a_wrong_vendor_operator_is_rejected(npu, qkv, assert_attention, table_path):
    import ascend_sim

    tensors = qkv(npu)
    with ascend_sim.inject("wrong:npu_fusion_attention"):
        assert_attention(attention(*tensors), *tensors)
    assert set(entries(table_path)[0].rejected) == {
        f"fused_attn_score/{layout}" for layout in ("BNSD", "BSND", "BSH")
    }


@pytest.mark.simulator_only
@pytest.mark.parametrize(
    "structure",
    [None, Structure.of(causal=True, window=5), Structure.of(causal=True, key_lengths=[5, 20])],
)
def test_a_settled_call_is_one_launch_and_no_wait(npu, qkv, structure):
    import ascend_sim

    select.configure(kernel="fused_infer_attn/BNSD")
    tensors = qkv(npu)
    attention(*tensors, structure)
    with ascend_sim.count() as counts:
        attention(*tensors, structure)
    assert (counts.launches.total(), counts.synchronisations.total(), counts.copies.total()) == (
        1,
        0,
        0,
    )


def npugraph_ex_steps():
    def layers(query, key, value, mask):
        out = attention(query, key, value, mask)
        return attention(out, key, value, Structure.of(causal=True, key_lengths=[5, 20]))

    select.configure(mode="static")
    compiled = torch.compile(layers, backend="npugraph_ex", fullgraph=True, dynamic=False)
    for _ in range(3):
        tensors = [*torch.randn(3, 2, 4, 24, 64).half().npu(), (torch.rand(24, 24) < 0.5).npu()]
        actual, expected = compiled(*tensors).cpu(), layers(*tensors).cpu()
        torch.testing.assert_close(actual, expected, atol=4e-3, rtol=4e-3)


def test_compiled_and_captured_by_npugraph_ex(npu):
    """In a process of its own, since torchair cannot start after npugraph_ex."""
    import ascend_sim

    ascend_sim.run(npugraph_ex_steps)
