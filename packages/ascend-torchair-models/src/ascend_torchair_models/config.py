"""`torchair_graph_config`: its keys, and what the mode refuses. The platform's entry point."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

from ascend_core import current_chip
from ascend_torchair_models.models import ARCHITECTURES

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger(__name__)

_WORKER = "ascend_torchair_models.worker.TorchairWorker"
_FOR_CAPTURED_GRAPHS = {"enabled", "mode", "graph_batch_sizes", "graph_batch_sizes_init"}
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

    @model_validator(mode="after")
    def _sizes_come_one_way(self) -> Self:
        if self.graph_batch_sizes and self.graph_batch_sizes_init:
            raise ValueError("give graph_batch_sizes or graph_batch_sizes_init, not both")
        return self

    @classmethod
    def of(cls, config: "VllmConfig") -> Self:
        return cls.model_validate(config.additional_config.get("torchair_graph_config") or {})


def configure(config: "VllmConfig") -> None:
    """Runs before vLLM resolves its defaults, and again for each copy of the configuration."""
    options = Options.of(config)
    if not options.enabled or config.model_config is None:
        return
    if reason := _without_graph_engine(options):
        unused = sorted(options.model_fields_set - _FOR_CAPTURED_GRAPHS)
        logger.warning(
            "torchair_graph_config: decode uses the platform's captured graphs, and not Graph "
            "Engine, because %s.%s",
            reason,
            f" These have no effect there: {', '.join(unused)}." if unused else "",
        )
        if options.graph_batch_sizes or options.graph_batch_sizes_init:
            _choose_sizes(config, options)
        return
    if (architecture := config.model_config.architecture) not in ARCHITECTURES:
        raise ValueError(
            f"torchair_graph_config cannot run {architecture}. It runs {', '.join(ARCHITECTURES)}. "
            "Remove it to use the platform's own graphs."
        )
    if asked := [name for name, is_set in _unsupported(config) if is_set]:
        raise ValueError(
            f"torchair_graph_config cannot be used with {'; '.join(asked)}. Remove one of the two; "
            "without torchair_graph_config the platform's own graphs are used."
        )
    for key, reason in _NO_EFFECT.items():
        if getattr(options, key):
            logger.warning("torchair_graph_config.%s has no effect: %s.", key, reason)
    config.parallel_config.worker_cls = _WORKER
    _choose_sizes(config, options)


def _without_graph_engine(options: Options) -> str | None:
    """Captured graphs also hold a whole step, and on the 300I Duo their experts are in NZ."""
    if options.mode == "reduce-overhead":
        return "that is what mode reduce-overhead means"
    chip = current_chip()
    if not (chip.has("npu_scatter_pa_kv_cache") and chip.has("npu_fused_infer_attention_score_v2")):
        return f"TorchAir cannot convert this chip's ({chip.name}) KV write and attention"
    return None


def _unsupported(config: "VllmConfig") -> Iterator[tuple[str, object]]:
    model, parallel = config.model_config, config.parallel_config
    graphs = getattr(config.compilation_config.cudagraph_mode, "name", None)  # None if left open
    speculation = config.speculative_config
    yield "--enforce-eager", model.enforce_eager
    yield f"cudagraph_mode {graphs}", graphs not in (None, "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
    yield "--dtype float32", model.dtype.itemsize != 2
    yield "a sliding window", model.get_sliding_window()
    rope = (getattr(model.hf_config, "rope_parameters", None) or {}).get("rope_type")
    yield f"rope_type {rope}", rope in ("dynamic", "longrope")
    yield "DeepSeek without MLA", "Deepseek" in model.architecture and not model.use_mla
    yield "--runner pooling", model.runner_type == "pooling"
    yield "--model-impl transformers", model.model_impl == "transformers"
    yield "--pipeline-parallel-size", parallel.pipeline_parallel_size > 1
    yield "--worker-cls", parallel.worker_cls not in ("auto", _WORKER)
    yield "--enable-lora", config.lora_config
    yield "--enable-sleep-mode", model.enable_sleep_mode
    yield "EAGLE-3", speculation and speculation.method == "eagle3"


def _choose_sizes(config: "VllmConfig", options: Options) -> None:
    """Graph Engine compiles slowly, so the default has fewer sizes than the platform's."""
    compilation, most = config.compilation_config, config.scheduler_config.max_num_seqs
    given = compilation.decode_cudagraph_capture_request_sizes
    wanted = list(options.graph_batch_sizes)
    limit = (
        compilation.max_decode_cudagraph_capture_requests or compilation.max_cudagraph_capture_size
    )
    if options.graph_batch_sizes_init:
        wanted = [4 << bit for bit in range(most.bit_length())]
    elif not wanted and (given or limit or compilation.cudagraph_capture_sizes):
        return
    elif max(wanted, default=0) > most:
        logger.warning("graph_batch_sizes above --max-num-seqs %d are lowered to it.", most)
    wanted = wanted or [4**power for power in range(most.bit_length())]
    sizes = sorted({min(size, most) for size in [*wanted, most]})
    if given and sorted(given) != sizes:
        logger.warning("torchair_graph_config replaces decode sizes %s with %s.", given, sizes)
    compilation.decode_cudagraph_capture_request_sizes = sizes
