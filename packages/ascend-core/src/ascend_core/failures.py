"""Which failures say nothing about the kernel that met them."""

import torch


def is_passing(error: Exception) -> bool:
    """Whether the same call may well work later."""
    # CANN and cuDNN report a failed workspace allocation as a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "alloc_failed", "207001")
    return isinstance(error, torch.OutOfMemoryError | MemoryError | OSError) or any(
        sign in str(error).lower() for sign in signs
    )
