"""The benchmark's own logic, on a scripted engine. Nothing is timed, and no peer is installed."""

import inspect
import random
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "bench")
    import versus
    from engine_bench import cases, chart, folders, load, measure, server, sides, tables, targets

pytestmark = pytest.mark.simulator_only
BY_NAME = {case.name: case for case in cases.COMPARED}


class ScriptedEngine:
    """Gives every request `burst` tokens on each `burst`th step, but for the faults asked for."""

    def __init__(self, burst=1):
        self.burst, self.steps, self.left, self.admitted = burst, 0, {}, []
        self.stalled, self.cut_short = set(), set()
        self.largest_step = 0

    def add_request(self, name, prompt, params):
        self.left[name] = params["max_tokens"]
        self.admitted.append(len(prompt["prompt_token_ids"]))

    def abort_request(self, names):
        for name in names:
            del self.left[name]

    def step(self):
        self.steps += 1
        decoding = len(self.left) - len(self.admitted)
        self.largest_step = max(self.largest_step, decoding + sum(self.admitted))
        if self.steps % self.burst:
            return []
        self.admitted, outputs = [], []
        for name in [name for name in self.left if name not in self.stalled]:
            tokens = [0] * min(self.burst, self.left[name])
            self.left[name] -= len(tokens)
            finished = not self.left[name] or name in self.cut_short
            if finished:
                del self.left[name]
            completions = [SimpleNamespace(token_ids=tokens)]
            outputs.append(SimpleNamespace(request_id=name, outputs=completions, finished=finished))
        return outputs


def filled(case, burst=1):
    engine = ScriptedEngine(burst)
    running = load.Load(engine, dict, case, seed=0)
    running.fill()
    return engine, running


@pytest.mark.parametrize("burst", [1, 4])
@pytest.mark.parametrize("case", cases.COMPARED + cases.OURS_ONLY, ids=lambda case: case.name)
def test_a_window_makes_its_tokens_without_chunking_a_prompt(case, burst):
    engine, running = filled(case, burst)
    names = set(engine.left)
    assert case.steps <= running.advance(case.steps) / case.batch < case.steps + burst
    assert engine.largest_step <= cases.TOKEN_BUDGET
    if case.output is None:
        assert set(engine.left) == names and len(names) == case.batch
    running.drain()
    assert not engine.left


@pytest.mark.parametrize("case", cases.COMPARED + cases.OURS_ONLY, ids=lambda case: case.name)
def test_requests_fit_the_model_and_are_the_same_for_every_side(case):
    first, again, other = (list(islice(load.requests(case, seed), 20)) for seed in (1, 1, 2))
    assert first == again
    assert len({tuple(prompt[:4]) for prompt, _ in first + other}) == 40
    for prompt, output in first:
        assert case.prompt[0] <= len(prompt) <= case.prompt[1]
        assert len(prompt) + output <= case.engine.options.get("max_model_len", 2048)


def test_one_stalled_request_is_an_error():
    engine, running = filled(BY_NAME["batch-32"])
    engine.stalled = {next(iter(engine.left))}
    with pytest.raises(load.BenchError, match="1 running requests missed a step"):
        running.advance(2)


def test_a_stalled_engine_is_an_error():
    engine, running = filled(BY_NAME["batch-1"])
    engine.stalled = set(engine.left)
    with pytest.raises(load.BenchError, match="no token came"):
        running.advance(2)


def test_a_request_that_ends_early_is_an_error():
    engine, running = filled(BY_NAME["batch-32"])
    engine.cut_short = {next(iter(engine.left))}
    with pytest.raises(load.BenchError, match="tokens early"):
        running.advance(2)


def counted(launches, uploads, steps=1):
    return steps, {
        "launches": {"aclnnAdd": launches},
        "replayed": {"aclnnMatmul": 113 * steps, "aclnnArgMax": steps, "aclnnRmsNorm": 55 * steps},
        "replays": steps,
        "task_updates": 0,
        "copies": {"host_to_device": uploads},
        "synchronisations": {"event": steps},
    }


