"""What each Ascend chip family can do, from the support tables of torch_npu's operator pages."""

import re
from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Chip:
    """A chip family. Ask it for a capability; `name` is for messages and stored keys."""

    name: str
    socs: str  # pattern of the SoC names that CANN reports for it
    dtypes: tuple[torch.dtype, ...]  # floating types that its kernels compute in
    triton: bool  # triton-ascend has a target for it
    needs_nz_weights: bool  # matmul weights must be in the FRACTAL_NZ format
    operators: frozenset[str]

    def has(self, operator: str) -> bool:
        """Whether `torch_npu.<operator>` runs on this chip."""
        if operator not in _LISTED:
            raise KeyError(f"{operator} is not in the capability table; add it to {__name__}")
        return operator in self.operators


# Operator -> the families that run it.
_LISTED = {
    "_npu_flash_attention": "duo",
    "_npu_paged_attention": "duo",
    "_npu_paged_attention_splitfuse": "duo",
    "_npu_reshape_and_cache": "duo",
    "mindiesd.la": "a2 a3",  # laser attention, where MindIE-SD has been imported
    "npu_add_rms_norm": "duo a2 a3 a5",
    "npu_add_rms_norm_dynamic_quant": "a2 a3",
    "npu_add_rms_norm_quant": "duo a2 a3",
    "npu_all_gather_base_mm": "a2 a3",
    "npu_apply_rotary_pos_emb": "duo a2 a3 a5",
    "npu_dequant_swiglu_quant": "a2 a3",
    "npu_dynamic_quant": "a2 a3",
    "npu_fused_infer_attention_score": "a2 a3",
    "npu_fused_infer_attention_score_v2": "a2 a3 a5",
    "npu_fusion_attention": "a2 a3 a5",
    "npu_grouped_matmul": "duo a2 a3 a5",
    "npu_grouped_matmul_swiglu_quant_v2": "a2 a3 a5",
    "npu_interleave_rope": "a2 a3",
    "npu_kv_rmsnorm_rope_cache": "a2 a3",
    "npu_mla_prolog_v3": "a2 a3 a5",
    "npu_mm_all_reduce_base": "a2",
    "npu_mm_reduce_scatter_base": "a2 a3",
    "npu_moe_distribute_dispatch_v2": "a2 a3",
    "npu_moe_distribute_dispatch_v2 across a supernode": "a3",  # with other size limits
    "npu_moe_finalize_routing": "a2 a3 a5",  # as CANN's own page lists it
    "npu_moe_gating_top_k": "a2 a3",
    "npu_moe_gating_top_k_softmax": "a2 a3",
    "npu_moe_init_routing_v2": "duo a2 a3 a5",
    "npu_moe_init_routing_v2 with counts and ranges": "a2 a3 a5",
    "npu_moe_token_unpermute": "a2 a3 a5",
    "npu_mrope": "a2 a3",
    "npu_prompt_flash_attention": "duo a2 a3",
    "npu_quant_matmul": "duo a2 a3",
    "npu_quantize": "duo a2 a3",
    "npu_rms_norm": "duo a2 a3 a5",
    "npu_rms_norm_quant": "duo a2 a3 a5",
    "npu_rotary_mul": "duo a2 a3",
    "npu_rotary_mul with any head size": "a2 a3",  # elsewhere 128 only, and less broadcasting
    "npu_scatter_pa_kv_cache": "a2 a3",
    "npu_swiglu": "duo a2 a3 a5",
    "npu_swiglu_quant": "a2 a3 a5",
    "npu_top_k_top_p": "a2 a3 a5",
    "npu_transpose_batchmatmul": "a2 a3",
    "npu_weight_quant_batchmatmul": "duo a2 a3",
    "npu_weight_quant_batchmatmul with int4": "a2 a3",
}


def _operators(family: str) -> frozenset[str]:
    return frozenset(name for name, families in _LISTED.items() if family in families.split())


_FLOATS = (torch.bfloat16, torch.float16, torch.float32)

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("duo", r"Ascend310P\d", _FLOATS[1:], False, True, _operators("duo")),
        Chip("a2", r"Ascend910B\d.*", _FLOATS, True, False, _operators("a2")),
        Chip("a3", r"Ascend910_93\d\d", _FLOATS, True, False, _operators("a3")),
        Chip("a5", "Ascend950.*", _FLOATS, True, False, _operators("a5")),
    )
}


def chip_for_soc(soc: str) -> Chip:
    for chip in CHIPS.values():
        if re.fullmatch(chip.socs, soc):
            return chip
    raise RuntimeError(
        f"This Ascend chip ({soc}) is not supported. "
        "Use a 300I Duo (310P), an A2 (910B1 to 910B4), an A3 (910_93xx) or an A5 (950)."
    )


@cache
def current_chip() -> Chip:
    """The chip in this host. Does not initialise the NPU, so the process can still fork."""
    import torch_npu

    return chip_for_soc(torch_npu.npu.get_device_name(0))
