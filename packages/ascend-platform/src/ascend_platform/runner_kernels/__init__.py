"""Torch twins of the Triton kernels in vLLM's runner.

Each twin is the reference that its kernel is checked against on first use, and what runs in its
place when Triton is absent or the check fails. None reads a device value on the host, so all can
be captured in graphs. Parameters have the kernel's names, less `_ptr`.
"""

from importlib import import_module

import torch
from vllm.triton_utils.dispatcher import override_kernel_heuristics, register_kernels

from ascend_attn_select.paged.triton_kernels import attend_pages, merge_splits
from ascend_core import Kernel, check_kernels
from ascend_platform.engine_config import compiler
from ascend_platform.runner_kernels import (
    batch,
    drafts,
    gumbel,
    images,
    logits,
    logprobs,
    own,
    thinking,
)
from ascend_platform.runner_kernels.twin import Twin

KERNELS = [
    value
    for module in (batch, drafts, gumbel, images, thinking, logits, logprobs, own)
    for value in vars(module).values()
    if isinstance(value, Kernel)
]


def served_with() -> list[Kernel]:
    """The runner's kernels, and the others that an engine may launch."""
    fused = import_module("ascend_compiler.ops").KERNELS if compiler() else ()
    return [*KERNELS, *fused, attend_pages, merge_splits]


def install(device: torch.device) -> None:
    """Check every kernel on this device, and give vLLM the twins of those it cannot use.

    The checks take seconds less if this process has not initialised the NPU yet.
    """
    check_kernels(served_with(), device)
    if logits.apply_penalties.usable(device):
        override_kernel_heuristics({logits.apply_penalties.target: logits.RETILED})
    twins = [each for each in KERNELS if isinstance(each, Twin)]
    if unusable := {twin.target: twin.stand_in() for twin in twins if not twin.usable(device)}:
        register_kernels(unusable)
