"""vLLM's pass manager: which fusions and passes its graphs get."""

from typing import Any

import vllm
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import VllmConfig
from vllm.config.utils import Range
from vllm.platforms import current_platform

from ascend_compiler.compiler import Compiler, Extension
from ascend_compiler.vllm.config import export_local_world_size, options_from
from ascend_compiler.vllm.fusions import FUSIONS
from ascend_core import digest


class AscendPassManager:
    """Passes that are added run after the fusions, on a graph with in-place operators."""

    def __init__(self) -> None:
        self.passes: list[InductorPass] = []
        self._compilers: dict[tuple[Any, ...], Compiler] = {}

    def configure(self, vllm_config: VllmConfig) -> None:
        self.options = options_from(vllm_config)
        if self.options.enable_static_kernel:
            export_local_world_size(vllm_config)
        given = vllm_config.compilation_config.inductor_compile_config
        if current_platform.pass_key in given:
            self.add(given[current_platform.pass_key])

    def add(self, custom_pass: InductorPass) -> None:
        if custom_pass not in self.passes:
            self.passes.append(custom_pass)

    def compiler(self, compile_range: Range | None = None) -> Compiler:
        passes = [
            each
            for each in self.passes
            if compile_range is None or each.is_applicable_for_range(compile_range)
        ]
        identity = (vllm.__version__, *(each.uuid() for each in passes))
        if identity not in self._compilers:
            self._compilers[identity] = Compiler(self.options, Extension(FUSIONS, passes, identity))
        return self._compilers[identity]

    def uuid(self) -> str:
        return digest(self.compiler().settings)
