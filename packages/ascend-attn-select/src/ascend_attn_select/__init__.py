"""Picks, checks and remembers the fastest attention kernel."""

from ascend_attn_select.analysis import analyse_mask
from ascend_attn_select.errors import ParametersInvalid, Unsupported
from ascend_attn_select.functional import packed_attention, scaled_dot_product_attention
from ascend_attn_select.huggingface import register_with_transformers, use_in_diffusers
from ascend_attn_select.kernels.base import Kernel
from ascend_attn_select.mindie import attention_forward
from ascend_attn_select.problem import Problem
from ascend_attn_select.selector import agree, configure, register_kernel, unregister_kernel
from ascend_attn_select.structure import Structure

__all__ = [
    "Kernel",
    "ParametersInvalid",
    "Problem",
    "Structure",
    "Unsupported",
    "agree",
    "analyse_mask",
    "attention_forward",
    "configure",
    "packed_attention",
    "register_kernel",
    "register_with_transformers",
    "scaled_dot_product_attention",
    "unregister_kernel",
    "use_in_diffusers",
]
