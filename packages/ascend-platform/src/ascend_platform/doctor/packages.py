"""What the installed packages' metadata shows."""

import base64
import hashlib
import os
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from ascend_platform.doctor.finding import Finding
from ascend_platform.guard import INSTALL_CPU_TORCH

# Its dependencies would bring back `triton`, so those that it imports are named.
_TRITON_IMPORTS = ("pybind11", "pyelftools")
_INSTALL_TRITON = " ".join(
    ["uv pip install --reinstall --no-deps triton-ascend==3.6.0.post4", *_TRITON_IMPORTS]
)


def findings(torch_npu_loads: bool) -> Iterator[Finding]:
    yield _torch(torch_npu_loads)
    for requirement in map(Requirement, metadata.requires("ascend-platform") or []):
        if requirement.name in ("torch-npu", "vllm"):
            yield _required(requirement)
    yield _triton()
    yield _plugins()


def _installed(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def _torch(torch_npu_loads: bool) -> Finding:
    torch, torch_npu = _installed("torch"), _installed("torch-npu")
    if torch is None:
        return Finding("torch", "error", "not installed", INSTALL_CPU_TORCH)
    if torch_npu and Version(torch.version).release != Version(torch_npu.version).release:
        detail = f"{torch.version} does not match torch-npu {torch_npu.version}"
        return Finding("torch", "error", detail, INSTALL_CPU_TORCH)
    if any(needed.startswith(("nvidia-", "cuda-")) for needed in torch.requires or []):
        detail = f"{torch.version} is built for CUDA, and an Ascend host needs the CPU build"
        return Finding(
            "torch", "warning" if torch_npu_loads else "error", detail, INSTALL_CPU_TORCH
        )
    return Finding("torch", "ok", torch.version)


def _required(wanted: Requirement) -> Finding:
    found = _installed(wanted.name)
    if found and wanted.specifier.contains(found.version, prereleases=True):
        return Finding(wanted.name, "ok", found.version)
    detail = f"{found.version if found else 'none'} is installed, and {wanted.specifier} is needed"
    return Finding(wanted.name, "error", detail, f"uv pip install '{wanted}'")


def _triton() -> Finding:
    ascend, plain = _installed("triton-ascend"), _installed("triton")
    if ascend is None:
        detail = "triton-ascend is not installed, so slower torch operators are used"
        return Finding("triton", "warning", detail, _INSTALL_TRITON)
    if lacking := [name for name in _TRITON_IMPORTS if not _installed(name)]:
        return Finding("triton", "error", f"it needs {' and '.join(lacking)}", _INSTALL_TRITON)
    # Both own the folder `triton`: the later install overwrites files, and an uninstall takes them.
    shared = set(plain.files or []) if plain else set()
    for file in ascend.read_text("RECORD").splitlines():  # type: ignore[union-attr]
        name, checksum, _ = file.rsplit(",", 2)
        if checksum and not _intact(ascend, name, checksum, metadata.PackagePath(name) in shared):
            detail = f"another install of triton has replaced or removed {name}"
            return Finding("triton", "error", detail, _INSTALL_TRITON)
    return Finding("triton", "ok", f"triton-ascend {ascend.version}")


def _intact(owner: metadata.Distribution, name: str, checksum: str, contested: bool) -> bool:
    path = str(owner.locate_file(name))
    if not os.path.exists(path):
        return False
    if not contested:
        return True
    algorithm, _, expected = checksum.partition("=")
    with open(path, "rb") as file:
        actual = hashlib.file_digest(file, algorithm).digest()
    return base64.urlsafe_b64encode(actual).decode().rstrip("=") == expected


def _plugins() -> Finding:
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "ascend" not in allowed.split(","):
        detail = f"VLLM_PLUGINS={allowed!r} leaves out 'ascend'"
        return Finding("plugins", "error", detail, "unset VLLM_PLUGINS")
    rivals = {
        plugin.dist.name
        for plugin in metadata.entry_points(group="vllm.platform_plugins")
        if plugin.dist and (allowed is None or plugin.name in allowed.split(","))
    } - {"ascend-platform"}
    if names := " ".join(sorted(rivals)):
        detail = f"vLLM runs one platform plugin, and {names} is another"
        return Finding("plugins", "error", detail, f"uv pip uninstall {names}")
    return Finding("plugins", "ok", "no other platform plugin")
