"""`tl` and `helper`, for modules that define kernels and must import without Triton too.

Such a module needs `from __future__ import annotations`, so that `tl.constexpr` is not evaluated.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

tl: Any = import_module("triton.language") if find_spec("triton") else None


def helper(source: Callable[..., Any]) -> Any:
    """Use in place of `@triton.jit` on a function that kernels call. Import it by its name."""
    return source if tl is None else import_module("triton").jit(source)
