"""Runs a test suite on a simulated NPU, or on a real one where there is one."""

import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ascend_sim import settings, startup
from ascend_sim.errors import NotSimulatedError

if TYPE_CHECKING:
    import torch

DRIVER_NODE = Path("/dev/davinci_manager")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("ascend_sim", "simulate an NPU if the machine has none", "bool", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if not early_config.getini("ascend_sim") or settings.VARIABLE in os.environ:
        return
    if DRIVER_NODE.exists():
        os.environ[settings.ON_HARDWARE] = "1"
        return
    variables = settings.environment()
    os.environ.clear()
    os.environ.update(variables)
    startup.install()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "simulator_only: skipped on a real NPU")
    if settings.VARIABLE in os.environ:
        settings.announce(settings.from_environment())


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("simulator_only") and settings.VARIABLE not in os.environ:
        pytest.skip("needs the simulator")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    try:
        yield
    except NotSimulatedError:
        if settings.ON_HARDWARE not in os.environ:
            raise
        pytest.skip("counts and injected faults need the simulator")


@pytest.fixture
def npu() -> Generator["torch.device", None, None]:
    """The NPU. Its work is finished after the test, so that a late error names the right one."""
    import torch
    import torch_npu

    yield torch.device("npu", 0)
    torch_npu.npu.synchronize()