def test_counts_are_per_step_with_the_busiest_apart():
    result = measure.summarise([counted(2, 0), counted(8, 7), counted(2, 1, steps=2)])
    assert (result.counts["launches"], result.busiest["launches"]) == (3, 8)
    assert (result.counts["uploads"], result.busiest["uploads"]) == (2, 7)
    assert tables.per_layer(result.replayed, 28) == {"aclnnMatmul": 4, "aclnnRmsNorm": 2}
    row = tables.counts_table([BY_NAME["batch-1"]], {"batch-1": {"triton": result}}).splitlines()[2]
    cells = [cell.strip() for cell in row.strip("|").split("|")]
    assert cells == ["batch-1", "triton", "3 (8)", "1", "0", "2 (7)", "0", "0", "1", "169", "6"]


def outcome(triton, vendor, uploads=1):
    steady = measure.summarise([counted(3, 0), counted(3, uploads)])
    times = {"peer": [10, 20, 40], "triton": triton, "vendor": vendor}
    results = {"batch-32": {side: replace(steady, milliseconds=times[side]) for side in times}}
    results["batch-32"]["vendor"].busiest = steady.busiest | {"re-bindings": 28}
    timings = targets.step_timings([BY_NAME["batch-32"]], results)
    return timings, targets.verdicts(timings, results)


def test_ratios_pair_the_windows_of_one_round():
    timings, verdicts = outcome(triton=[3, 6, 16], vendor=[5, 10, 20])
    assert timings[0].ratios("triton") == [0.3, 0.3, 0.4]
    assert "| 0.30 (0.30-0.40) | 0.50 (0.50-0.50) | 0.33 / 0.5 |" in targets.timings_table(timings)
    assert not any(verdict.missed for verdict in verdicts)


def test_the_worst_miss_comes_last():
    _, verdicts = outcome(triton=[4, 8, 16], vendor=[9, 18, 36])
    assert [str(verdict) for verdict in verdicts if verdict.missed] == [
        "batch-32, triton: time over the peer's is 0.4, limit 0.33",
        "batch-32, vendor: time over the peer's is 0.9, limit 0.5",
    ]
    _, verdicts = outcome(triton=[4, 8, 16], vendor=[9, 18, 36], uploads=2)
    assert "uploads in the busiest step is 2, limit 1" in str(verdicts[-1])


def test_a_limit_of_zero_is_missed_by_any_count():
    assert targets.Verdict("", 0, 0).excess == 0
    assert targets.Verdict("", 1, 0).excess > targets.Verdict("", 1000, 1).excess


def test_start_up_is_judged_and_compile_time_only_reported():
    def starts(cold, warm):
        return [[{"wall": s, "compile": s / 2, "imports": 9} for s in (cold, warm)]]

    measured = {"peer": starts(60, 20), "triton": starts(24, 12), "vendor": starts(30, 10)}
    verdicts = targets.verdicts(list(targets.start_timings(measured, "wall")), {})
    assert [verdict.figure for verdict in verdicts] == [0.4, 0.5, 0.5, 0.6]
    assert "start-warm, triton" in str(verdicts[-1]) and verdicts[-1].missed


def test_every_side_goes_first_equally_often():
    orders = [measure.in_turn("abc", number) for number in range(6)]
    assert sorted(order[0] for order in orders) == list("aabbcc")
    assert all(sorted(order) == list("abc") for order in orders)


