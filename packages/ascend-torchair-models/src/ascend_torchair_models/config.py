"""`torchair_graph_config`: its keys, and what the mode refuses. The platform's entry point."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt

from ascend_core import current_chip

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger(__name__)

# vLLM's own classes serve these names. Only some of their layers are exchanged, during a trace.
ARCHITECTURES = (
    "DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)
_DRAFTER = "DeepSeekMTPModel"
_WORKER = "ascend_torchair_models.worker.TorchairWorker"
_NO_EFFECT = {
    "enable_kv_nz": "decode shares the KV cache with prefill, which reads it in plain rows",
    "enable_super_kernel": "operators are not merged into super kernels",
}


class Options(BaseModel):
    """docs/torchair.md describes each field."""

    model_config = ConfigDict(frozen=True, extra="forbid", title="torchair_graph_config")

    enabled: bool = False
    mode: Literal["", "max-autotune", "reduce-overhead"] = ""
    graph_batch_sizes: tuple[PositiveInt, ...] = ()
    graph_batch_sizes_init: bool = False
    use_cached_graph: bool = True
    use_cached_kv_cache_bytes: bool = True
    enable_multistream_mla: bool = False
    enable_multistream_moe: bool = False
    enable_view_optimize: bool = True
    enable_frozen_parameter: bool = True
    enable_kv_nz: bool = False
    enable_super_kernel: bool = False

    @classmethod
    def of(cls, config: "VllmConfig") -> Self:
        return cls.model_validate(config.additional_config.get("torchair_graph_config") or {})


def configure(config: "VllmConfig") -> None:
    """Runs before vLLM resolves its defaults, and again for each copy of the configuration."""
    options = Options.of(config)
    if not options.enabled or config.model_config is None:
        return
    if options.mode == "reduce-overhead":
        logger.warning(
            "torchair_graph_config has no effect with mode reduce-overhead: such graphs are what "
            "the platform captures by default. Leave the mode out to use Graph Engine."
        )
        return
    if (architecture := config.model_config.architecture) not in (*ARCHITECTURES, _DRAFTER):
        raise ValueError(
            f"torchair_graph_config cannot run {architecture}. It runs {', '.join(ARCHITECTURES)}, "
            "and DeepSeek's MTP. Remove it to use the platform's own graphs."
        )
    if asked := [name for name, is_set in _unsupported(config, options) if is_set]:
        raise ValueError(
            f"torchair_graph_config cannot be used with {'; '.join(asked)}. Remove one of the two; "
            "without torchair_graph_config the platform's own graphs are used."
        )
    for key, reason in _NO_EFFECT.items():
        if getattr(options, key):
            logger.warning("torchair_graph_config.%s has no effect: %s.", key, reason)
    config.parallel_config.worker_cls = _WORKER
    _choose_sizes(config, options)


def _unsupported(config: "VllmConfig", options: Options) -> Iterator[tuple[str, object]]:
    model, parallel, chip = config.model_config, config.parallel_config, current_chip()
    graphs = getattr(config.compilation_config.cudagraph_mode, "name", None)  # None if left open
    speculation = config.speculative_config
    yield f"this chip ({chip.name})", not chip.has("npu_scatter_pa_kv_cache")
    yield "--enforce-eager", model.enforce_eager
    yield f"cudagraph_mode {graphs}", graphs not in (None, "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
    yield "--dtype float32", model.dtype.itemsize != 2
    yield "a sliding window", model.get_sliding_window()
    rope = (getattr(model.hf_config, "rope_parameters", None) or {}).get("rope_type")
    yield f"rope_type {rope}", rope in ("dynamic", "longrope")
    yield "DeepSeek without MLA", "Deepseek" in model.architecture and not model.use_mla
    yield "--runner pooling", model.runner_type == "pooling"
    yield "--model-impl transformers", model.model_impl == "transformers"
    yield "--data-parallel-size", parallel.data_parallel_size > 1
    yield "--pipeline-parallel-size", parallel.pipeline_parallel_size > 1
    yield "--worker-cls", parallel.worker_cls not in ("auto", _WORKER)
    yield "--enable-lora", config.lora_config
    yield "--enable-sleep-mode", model.enable_sleep_mode
    yield "EAGLE-3", speculation and speculation.method == "eagle3"
    yield (
        "both graph_batch_sizes and graph_batch_sizes_init",
        options.graph_batch_sizes and options.graph_batch_sizes_init,
    )


def _choose_sizes(config: "VllmConfig", options: Options) -> None:
    """Graph Engine compiles slowly, so the default has fewer sizes than the platform's."""
    compilation, most = config.compilation_config, config.scheduler_config.max_num_seqs
    given = compilation.decode_cudagraph_capture_request_sizes
    wanted = list(options.graph_batch_sizes)
    if options.graph_batch_sizes_init:
        wanted = [4 << bit for bit in range(most.bit_length())]
    elif not wanted and (given or compilation.cudagraph_capture_sizes):
        return
    elif max(wanted, default=0) > most:
        logger.warning("graph_batch_sizes above --max-num-seqs %d are lowered to it.", most)
    wanted = wanted or [4**power for power in range(most.bit_length())]
    sizes = sorted({min(size, most) for size in [*wanted, most]})
    if given and sorted(given) != sizes:
        logger.warning("torchair_graph_config replaces decode sizes %s with %s.", given, sizes)
    compilation.decode_cudagraph_capture_request_sizes = sizes
