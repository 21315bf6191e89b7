"""Installs vllm-ascend's published wheel in an environment of its own."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from engine_bench.folders import CHECKOUT, made_once
from engine_bench.sides import Side

VERSION = "0.35.0rc1"
_WANTED = [f"vllm-ascend=={VERSION}", "vllm==0.35.0", "pyelftools"]
# The nearest releases, where the wheel pins builds that were never published.
_OVERRIDES = [
    "torch==2.13.0",
    "torch-npu==2.13.0",
    "torchvision==0.28.0",
    "triton-ascend==3.6.0.post4",
    "numpy==2.3.5",
]
# Not published, and not imported for these models.
_EXCLUDED = [
    "arctic-inference",
    "fastokens",
    "memcache-hybrid",
    "memfabric-hybrid",
    "mindie-motor-coord",
]
_IMPORT_ONLY = """\
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
"""
# Files of the environment to replace, or with None to delete. None is in vllm-ascend itself.
_EDITS = {
    # Imported but never called: part of CANN, and an undeclared package for linear attention.
    "acl/rt.py": _IMPORT_ONLY,
    "fla_npu/ops/ascendc.py": _IMPORT_ONLY,
    # Ascend users build vLLM without it. It needs libcuda.
    "vllm/cumem_allocator.abi3.so": None,
    # A CUDA build of torchvision has no operators beside a CPU build of torch.
    "torchvision/_meta_registrations.py": "",
}


def install_peer() -> Side:
    """The peer in its default mode. The environment is made once and then reused."""
    folder = made_once("peer", [_WANTED, _OVERRIDES, _EXCLUDED, _EDITS, sys.version], _install)
    libraries = tuple(folder.glob("lib/*/site-packages/vllm_ascend/*vllm_ascend*.so"))
    # Binding asks npu-smi for the machine's topology, and would pin the peer to a share of it.
    return Side(
        "peer", folder / "bin/python", settings={"enable_cpu_binding": False}, libraries=libraries
    )


def _install(folder: Path) -> None:
    print(f"Installing vllm-ascend {VERSION} in {folder}", file=sys.stderr)
    workspace = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["uv"]
    cuda_only, date = workspace["exclude-dependencies"], workspace["exclude-newer"]
    uv = ["uv", "--no-config", "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
    command = [*uv, "pip", "install", "--python", str(folder), "--compile-bytecode"]
    for option, lines in (("overrides", _OVERRIDES), ("excludes", _EXCLUDED + cuda_only)):
        (folder / f"{option}.txt").write_text("\n".join(lines))
        command += [f"--{option}", str(folder / f"{option}.txt")]
    # A CPU build of torch that pip would find saves gigabytes. uv does not read pip's settings.
    command += [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    subprocess.run([*command, "--exclude-newer", date, *_WANTED], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for name, text in _EDITS.items():
        path = packages / name
        path.unlink(missing_ok=True)  # It is a hard link into uv's cache.
        if text is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
