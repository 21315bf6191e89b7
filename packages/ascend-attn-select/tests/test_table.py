import codecs
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ascend_attn_select import configure, scaled_dot_product_attention
from ascend_attn_select.table import Entry, Table, machine, merge, read_table, update_table

CPU = torch.device("cpu")
# Every later release must read this.
VERSION_1 = """{"format": "ascend-attn-select", "version": 1, "machines": {"a chip": {"a shape":
{"winner": "a/BNSD", "microseconds": {"a/BNSD": 1.5, "b/BSH": 2}, "rejected": {"c/BSND": "why"}}}}}
"""
ENTRY = Entry("a/BNSD", {"a/BNSD": 1.5, "b/BSH": 2}, {"c/BSND": "why"})


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1.encode(),
        codecs.BOM_UTF8 + VERSION_1.replace("\n", "\r\n").encode(),
        VERSION_1.encode("utf-16"),
    ],
)
def test_version_1_opens(table_path, data):
    table_path.write_bytes(data)
    assert read_table(table_path) == {"a chip": {"a shape": ENTRY}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1[:90], "not valid JSON"),
        ("", "not valid JSON"),
        ("[1]", "not an attention table"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "has version 2"),
        (VERSION_1.replace("1.5", '"fast"'), "damaged"),
        (VERSION_1.replace("1.5", "NaN"), "damaged"),
        (VERSION_1.replace("winner", "wimmer"), "damaged"),
        (VERSION_1.replace("c/BSND", "a/BNSD"), "damaged"),
    ],
)
def test_a_bad_table_is_reported_and_left(table_path, qkv, assert_attention, caplog, text, cause):
    table_path.write_text(text)
    for tensors in (qkv(), qkv(q_len=100)):
        assert_attention(scaled_dot_product_attention(*tensors), *tensors)
    assert table_path.read_text() == text
    assert caplog.text.count(cause) == 1


def test_another_machines_choices_are_kept_but_not_used(table_path, toy_kernel, qkv, caplog):
    scaled_dot_product_attention(*qkv())
    [key] = read_table(table_path)[machine(CPU)]
    foreign = {key: Entry("broken/BNSD", {}, {})}
    table_path.unlink()
    update_table(table_path, {"another chip": foreign})
    toy_kernel("broken", torch.zeros_like)
    configure()
    assert scaled_dot_product_attention(*qkv()).any()
    assert "tuned for other chips" in caplog.text
    assert read_table(table_path)["another chip"] == foreign


def test_a_table_that_cannot_be_written_costs_only_a_warning(tmp_path, qkv, caplog):
    (tmp_path / "file").touch()
    configure(table=tmp_path / "file" / "table.json")
    assert scaled_dot_product_attention(*qkv()).any()
    assert "this process only" in caplog.text


def test_writers_lose_nothing_and_agree(table_path):
    def write(number):
        table, mine = Table(table_path), Entry(f"k{number % 2}", {"k0": 1, "k1": 1}, {})
        table.add({machine(CPU): {"shared": mine, f"own {number}": mine}})
        return table.get(CPU, "shared").winner

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(write, range(12)))) == 1
    assert len(json.loads(table_path.read_text())["machines"][machine(CPU)]) == 13


def test_a_rejection_anywhere_outweighs_a_win():
    other = Entry("b/BSH", {"b/BSH": 3}, {"a/BNSD": "wrong"})
    merged = merge({"m": {"k": ENTRY}}, {"m": {"k": other}})["m"]["k"]
    assert merged == Entry("b/BSH", {"b/BSH": 2}, {"a/BNSD": "wrong", "c/BSND": "why"})
