import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import fx

import ascend_compiler
import ascend_sim
from ascend_compiler import Pattern, keys
from ascend_compiler.compiler import Compiler
from ascend_compiler.options import Options
from ascend_core import Store


def plus_one(x):
    return x + 1


def outcome(folder, function=plus_one, x=None, **options):
    """Compiles as a new process would, checks the result, and says whether the cache had it."""
    x = torch.ones(2) if x is None else x
    ascend_compiler.report(reset=True)
    compiled, _ = Compiler(Options(**options)).compile(
        fx.symbolic_trace(function), [x], Store(folder)
    )
    assert torch.equal(compiled(x), function(x))
    return "loaded" if ascend_compiler.report().loaded else "compiled"


def test_the_key_covers_graph_inputs_options_and_patterns(tmp_path):
    def doubling(factor):
        return Pattern(
            "p", torch.cos, lambda x: x * 2, (torch.ones(1),), lambda x: x.dim() > factor
        )

    variants = [
        {},
        {"function": lambda x: x + 1.0},
        {"function": lambda x: x * 100},
        {"x": torch.ones(3)},
        {"x": torch.ones(4)[::2]},
        {"x": torch.ones(2).half()},
        {"x": torch.ones(2).npu()},
        {"fuse_rope": False},
        {"patterns": [doubling(1)]},
        {"patterns": [doubling(2)]},
    ]
    assert {outcome(tmp_path, **variant) for variant in variants} == {"compiled"}
    assert {outcome(tmp_path, **variant) for variant in variants} == {"loaded"}
    assert outcome(tmp_path, lambda other_name: other_name + 1) == "loaded"


def test_the_key_covers_chip_cann_and_libraries(tmp_path, npu, monkeypatch):
    x, facts = torch.ones(2, device=npu), keys.fingerprint(npu)
    assert outcome(tmp_path, x=x) == "compiled"
    for name in ("chip", "cann", "driver", "torch", "torch_npu", "triton"):
        assert name in facts
        monkeypatch.setattr(keys, "fingerprint", lambda _, name=name: facts | {name: "other"})
        assert outcome(tmp_path, x=x) == "compiled"


FACTOR = 2


@torch.compiler.allow_in_graph
def hidden_from_dynamo(x):
    return x * FACTOR


def test_the_key_covers_functions_that_dynamo_does_not_enter(compare, monkeypatch):
    for factor, compiled in ((2, 1), (3, 1), (2, 0)):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        assert compare(lambda x: hidden_from_dynamo(x), torch.ones(2)).compiled == compiled


def test_a_models_own_tensors_are_never_stored(tmp_path):
    model = torch.nn.Linear(2, 2).requires_grad_(False)
    x = torch.ones(2)
    compiled, key = Compiler(Options()).compile(fx.symbolic_trace(model), [x], Store(tmp_path))
    model.weight.add_(1)
    assert torch.equal(compiled(x), model(x))
    assert key is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[: data.index(b"return")],
        lambda data: data.replace(b"v0, 1)", b"v0, 9)"),
        lambda data: data.replace(b"import torch\\n", b"raise SystemExit\\n"),
    ],
    ids=["empty", "cut mid-line", "cut before the return", "altered", "other code"],
)
def test_a_damaged_entry_is_never_run(tmp_path, damage):
    outcome(tmp_path)
    (path,) = tmp_path.iterdir()
    assert damage(path.read_bytes()) != path.read_bytes()
    path.write_bytes(damage(path.read_bytes()))
    assert [outcome(tmp_path), outcome(tmp_path)] == ["compiled", "loaded"]


def test_a_moved_cache_hits(tmp_path):
    outcome(tmp_path / "here")
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert outcome(tmp_path / "there") == "loaded"