def test_sides_differ_only_in_their_own_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("VLLM_HOST_IP", "192.0.2.1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", "elsewhere")
    engine = cases.Engine({**cases.QWEN3_0_6B, "vocab_size": 8})
    peer = sides.Side("peer", Path(sys.executable), settings={"enable_cpu_binding": False})
    ours = sides.ours("vendor")
    assert peer.options(engine) | {"additional_config": {}} == ours.options(engine)
    variables = peer.environment(engine, tmp_path, tmp_path)
    assert variables | dict(ours.variables) == ours.environment(engine, tmp_path, tmp_path)
    assert (variables["VLLM_HOST_IP"], variables["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")
    assert not {"XDG_CACHE_HOME", "VLLM_CACHE_ROOT"} & variables.keys()


def test_a_half_made_folder_is_made_again_and_a_whole_one_is_not(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    made = []
    with pytest.raises(ZeroDivisionError):
        folders.made_once("peer", [1], lambda folder: 1 / 0)
    first, second, other = (folders.made_once("peer", [n], made.append) for n in (1, 1, 2))
    assert made == [first, other] and first == second != other


def test_a_side_that_cannot_start_is_reported_with_its_log(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho no such device\n")
    python.chmod(0o755)
    case = cases.Case("tiny", cases.Engine({**cases.QWEN3_0_6B, "vocab_size": 8}), 1)
    assert measure.measure([case], [sides.Side("broken", python)], measure.Method(1)) == ({}, False)
    assert "The broken side stopped. Its log ends:\nno such device" in capsys.readouterr().err


SCRIPTED_VLLM = """
from pathlib import Path
from types import SimpleNamespace
SamplingParams = dict

class LLM:
    def __init__(self, **options):
        cached = Path.home() / "compiled"
        compilation = SimpleNamespace(compilation_time=1 if cached.exists() else 20)
        cached.touch()
        self.llm_engine = ScriptedEngine()
        self.llm_engine.vllm_config = SimpleNamespace(compilation_config=compilation)
"""


def test_engines_run_in_their_own_processes_and_start_cold_then_warm(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text(SCRIPTED_VLLM + inspect.getsource(ScriptedEngine))
    (tmp_path / "vllm/sampling_params.py").write_text("class RequestOutputKind: DELTA = 1")
    case = cases.Case("tiny", cases.Engine({**cases.QWEN3_0_6B, "vocab_size": 8}), 3)
    both = [sides.Side(name, Path(sys.executable), chip=None) for name in "ab"]
    results, complete = measure.measure([case], both, measure.Method(3, cpu_time=True))
    assert complete and [len(r.milliseconds) for r in results["tiny"].values()] == [3, 3]
    assert [start["compile"] for start in measure.time_start(case.engine, both[0])] == [20, 1]


def test_server_flags():
    options = {"max_num_seqs": 4, "dtype": "half", "enforce_eager": False, "extra": {"a": True}}
    assert server.flags(options) == [
        *("--max-num-seqs", "4", "--dtype", "half", "--no-enforce-eager"),
        *("--extra", '{"a": true}'),
    ]


def test_cases_are_chosen_by_pattern():
    assert cases.matching(list(BY_NAME), ["Serve-1", "batch-?"]) == ["batch-1", "serve-1"]
    assert cases.matching(list(BY_NAME), []) == list(BY_NAME)
    with pytest.raises(ValueError, match="no case matches 'bach'; choose from batch-1"):
        cases.matching(list(BY_NAME), ["bach"])


def test_updating_the_manual_changes_only_its_tables(tmp_path):
    page, rng = tmp_path / "page.md", random.Random(0)
    page.write_text(versus.PAGE.read_text())
    versus.update_page(page, {"counts": "", "times": ""})
    bare = page.read_text()
    for _ in range(20):
        counts, times = ("".join(rng.choices("\\1g<>|\n -", k=30)) for _ in range(2))
        versus.update_page(page, {"counts": counts, "times": times})
        assert f"<!-- times -->\n{times}\n<!-- end -->" in page.read_text()
    versus.update_page(page, {"counts": "", "times": ""})
    assert page.read_text() == bare


def test_the_chart_shows_the_ratios_and_its_caveat(tmp_path):
    timings, _ = outcome(triton=[3, 6, 16], vendor=[5, 10, 20])
    chart.draw(timings, "the peer", tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert all(text in drawn for text in (">batch-32<", ">0.30<", ">0.50<", "not the speed"))
