"""NPU graphs in which an operator's host-side sequence lengths can change between replays."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch_npu import _C, npu


@dataclass
class HostLengths:
    """The lengths of the step that is about to run. Graphs read them at each replay."""

    values: list[int] = field(default_factory=list)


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
    """`value` with tensors that do not own their memory, so later layers and graphs can reuse it."""
    return tree_map_only(torch.Tensor, _C._weak_ref_tensor, value)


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
        self.tasks.append(_Task(operator, borrowed(arguments), name, lengths, handle, updated))

    def replay(self) -> None:
        if not self.tasks:
            super().replay()
            return
        # Updates must not overtake the previous replay. This one starts first and waits at each
        # task, so that early layers run while the host updates later ones.
        stream = self._update_stream
        stream.wait_stream(npu.current_stream())
        super().replay()
        with npu.stream(stream):
            for task in self.tasks:
                task.arguments[task.name] = task.lengths.values
                npu.graph_task_update_begin(stream, task.handle)
                task.operator(**task.arguments)
                npu.graph_task_update_end(stream)
                task.updated.record(stream)
