"""Makes triton-ascend's driver active. Triton binds the arguments; only compiling is replaced."""

import functools
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from ascend_sim.settings import CHIPS, from_environment


class Compiled:
    """Stands in for a compiled kernel: launching it is counted, and does nothing else."""

    function = packed_metadata = None
    n_regs = n_spills = 0

    def __init__(self, name: str) -> None:
        from ascend_sim import shim

        self.name, self.metadata = name, SimpleNamespace(name=name, shared=0)
        self._count = functools.partial(shim.library.sim_count, shim.slot(name))

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *args: Any) -> None:
        pass

    def run(self, x: int, y: int, z: int, stream: int, *args: Any) -> None:
        if x and y and z:
            self._count(stream, 0)


def activate(triton: ModuleType) -> None:
    settings = from_environment()
    driver = sys.modules.get("triton.backends.ascend.driver")
    if driver is None:  # Another Triton, with no Ascend backend.
        return
    driver.NPUDriver.is_active = classmethod(lambda cls: settings.chip != "duo")
    # Triton would build a helper library against CANN's headers to ask this.
    driver.NPUUtils.__init__ = lambda self: None
    driver.NPUUtils.get_arch = lambda self: CHIPS[settings.chip].soc
    # The handler would inspect compiled code, to merge a grid's programs.
    backend = triton.backends.backends["ascend"].compiler
    backend.get_jit_reuse_handler = staticmethod(lambda: None)
    jit = triton.JITFunction
    jit._do_compile = _compile
    # Timings here could not choose between an autotuner's configurations.
    prune = triton.runtime.Autotuner.prune_configs
    triton.runtime.Autotuner.prune_configs = lambda self, kwargs: prune(self, kwargs)[:1]
    if settings.timing:
        return
    bind_and_count = jit.run

    @functools.wraps(bind_and_count)
    def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        from ascend_sim import triton_launch

        compiled = bind_and_count(function, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            triton_launch.launch(function, grid, args, kwargs)
        return compiled

    jit.run = run


def _compile(function: Any, key: Any, signature: Any, device: int, *args: Any) -> Compiled:
    kernels = function.device_caches[device][0]
    kernels[key] = Compiled(function.fn.__name__)
    return kernels[key]
