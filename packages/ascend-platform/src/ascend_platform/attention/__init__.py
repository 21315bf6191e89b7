"""Attention over the paged KV cache."""

from typing import Any

# What the fused operator takes for prefill and decode alike.
BLOCK_SIZES = (128, 256, 384, 512)


def choose_backend(selected: Any, wanted: Any) -> str:
    """The backend for an AttentionSelectorConfig. Raises rather than ignore any of it."""
    from ascend_platform.attention.backend import PagedBackend

    if selected is not None and selected.name != "CUSTOM":
        raise ValueError(f"--attention-backend {selected.name} is not for Ascend; leave it out.")
    if reasons := PagedBackend.validate_configuration(device_capability=None, **wanted._asdict()):
        raise ValueError(
            f"Ascend attention cannot run this model: {'; '.join(reasons)}. It needs --dtype "
            "bfloat16 or float16, --kv-cache-dtype auto, and a head size that is a multiple of 16 "
            f"up to 256; this layer has {wanted.dtype} and head size {wanted.head_size}."
        )
    return f"{PagedBackend.__module__}.{PagedBackend.__name__}"
