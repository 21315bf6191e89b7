"""Fills the parts of vLLM's configuration that the user left open, and refuses what cannot run."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from vllm.config import CompilationMode, VllmConfig
from vllm.logger import init_logger

from ascend_platform import graph_engine, graph_plan, mla, quantisation, speculation
from ascend_platform.attention import block_sizes, uses_atb
from ascend_platform.refusals import refuse_graph_conflicts, refuse_unsupported
from ascend_platform.settings import Settings, normalise

logger = init_logger(__name__)


def compiler() -> ModuleType | None:
    """ascend-compiler's adapter for vLLM, if that package is installed."""
    return import_module("ascend_compiler.vllm") if find_spec("ascend_compiler") else None


def fill_defaults(config: VllmConfig) -> None:
    """Runs before vLLM resolves its own defaults."""
    refuse_unsupported(config)
    normalise(config)
    compilation = config.compilation_config
    graph_engine.configure(config)
    graph_plan.choose_piecewise_kind(config)
    if not {"all", "none"} & set(compilation.custom_ops):
        compilation.custom_ops.append("all")
    if (adapter := compiler()) is not None:
        adapter.configure(config)
    else:
        logger.info_once("Not compiling the model: install ascend-compiler for that.")
        compilation.mode = CompilationMode.NONE
    quantisation.configure(config)
    mla.configure(config)
    speculation.configure(config)
    graph_plan.capture_largest_batch(config)


def finish(config: VllmConfig) -> None:
    """Runs after vLLM has resolved its defaults."""
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = "ascend_platform.worker.AscendWorker"
    refuse_graph_conflicts(config)
    _choose_block_size(config)
    settings = Settings.of(config)
    _choose_scheduler(config, settings)
    speculation.choose_scheduler(config)
    graph_plan.fit_stream_budget(config, settings.graph_stream_budget)


def _choose_block_size(config: VllmConfig) -> None:
    cache, sizes = config.cache_config, block_sizes()
    if not cache.user_specified_block_size:
        # ATB's operators hold a block of one head in 16384 elements.
        wide = uses_atb() and config.model_config and config.model_config.get_head_size() > 128
        cache.block_size = min(sizes) if wide else sizes[0]
    elif cache.block_size not in sizes:
        raise ValueError(
            f"--block-size {cache.block_size} cannot be used: this chip's attention operator takes "
            f"blocks of {', '.join(map(str, sizes))} tokens. Leave the flag out."
        )


def _choose_scheduler(config: VllmConfig, settings: Settings) -> None:
    scheduler = config.scheduler_config
    if settings.ascend_scheduler_config is not None and settings.ascend_scheduler_config.enabled:
        prefix = "Async" if scheduler.async_scheduling else ""
        wanted = f"ascend_platform.prefill_first.{prefix}PrefillFirstScheduler"
        if scheduler.scheduler_cls not in (None, wanted):
            raise ValueError("Use either --scheduler-cls or ascend_scheduler_config, not both.")
        scheduler.scheduler_cls = wanted
    elif scheduler.scheduler_cls is None and scheduler.async_scheduling:
        scheduler.scheduler_cls = "ascend_platform.scheduler.SteadyScheduler"
