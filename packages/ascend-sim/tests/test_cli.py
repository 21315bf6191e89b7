"""The command, the environment that it passes on, and the pytest plugin."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ascend_sim
from ascend_sim import settings

COMMAND = str(Path(sys.executable).with_name("ascend-sim"))
WORK = """
import ctypes, multiprocessing, pathlib, torch

def work():
    x, graph = torch.ones(4).pin_memory().to("npu", non_blocking=True), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.neg_()
    graph.replay()
    graph.replay()
    ctypes.CDLL("libopapi.so", ctypes.RTLD_GLOBAL)
    ctypes.CDLL(pathlib.Path(__file__).with_name("vendor.so")).launch()
    print(torch.npu.get_device_name(), x.exp().to("cpu", non_blocking=True).tolist(), flush=True)

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()
    raise SystemExit(7)
"""
VENDOR = """
int aclnnOwn(void *workspace, long size, void *executor, void *stream);
int launch(void) { return aclnnOwn(0, 0, 0, 0); }
"""


def outside(*command, **variables):
    """Run a command as a user would, in an environment that the simulator has not touched."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("ASCEND", "PYTHONPATH"))}
    return subprocess.run(command, env=clean | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed")
    (folder / "work.py").write_text(WORK)
    files = ["--report", folder / "report.json", "--trace", folder / "trace.json"]
    link = ["-shared", "-fPIC"]
    subprocess.run(
        ["cc", "-xc", "-", *link, "-o", folder / "vendor.so"], input=VENDOR, text=True, check=True
    )
    options = ["--chip", "A5", "--timing", "--library", folder / "vendor.so", *files]
    done = outside(COMMAND, *options, "python", folder / "work.py")
    return done, *(json.loads(file.read_text()) for file in files[1::2])


def test_children_are_simulated_and_it_is_said_once(timed):
    done, _, _ = timed
    assert done.stdout == "Ascend950PR_9579 [0.0, 0.0, 0.0, 0.0]\n" * 2
    assert done.stderr.count("SIMULATED") == 1
    assert done.returncode == 7


def test_the_report_adds_up_every_process(timed):
    _, report, _ = timed
    assert report["launches"] == {"aclnnExp": 2, "aclnnOwn": 2}
    assert report["copied_bytes"] == {"host_to_device": 32, "device_to_host": 32}
    assert (report["replays"], report["replayed"]) == (4, {"aclnnNeg": 4})
    assert [graph["contents"] for graph in report["graphs"]] == [{"aclnnNeg": 1}] * 2
    assert report["synchronisations"]["device"] >= 2
    assert len(report["processes"]) == 2


def test_the_trace_has_a_named_track_for_each_stream(timed):
    events = timed[2]["traceEvents"]
    tracks = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    where = {e["name"]: tracks[e["pid"], e["tid"]] for e in events if e["ph"] == "X"}
    assert where["aclnnExp"] == where["replay graph"] == "npu:0 stream 0"
    assert where["aclnnNeg"] != where["aclnnExp"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give a command"),
        ("no-such-program", "not a program on PATH"),
        ("--chip 910 true", "choose from"),
        ("--devices 0 true", "devices must be from 1 to 64"),
        ("--memory lots true", "could not parse"),
        ("--memory 64 true", "memory must be from 2MiB"),
        ("--fault oom true", "use oom:N"),
        ("--timing --fault wrong:add true", "needs arithmetic"),
        ("--report /no/such/folder/report.json true", "cannot write"),
        ("--library /no/such.so true", "no library at"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    done = outside(COMMAND, *arguments.split())
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


def test_installing_changes_nothing_for_other_processes():
    loaded = "import sys; print([name for name in sys.modules if 'ascend_sim' in name])"
    assert outside(sys.executable, "-c", loaded).stdout == "[]\n"


def test_a_program_that_never_imports_torch_loads_nothing_and_keeps_its_own_hooks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    loaded = "import sys; print('torch' in sys.modules, 'ascend_sim.shim' in sys.modules)"
    done = outside(COMMAND, "python", "-c", loaded, PYTHONPATH=str(tmp_path))
    assert done.stdout == "mine\nmine\nFalse False\n"  # ascend-sim's own interpreter runs it too.


@pytest.mark.parametrize("given", [{}, {"ASCEND_ATTN_DECODE": "triton"}])
def test_decode_attention_is_pinned_unless_the_user_chose(given):
    done = outside(COMMAND, "printenv", "ASCEND_ATTN_DECODE", **given)
    assert done.stdout.strip() == given.get("ASCEND_ATTN_DECODE", "vendor")


def test_an_installed_cann_is_kept_out(monkeypatch):
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", "/usr/local/Ascend/vendors")
    monkeypatch.setenv("ASCEND_HOME_PATH", "/usr/local/Ascend/cann")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/usr/local/Ascend/cann/lib64:/opt/lib")
    variables = ascend_sim.environment(chip="a2")
    assert not [value for value in variables.values() if "/usr/local/Ascend" in value]
    assert variables["LD_LIBRARY_PATH"] == "/opt/lib"


def test_a_cann_that_is_already_loaded_is_refused(tmp_path):
    program = (
        "import ctypes, pathlib, sys; from ascend_sim import elf;"
        "elf.write_library(path := pathlib.Path(sys.argv[1]), {}); ctypes.CDLL(path); import torch"
    )
    done = outside(COMMAND, "python", "-c", program, tmp_path / "libhccl.so")
    assert "A real libhccl.so is already loaded" in done.stderr


def test_on_hardware_only_what_needs_the_simulator_is_skipped(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nascend_sim = true")
    (tmp_path / "test_suite.py").write_text(
        "import os, pytest, ascend_sim\n"
        "def test_real(): assert 'ASCEND_SIM' not in ascend_sim.environment(devices=2)\n"
        "def test_other_chip(): assert 'ASCEND_SIM' in ascend_sim.environment(chip='duo')\n"
        "def test_fault():\n    with ascend_sim.inject('oom:1'): assert False\n"
        "def test_count():\n    with ascend_sim.count(): assert False\n"
        "@pytest.mark.simulator_only\ndef test_marked(): assert False\n"
    )
    program = (
        "import pathlib, pytest, sys; from ascend_sim import pytest_plugin as plugin;"
        "plugin.DRIVER_NODE = pathlib.Path(sys.argv[1]); pytest.main(sys.argv[1:], [plugin])"
    )
    done = outside(sys.executable, "-c", program, tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "2 passed, 3 skipped" in done.stdout


def test_run_refuses_what_it_cannot_send():
    with pytest.raises(ValueError, match="top level"):
        ascend_sim.run(lambda: None)
    with pytest.raises(TypeError, match="no such setting: chips"):
        settings.environment(chips="a2")
