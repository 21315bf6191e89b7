import json
import random
import sys

import pytest

from ascend_platform import cli
from ascend_platform.doctor.finding import Finding
from ascend_platform.selftest import command, report


@pytest.fixture
def run(monkeypatch, tmp_path):
    def ran(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["ascend-platform", "selftest", *arguments])
        return cli.main()

    return ran


def test_no_folder_address_host_or_user_is_told(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/Ann Lee")
    monkeypatch.setenv("LOGNAME", "alee")
    monkeypatch.setattr(report.socket, "gethostname", lambda: "npu-07.corp.example")
    private = [
        *("/srv/Ann Lee/models/secret/x.bin", "'/data/secret/x.so'", "(/opt/secret/1/x.py:12)"),
        *("10.20.30.40:29500", "[fe80::1ff:fe23:4567:890a]", "NPU-07.corp.example", "alee"),
        *("file:///mnt/secret/x", "'/mnt/secret plans/of Ann/x'"),
    ]
    chance = random.Random(0)
    for _ in range(200):
        text = report.anonymous(" failed at ".join(chance.choices(private, k=4)))
        told = ("Ann", "Lee", "secret", "10.20", "fe23", "corp", "alee")
        assert not any(word in text for word in told), text
    kept = "3 of 8 values differ, the first at [0, 1]: 0.5 instead of 1/3 in torch/BNSD"
    assert report.anonymous(kept) == kept


def test_a_broken_installation_is_reported_and_nothing_runs(run, monkeypatch, tmp_path, capsys):
    findings = [Finding("driver", "ok", "25.2.0.1"), Finding("CANN", "error", "/a/b/c.so", "do it")]
    monkeypatch.setattr(command, "examine", lambda: findings)
    assert run("--report", "out.json") == 1
    assert "fix: do it" in capsys.readouterr().out
    written = json.loads((tmp_path / "out.json").read_text())
    assert [each["detail"] for each in written["doctor"]] == ["25.2.0.1", ".../c.so"]
    assert (written["finished"], written["checks"]) == (False, [])


def test_bad_arguments_are_refused_before_anything_runs(run, monkeypatch, capsys):
    monkeypatch.setattr(command, "examine", pytest.fail)
    with pytest.raises(SystemExit, match=r"Cannot write missing/out.json.*--report"):
        run("--report", "missing/out.json")
    with pytest.raises(SystemExit):
        run("--timeout", "0")
    assert "whole seconds" in capsys.readouterr().err


def test_a_name_that_matches_no_check_keeps_the_last_report(run, monkeypatch, npu, tmp_path):
    monkeypatch.setattr(command, "examine", list)
    (tmp_path / "ascend-selftest.json").write_text("the last one")
    with pytest.raises(SystemExit, match=r"(?s)No check has 'rms norm'.*npu_rms_norm"):
        run("--only", "rms norm")
    assert (tmp_path / "ascend-selftest.json").read_text() == "the last one"
