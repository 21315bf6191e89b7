"""From vLLM's configuration to the compiler's, and the defaults that the compiler needs."""

from __future__ import annotations

import logging
import os
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from ascend_compiler.options import Options

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger(__name__)

_SECTION = "ascend_compilation_config"
# Remembers that LOCAL_WORLD_SIZE is ours and not the user's, also in child processes.
_OUR_WORLD_SIZE = "ASCEND_COMPILER_LOCAL_WORLD_SIZE"


def configure(vllm_config: VllmConfig) -> None:
    """Call from `Platform.apply_config_platform_defaults`. Fills in only what is unset."""
    from vllm.config import CompilationMode
    from vllm.config.utils import is_runtime_default

    given = _given(vllm_config)
    for key in given.keys() - Options.model_fields.keys():
        close = "".join(
            f" Did you mean {m}?" for m in get_close_matches(key, Options.model_fields, 1)
        )
        logger.warning(
            "Ignoring %s.%s: ascend-compiler has no such setting.%s", _SECTION, key, close
        )
    _validated(given)

    config = vllm_config.compilation_config
    by_default = is_runtime_default(config.mode) and vllm_config.optimization_level > 0
    compiles = by_default or config.mode == CompilationMode.VLLM_COMPILE
    if not compiles or config.backend in ("eager", "inductor"):
        if given:
            logger.warning("%s has no effect, because compilation is off.", _SECTION)
        return
    if os.environ.setdefault("VLLM_USE_MEGA_AOT_ARTIFACT", "0") == "1":
        raise ValueError("VLLM_USE_MEGA_AOT_ARTIFACT=1 stores only Inductor's code; unset it")
    if config.use_inductor_graph_partition is True:
        raise ValueError("use_inductor_graph_partition needs Inductor; leave it unset")
    if is_runtime_default(config.ir_enable_torch_wrap):
        config.ir_enable_torch_wrap = True
    if config.splitting_ops is None:
        # Cut at attention, every layer is the same graph. vLLM's default also cuts at the KV write,
        # which would keep it out of the rotary kernel.
        config.splitting_ops = list(config._attention_ops)


def options_from(vllm_config: VllmConfig) -> Options:
    options = _validated(_given(vllm_config))
    if options.enable_static_kernel and options.static_kernel_sizes is None:
        return options.model_copy(update={"static_kernel_sizes": _decode_sizes(vllm_config)})
    return options


def export_local_world_size(vllm_config: VllmConfig) -> None:
    """Static kernels are built once per host, by ranks that find each other through this."""
    if os.environ.get("LOCAL_WORLD_SIZE") in (None, os.environ.get(_OUR_WORLD_SIZE)):
        parallel = vllm_config.parallel_config
        size = str(parallel.local_world_size * max(parallel.data_parallel_size_local, 1))
        os.environ["LOCAL_WORLD_SIZE"] = os.environ[_OUR_WORLD_SIZE] = size


def _given(vllm_config: VllmConfig) -> dict[str, Any]:
    additional = vllm_config.additional_config
    given = additional.get(_SECTION) if isinstance(additional, dict) else None
    if not isinstance(given, dict | None):
        raise ValueError(f"{_SECTION} must be a mapping of settings, not {given!r}")
    return given or {}


def _validated(given: dict[str, Any]) -> Options:
    return Options.model_validate({key: given[key] for key in given.keys() & Options.model_fields})


def _decode_sizes(vllm_config: VllmConfig) -> tuple[int, ...]:
    per_request = 1 + vllm_config.num_speculative_tokens
    largest = per_request * vllm_config.scheduler_config.max_num_seqs
    captured = vllm_config.compilation_config.cudagraph_capture_sizes or ()
    sizes = tuple(sorted(size for size in captured if per_request <= size <= largest))
    if not sizes:
        raise ValueError(
            f"enable_static_kernel needs a graph capture size from {per_request} to {largest}; "
            "turn graph capture on, or set static_kernel_sizes"
        )
    return sizes
