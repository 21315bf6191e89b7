"""Gives a stream the arithmetic of a Triton launch."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from triton.runtime.jit import TensorWrapper

from ascend_sim import faults, memory, shim
from ascend_sim.errors import SimulationError
from ascend_sim.memory import Operand
from ascend_sim.runtime import plain_torch, stream_for
from ascend_sim.shim import Memory
from ascend_sim.tasks import Task


@shim.hide_from_dynamo
def launch(function: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name = function.fn.__name__
    kwargs = {key: value for key, value in kwargs.items() if key in function.signature.parameters}
    bound = function.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    grid = tuple(grid(bound.arguments) if callable(grid) else grid)
    if not all(grid):
        return
    storages: dict[Operand, range] = {}

    def on_cpu(value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(on_cpu, value))
        if isinstance(value, TensorWrapper):
            return TensorWrapper(on_cpu(value.base), value.dtype)
        if not isinstance(value, Tensor):
            return value
        operand, storage = memory.operand(value), value.untyped_storage()
        if operand.kind not in (Memory.DEVICE, Memory.MAPPED):
            raise SimulationError(
                f"The Triton kernel {name} was given host memory that the device cannot address. "
                "Use an NPU tensor, or pin with PYTORCH_NPU_ALLOC_CONF=pinned_mem_register:True."
            )
        storages[operand] = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        return operand.view

    reference = getattr(function, "torch_reference", None)
    with plain_torch():
        args, kwargs = on_cpu(args), {key: on_cpu(value) for key, value in kwargs.items()}
    operands = list(storages)

    def run() -> None:
        # Which arguments a kernel writes is known only once it has run.
        with plain_torch():
            if reference is None:
                from ascend_sim.triton_interpreter import interpret

                task.writes = interpret(function, grid, args, kwargs, storages)
                return
            versions = [operand.view._version for operand in operands]
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                reference(grid, *args, **kwargs)
        task.writes = [
            o for o, was in zip(operands, versions, strict=True) if o.view._version != was
        ]

    task = Task(name, run, operands, (), operands)
    if faults.kernels:
        faults.sabotage(task)
    stream = torch_npu._C._npu_getCurrentRawStream(torch_npu.npu.current_device())
    stream_for(stream).submit(task)
