"""How each kind of checkpoint stores one matrix of `n` outputs and `k` inputs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ascend_platform.quantisation.packing import unpack


@dataclass(frozen=True)
class Stored:
    """One tensor of a checkpoint, and the axes along which ranks divide it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    output_dim: int | None = None  # None: one number for the whole matrix
    input_dim: int | None = None
    outputs_per_element: int = 1


@dataclass(frozen=True)
class Weights:
    """The matrix (values - zero) * scale. Each column of `scale` serves one group of inputs."""

    values: Tensor  # int8 [n, k]
    scale: Tensor  # float32 [n, groups]
    zero: Tensor | None = None  # like `scale`
    # For static activations, x / input_scale + input_offset; [n], since merged layers may differ.
    input_scale: Tensor | None = None
    input_offset: Tensor | None = None
    integer_bias: Tensor | None = None  # int32 [n]; it undoes the offset

    def dequantised(self) -> Tensor:
        groups = self.values.float().unflatten(1, (self.scale.shape[1], -1))
        centred = groups if self.zero is None else groups - self.zero[..., None]
        return (centred * self.scale[..., None]).flatten(1)


_SCALAR = Stored(torch.float32, (1,))


@dataclass(frozen=True)
class Format(ABC):
    name: str
    activations: Literal["dynamic", "static", "float"]
    bits: int = 8
    group: int = 0  # inputs that share a scale; 0 for all of them

    unused: ClassVar[tuple[str, ...]] = ()  # tensors that say nothing new
    must_be_zero: ClassVar[tuple[str, ...]] = ()  # those of them that we take to be zero
    holds_bias: ClassVar[bool] = False  # `integer_bias` is for all ranks, and includes the layer's

    @abstractmethod
    def tensors(self, n: int, k: int) -> dict[str, Stored]: ...

    @abstractmethod
    def decode(self, stored: Mapping[str, Tensor]) -> Weights:
        """`stored` has each single number repeated for every output."""

    def groups(self, k: int) -> tuple[int, bool]:
        """How many groups `k` inputs make, and whether ranks divide them."""
        if self.group and k % self.group:
            raise ValueError(
                f"{self.name}: a rank's {k} inputs do not divide into groups of {self.group}. "
                "Lower --tensor-parallel-size, or for experts pass --enable-expert-parallel."
            )
        return (k // self.group, True) if self.group else (1, False)


class SlimDynamic(Format):
    """ModelSlim's schemes with one weight scale for each output. 4-bit outputs come in pairs."""

    unused = (
        *("weight_offset", "scale_bias"),  # the latter is worked out anew for this rank's inputs
        *("input_scale", "input_offset", "deq_scale", "quant_bias"),  # the static half of W8A8_MIX
    )
    must_be_zero = ("weight_offset",)

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        pack = 8 // self.bits
        return {
            "weight": Stored(torch.int8, (n // pack, k), 0, 1, pack),
            "weight_scale": Stored(torch.float32, (n, 1), 0),
        }

    def decode(self, stored: Mapping[str, Tensor]) -> Weights:
        weight = stored["weight"]
        values = weight if self.bits == 8 else unpack(weight.T, 4, signed=True).T
        return Weights(values, stored["weight_scale"])


class SlimStatic(Format):
    unused = ("weight_scale", "weight_offset")  # from older writers
    holds_bias = True

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        return {
            "weight": Stored(torch.int8, (n, k), 0, 1),
            "deq_scale": Stored(torch.float32, (n,), 0),
            "quant_bias": Stored(torch.int32, (n,), 0),
            "input_scale": _SCALAR,
            "input_offset": _SCALAR,
        }

    def decode(self, stored: Mapping[str, Tensor]) -> Weights:
        scale = (stored["deq_scale"] / stored["input_scale"])[:, None]
        inputs = stored["input_scale"], stored["input_offset"], stored["quant_bias"]
        return Weights(stored["weight"], scale, None, *inputs)


MODELSLIM = {
    scheme.name: scheme
    for scheme in (
        SlimStatic("W8A8", "static"),
        SlimDynamic("W8A8_DYNAMIC", "dynamic"),
        SlimDynamic("W8A8_MIX", "dynamic"),
        SlimDynamic("W4A8_DYNAMIC", "dynamic", bits=4),
        SlimDynamic("W8A16", "float"),
    )
}


@dataclass(frozen=True)
class CompressedInt8(Format):
    """compressed-tensors' "int-quantized"."""

    per_tensor: bool = False
    symmetric_input: bool = True

    unused = ("weight_zero_point", "input_zero_point")

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        scale = _SCALAR if self.per_tensor else Stored(torch.float32, (n, 1), 0)
        tensors = {"weight": Stored(torch.int8, (n, k), 0, 1), "weight_scale": scale}
        if self.activations == "static":
            tensors["input_scale"] = _SCALAR
            if not self.symmetric_input:
                tensors["input_zero_point"] = _SCALAR
        return tensors

    def decode(self, stored: Mapping[str, Tensor]) -> Weights:
        values, scale = stored["weight"], stored["weight_scale"].reshape(-1, 1)
        if self.activations != "static":
            return Weights(values, scale)
        offset = stored.get("input_zero_point", torch.zeros_like(stored["input_scale"]))
        bias = -values.sum(1, dtype=torch.int32) * offset.int()
        return Weights(values, scale, None, stored["input_scale"], offset, bias)


@dataclass(frozen=True)
class CompressedPacked(Format):
    """compressed-tensors' "pack-quantized"."""

    symmetric: bool = True

    unused = ("weight_shape",)

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        (groups, divided), pack = self.groups(k), 32 // self.bits
        inputs = 1 if divided else None
        tensors = {
            "weight_packed": Stored(torch.int32, (n, k // pack), 0, 1),
            "weight_scale": Stored(torch.float32, (n, groups), 0, inputs),
        }
        if not self.symmetric:
            tensors["weight_zero_point"] = Stored(torch.int32, (n // pack, groups), 0, inputs, pack)
        return tensors

    def decode(self, stored: Mapping[str, Tensor]) -> Weights:
        zero = None if self.symmetric else unpack(stored["weight_zero_point"].T, self.bits).T
        return Weights(unpack(stored["weight_packed"], self.bits), stored["weight_scale"], zero)


@dataclass(frozen=True)
class Gptq(Format):
    zero_shift: int = 1  # the first version of the format stores each zero less one

    unused = ("g_idx",)

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        (groups, divided), pack = self.groups(k), 32 // self.bits
        inputs = 0 if divided else None
        return {
            "qweight": Stored(torch.int32, (k // pack, n), 1, 0),
            "qzeros": Stored(torch.int32, (groups, n // pack), 1, inputs, pack),
            "scales": Stored(torch.float32, (groups, n), 1, inputs),
        }

    def decode(self, stored: Mapping[str, Tensor]) -> Weights:
        half = 1 << self.bits - 1
        zero = unpack(stored["qzeros"], self.bits).int() + half + self.zero_shift
        zero = (zero & 2 * half - 1) - half  # A zero of 0 was stored as the largest value.
        return Weights(unpack(stored["qweight"].T, self.bits), stored["scales"].T, zero.T)


class Awq(Gptq):
    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        return super().tensors(n, k) | {"qweight": Stored(torch.int32, (k, n // 8), 1, 0, 8)}

    def decode(self, stored: Mapping[str, Tensor]) -> Weights:
        # Each int32 holds its four even outputs, then its four odd ones.
        values, zero = (
            unpack(stored[name], 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T
            for name in ("qweight", "qzeros")
        )
        return Weights(values, stored["scales"].T, zero)
