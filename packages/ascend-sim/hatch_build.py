"""Compiles the stand-in CANN library into the package, for wheels and editable installs."""

import os
import platform
import shlex
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileShim(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        library = Path("src/ascend_sim/libcann.so")
        # Renamed into place, because running processes may have the old file mapped.
        fresh = root / library.with_name(f"{os.getpid()}.so")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = ["-std=gnu11", "-O2", "-ftree-vectorize", "-Wall", "-fPIC", "-shared", "-pthread"]
        # Without this, another library's symbol of the same name could take over our own calls.
        flags.append("-Wl,-Bsymbolic")
        sources = sorted(root.glob("csrc/*.c"))
        try:
            subprocess.run([*compiler, *flags, *sources, "-o", fresh], check=True)
        except FileNotFoundError as error:
            message = "ascend-sim needs a C compiler. Install gcc or clang, or set CC."
            raise RuntimeError(message) from error
        fresh.replace(root / library)
        build_data["artifacts"].append(f"/{library}")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"
