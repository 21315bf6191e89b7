"""The copy of TorchAir that torch_npu ships, under its usual name."""

from importlib import import_module
from typing import Any

import_module("torch_npu")  # which makes it importable
torchair: Any = import_module("torchair")
