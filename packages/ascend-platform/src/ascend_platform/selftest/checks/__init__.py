"""What a check is. Each module here lists its own in `CHECKS`.

An operator's check bears the operator's name, and calls it as the stack does, through the stack's
own code where that needs no engine. The expected value is plain torch on the CPU, in float32.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_core import current_chip, mismatch

NPU = torch.device("npu")
CHAINED = 0.03  # the error allowed after several 16-bit roundings
QUANTISED = 0.1  # and after values were rounded to int8 on the way


class WrongError(Exception):
    """The device gave an answer, and it is not the expected one."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], None]
    skip: str = ""  # why it does not apply here
    vital: bool = True  # If not, the stack works either way, and a failure only informs us.


class Checks(list[Check]):
    def add(self, name: str, needs: str = "", vital: bool = True) -> Callable[[Any], Any]:
        """Decorates a function of the 16-bit type to use. `needs` is a capability of the chip."""

        def register(function: Callable[[torch.dtype], None]) -> Any:
            skip = lacking(needs) if needs else ""
            self.append(Check(name, lambda: in_each_type(function), skip, vital))
            return function

        return register

    def operator(self, name: str) -> Callable[[Any], Any]:
        """For the chips that have the operator with which `name` begins."""
        return self.add(name, name.split()[0])


def compile_as_served() -> None:
    """With JIT on, which is the 300I Duo's default, many operators run other kernels."""
    torch_npu.npu.set_compile_mode(jit_compile=False)


def lacking(capability: str) -> str:
    return "" if current_chip().has(capability) else f"this chip has no {capability}"


def in_each_type(function: Callable[[torch.dtype], None]) -> None:
    for dtype in current_chip().dtypes:
        try:
            if dtype.itemsize == 2:
                function(dtype)
        except WrongError as error:
            raise WrongError(f"in {str(dtype).removeprefix('torch.')}, {error}") from None


def same(actual: Tensor, expected: Tensor, share: float = 0) -> None:
    if difference := mismatch(actual, expected, share):
        raise WrongError(difference)


def holds(condition: object, otherwise: str) -> None:
    if not condition:
        raise WrongError(otherwise)


def random(dtype: torch.dtype, *shapes: Iterable[int]) -> tuple[list[Tensor], list[Tensor]]:
    """The same values twice: on the NPU as `dtype`, and on the CPU as float32."""
    values = [torch.randn(*shape).to(dtype) for shape in shapes]
    return [each.to(NPU) for each in values], [each.float() for each in values]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def same_quantised(values: Tensor, scales: Tensor, expected: Tensor) -> None:
    """Each row of int8 `values` uses the whole range, and its scale restores `expected`."""
    same(scales, expected.abs().amax(-1) / 127, CHAINED)
    same(values.cpu() * scales.cpu()[..., None], expected, QUANTISED)
