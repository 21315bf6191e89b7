"""Keeps a worker on the CPUs near its NPU, where launches and pinned memory cost least."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.cpu_resource_utils import parse_id_list

from ascend_platform.settings import Settings

logger = init_logger(__name__)


@contextmanager
def near_npu(config: VllmConfig, device: int) -> Iterator[None]:
    """`device` is numbered as in ASCEND_RT_VISIBLE_DEVICES. The user's own binding wins."""
    allowed = os.sched_getaffinity(0)
    if not Settings.of(config).enable_cpu_binding:
        yield
        return
    near = _near_cpus(device)
    obstacles = {
        "CPU_AFFINITY_CONF is set": os.environ.get("CPU_AFFINITY_CONF"),
        "--numa-bind is given": config.parallel_config.numa_bind,
        "the driver does not say which those are": not near,
        f"this process may not use all of {near}": not allowed.issuperset(parse_id_list(near)),
    }
    if reasons := [reason for reason, holds in obstacles.items() if holds]:
        logger.info("Not binding to the CPUs near NPU %d: %s.", device, reasons[0])
        yield
        return
    logger.info(
        "Binding to CPUs %s, near NPU %d. To stop that, set enable_cpu_binding to false in "
        "--additional-config.",
        *(near, device),
    )
    _bind(set(parse_id_list(near)))
    try:
        yield
    finally:
        _bind(allowed)  # The worker may live in the user's own process.


def _near_cpus(device: int) -> str:
    """A list such as "0-23,48-71" from the driver's management library, or an empty one."""
    card, chip, length = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    text, ref = ctypes.create_string_buffer(1024), ctypes.byref
    # Containers often lack the library, and each generation of drivers has other functions.
    with suppress(OSError, AttributeError):
        dcmi = ctypes.CDLL("libdcmi.so")
        if not (
            dcmi.dcmi_init()
            or dcmi.dcmi_get_card_id_device_id_from_logicid(ref(card), ref(chip), device)
            or dcmi.dcmi_get_affinity_cpu_info_by_device_id(card, chip, text, ref(length))
        ):
            return text.value.decode().strip()
    return ""


def _bind(cpus: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):  # It has just ended.
            os.sched_setaffinity(int(thread), cpus)
