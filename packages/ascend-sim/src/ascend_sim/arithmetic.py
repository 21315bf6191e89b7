"""Turns a call of an operator into a task that computes it on CPU views of the same memory."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ascend_sim import communicator, memory, operators, shim
from ascend_sim.errors import SimulationError
from ascend_sim.graphs import Graph
from ascend_sim.memory import CPU, Operand, operand
from ascend_sim.random_numbers import Draw
from ascend_sim.runtime import plain_torch, stream_for
from ascend_sim.tasks import Task

# These touch only the elements of their first argument that an index picks.
_INDEXED = re.compile(r"aten::_?(index|gather|scatter|embedding|take|put|masked_(fill|scatter))")
_NUMBERS = (bool, int, float, complex)
_has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
_LARGE_WEIGHT = 1 << 19
_PLAN_LIMIT = 1 << 14
_plans: dict[tuple[Any, ...], Task] = {}


class Operator:
    """What is known of an operator before any call."""

    repeatable, reads_formats = True, False

    def __init__(self, name: str, schema: torch.FunctionSchema) -> None:
        self.name, self.schema = name, schema
        namespace, _, short = schema.name.partition("::")
        packet = getattr(getattr(torch.ops, namespace), short)
        self.overload = getattr(packet, schema.overload_name or "default")
        arguments = schema.arguments
        self.names = [argument.name for argument in arguments]
        self.written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self.single = len(schema.returns) == 1
        self.fresh = [index for index, r in enumerate(schema.returns) if not r.alias_info]
        self.tensors = [
            index
            for index, argument in enumerate(arguments)
            if str(argument.type) in ("Tensor", "Optional[Tensor]") and not argument.kwarg_only
        ]
        self.chip = shim.settings().chip

    def numbers_as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher gives Python the 2 of `x * 2` as a number, and won't take it back."""
        for index in self.tensors:
            if index < len(args) and type(args[index]) in _NUMBERS:
                number, other = args[index], next(a for a in args if isinstance(a, Tensor))
                tensor = _scalar(number, torch.result_type(other, number))
                args = (*args[:index], tensor, *args[index + 1 :])
        return args

    def task(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Task:
        """Remembered, since a model repeats its calls step after step, on the same addresses."""
        key = [self, shim.state.unmappings, *kwargs]
        if not (self.repeatable and self.describe((*args, *kwargs.values(), result), key)):
            return self.plan(args, kwargs, result)
        known = _plans.get(call := tuple(key))
        if known is None:
            if len(_plans) > _PLAN_LIMIT:
                _plans.clear()
            known = _plans[call] = self.plan(args, kwargs, result)
        return known.again()

    def describe(self, values: Sequence[Any], key: list[Any]) -> bool:
        """Add all that a plan depends on to the key. False if that includes a tensor's values."""
        for value in values:
            if isinstance(value, Tensor):
                if value.is_cpu:
                    return False
                key += (value.data_ptr(), value.shape, value.stride(), value.dtype)
                if self.reads_formats:
                    key.append(_device().format_of(value))
            elif type(value) is list or type(value) is tuple:
                key.append(len(value))
                if not self.describe(value, key):
                    return False
            else:  # 1 equals 1.0, and 0.0 equals -0.0.
                key += (type(value), repr(value) if value == 0 else value)
        return True

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Task:
        raise SimulationError(
            f"{self.name} launched a kernel, and the simulator has no arithmetic for it. "
            "Add a reference to ascend_sim.operators, or count it with --timing."
        )

    def outputs(self, result: Any) -> list[Any]:
        """The results that are not also arguments."""
        if self.single:
            return [result] if self.fresh else []
        return [result[index] for index in self.fresh]


class Aten(Operator):
    """Computed by torch's own CPU kernel."""

    def __init__(self, name: str, schema: torch.FunctionSchema) -> None:
        super().__init__(name, schema)
        self.compute: Callable[..., Any] = self.overload._op
        self.indexed = bool(_INDEXED.match(name))
        self.random = torch.Tag.nondeterministic_seeded in self.overload.tags
        self.multiplies = schema.name in ("aten::matmul", "aten::mm", "aten::addmm")
        self.repeatable = not self.random
        self.takes_numbers = torch._C._should_allow_numbers_as_tensors(schema.name.split("::")[1])

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Task:
        reads: list[Operand] = []
        writes: list[Operand] = []
        written, compute = self.written, self.compute
        if not self.takes_numbers:
            args = self.numbers_as_tensors(args)
        views = [
            _on_cpu(value, writes if name in written else reads)
            for name, value in zip(self.names, args, strict=False)
        ]
        options = {k: _on_cpu(v, writes if k in written else reads) for k, v in kwargs.items()}
        sparse = (writes if "self" in written else reads)[:1] if self.indexed else ()
        targets = [_on_cpu(output, writes) for output in self.outputs(result)]
        operators.check_dtypes(self.name, [o.view.dtype for o in reads + writes], self.chip)
        if self.random:
            compute = _seeded(Draw(compute, views, options))

        heavy = self.multiplies and any(o.end - o.start > _LARGE_WEIGHT for o in reads)
        if heavy and result.itemsize == 2 and result.shape[:-1].numel() == 1:
            compute = partial(_without_onednn, compute)
        outputs = self.outputs

        def run() -> None:
            result = compute(*views, **options)
            if type(result) is Tensor and targets and result.shape == targets[0].shape:
                targets[0].copy_(result)
            else:
                _store(targets, outputs(result))

        task = Task(self.name, run, reads, writes, sparse)
        # Streaming weights empties the CPU's caches, so the launches run faster all together.
        task.late |= heavy
        return task


class Copy(Operator):
    """aten::copy_, the one operator that reads or writes host memory after it has returned."""

    def describe(self, values: Sequence[Any], key: list[Any]) -> bool:
        lazy = any(tensor.is_conj() or tensor.is_neg() for tensor in values[:2])
        return not lazy and super().describe(values, key)

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Task:
        target, source = operand(args[0]), operand(args[1])
        if args[0].dtype != args[1].dtype and not (args[0].is_cpu or args[1].is_cpu):
            operators.check_dtypes(self.name, (args[0].dtype, args[1].dtype), self.chip)
        values = source.view.conj() if args[1].is_conj() != args[0].is_conj() else source.view
        values = values._neg_view() if args[1].is_neg() != args[0].is_neg() else values
        task = Task(self.name, lambda: target.view.copy_(values), [source], [target])
        if (
            shim.local.thread.synchronised
        ):  # The host's side cannot race, and its addresses will soon be reused.
            task.reads = [] if args[1].is_cpu else task.reads
            task.writes = [] if args[0].is_cpu else task.writes
        return task


class Zero(Aten):
    """Zeroing gigabytes, as for a KV cache, must not make the host commit that much memory."""

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Task:
        task = super().plan(args, kwargs, result)
        value, target = args[1] if len(args) > 1 else 0, task.writes[0]
        if type(value) in _NUMBERS and str(value) in ("0", "0.0") and result.is_contiguous():
            task.run = lambda: memory.fill(target, poison=False)
        return task


class Cast(Aten):
    def __init__(self, name: str, schema: torch.FunctionSchema) -> None:
        super().__init__(name, schema)
        self.compute = lambda tensor, *args, **kwargs: tensor  # Storing the result converts it.


class Referenced(Operator):
    """One of torch_npu's own, checked against its contract and computed by its reference."""

    reads_formats = True

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Task:
        reference = operators.find(self.name)
        assert reference
        reads: list[Operand] = []
        writes: list[Operand] = []
        sparse: list[Operand] = []
        given = dict(zip(self.names, args, strict=False)) | kwargs
        paged = any("block_table" in name and value is not None for name, value in given.items())
        for name, value in given.items():
            if isinstance(value, Tensor | list | tuple) and name != "workspace":
                changed = (
                    name in self.written or reference.renamed.get(name, name) in reference.writes
                )
                found: list[Operand] = []
                _on_cpu(value, found)
                (writes if changed else reads).extend(found)
                if "cache" in name or (paged and name.startswith(("key", "value"))):
                    sparse += found
        _on_cpu(self.outputs(result), writes)
        if isinstance(kwargs.get("out"), list):  # Some schemas do not mark it as the results.
            kwargs = {name: value for name, value in kwargs.items() if name != "out"}
        with plain_torch():
            kernel = operators.prepare(self.schema, args, kwargs, _device())
        outputs = _on_cpu(result, [])

        def run() -> None:
            with plain_torch():
                kernel(outputs)

        collective = any("hcom" in name or name.startswith("group_ep") for name in given)
        return Task(self.name, run, reads, writes, sparse, collective)


def for_operator(name: str, schema: torch.FunctionSchema) -> Operator:
    kind: type[Operator] = Operator
    if name == "aten::copy_":
        kind = Copy
    elif name in (
        "aten::zero_",
        "aten::zeros",
        "aten::zeros.out",
        "aten::full",
        "aten::fill_.Scalar",
    ):
        kind = Zero
    elif schema.name.endswith("npu_dtype_cast"):
        kind = Cast
    elif operators.find(name):
        kind = Referenced
    elif name.startswith("aten::") and _has_kernel(name, "CPU"):
        kind = Aten
    return kind(name, schema)


def _on_cpu(value: Any, found: list[Operand]) -> Any:
    if isinstance(value, Tensor):
        if value.is_cpu:
            return value.detach().clone()  # The host reads it during the launch.
        found.append(operand(value))
        return found[-1].view
    if type(value) is list or type(value) is tuple:
        return [_on_cpu(item, found) for item in value]
    return CPU if type(value) is torch.device else value


def _store(target: Any, value: Any) -> None:
    if isinstance(target, list):
        for pair in zip(target, value, strict=True):
            _store(*pair)
    elif isinstance(target, Tensor):
        if value is not None and value.shape == target.shape:
            target.copy_(value)
        elif value is not None and value.numel() == target.numel():
            target.copy_(value.reshape(target.shape))
        else:  # What a backend saves for its own backward pass differs from the CPU's.
            operators.poison(target)


def _without_onednn(multiply: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """For one 16-bit row, torch's own kernel takes about half the time."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return multiply(*args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(enabled)


def _seeded(draw: Draw) -> Draw:
    recorder = stream_for(shim.local.thread.stream).recorder
    if isinstance(recorder, Graph):
        recorder.draws.append(draw)
    else:
        draw.seed = draw.current_seed()
    return draw


@lru_cache(1024, typed=True)
def _scalar(number: complex, dtype: torch.dtype) -> Tensor:
    with torch._C._InferenceMode(False):
        exact = torch.float64 if isinstance(number, float) else None
        return torch.tensor(number, dtype=exact, device=CPU).to(dtype)


@cache
def _device() -> operators.Device:
    format_of = torch.ops.npu.get_npu_format.default
    return operators.Device(shim.settings().chip, memory.view, format_of, communicator.exchange)
