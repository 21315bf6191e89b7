"""The vocabulary in which an operator states its documented limits."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

ND, FRACTAL_NZ = 2, 29
# NCHW, ND, NCDHW, NCL: torch_npu tags ordinary row-major storage by its rank.
PLAIN_FORMATS = (0, ND, 30, 47)

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
I8, I32, I64 = torch.int8, torch.int32, torch.int64
HALF = (F16, BF16)
FLOAT = (F16, BF16, F32)


class ContractError(RuntimeError):
    """A call that the vendor's documents forbid on this chip."""


class NotModelledError(NotImplementedError):
    """A call that the chip may accept, but whose result the simulator cannot give."""


@dataclass(frozen=True)
class Device:
    """What an operator needs to know about the simulated NPU."""

    chip: str
    view: Callable[[Tensor], Tensor]
    format_of: Callable[[Tensor], int]
    # (communicator name, this rank's value) -> (this rank, every rank's value)
    exchange: Callable[[str, Any], tuple[int, list[Any]]] | None = None


class Call:
    """One call's arguments by schema name, and the checks on them.

    Checks name their arguments, several separated by spaces. They pass over an absent
    optional argument and apply to each tensor of a list.
    """

    def __init__(
        self, operator: str, source: str, device: Device, spelling: dict[str, str]
    ) -> None:
        self.operator, self.source, self.device, self.chip = operator, source, device, device.chip
        self.spelling = spelling
        self.arguments: dict[str, Any] = {}
        self.formats: dict[str, int] = {}
        self.on_host: set[str] = set()

    def fail(self, argument: str, limit: str, got: object = None) -> NoReturn:
        argument = self.spelling.get(argument, argument)
        seen = "" if got is None else f", got {got}"
        raise ContractError(
            f"{self.operator} on {self.chip}: `{argument}` {limit}{seen} (see {self.source})"
        )

    def require(self, holds: object, argument: str, limit: str, got: object = None) -> None:
        if not holds:
            self.fail(argument, limit, got)

    def models(self, holds: object, argument: str, what: str = "this argument") -> None:
        if not holds:
            argument = self.spelling.get(argument, argument)
            raise NotModelledError(
                f"{self.operator} on {self.chip}: `{argument}`: the simulator does not model "
                f"{what}. Add it to ascend_sim.operators from {self.source}"
            )

    def tensors(self, names: str) -> list[tuple[str, Tensor]]:
        found = []
        for name in names.split():
            value = self.arguments.get(name)
            if isinstance(value, Tensor):
                found.append((name, value))
            elif value is not None:
                found += [(name, tensor) for tensor in value]
        return found

    def given(self, names: str, when: str) -> None:
        for name in names.split():
            self.require(self.arguments.get(name) is not None, name, f"is required {when}")

    def absent(self, names: str, when: str) -> None:
        for name in names.split():
            self.require(self.arguments.get(name) is None, name, f"must be None {when}")

    def dtype(self, names: str, *allowed: torch.dtype) -> None:
        for name, tensor in self.tensors(names):
            if tensor.dtype not in allowed:
                self.fail(name, f"must be {' or '.join(map(str, allowed))}", tensor.dtype)

    def rank(self, names: str, low: int, high: int | None = None) -> None:
        for name, tensor in self.tensors(names):
            if not low <= tensor.ndim <= (high or low):
                span = f"{low} to {high}" if high else low
                self.fail(name, f"must have {span} dimensions", tuple(tensor.shape))

    def shape(self, names: str, *allowed: Sequence[int | None]) -> None:
        """Each tensor has one of the `allowed` shapes, in which None is any size."""
        for name, tensor in self.tensors(names):
            sizes = tuple(tensor.shape)
            if not any(
                len(shape) == len(sizes)
                and all(want in (None, size) for want, size in zip(shape, sizes, strict=True))
                for shape in allowed
            ):
                shapes = " or ".join(str(tuple(s)).replace("None", "any") for s in allowed)
                self.fail(name, f"must have shape {shapes}", sizes)

    def contiguous(self, names: str) -> None:
        for name, tensor in self.tensors(names):
            if not tensor.is_contiguous():
                self.fail(name, "must be contiguous", f"strides {tensor.stride()}")

    def not_empty(self, names: str) -> None:
        for name, tensor in self.tensors(names):
            self.require(tensor.numel(), name, "must not be empty", tuple(tensor.shape))

    def is_nz(self, name: str) -> bool:
        return self.formats.get(name) == FRACTAL_NZ

    def nz(self, names: str) -> None:
        for name in names.split():
            self.require(self.is_nz(name), name, "must be in FRACTAL_NZ format", "ND")

    def among(self, name: str, allowed: Collection[object], when: str = "") -> None:
        value = self.arguments[name]
        if value not in allowed:
            self.fail(name, f"must be one of {list(allowed)} {when}".rstrip(), repr(value))

    def size(
        self, name: str, what: str, value: int, low: int = 1, high: int = 2**63, step: int = 1
    ) -> None:
        """A size read from argument `name` is a multiple of `step` from `low` to `high`."""
        if not low <= value <= high or value % step:
            span = f"at least {low}" if high == 2**63 else f"from {low} to {high}"
            multiple = f" and a multiple of {step}" if step > 1 else ""
            self.fail(name, f"needs {what} {span}{multiple}", value)

    # The checks below read device memory, so they belong in the kernel.

    def indices(self, name: str, values: Tensor, low: int, high: int) -> int:
        """Every value is in [low, high). Gives the least."""
        least, most = map(int, values.aminmax()) if values.numel() else (low, low - 1)
        if least < low or most >= high:
            got = least if least < low else most
            self.fail(name, f"must hold values from {low} to {high - 1}", got)
        return least

    def unique(self, name: str, values: Tensor) -> None:
        if len(set(values.tolist())) < len(values):
            self.fail(name, "must not repeat a value", f"{values.mode().values} more than once")


def poison(tensor: Tensor) -> Tensor:
    """Fill a tensor with what undefined memory holds: NaN, or a large wrong integer."""
    if tensor.dtype.is_floating_point:
        return tensor.fill_(torch.nan)
    if tensor.dtype == torch.bool:
        return tensor.fill_(True)
    return tensor.fill_(int.from_bytes(b"\x7f" * tensor.element_size()))


def undefined(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return poison(torch.empty(tuple(shape), dtype=dtype))
