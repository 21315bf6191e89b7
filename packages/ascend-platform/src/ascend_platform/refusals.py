"""What vLLM offers and would compute wrongly or crash on here, refused before any weight loads."""

import os
from collections.abc import Iterator

from vllm import envs
from vllm.config import CompilationMode, VllmConfig

from ascend_platform.attention import uses_atb

_RECURRENT = {"conv", "linear_attention", "mamba"}


def refuse_unsupported(config: VllmConfig) -> None:
    if asked := [name for name, is_set in _options(config) if is_set]:
        raise ValueError(f"Not supported on Ascend: {'; '.join(asked)}. Start without that.")
    if (model := config.model_config) is None:
        return
    layer_types = set(getattr(model.hf_text_config, "layer_types", None) or ())
    mixed = layer_types == {"full_attention", "sliding_attention"} and model.get_sliding_window()
    if (
        mixed
        and model.hf_text_config.model_type == "qwen3"
        and not model.using_transformers_backend()
    ):
        raise ValueError(
            "vLLM's Qwen3 ignores a sliding window that only some layers have. "
            "Pass --model-impl transformers."
        )
    # vLLM does not know of such layers in a model that it takes from transformers.
    recurrent = _RECURRENT & layer_types
    layers = [model.model_arch_config[n] for n in range(model.get_total_num_hidden_layers())]
    cache_widths = {layer.total_num_kv_heads * layer.head_size for layer in layers}
    kinds = {
        "Mamba or linear-attention layers": model.is_hybrid or model.is_attention_free or recurrent,
        "an encoder and a decoder with cross-attention": model.is_encoder_decoder,
        "a diffusion decoder": config.diffusion_config,
        "layers whose keys differ in size": len(cache_widths) > 1,
    }
    for kind, has in kinds.items():
        if has:
            raise ValueError(
                f"{model.architectures[0]} cannot run on Ascend, because it has {kind}. "
                "Choose another --model; docs/support.md lists what runs."
            )


def refuse_graph_conflicts(config: VllmConfig) -> None:
    """torch_npu would say so only at the first capture, after loading and compiling."""
    if config.compilation_config.cudagraph_mode and os.environ.get("TASK_QUEUE_ENABLE") == "2":
        raise ValueError(
            "Graphs cannot be captured with TASK_QUEUE_ENABLE=2. Set it to 1, or pass "
            "--enforce-eager."
        )


def _options(config: VllmConfig) -> Iterator[tuple[str, object]]:
    parallel, cache, offload = config.parallel_config, config.cache_config, config.offload_config
    compilation = config.compilation_config
    yield "--decode-context-parallel-size", parallel.decode_context_parallel_size > 1
    yield "--prefill-context-parallel-size", parallel.prefill_context_parallel_size > 1
    yield "--enable-dbo and --ubatch-size", parallel.use_ubatching
    yield "--enable-batch-sharded-sampling", parallel.enable_batch_sharded_sampling
    if transfer := config.kv_transfer_config:
        yield f"--kv-transfer-config with {transfer.kv_connector}", transfer.kv_connector
    yield "--ec-transfer-config", config.ec_transfer_config
    yield "--kv-offloading-size", cache.kv_offloading_size
    yield "--kv-sharing-fast-prefill", cache.kv_sharing_fast_prefill
    yield "--prefix-match-unit on this chip", cache.prefix_match_unit and uses_atb()
    dtype = cache.cache_dtype
    yield f"--kv-cache-dtype {dtype}", dtype not in ("auto", "float16", "bfloat16")
    for flag, backend, default in (
        ("--moe-backend", config.kernel_config.moe_backend, "auto"),
        ("--linear-backend", config.kernel_config.linear_backend, "auto"),
        ("--all2all-backend", parallel.all2all_backend, "allgather_reducescatter"),
    ):
        yield f"{flag} {backend}", backend != default
    yield "--cpu-offload-gb", offload.uva.cpu_offload_gb
    yield "--offload-group-size", offload.prefetch.offload_group_size
    yield "--enable-return-routed-experts", config.aux_output_config.enabled
    yield "--watermark-config", config.watermark_config
    yield "--profiler-config (use CANN's msprof)", config.profiler_config.profiler
    yield "VLLM_BATCH_INVARIANT", envs.VLLM_BATCH_INVARIANT
    yield "VLLM_COMPUTE_NANS_IN_LOGITS", envs.VLLM_COMPUTE_NANS_IN_LOGITS
    yield "--weight-transfer-config (use reload_weights)", config.weight_transfer_config
    yield "--model-share-config", config.model_share_config
    yield "--enable-fault-tolerance", parallel.enable_fault_tolerance
    stock = (CompilationMode.STOCK_TORCH_COMPILE, CompilationMode.DYNAMO_TRACE_ONCE)
    yield "modes 1 and 2 in --compilation-config", compilation.mode in stock
    yield "backend inductor in --compilation-config", compilation.backend == "inductor"
    yield "cudagraph_mm_encoder in --compilation-config", compilation.cudagraph_mm_encoder
    yield "compile_mm_encoder in --compilation-config", compilation.compile_mm_encoder
    if model := config.model_config:
        yield "--enable-trace-replay", model.enable_trace_replay
        yield "--return-sampling-mask", model.return_sampling_mask
        yield "--use-fp64-gumbel", model.use_fp64_gumbel
        backend = model.sleep_mode_backend
        yield f"--sleep-mode-backend {backend}", backend not in ("cumem", "camem")
        yield "--sleep-mode-offload-cudagraph", model.sleep_mode_offload_cudagraph
        yield "--enable-nccl-comm-suspend", model.enable_nccl_comm_suspend
        if lora := config.lora_config:
            attention = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"}
            yield "--enable-lora with latent attention (MLA)", model.use_mla
            yield (
                "--enable-lora on a model with experts, unless --lora-target-modules names only "
                "attention's projections",
                model.is_moe and not attention.issuperset(lora.target_modules or ["experts"]),
            )
        if images := model.multimodal_config:
            yield "--mm-encoder-attn-backend", images.mm_encoder_attn_backend
            yield "--mm-encoder-attn-dtype", images.mm_encoder_attn_dtype
