"""NPU graphs in which an operator's host-side sequence lengths can change between replays."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch_npu import _C, npu


def int_list(values: list[int]) -> Any:
    """An operator takes this as it is, but would convert a list item by item at each call."""
    return torch._C.ScriptList(values or [0])


class UpperBounds(list[int]):
    """Lengths whose `exact` values are worth waiting for only if an operator needs them."""

    def __init__(self, bounds: list[int], exact: Callable[[], list[int]]) -> None:
        super().__init__(bounds)
        self.exact = exact


class HostLengths:
    """The lengths of the step that is about to run. Graphs read them at each replay."""

    def __init__(self) -> None:
        self.values: list[int] = []
        self._converted = self.values, int_list(self.values)

    def argument(self) -> Any:
        """`values`, converted once for all layers."""
        if self._converted[0] is not (values := self.values):
            exact = values.exact() if isinstance(values, UpperBounds) else values
            self._converted = values, int_list(exact)
        return self._converted[1]


@dataclass(frozen=True)
class _Task:
    operator: Callable[..., Any]
    arguments: dict[str, Any]
    name: str  # of the argument that takes the lengths
    lengths: HostLengths
    handle: Any
    updated: Any  # the event for which the replay waits before this operator


_capturing: ContextVar["Graph | None"] = ContextVar("capturing", default=None)


def capturing() -> "Graph | None":
    return _capturing.get()


def borrowed(value: Any) -> Any:
    """`value` with tensors that do not own their memory, which later layers can then reuse."""
    return tree_map_only(torch.Tensor, _C._weak_ref_tensor, value)


def _is_int_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int) for item in value)


@cache
def _update_stream(device: int) -> npu.Stream:
    return npu.Stream(device)


class Graph(npu.NPUGraph):
    def __init__(self) -> None:
        super().__init__()
        self.tasks: list[_Task] = []
        self._workspaces: dict[Hashable, torch.Tensor] = {}
        self._update_stream = _update_stream(npu.current_device())

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        super().capture_begin(*args, **kwargs)
        _capturing.set(self)

    def capture_end(self) -> None:
        _capturing.set(None)
        self._workspaces.clear()
        super().capture_end()

    def workspace(self, key: Hashable, allocate: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Scratch memory that the layers with one `key` share, since they run in turn."""
        if key not in self._workspaces:
            self._workspaces[key] = allocate()
        return self._workspaces[key]

    def add_task(
        self,
        operator: Callable[..., Any],
        arguments: dict[str, Any],
        name: str,
        lengths: HostLengths,
    ) -> None:
        """Capture an `.out` operator whose argument `name` is bound anew for each replay."""
        stream, updated = npu.current_stream(), npu.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        npu.graph_task_group_begin(stream)
        operator(**arguments)
        handle = npu.graph_task_group_end(stream)
        kept = {
            key: int_list(value) if _is_int_list(value) else borrowed(value)
            for key, value in arguments.items()
        }
        self.tasks.append(_Task(operator, kept, name, lengths, handle, updated))

    def replay(self) -> None:
        if not self.tasks:
            super().replay()
            return
        # Updates must not overtake the previous replay. This one starts first and waits at each
        # task, so that early layers run while the host updates later ones.
        stream = self._update_stream
        main = npu.current_stream(stream.device_index)
        stream.wait_stream(main)
        super().replay()
        npu.set_stream(stream)  # `with npu.stream(...)` costs as much as a layer's update
        try:
            for task in self.tasks:
                task.arguments[task.name] = task.lengths.argument()
                npu.graph_task_update_begin(stream, task.handle)
                task.operator(**task.arguments)
                npu.graph_task_update_end(stream)
                task.updated.record(stream)
        finally:
            npu.set_stream(main)
