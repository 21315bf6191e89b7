"""Attention: over the paged KV cache for decoders, and without one for encoders."""

from typing import Any

from ascend_core import current_chip


def uses_atb() -> bool:
    return current_chip().has("_npu_paged_attention")


def block_sizes() -> tuple[int, ...]:
    """What the chip's operators take for prefill and decode alike, the best first."""
    return (128, 64) if uses_atb() else (128, 256, 384, 512)


def choose_backend(selected: Any, wanted: Any) -> str:
    """The backend for an AttentionSelectorConfig. Raises rather than ignore any of it."""
    from ascend_platform.attention.atb import AtbBackend
    from ascend_platform.attention.backend import PagedBackend
    from ascend_platform.attention.encoder import EncoderBackend

    if selected is not None and selected.name != "CUSTOM":
        raise ValueError(f"--attention-backend {selected.name} is not for Ascend; leave it out.")
    decoder = AtbBackend if uses_atb() else PagedBackend
    backend = EncoderBackend if EncoderBackend.supports_attn_type(wanted.attn_type) else decoder
    if reasons := backend.validate_configuration(device_capability=None, **wanted._asdict()):
        raise ValueError(
            f"Ascend attention cannot run this model: {'; '.join(reasons)}. The layer has "
            f"{wanted.dtype}, a KV cache of type {wanted.kv_cache_dtype} and head size "
            f"{wanted.head_size}. docs/support.md lists what runs."
        )
    return f"{backend.__module__}.{backend.__name__}"


def refuse_options(**options: Any) -> None:
    """For what a model asks of its attention layers and we would otherwise ignore."""
    if names := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"Ascend attention cannot run this model: it uses {', '.join(names)}.")
