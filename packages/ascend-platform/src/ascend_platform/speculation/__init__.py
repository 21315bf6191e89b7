"""Speculative decoding: n-gram lookup, EAGLE-3 and DeepSeek's multi-token prediction (MTP)."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.logger import init_logger

logger = init_logger(__name__)

_LOOKUP = ("ngram", "ngram_gpu")
_MOST_DRAFTS = 15  # With the token before them, that is the 16 queries of a decode call.
# Each must be left as vLLM sets it.
_DEFAULTS = {
    "draft_sample_method": "greedy",
    "rejection_sample_method": "standard",
    **dict.fromkeys(
        (
            "attention_backend",
            "draft_lm_head_quantization",
            "draft_temperature_scale",
            "enable_adaptive_verification",
            "index_share_for_mtp_iteration",
            "kv_cache_dtype",
            "moe_backend",
            "num_speculative_tokens_per_batch_size",
            "parallel_drafting",
            "prefill_context_kv_only",
            "prefill_skip_draft_verification",
            "use_local_argmax_reduction",
        )
    ),
}


def has_draft_model(config: VllmConfig) -> bool:
    return config.speculative_config is not None and config.speculative_config.method not in _LOOKUP


def configure(config: VllmConfig) -> None:
    """Refuses what cannot run, before any weight loads."""
    if (speculation := config.speculative_config) is None:
        return
    if asked := [name for name, is_set in _unsupported(config) if is_set]:
        raise ValueError(
            f"--speculative-config on Ascend does not support {'; '.join(asked)}. "
            "docs/speculation.md lists what runs."
        )
    if not has_draft_model(config):
        return
    if _caches_differ(config):
        # vLLM mixes sizes only in this layout, and only among layers that share a block table.
        config.cache_config.kv_cache_layout = "LBHNC"
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
    if speculation.enforce_eager:
        logger.warning_once("Remove enforce_eager from --speculative-config to draft in graphs.")
    if speculation.draft_tensor_parallel_size != config.parallel_config.tensor_parallel_size:
        logger.warning_once("draft_tensor_parallel_size is ignored: all ranks share the drafter.")


def choose_scheduler(config: VllmConfig) -> None:
    """Call after the platform has chosen its own."""
    scheduler, steady = config.scheduler_config, "ascend_platform.scheduler.SteadyScheduler"
    if config.speculative_config and scheduler.scheduler_cls == steady:
        scheduler.scheduler_cls = "ascend_platform.speculation.scheduler.DraftScheduler"


def _caches_differ(config: VllmConfig) -> bool:
    """Whether a token takes another amount of a layer's cache in the drafter than in the model."""
    target, drafter = (
        (model.use_mla, model.get_num_kv_heads(config.parallel_config) * model.get_head_size())
        for model in (config.model_config, config.speculative_config.draft_model_config)
    )
    return target != drafter


def _unsupported(config: VllmConfig) -> Iterator[tuple[str, object]]:
    speculation = config.speculative_config
    method = speculation.custom_method or speculation.method
    yield f"method {method} (use ngram, eagle3 or mtp)", method not in (*_LOOKUP, "eagle3", "mtp")
    yield f"more than {_MOST_DRAFTS} drafts", speculation.num_speculative_tokens > _MOST_DRAFTS
    for name, default in _DEFAULTS.items():
        value = getattr(speculation, name)
        yield f"{name} {value}", value and value != default
    yield "--pipeline-parallel-size", config.parallel_config.pipeline_parallel_size > 1
    yield "--enable-lora", config.lora_config
    if method in ("eagle3", "mtp"):
        yield f"{method} for a multimodal model", config.model_config.supports_multimodal_inputs
    if method == "eagle3" and _caches_differ(config):
        kept = config.scheduler_config.disable_hybrid_kv_cache_manager is False
        yield "--no-disable-hybrid-kv-cache-manager with this drafter's KV heads", kept
        yield (
            "--prefix-match-unit with this drafter's KV heads",
            config.cache_config.prefix_match_unit,
        )
    if method == "mtp":
        kind = speculation.draft_model_config.architecture
        yield f"mtp with {kind} (only DeepSeek V3's)", kind != "DeepSeekMTPModel"
        yield "mtp with several prediction layers", speculation.use_multi_module_mtp()
