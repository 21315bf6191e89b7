"""vLLM's CompilerInterface."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx
from vllm.compilation.compiler_interface import CompilerInterface
from vllm.config import VllmConfig
from vllm.config.utils import Range
from vllm.platforms import current_platform

from ascend_compiler.keys import environment
from ascend_compiler.vllm import PASS_MANAGER, triton_calls
from ascend_compiler.vllm.passes import AscendPassManager
from ascend_core import Store


class AscendCompiler(CompilerInterface):
    """Its methods may be called in any order. Until `initialize_cache`, nothing is cached."""

    name = "ascend"

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._manager: AscendPassManager | None = None  # `load` is not handed one

    def compile_factors(self, vllm_config: VllmConfig) -> dict[str, Any]:
        self._manager = AscendPassManager()
        self._manager.configure(vllm_config)
        device = torch.device("npu", torch.get_device_module("npu").current_device())
        return {
            "route": self._manager.compiler().route,
            "passes": self._manager.uuid(),
            **environment(device),
        }

    def initialize_cache(
        self, cache_dir: str, disable_cache: bool = False, prefix: str = ""
    ) -> None:
        # vLLM gives each rank a folder. One level above those, the ranks share their entries.
        shared = re.sub(rf"/rank_\d+_\d+/{re.escape(prefix)}/?$", "", str(cache_dir))
        self._folder = None if disable_cache else Path(shared, "ascend")

    def compile(
        self,
        graph: fx.GraphModule,
        example_inputs: list[Any],
        compiler_config: dict[str, Any],
        compile_range: Range,
        key: str | None = None,
    ) -> tuple[Callable[..., Any], tuple[str, str] | None]:
        manager = compiler_config.get(current_platform.pass_key)
        if not isinstance(manager, AscendPassManager):
            raise ValueError(
                "AscendCompiler was not given its pass manager; "
                f"the platform's get_pass_manager_cls must return {PASS_MANAGER!r}"
            )
        triton_calls.refuse_if_stale(graph)
        compiler = manager.compiler(compile_range)
        function, entry = compiler.compile(graph, example_inputs, self._store(manager))
        launches = triton_calls.describe(graph)
        return function, None if entry is None or launches is None else (entry, launches)

    def load(
        self,
        handle: Any,
        graph: fx.GraphModule,
        example_inputs: list[Any],
        graph_index: int,
        compile_range: Range,
    ) -> Callable[..., Any] | None:
        """None is a miss. The entry is found from the graph, so an outdated handle does no harm."""
        if handle is None or self._manager is None or (store := self._store(self._manager)) is None:
            return None
        graph = triton_calls.restored(graph, handle[1])
        return self._manager.compiler(compile_range).compile(graph, example_inputs, store)[0]

    def _store(self, manager: AscendPassManager) -> Store | None:
        options = manager.options
        if self._folder is None or not options.cache:
            return None
        return Store(options.cache_dir.expanduser() if options.cache_dir else self._folder)
