"""Dtypes that a chip cannot compute with, whatever the operator."""

from collections.abc import Iterable

import torch

from ascend_sim.operators.contract import ContractError

_NARROW = frozenset(
    {torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2}
)
_NOWHERE = frozenset({torch.float8_e4m3fnuz, torch.float8_e5m2fnuz})
_LACKING = {
    "duo": _NOWHERE | _NARROW | {torch.bfloat16},
    "a2": _NOWHERE | _NARROW,
    "a3": _NOWHERE | _NARROW,
    "a5": _NOWHERE,
}
# The cube unit has no float64, and neither have the fused vector kernels.
_NO_FLOAT64 = frozenset(
    f"aten::{name}"
    for name in ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "native_layer_norm")
)


def lacking(chip: str) -> frozenset[torch.dtype]:
    return _LACKING[chip]


def check_dtypes(name: str, dtypes: Iterable[torch.dtype], chip: str) -> None:
    """Refuse an aten launch that reads or writes a dtype the chip lacks."""
    for dtype in dtypes:
        if dtype in _LACKING[chip] or (
            dtype == torch.float64 and name.partition(".")[0] in _NO_FLOAT64
        ):
            raise ContractError(
                f"{name} on {chip}: a tensor is {dtype}, which this chip cannot compute with. "
                "Convert it on the host first"
            )
