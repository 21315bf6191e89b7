"""triton-ascend's offline compile check: all of compilation short of CANN's code generator.

It finds unsupported operations and dtypes, and overflow of the on-chip buffers. It cannot find
wrong results, stores out of range or faults in code generation.
"""

import os
import platform
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

# The SoC name, and its cube and vector cores. The 310P has no Triton.
TARGETS = {
    "a2": ("Ascend910B3", 20, 40),
    "a3": ("Ascend910_9382", 24, 48),
    "a5": ("Ascend950PR_9579", 28, 56),
}
# A kernel with `tl.dot` has a cube and a vector part, whose threads write this at once, in pieces.
_REACHED_THE_END = re.compile(r"Cannot find .*bisheng.* under .*\$PATH", re.DOTALL)
_ITS_CONSEQUENCES = ("Failed to compile BiShengLIR", "External hivmc run fails")


class CompileError(RuntimeError):
    """A kernel that triton-ascend refuses for a chip."""


def check(kernel: Any, /, *args: Any, chips: Iterable[str] = tuple(TARGETS), **kwargs: Any) -> None:
    """Compile the `triton.JITFunction` for each chip as `kernel[grid](*args, **kwargs)` would.

    Only the dtype and alignment of a tensor matter, so it can be small and on any device.
    """
    for chip in chips:
        if chip not in TARGETS:
            raise ValueError(f"Triton has no target for {chip!r}; choose from {list(TARGETS)}")
        with _toolkit():
            fault = _compile(kernel, args, kwargs, *TARGETS[chip])
        if fault:
            raise CompileError(f"{kernel.fn.__name__} does not compile for {chip}:\n{fault}")


def _compile(
    kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], soc: str, cubes: int, vectors: int
) -> str:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("npu", soc, 0)
    backend = make_backend(target)
    # Without this, compiling for A5 asks a device for its core counts.
    kwargs = kwargs | {"block_compile_context": (soc, cubes, (False, cubes, vectors), None)}
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *args, **kwargs
    )
    options, *specialisation = kernel._pack_args(backend, kwargs, *bound)
    try:
        triton.compile(ASTSource(kernel, *specialisation), target=target, options=options.__dict__)
    except Exception as error:  # Each stage of the compiler raises a type of its own.
        lines = re.findall(r"error: (.*)", str(error))
        faults = [line for line in lines if not line.startswith(_ITS_CONSEQUENCES)]
        if faults or not _REACHED_THE_END.search(str(error)):
            return "\n".join(dict.fromkeys(faults)) or f"{error}\n{error.__cause__ or ''}"
    return ""


@contextmanager
def _toolkit() -> Iterator[None]:
    """Stand in for CANN's version file, which the compiler hashes, and keep its cache apart."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"TRITON_CACHE_DIR": f"{folder}/cache"}
        if not os.environ.get("ASCEND_HOME_PATH"):
            version = Path(folder, f"{platform.machine()}-linux", "ascend_toolkit_install.info")
            version.parent.mkdir()
            version.write_text("version=9.1.0\n", encoding="utf-8")
            settings["ASCEND_HOME_PATH"] = folder
        with mock.patch.dict(os.environ, settings):
            yield
