"""All checks, in the order and the processes in which they run."""

import os
from collections.abc import Iterator

import torch

from ascend_core.isolation import check_in_child
from ascend_platform.selftest.checks import (
    Check,
    WrongError,
    assumptions,
    attention,
    collectives,
    compile_as_served,
    experts,
    graphs,
    kernels,
    latent,
    models,
    plain_torch,
    products,
    rows,
)
from ascend_platform.selftest.report import Result

_OPERATORS = (plain_torch, rows, products, attention, latent, experts)
# Each stage has a process of its own. Starting one takes seconds on an NPU, so there are few.
_STAGES: list[list[Check]] = [
    [check for module in (*_OPERATORS, graphs, assumptions) for check in module.CHECKS],
    kernels.CHECKS,
    collectives.CHECKS,
    *([check] for check in models.CHECKS),
]
CHECKS = {check.name: check for stage in _STAGES for check in stage}


def fault(name: str, device: torch.device) -> str:
    compile_as_served()
    try:
        CHECKS[name].run()
    except WrongError as error:
        return str(error)
    return ""


def results(names: set[str], timeout: float) -> Iterator[Result]:
    """A crash or a hang fails one check, and the rest go on in a new process."""
    unproven = {check.name for check in kernels.CHECKS if not check.skip}
    for stage in _STAGES:
        chosen = [check for check in stage if check.name in names]
        yield from (Result(check.name, "skipped", check.skip) for check in chosen if check.skip)
        wanted = [check.name for check in chosen if not check.skip]
        for name, found, _ in check_in_child(wanted, torch.device("npu", 0), timeout, fault):
            if not found:
                unproven.discard(name)
            failed = "failed" if CHECKS[name].vital else "refuted"
            yield Result(name, failed if found else "passed", found)  # type: ignore[arg-type]
        if not unproven:  # The engines need not check them again.
            os.environ.setdefault("ASCEND_TRITON_KERNELS", "on")
