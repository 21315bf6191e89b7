import copy
import json
import os
import subprocess
import sys

import pytest
import torch

INTERPRET = """
import json, torch
from ascend_core.samples import find_fault
from ascend_platform.runner_kernels import KERNELS
print(json.dumps({kernel.name: find_fault(kernel, torch.device("cpu")) for kernel in KERNELS}))
"""


@pytest.fixture(scope="module")
def kernels():
    from ascend_platform.runner_kernels import KERNELS

    return KERNELS


def test_twins_equal_the_triton_kernels_in_the_interpreter(kernels):
    # On CPU tensors, so that the kernels themselves run and not their twins.
    child = subprocess.run(
        [sys.executable, "-c", INTERPRET],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert child.returncode == 0, child.stderr
    assert json.loads(child.stdout.splitlines()[-1]) == {kernel.name: "" for kernel in kernels}


def test_every_sample_changes_something(kernels):
    for kernel in kernels:
        for launch in kernel.samples():
            before = copy.deepcopy(launch.args)
            kernel.run_reference(launch.grid, *launch.args, **launch.kwargs)
            tensors = [
                pair for pair in zip(before, launch.args, strict=True) if torch.is_tensor(pair[0])
            ]
            assert not all(torch.equal(*pair) for pair in tensors), kernel.name


def test_twins_run_inside_a_graph_on_the_device(kernels, npu):
    from ascend_core import mismatch

    for kernel in kernels:
        for launch in kernel.samples():
            args = [value.to(npu) if torch.is_tensor(value) else value for value in launch.args]
            graph = torch.npu.NPUGraph()
            with torch.npu.graph(graph):
                kernel.run_reference(launch.grid, *args, **launch.kwargs)
            graph.replay()
            kernel.run_reference(launch.grid, *launch.args, **launch.kwargs)
            for actual, expected in zip(args, launch.args, strict=True):
                assert not torch.is_tensor(actual) or not mismatch(actual, expected), kernel.name


def test_every_kernel_compiles_for_ascend(kernels):
    from ascend_sim import triton_check

    faults = []
    for kernel in kernels:
        # Tiles are vLLM's own whatever the model, but for the bias lists, which hold 1,024 tokens.
        launch = next(iter(kernel.samples()))
        args = dict(zip(kernel.jit.arg_names, launch.args, strict=False), **launch.kwargs)
        if kernel.name.endswith("apply_logit_bias"):
            args["BLOCK_SIZE"] = 1024
        try:
            triton_check.check(kernel.jit, **args)
        except triton_check.CompileError as error:
            faults.append(str(error))
    assert not faults, "\n".join(faults)
