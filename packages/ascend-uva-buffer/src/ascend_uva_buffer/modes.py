"""Decides once per device whether kernels read host memory directly or a mirror of it."""

import logging
import os
import re
from dataclasses import dataclass
from functools import cache

import torch
from packaging.version import Version

from ascend_core import fingerprint
from ascend_uva_buffer.devices import Device, host_bytes, resolve
from ascend_uva_buffer.mapping import NotMappedError, device_view

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mode:
    zero_copy: bool
    reason: str

    def __str__(self) -> str:
        return f"{'zero-copy' if self.zero_copy else 'mirror'}: {self.reason}"


def default_mode(device: Device = None) -> Mode:
    """The mode that buffers on `device` get unless they ask for one."""
    return _decide(resolve(device))


def choose(device: torch.device, zero_copy: bool | None) -> Mode:
    if zero_copy is None:
        return _decide(device)
    if zero_copy and device.type == "npu" and not _decide(device).zero_copy:
        raise RuntimeError(f"Zero-copy is not available on {device}: {_decide(device).reason}")
    return Mode(zero_copy, f"The caller passed zero_copy={zero_copy}.")


@cache
def _decide(device: torch.device) -> Mode:
    if device.type != "npu":
        return Mode(False, f"On {device.type}, zero-copy is used only with zero_copy=True.")
    # torch_npu reads either variable, and refuses to start with both.
    settings = os.getenv("PYTORCH_NPU_ALLOC_CONF") or os.getenv("PYTORCH_ALLOC_CONF", "")
    if not asks_for_registration(settings):
        return Mode(False, "PYTORCH_NPU_ALLOC_CONF does not have pinned_mem_register:True.")
    fault = triton_fault(fingerprint(device)["triton"]) or _probe_fault(device)
    if fault:
        logger.warning("Host buffers on %s are mirrored, not zero-copy. %s", device, fault)
        return Mode(False, fault)
    return Mode(True, "pinned_mem_register:True is in effect.")


def asks_for_registration(settings: str) -> bool:
    # As in torch's parser, white space means nothing and the last value wins.
    values = re.findall(r"(?:^|,)pinned_mem_register:(\w+)", "".join(settings.split()))
    return values[-1:] == ["True"]


def triton_fault(version: str) -> str | None:
    if version == "none" or Version(version).release[:3] not in ((3, 2, 1), (3, 2, 2)):
        return None
    return (
        f"triton-ascend {version} rejects pinned host pointers; upgrade it. "
        "See https://github.com/triton-lang/triton-ascend/issues/783"
    )


def _probe_fault(device: torch.device) -> str | None:
    host = host_bytes(512, device).view(torch.int32)
    try:
        view = device_view(host, device)
    except NotMappedError as error:
        return str(error)
    # The second round catches a mapping that serves cached data.
    for value in (1, 2):
        host.fill_(value)
        if not torch.equal((view + view).cpu(), host + host):
            return "A kernel read wrong values from registered host memory; upgrade the driver."
    return None
