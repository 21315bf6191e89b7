"""Chip capabilities, fingerprints, a safe file store and kernel checks for Ascend NPUs."""

from ascend_core.chips import CHIPS, Chip, chip_for_soc, current_chip
from ascend_core.compare import mismatch
from ascend_core.failures import is_passing
from ascend_core.fingerprints import digest, fingerprint
from ascend_core.kernels import Kernel, Launch, check_kernels, kernel, launching_on
from ascend_core.store import Store, cache_root, write_atomically

__all__ = [
    "CHIPS",
    "Chip",
    "Kernel",
    "Launch",
    "Store",
    "cache_root",
    "check_kernels",
    "chip_for_soc",
    "current_chip",
    "digest",
    "fingerprint",
    "is_passing",
    "kernel",
    "launching_on",
    "mismatch",
    "write_atomically",
]
