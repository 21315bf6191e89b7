"""Spreads a graph's operators over streams. When not enabled, nothing is imported or recorded."""

from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def stream_switch(
    tag: str, priority: int = 0, *, enabled: bool = True
) -> AbstractContextManager[Any]:
    """Operators traced inside run on the stream named `tag`."""
    return (
        _find("npu_stream_switch", "NpuStreamSwitch")(tag, priority) if enabled else nullcontext()
    )


def wait_tensor(tensor: "Tensor", dependency: "Tensor", *, enabled: bool = True) -> "Tensor":
    """`tensor`, but whatever reads the result waits until `dependency` has been computed."""
    return _find("npu_wait_tensor", "npu_wait_tensor")(tensor, dependency) if enabled else tensor


def _find(name: str, older_name: str) -> Any:
    """Older TorchAir releases have these in `ops`."""
    import_module("torch_npu")  # which makes its own copy of torchair importable
    torchair = import_module("torchair")
    return getattr(getattr(torchair, "scope", None), name, None) or getattr(
        torchair.ops, older_name
    )
