"""Which graphs are captured: their sizes, within the number of streams that the driver has.

Piecewise graphs are vLLM's "breakable" kind, whether or not the model is compiled: one run of the
model is captured, cut at each attention call. A step then runs none of the model's Python.
"""

from typing import Any

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.compilation import CUDAGraphCaptureDefaults
from vllm.logger import init_logger

from ascend_platform.speculation import has_draft_model

logger = init_logger(__name__)

# Above this many tokens a step keeps the chip busy for longer than the host needs to launch it.
_MAX_PREFILL_TOKENS = 512
# For each batch size: the model with either attention kernel, the inputs, four ways of sampling.
_GRAPHS_PER_DECODE_SIZE = 7


def decode_sizes(max_requests: int) -> list[int]:
    """Few graphs start quickly and use few streams; a batch is padded by a half at most."""
    powers = [1 << bit for bit in range(max_requests.bit_length())]
    sizes = {*powers, *(size * 3 // 2 for size in powers if size >= 8)}
    return [*sorted(size for size in sizes if size < max_requests), max_requests]


def prefill_sizes(max_tokens: int) -> list[int]:
    """Padding a few tokens costs little, because reading the weights takes most of such a step."""
    sizes = decode_sizes(max_tokens)
    return [size for size in sizes if size in (8, 32, max_tokens) or size >= 64]


def capture_limits(config: VllmConfig) -> CUDAGraphCaptureDefaults:
    requests, tokens = config.scheduler_config.max_num_seqs, _MAX_PREFILL_TOKENS
    if config.compilation_config.cudagraph_mode == CUDAGraphMode.PIECEWISE:
        tokens = max(tokens, requests * config.uniform_decode_query_len)
    return CUDAGraphCaptureDefaults(max_prefill_tokens=tokens, max_decode_requests=requests)


def choose_piecewise_kind(config: VllmConfig) -> None:
    """Around a multimodal model's decoder is Python that must run in every step."""
    model = config.model_config
    multimodal = model is not None and model.supports_multimodal_inputs
    config.compilation_config.use_breakable_cudagraph = not multimodal


def wrap_piece(runnable: Any, vllm_config: VllmConfig, **options: Any) -> Any:
    """vLLM's hook for capturing each compiled piece by itself."""
    from vllm.compilation.cuda_graph import CUDAGraphWrapper

    if vllm_config.compilation_config.use_breakable_cudagraph:
        return runnable
    return CUDAGraphWrapper(runnable, vllm_config, **options)


def capture_largest_batch(config: VllmConfig) -> None:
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


def fit_stream_budget(config: VllmConfig, budget: int) -> None:
    """Drops prefill sizes until the graphs fit. CANN would fail mid-capture and blame memory."""
    compilation = config.compilation_config
    if not compilation.cudagraph_mode or config.model_config is None:
        return
    decode, per_size = _streams(config)
    sizes = compilation.prefill_cudagraph_capture_token_sizes if per_size else []
    if decode + per_size * len(sizes) <= budget:
        return
    if decode > budget or (not decode and per_size > budget):
        remedy = "list fewer capture sizes" if decode else "set cudagraph_mode to FULL_DECODE_ONLY"
        raise ValueError(
            f"The graphs need at least {decode or per_size} streams, and the NPU has {budget} for "
            f"them. In --compilation-config, {remedy}; or, if this driver has more streams, raise "
            "graph_stream_budget in --additional-config."
        )
    # Evenly spread, and always with the largest, since any step can be padded to that.
    count = (budget - decode) // per_size
    kept = [sizes[len(sizes) * (place + 1) // count - 1] for place in range(count)]
    logger.warning(
        "Capturing piecewise graphs for %s tokens instead of %s: each size takes %d streams, and "
        "%d are left. If this driver has more, raise graph_stream_budget in --additional-config.",
        *(kept, sizes, per_size, budget - decode),
    )
    compilation.prefill_cudagraph_capture_token_sizes = kept
    compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    config._set_cudagraph_sizes()


def _streams(config: VllmConfig) -> tuple[int, int]:
    """How many all the decode graphs hold, and how many the pieces of one prefill size do."""
    compilation, parallel = config.compilation_config, config.parallel_config
    # A graph holds one stream, and one more for each communicator that it uses.
    each = 1 + (parallel.tensor_parallel_size > 1) + (parallel.data_parallel_size > 1)
    each += parallel.enable_expert_parallel
    if lora := config.lora_config:
        each *= 1 + (lora.max_loras.bit_length() + 1 if lora.specialize_active_lora else 1)
    layers = config.model_config.get_total_num_hidden_layers()
    pieces, graphs = -(-layers // parallel.pipeline_parallel_size) + 1, _GRAPHS_PER_DECODE_SIZE
    graphs += 2 * has_draft_model(config)
    mode = compilation.cudagraph_mode
    decode_sizes = compilation.decode_cudagraph_capture_request_sizes or []
    return (
        each * graphs * len(decode_sizes) * mode.has_full_cudagraphs(),
        each * pieces * bool(mode.mixed_mode()),
    )
