import pytest
import torch

from ascend_attn_select import attention_forward, configure, packed_attention, timing
from ascend_attn_select import scaled_dot_product_attention as attention
from ascend_attn_select.cli import main
from ascend_attn_select.table import read_table

SHAPE = "batch=2 heads=4 q=24 size=64 dtype=float32"


def test_tuned_shapes_are_the_ones_that_calls_look_up(tmp_path, qkv, table_path, monkeypatch):
    shapes = tmp_path / "shapes.txt"
    lines = [
        "# saved on Windows",
        f"{SHAPE} Layout=BSND",
        f"{SHAPE} order=bsnd causal",
        "",
        f"{SHAPE} lengths=5,20 tensor",
        "heads=4 q=24 size=64 dtype=float32 layout=TND lengths=4,20",
    ]
    shapes.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert main(["tune", "--device", "cpu", "--file", str(shapes)]) == 0
    tuned = table_path.read_text()

    configure()
    monkeypatch.setattr(timing, "_microseconds", None)
    by_token = [each.transpose(1, 2).contiguous() for each in qkv()]
    attention_forward(*by_token)
    attention(*(each.transpose(1, 2) for each in by_token), is_causal=True)
    attention(*qkv(), (torch.arange(24) < torch.tensor([[5], [20]]))[:, None, None])
    packed_attention(*(each[0] for each in by_token), [0, 4, 24])
    assert table_path.read_text() == tuned


def test_explain_gives_a_time_or_a_reason_for_each(toy_kernel, capsys):
    toy_kernel("wrong", torch.zeros_like)
    toy_kernel("halves", dtypes=(torch.float16,))
    toy_kernel("right")
    assert main(["explain", "--device", "cpu", SHAPE]) == 0
    lines = dict(line[2:].split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[1:])
    assert lines["torch/BNSD"].endswith(" us") and lines["right/BNSD"].endswith(" us")
    assert lines["wrong/BNSD"].startswith("rejected: wrong result")
    assert lines["halves/BNSD"] == "not run: it takes only float16"


def test_paged_decode_is_tuned_too(accelerator, capsys):
    assert main(["explain", "--device", str(accelerator), "heads=2 q=1 size=128 block=128"]) == 0
    assert "triton/1" in capsys.readouterr().out


def test_merge_and_show(tmp_path, table_path, capsys):
    parts = [str(tmp_path / name) for name in ("a.json", "b.json")]
    for part, extra in zip(parts, ("kv=24", "kv=100"), strict=True):
        main(["tune", "--device", "cpu", "--table", part, f"{SHAPE} {extra}"])
    assert main(["merge", *parts]) == 0
    capsys.readouterr()
    assert main(["show"]) == 0
    assert capsys.readouterr().out.count("torch/BNSD") == 2
    assert [len(each) for each in read_table(table_path).values()] == [2]


def test_check_fails_for_a_wrong_kernel(toy_kernel, capsys):
    toy_kernel("wrong", torch.zeros_like)
    assert main(["check", "--device", "cpu"]) == 1
    assert "wrong: 0 of" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune"], "Give a shape"),
        (["tune", "heads=4 q=2"], "lacks size"),
        (["tune", "heads=4 q=-2 size=8"], "whole numbers"),
        (["tune", "heads=4 q=2 size=8 colour=red"], "'colour' is unknown"),
        (["tune", "heads=4 q=2 size=8 dtype=int8"], "float16 or bfloat16"),
        (["tune", "heads=4 q=2 size=8 block=16 tensor"], "takes no tensor"),
        (["tune", "heads=4 q=2 size=8 left"], "left needs lengths"),
        (["tune", "heads=4 q=2 size=8 layout=TND tensor"], "take no tensor"),
        (["tune", "--device", "cpu", "heads=4 kv_heads=3 q=2 size=8"], "do not divide"),
        (["tune", "--device", "abacus", SHAPE], "Cannot use the device"),
        (["show"], "No such file"),
        (["merge", __file__], "not valid JSON"),
    ],
)
def test_mistakes_get_one_line(capsys, table_path, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
