"""`tl`, for modules that define kernels and must import without Triton too.

Such a module needs `from __future__ import annotations`, so that `tl.constexpr` is not evaluated.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

tl: Any = import_module("triton.language") if find_spec("triton") else None
