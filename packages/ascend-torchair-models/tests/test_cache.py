import os
import random
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest

from ascend_torchair_models import cli
from ascend_torchair_models.cache import Cache, Program, cache_home, clear, has_graphs

FACTS = {"model": "qwen", "chip": "Ascend910B2", "ranks": 2}
PROGRAM = Program("kernel = print", ["positions"], None)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHAIR_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_a_count_is_kept_for_each_rank():
    cache = Cache.of(FACTS)
    assert cache.kv_bytes(0) is None
    cache.save_kv_bytes(0, 123)
    assert (cache.kv_bytes(0), cache.kv_bytes(1)) == (123, None)
    assert (cache.folder / ".kv_cache_bytes" / "0_kv_cache_bytes").read_text() == "123\n"


@pytest.mark.parametrize("size", [1.5e9, 0, -1, True, "7"])
def test_a_count_that_could_not_be_read_is_refused(size):
    cache = Cache.of(FACTS)
    cache.save_kv_bytes(0, 5)
    with pytest.raises(ValueError, match="positive int"):
        cache.save_kv_bytes(0, size)
    assert cache.kv_bytes(0) == 5


def test_a_reader_sees_the_old_count_or_the_new():
    cache = Cache.of(FACTS)
    cache.save_kv_bytes(0, 123)
    writer = threading.Thread(target=lambda: [cache.save_kv_bytes(0, 456) for _ in range(50)])
    with (cache.folder / ".kv_cache_bytes" / "0_kv_cache_bytes").open() as reading:
        writer.start()
        while writer.is_alive():
            assert cache.kv_bytes(0) in (123, 456)
        assert reading.read() == "123\n"
    assert cache.kv_bytes(0) == 456


def test_any_truncated_file_is_a_miss():
    cache, chance = Cache.of(FACTS), random.Random(0)
    program = Program("kernel = print", ["positions"], cache.new_workshop())
    (cache.folder / program.workshop / "graph.om").write_bytes(bytes(100))
    cache.save("graph", program)
    cache.save_kv_bytes(0, 1234567890)
    files = [path for path in cache.folder.rglob("*") if path.is_file()]
    assert len(files) == 4
    for file in files:
        whole = file.read_bytes()
        for length in (0, len(whole) - 1, *chance.sample(range(len(whole)), 8)):
            file.write_bytes(whole[:length])
            found = cache.load("graph"), cache.kv_bytes(0), cache.facts()
            right = zip(found, (program, 1234567890, FACTS), strict=True)
            assert [got for got, wanted in right if got != wanted] == [None]
        file.write_bytes(whole)


def test_a_killed_writer_leaves_whole_entries():
    script = f"""
from ascend_torchair_models.cache import Cache, Program
cache = Cache.of({FACTS})
while True:
    cache.save("graph", Program("#" * 2**22, [], None))
    cache.save_kv_bytes(0, 456)
    print(flush=True)
"""
    env = {name: os.environ[name] for name in ("PATH", "TORCHAIR_CACHE_HOME")}
    env["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=env) as child:
        child.stdout.readline()
        time.sleep(0.05)
        child.kill()
    cache = Cache.of(FACTS)
    assert child.returncode == -signal.SIGKILL
    assert len(cache.load("graph").code) == 2**22 and cache.kv_bytes(0) == 456


def test_another_users_code_is_not_loaded(monkeypatch):
    cache = Cache.of(FACTS)
    cache.save("graph", PROGRAM)
    assert cache.load("graph") == PROGRAM
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert cache.load("graph") is None


def test_only_graphs_count_as_graphs(home):
    assert not has_graphs()
    cache = Cache.of(FACTS)
    cache.save_kv_bytes(0, 1)
    (home / "stray").write_text("")
    assert not has_graphs()
    cache.save("graph", PROGRAM)
    assert has_graphs()


@pytest.mark.parametrize("change", [{"model": "other"}, {"chip": "Ascend910B4"}, {"ranks": 4}])
def test_each_configuration_has_its_own_count(change):
    Cache.of(FACTS).save_kv_bytes(0, 123)
    assert Cache.of(FACTS | change).kv_bytes(0) is None
    assert Cache.of(FACTS).kv_bytes(0) == 123


def test_clearing_removes_only_our_own(home, tmp_path):
    assert clear() == 0
    (real := tmp_path / "real").mkdir()
    home.symlink_to(real)
    cache = Cache.of(FACTS)
    cache.save("graph", PROGRAM)
    (home / "notes.txt").write_text("mine")
    (home / "ascend-graphs-notes").mkdir()
    assert clear() == 1
    cache.delete()
    assert sorted(path.name for path in real.iterdir()) == ["ascend-graphs-notes", "notes.txt"]


def test_the_root_is_read_at_each_call(home, tmp_path, monkeypatch):
    assert cache_home() == home
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHAIR_CACHE_HOME", "")
    assert Cache.of(FACTS).folder.parent == tmp_path / ".torchair_cache"
    monkeypatch.delenv("TORCHAIR_CACHE_HOME")
    assert clear() == 1


def test_the_command_lists_and_clears(capsys, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    Cache.of(FACTS).save("graph", PROGRAM)
    assert cli.main(["list"]) == 0
    assert "qwen  Ascend910B2  2 rank(s)  1 graph(s)" in capsys.readouterr().out
    assert cli.main(["clear"]) == 0
    assert "Removed 1" in capsys.readouterr().out and not Cache.all()


def test_the_command_copes_with_odd_folders(capsys, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    first, second = (Cache.of(FACTS | {"ranks": n}).folder / "configuration.json" for n in (1, 2))
    first.write_text("[1]")
    second.unlink()
    second.mkdir()
    assert cli.main(["list"]) == 0
    assert capsys.readouterr().out.count("? rank(s)  0 graph(s)") == 2
    denied = mock.patch("shutil.rmtree", side_effect=PermissionError(13, "Permission denied"))
    with denied, pytest.raises(SystemExit, match=r"Cannot clear .*Permission denied"):
        cli.main(["clear"])


def test_files_and_disabled_helpers_need_no_npu_library():
    script = """
import sys
from ascend_torchair_models import cache, cli, config, metadata, streams
cli.main(["list"])
with streams.stream_switch("side", enabled=False):
    assert streams.wait_tensor(1, 2, enabled=False) == 1
assert not {"torch_npu", "torchair", "vllm"} & sys.modules.keys()
"""
    env = {name: os.environ[name] for name in ("PATH", "TORCHAIR_CACHE_HOME")}
    env["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
