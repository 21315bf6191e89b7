import logging
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_core import Store, cache_root


@settings(derandomize=True, max_examples=60, deadline=None)
@given(data=st.binary(max_size=200), place=st.integers(min_value=0), cut=st.booleans())
def test_any_damage_reads_as_absent(tmp_path_factory, data, place, cut):
    store = Store(tmp_path_factory.mktemp("store") / "new")
    store.put("key", data)
    assert store.get("key") == data
    raw = bytearray(store.path("key").read_bytes())
    place %= len(raw)
    if cut:
        del raw[place:]
    else:
        raw[place] ^= 1
    store.path("key").write_bytes(raw)
    # Empty data has nothing to lose but the header's line end.
    assert store.get("key") is None or (data == b"" and place == len(raw))


def test_an_entry_under_another_name_is_not_believed(tmp_path, caplog):
    store = Store(tmp_path)
    store.put("a", b"1")
    store.path("a").rename(store.path("b"))
    with caplog.at_level(logging.WARNING):
        assert store.get("b") is None
    assert store.get("a") is None


def test_readers_never_see_a_partial_write(tmp_path):
    store, values = Store(tmp_path), [bytes([n]) * 100_000 for n in range(4)]
    store.put("key", values[0])
    writers = [
        threading.Thread(target=lambda v=v: [store.put("key", v) for _ in range(10)])
        for v in values
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert store.get("key") in values
    assert [path.name for path in tmp_path.iterdir()] == ["key.entry"]


def test_only_our_files_are_listed(tmp_path):
    store = Store(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    store.put("b", b"")
    store.put("a.1", b"")
    store.delete("absent")
    assert store.keys() == ["a.1", "b"]


@pytest.mark.parametrize("key", ["", "../up", "a/b", ".hidden", "x" * 201])
def test_a_key_cannot_leave_the_folder(tmp_path, key):
    with pytest.raises(ValueError, match="letters, digits"):
        Store(tmp_path).put(key, b"")


def test_cache_root_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_STACK_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_root() == tmp_path / "ascend-stack"
    monkeypatch.setenv("ASCEND_STACK_CACHE", str(tmp_path / "chosen"))
    assert cache_root() == tmp_path / "chosen"
