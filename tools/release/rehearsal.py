"""Builds the distributions, and tries one as a user gets it: installed, outside the checkout."""

import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from release import stand_in
from release.workspace import Package, ReleaseError

# What an example may see of the environment: where programs, models and certificates are.
_KEPT = ("PATH", "HOME", "HF_", "SSL_", "REQUESTS_", "UV_", "OMP_")
_LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def build(root: Path, out: Path) -> None:
    """An sdist of every package, and a wheel made from that sdist."""
    run(["uv", "build", "--quiet", "--all-packages", "--no-sources", "--out-dir", out], root)


def wheel(package: Package, built: Path) -> Path:
    return next(built.glob(f"{package.name.replace('-', '_')}-{package.version}-*.whl"))


def uploads(package: Package, built: Path) -> list[Path]:
    """The index refuses a wheel built for one machine's libc, so such a package ships as source."""
    files = built.glob(f"{package.name.replace('-', '_')}-{package.version}[-.]*")
    return sorted(file for file in files if "-linux_" not in file.name)


def install(
    root: Path,
    built: Path,
    wanted: Sequence[Package],
    folder: Path,
    others: Sequence[str] = (),
    trimmed: bool = True,
) -> Path:
    """A new environment with these packages and what they declare. Returns its `bin` folder.

    `others` are more requirements. If `trimmed`, what the workspace excludes is left out.
    """
    settings = uv_settings(root)
    # Siblings are named by file, so that an index cannot supply a stranger's package of that name.
    siblings = [f"{file.name.split('-')[0]} @ {file.as_uri()}" for file in built.glob("*.whl")]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "constraints.txt").write_text(
        "\n".join(settings["constraint-dependencies"] + siblings)
    )
    (folder / "excludes.txt").write_text("\n".join(settings["exclude-dependencies"]))
    run(["uv", "venv", "--quiet", "--python", sys.executable], folder)
    options = ["--constraints", "constraints.txt", "--python", ".venv"]
    options += ["--exclude-newer", settings["exclude-newer"]]
    options += ["--excludes", "excludes.txt"] if trimmed else []
    wheels = [wheel(package, built) for package in wanted]
    run(["uv", "pip", "install", "--quiet", *options, *wheels, *others], folder)
    return folder / ".venv" / "bin"


def uv_settings(root: Path) -> dict[str, Any]:
    return tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["tool"]["uv"]


def with_its_host(package: Package, packages: Mapping[str, Package]) -> list[Package]:
    """If the example needs an NPU, the simulator stands in for the chip, CANN and torch_npu."""
    on_npu = re.search(r"^(import|from) (torch_npu|vllm)\b", _example(package), flags=re.M)
    return [package, packages["ascend-sim"]] if on_npu else [package]


def run_example(package: Package, programs: Path) -> str:
    """The output of the README's Python example, run on the simulator if that is installed."""
    folder = programs.parent.parent
    example = _example(package)
    (folder / "example.py").write_text(example, "utf-8")
    simulator = [path for path in [programs / "ascend-sim"] if path.exists()]
    python, env = [*simulator, programs / "python"], user_variables(folder)
    if stand_in.NAME in example:
        run([*python, stand_in.__file__], folder, env)
    return run([*python, "example.py"], folder, env)


def user_variables(folder: Path) -> dict[str, str]:
    """An environment that knows nothing of the checkout, with empty caches in `folder`."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT)}
    return kept | _LOOPBACK | {"XDG_CACHE_HOME": str(folder), "HF_HOME": _model_cache()}


def _example(package: Package) -> str:
    readme = (package.folder / "README.md").read_text("utf-8")
    if not (example := re.search(r"^```python\n(.*?)^```", readme, flags=re.M | re.S)):
        raise ReleaseError(f"The README of {package.name} has no Python example.")
    return example[1]


def _model_cache() -> str:
    return os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))


def run(command: Sequence[str | Path], folder: Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ReleaseError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
