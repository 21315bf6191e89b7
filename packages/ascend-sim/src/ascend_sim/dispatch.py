"""Adds arithmetic to torch_npu's operators.

Each is registered again with a wrapper. That runs the real kernel, which checks the arguments,
allocates the results and launches CANN kernels that do nothing. It then gives the stream a task
that computes the same on the CPU.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_sim import arithmetic, faults, memory, shim, streams
from ascend_sim.arithmetic import Operator
from ascend_sim.runtime import stream_for
from ascend_sim.streams import Stream, device
from ascend_sim.tasks import Task

_NAMESPACES = ("aten::", "npu::", "atb::")
# These launch nothing themselves: they only call other operators, or copy whole storages.
_TRANSPARENT = {
    *("aten::_to_copy", "aten::resize_", "aten::resize_as_", "aten::set_", "aten::record_stream"),
    *("aten::_pin_memory", "aten::is_pinned", "aten::is_set_to", "aten::empty_like"),
    *("aten::scaled_dot_product_attention", "npu::get_npu_format", "npu::npu_change_data_ptr"),
}
_ALLOCATORS = {"aten::empty.memory_format", "aten::empty_strided"}
# These size their results from device data, which the real kernel would find uncomputed.
_DATA_DEPENDENT = {
    *("aten::nonzero", "aten::masked_select", "aten::bincount", "aten::equal", "aten::one_hot"),
    *("aten::_unique", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"),
    *("aten::repeat_interleave.Tensor", "aten::repeat_interleave.self_Tensor"),
}
_MASKABLE = {"aten::index.Tensor", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}


def add_arithmetic() -> None:
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
            if name.startswith(_NAMESPACES) and name.partition(".")[0] not in _TRANSPARENT:
                _wrap(name, key)


def _wrap(name: str, key: str) -> None:
    try:
        schema = torch._C._get_schema(*name.partition(".")[::2])
    except RuntimeError:  # The wheel has kernels for operators that this torch lacks.
        return
    if any(r.alias_info and not r.alias_info.is_write for r in schema.returns):
        return
    # A few kernels are entered straight from autograd's key. The others pass the call down.
    if key != "PrivateUse1" and "RegisterAutogradNPU" not in torch._C._dispatch_dump(name):
        return
    wrapper = Wrapper(name, schema, torch.library.get_kernel(name, key))
    call: Callable[..., Any] = wrapper.launch
    if name in _ALLOCATORS:
        call = wrapper.allocate
    elif name in _DATA_DEPENDENT or schema.name in _DATA_DEPENDENT:
        call = wrapper.compute_on_host
    elif name in _MASKABLE:
        call = wrapper.index
    elif schema.name.endswith(("npu_format_cast", "npu_format_cast_")):
        call = wrapper.cast_format
    if key != "PrivateUse1":
        call = partial(wrapper.enter_above_autograd, call)
    _library(name.partition("::")[0]).impl(name, key, call, True)


@cache
def _library(namespace: str) -> Any:
    # Beneath torch.library.Library, which spends most of a second on bookkeeping.
    return torch._C._dispatch_library("IMPL", namespace, "")


class Wrapper:
    def __init__(self, name: str, schema: torch.FunctionSchema, real: Any) -> None:
        self.name, self.schema, self.real = name, schema, real

    @cached_property
    def operator(self) -> Operator:
        return arithmetic.for_operator(self.name, self.schema)

    def call_real(self, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = shim.local.thread
        args = self.operator.numbers_as_tensors(args)
        if thread.inside:
            return self.real.call_boxed(keyset, *args, **kwargs)
        thread.inside, thread.worked, thread.synchronised, shim.local.error = 1, 0, 0, None
        try:
            return self.real.call_boxed(keyset, *args, **kwargs)
        except RuntimeError as error:
            # An earlier task failed as this operator waited for it: that is the news.
            raise shim.local.error or error from None
        finally:
            thread.inside = 0

    @shim.hide_from_dynamo
    def launch(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = shim.local.thread
        result = self.call_real(keyset, args, kwargs)
        if thread.inside or not thread.worked:
            return result
        stream, blocks = stream_for(thread.stream), thread.synchronised
        task = self.operator.task(args, kwargs, result)
        if faults.kernels:
            faults.sabotage(task)
        if self.name == "aten::copy_" and args[0].get_device() ^ args[1].get_device() > 0:
            _copy_between_devices(task, args[0], args[1])
            return result
        stream.submit(task)
        if blocks:
            streams.wait_for(stream.mark())
        return result

    @shim.hide_from_dynamo
    def enter_above_autograd(self, call: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        traced = keyset.has(torch._C.DispatchKey.Python)
        if traced or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return self.real.call_boxed(keyset, *args, **kwargs)
        return call(keyset, *args, **kwargs)

    @shim.hide_from_dynamo
    def allocate(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """The allocator recycles memory, and what it last held might look like a right answer."""
        result = self.real.call_boxed(keyset, *args, **kwargs)
        if shim.local.thread.inside or shim.local.thread.capturing or not result.numel():
            return result
        stream, target = _current_stream(result), memory.operand(result)
        if not stream.queue:
            memory.fill(target, poison=True)
            return result
        switches = device.switches + (device.last_stream is not stream)

        def poison() -> None:
            # Another stream may rightly have filled it by now.
            if device.switches == switches and target.is_mapped():
                memory.fill(target, poison=True)

        if not stream.recorder:
            stream.submit(Task("poison", poison))
        return result

    @shim.hide_from_dynamo
    def index(self, keyset: Any, tensor: Tensor, indices: list[Any], *rest: Any) -> Tensor:
        """A mask makes the host count its elements, unless one value is put in all of them."""
        if rest and rest[0].numel() == 1:
            return self.launch(keyset, tensor, indices, *rest)
        expanded: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                expanded += index.nonzero().unbind(1)
            else:
                expanded.append(index)
        return self.launch(keyset, tensor, expanded, *rest)

    @shim.hide_from_dynamo
    def compute_on_host(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = shim.local.thread
        if kwargs.get("output_size") is not None or (self.name == "aten::one_hot" and args[1:]):
            return self.launch(keyset, *args, **kwargs)
        inside, thread.inside = thread.inside, 0
        try:
            npu = next(a.device for a in args if isinstance(a, Tensor) and not a.is_cpu)
            stream = torch.npu.current_stream(npu)  # type: ignore[attr-defined]
            shim.library.sim_count(shim.slot(self.name), stream.npu_stream, 0)
            out = kwargs.pop("out", None)
            packet = self.operator.overload.overloadpacket
            result = packet(*(a.cpu() if isinstance(a, Tensor) else a for a in args), **kwargs)
            if out is not None:
                return out.resize_(result.shape).copy_(result)
            return torch.utils._pytree.tree_map_only(Tensor, lambda t: _upload(t, npu), result)
        finally:
            thread.inside = inside

    @shim.hide_from_dynamo
    def cast_format(self, keyset: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """Only the format's tag and padding are real: the bytes stay in ND order."""
        thread = shim.local.thread
        if thread.inside:
            return self.real.call_boxed(keyset, tensor, *args, **kwargs)
        copies_in = self.schema.is_mutable and args and isinstance(args[0], Tensor)
        source = memory.operand(args[0] if copies_in else tensor)
        result = self.call_real(keyset, (tensor, *args), kwargs)
        if thread.worked:
            target = memory.operand(result)
            task = Task(self.name, lambda: target.view.copy_(source.view), [source], [target])
            stream_for(thread.stream).submit(task)
        return result


def _current_stream(tensor: Tensor) -> Stream:
    return stream_for(torch_npu._C._npu_getCurrentRawStream(tensor.get_device()))


def _upload(tensor: Tensor, npu: torch.device) -> Tensor:
    """A result that a real device would have written itself, so no copy is counted."""
    result = torch.empty_like(tensor, device=npu)
    target = memory.operand(result)
    _current_stream(result).submit(
        Task("a result", lambda: target.view.copy_(tensor), (), [target])
    )
    return result


def _copy_between_devices(task: Task, target: Tensor, source: Tensor) -> None:
    """torch_npu has already recorded the events around the copy, so order it here instead."""
    streams.wait_for(_current_stream(target).mark())
    _current_stream(source).submit(task)
    streams.wait_for(_current_stream(source).mark())
