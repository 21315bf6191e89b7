"""References and per-chip contracts for torch_npu's own operators, in plain torch."""

from ascend_sim.operators import (  # noqa: F401 (importing a module registers its operators)
    activation,
    atb,
    communication,
    fusion_attention,
    grouped_matmul,
    infer_attention,
    kv_cache,
    matmul,
    mla,
    moe_routing,
    norm,
    packing,
    quantise,
    rotary,
    sampling,
    swiglu_quantise,
)
from ascend_sim.operators.contract import ContractError, Device, NotModelledError, poison
from ascend_sim.operators.dtypes import check_dtypes
from ascend_sim.operators.registry import OPERATORS, Kernel, find, prepare

__all__ = [
    "OPERATORS",
    "ContractError",
    "Device",
    "Kernel",
    "NotModelledError",
    "check_dtypes",
    "find",
    "poison",
    "prepare",
]
