"""Fills the parts of vLLM's configuration that the user left open, and refuses what cannot run."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.config.utils import is_runtime_default
from vllm.logger import init_logger

from ascend_platform.attention import BLOCK_SIZES
from ascend_platform.settings import Settings

logger = init_logger(__name__)


def compiler() -> ModuleType | None:
    """ascend-compiler's adapter for vLLM, if that package is installed."""
    return import_module("ascend_compiler.vllm") if find_spec("ascend_compiler") else None


def decode_graph_sizes(max_requests: int) -> list[int]:
    """Few graphs start quickly and use few streams; a batch is padded by a half at most."""
    powers = [1 << bit for bit in range(max_requests.bit_length())]
    sizes = {*powers, *(size * 3 // 2 for size in powers if size >= 8)}
    return [*sorted(size for size in sizes if size < max_requests), max_requests]


def fill_defaults(config: VllmConfig) -> None:
    """Runs before vLLM resolves its own defaults."""
    compilation = config.compilation_config
    if is_runtime_default(compilation.cudagraph_mode) and config.optimization_level > 0:
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    if not {"all", "none"} & set(compilation.custom_ops):
        compilation.custom_ops.append("all")
    if (adapter := compiler()) is not None:
        adapter.configure(config)
    elif compilation.mode != CompilationMode.NONE:
        if not is_runtime_default(compilation.mode):
            logger.warning_once("Not compiling the model: install ascend-compiler for that.")
        compilation.mode = CompilationMode.NONE
    _capture_largest_batch(config)


def finish(config: VllmConfig) -> None:
    """Runs after vLLM has resolved its defaults."""
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = "ascend_platform.worker.AscendWorker"
    _choose_block_size(config)
    _choose_scheduler(config, Settings.of(config))


def _capture_largest_batch(config: VllmConfig) -> None:
    """A list of sizes that ends too early would make the busiest steps several times slower."""
    compilation, requests = config.compilation_config, config.scheduler_config.max_num_seqs
    if compilation.max_cudagraph_capture_size or compilation.max_decode_cudagraph_capture_requests:
        return  # A limit is deliberate, and the graph manager reports the steps beyond it.
    tokens = requests * config.uniform_decode_query_len
    for name, largest in (
        ("decode_cudagraph_capture_request_sizes", requests),
        ("cudagraph_capture_sizes", min(tokens, config.scheduler_config.max_num_batched_tokens)),
    ):
        if (sizes := getattr(compilation, name)) and max(sizes) < largest:
            logger.info_once("Adding %d to %s, so that a full batch has a graph.", largest, name)
            setattr(compilation, name, [*sizes, largest])


def _choose_block_size(config: VllmConfig) -> None:
    cache = config.cache_config
    if not cache.user_specified_block_size:
        cache.block_size = BLOCK_SIZES[0]
    elif cache.block_size not in BLOCK_SIZES:
        raise ValueError(
            f"--block-size {cache.block_size} cannot be used: Ascend's attention operator takes "
            f"blocks of {', '.join(map(str, BLOCK_SIZES))} tokens. Leave the flag out."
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
