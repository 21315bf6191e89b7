"""The file to attach to a bug. It names versions and checks, and no person, host or folder."""

import getpass
import json
import platform
import re
import socket
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Literal

from ascend_platform.doctor.finding import Finding

_LIBRARIES = ("torch", "torch-npu", "vllm", "triton-ascend", "transformers", "numpy")
_OURS = ("attn-select", "compiler", "core", "platform", "torchair-models", "uva-buffer")
# Up to the last slash before a quote or bracket, since names can have spaces. It may take too much.
_FOLDERS = re.compile(r"""(?<![\w)\]])/[^'"()\n]*/""")
_ADDRESSES = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b|(?:\b[\da-f]{1,4}:{1,2}){3,7}[\da-f]{1,4}\b")
_VERSIONS_ONLY = ("torch", "torch-npu", "vllm", "CANN", "driver")  # They can look like addresses.


@dataclass(frozen=True)
class Result:
    name: str
    # Refuted: an assumption is wrong on which only the simulator relies.
    status: Literal["passed", "failed", "refuted", "skipped"]
    detail: str = ""


@dataclass
class Report:
    findings: list[Finding]
    results: list[Result] = field(default_factory=list)
    finished: bool = False

    def to_json(self) -> str:
        findings = [
            {"topic": each.topic, "status": each.status, "detail": _detail(each)}
            for each in self.findings
        ]
        checks = [asdict(each) | {"detail": anonymous(each.detail)} for each in self.results]
        content = {"finished": self.finished, "versions": _versions(), "doctor": findings}
        return json.dumps(content | {"checks": checks}, indent=1) + "\n"


def anonymous(text: str) -> str:
    """Error messages quote paths and addresses. Of a path, only the last name stays."""
    text = _ADDRESSES.sub("<address>", _FOLDERS.sub(".../", text))
    names = {"host": socket.gethostname(), "home": Path.home().name, "user": _user()}
    for kind, name in names.items():
        text = re.sub(rf"\b{re.escape(name)}\b", f"<{kind}>", text, flags=re.I) if name else text
    return text


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return ""


def _detail(finding: Finding) -> str:
    plain = finding.status == "ok" and finding.topic in _VERSIONS_ONLY
    return finding.detail if plain else anonymous(finding.detail)


def _versions() -> dict[str, str]:
    names = (*(f"ascend-{name}" for name in _OURS), *_LIBRARIES)
    found = {name: each.version for name in names for each in metadata.distributions(name=name)}
    return {"machine": platform.machine(), "python": platform.python_version()} | found