def test_a_folder_that_cannot_be_written_only_warns(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert outcome(tmp_path / "file" / "cache") == "compiled"
    assert "Choose another cache_dir" in caplog.text


def test_disabled_it_writes_nothing(compare, tmp_path):
    compare(plus_one, torch.ones(2), cache=False)
    with torch.compiler.config.patch(force_disable_caches=True):
        compare(plus_one, torch.ones(2))
    assert not list(tmp_path.iterdir())


def test_a_failure_leaves_nothing_for_the_next_graph(tmp_path):
    failures = [ImportError("once")]

    def failing_once(x):
        if failures:
            raise failures.pop()
        return False

    options = Options(patterns=[Pattern("p", plus_one, torch.sin, (torch.ones(1),), failing_once)])
    compiler, store, x = Compiler(options), Store(tmp_path), torch.ones(1)
    first, second = fx.symbolic_trace(plus_one), fx.symbolic_trace(lambda x: x * 100)
    with pytest.raises(ImportError, match="once"):
        compiler.compile(first, [x], store)
    assert store.keys() == []
    for graph in (first, second):
        compiler.compile(graph, [x], store)
    assert Compiler(options).compile(first, [x], store)[0](x).item() == 2


def test_an_entry_holds_only_for_the_kernel_verdicts_it_was_made_with(compare, tmp_path):
    def gated(gate, up):
        return torch.nn.functional.silu(gate) * up

    store, inputs = Store(tmp_path / "graphs"), torch.randn(2, 3, 8)
    compare(gated, *inputs, cache_dir=store.folder)
    (key,) = store.keys()
    entry = json.loads(store.get(key))
    assert list(entry["verdicts"].values()) == [True]
    store.put(
        key, json.dumps(entry | {"verdicts": dict.fromkeys(entry["verdicts"], False)}).encode()
    )
    assert compare(gated, *inputs, cache_dir=store.folder).compiled == 1


def killed_while_writing(folder):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    outcome(folder)


def writer(folder, barrier):
    barrier.wait()
    for power in range(2, 6):
        outcome(folder, power_of(power))


def crashes_and_races(folder):
    processes = multiprocessing.get_context("fork")
    outcome(Path(folder, "warm-up"))

    killed = processes.Process(target=killed_while_writing, args=[Path(folder, "killed")])
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    assert len(list(Path(folder, "killed").iterdir())) == 1
    assert [outcome(Path(folder, "killed")) for _ in range(2)] == ["compiled", "loaded"]

    shared, barrier = Path(folder, "shared"), processes.Barrier(8)
    writers = [processes.Process(target=writer, args=[shared, barrier]) for _ in range(8)]
    for process in writers:
        process.start()
    for process in writers:
        process.join()
    assert [process.exitcode for process in writers] == [0] * 8
    assert len(list(shared.iterdir())) == 4
    assert {outcome(shared, power_of(power)) for power in range(2, 6)} == {"loaded"}


def power_of(power):
    return lambda x: x**power


def test_kill_9_and_eight_writers_leave_a_usable_cache(tmp_path):
    ascend_sim.run(crashes_and_races, tmp_path)


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda x, _: x.flatten()[:20].sin(), [((3, 4), 0), ((5, 6), 0)]),
        (lambda x, _: x.flatten()[:20].unsqueeze(0).sin(), [((5, 6), 0), ((3, 4), 0)]),
        (lambda x, eps: F.rms_norm(x, [4], x[0], eps), [((3, 4), 0.9), ((3, 4), 2.5)]),
    ],
)
def test_the_key_covers_what_tracing_assumed_of_sizes_and_numbers(compare, function, calls):
    for compiled in (1, 0):
        for shape, number in calls:
            assert compare(function, torch.randn(shape), number, dynamic=True).compiled == compiled


def test_the_key_covers_the_chip_when_the_graph_moves_its_inputs_there(npu, monkeypatch):
    fingerprint = keys.fingerprint
    for version in ("old", "new"):
        facts = {"npu": {"cann": version}, "cpu": {}}
        monkeypatch.setattr(keys, "fingerprint", lambda d, f=facts: fingerprint(d) | f[d.type])
        torch._dynamo.reset()
        torch.compile(lambda x: x.to("npu") + 1, backend="ascend")(torch.ones(2))
    assert ascend_compiler.report().compiled == 2


def above(x, limit):
    return x.dim() > limit


@pytest.mark.parametrize(
    "text",
    [
        "when = lambda x, limit=#: x.dim() > limit",
        "when = lambda x: all(size > # for size in x.shape)",
        "LIMIT = #; when = lambda x: all(size > LIMIT for size in x.shape)",
        "test = lambda x: x.dim() > # or test(x[None]); when = lambda x: test(x)",
        "from functools import partial; when = partial(above, limit=#)",
    ],
)
def test_the_key_covers_all_that_a_patterns_condition_reads(tmp_path, text):
    for expected in ("compiled", "loaded"):
        for limit in "12":
            exec(text.replace("#", limit), scope := {"above": above})
            pattern = Pattern("p", torch.cos, torch.sin, (torch.ones(1),), scope["when"])
            assert outcome(tmp_path, patterns=[pattern]) == expected


def test_an_entry_that_cannot_be_read_only_warns(tmp_path, caplog):
    outcome(tmp_path)
    (path,) = tmp_path.iterdir()
    path.unlink()
    path.mkdir()
    assert outcome(tmp_path) == "compiled"
    assert "cannot be read" in caplog.text
