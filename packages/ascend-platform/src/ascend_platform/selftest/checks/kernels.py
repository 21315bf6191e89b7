"""Every Triton kernel, on its samples, and the torch twins that stand in for the runner's."""

from functools import partial

from ascend_attn_select.kernels.triton_spans import attend_spans
from ascend_attn_select.proof import find_difference
from ascend_core import Kernel
from ascend_core.kernels import has_triton
from ascend_core.samples import find_fault
from ascend_platform import runner_kernels
from ascend_platform.selftest.checks import NPU, Check, holds


def _matches(kernel: Kernel, triton: bool) -> None:
    fault = find_fault(kernel, NPU, triton)
    holds(not fault, fault)


_NO_TRITON = "" if has_triton(NPU) else "Triton does not run here"
CHECKS = [
    Check(f"Triton kernel {kernel.source.__name__}", partial(_matches, kernel, True), _NO_TRITON)
    for kernel in (*runner_kernels.served_with(), attend_spans, find_difference)
] + [
    Check(f"torch twin of {kernel.source.__name__}", partial(_matches, kernel, False))
    for kernel in runner_kernels.KERNELS
]
