import base64
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ascend_core import Store
from ascend_platform.doctor import device, packages


def doctor(env):
    command = [Path(sys.executable).with_name("ascend-platform"), "doctor", "--json"]
    child = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    return child.returncode, {finding["topic"]: finding for finding in json.loads(child.stdout)}


def plant(folder, name, version, files=(), entry_points=""):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    record = ""
    for file, data in dict(files).items():
        (folder / file).write_bytes(data)
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        record += f"{file},sha256={digest},{len(data)}\n"
    (info / "RECORD").write_text(record)


def found(topic):
    return next(each for each in packages.findings(torch_npu_loads=True) if each.topic == topic)


def test_a_working_machine_passes_and_refused_kernels_are_named(tmp_path):
    Store(tmp_path / "verdicts").put("rope_kernel-123", b"it crashed")
    Store(tmp_path / "verdicts").put("fine_kernel-123", b"")
    status, report = doctor(os.environ | {"ASCEND_STACK_CACHE": str(tmp_path)})
    assert status == 0
    healthy = ("torch-npu", "vllm", "triton", "plugins", "CANN", "driver", "chip", "zero-copy")
    assert {report[topic]["status"] for topic in healthy} == {"ok"}
    assert report["caches"]["detail"].endswith(": rope_kernel")


@pytest.mark.skipif(not torch.version.cuda, reason="needs PyPI's torch, which is built for CUDA")
def test_it_reports_where_torch_cannot_be_imported(tmp_path):
    (tmp_path / "file").touch()
    status, report = doctor({"ASCEND_STACK_CACHE": str(tmp_path / "file")})
    assert status == 1
    errors = {topic: each["fix"] for topic, each in report.items() if each["status"] == "error"}
    assert errors.keys() == {"torch", "CANN", "driver"}
    assert "+cpu" in errors["torch"] and "set_env.sh" in errors["CANN"]
    assert "cannot be written" in report["caches"]["detail"]


def test_triton_without_what_it_imports_gets_the_manuals_line(monkeypatch):
    installed = packages._installed
    monkeypatch.setattr(packages, "_installed", lambda n: None if n == "pybind11" else installed(n))
    triton = found("triton")
    assert (triton.status, triton.detail) == ("error", "it needs pybind11")
    assert triton.fix.endswith("triton-ascend==3.6.0.post4 pybind11 pyelftools")


def test_it_survives_an_abort(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    cann, *_ = device.findings(device.probe())
    assert (cann.status, cann.detail) == (
        "error",
        "torch_npu does not load: it ended with status -6",
    )


@pytest.mark.parametrize(("name", "version"), [("vllm", "0.35.0"), ("torch", "2.13.0+cpu")])
def test_a_wrong_version_is_an_error(tmp_path, monkeypatch, name, version):
    plant(tmp_path, name, version)
    monkeypatch.syspath_prepend(tmp_path)
    assert found(name).status == "error"
    assert version in found(name).detail


def test_triton_is_an_error_only_once_it_has_spoilt_triton_ascend(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    plant(tmp_path, "triton", "3.8.0", {"shared.py": b"plain"})
    plant(tmp_path, "triton-ascend", "3.6.0", {"shared.py": b"ascend"})
    assert found("triton").status == "ok"
    (tmp_path / "shared.py").write_bytes(b"plain")
    assert found("triton").status == "error"
    (tmp_path / "shared.py").unlink()
    assert "--reinstall" in found("triton").fix


def test_a_rival_plugin_is_named(tmp_path, monkeypatch):
    plant(tmp_path, "vllm-ascend", "0.35", entry_points="[vllm.platform_plugins]\nascend = a:b\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert found("plugins").fix == "uv pip uninstall vllm-ascend"
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    assert found("plugins").fix == "unset VLLM_PLUGINS"
