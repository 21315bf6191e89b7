"""The chip and library versions that a stored verdict, tuning or compiled graph is valid for."""

import hashlib
import json
import platform
from functools import cache
from importlib import metadata

import torch


def fingerprint(device: torch.device | str) -> dict[str, str]:
    """Plain strings, equal on every machine with the same hardware and software."""
    return dict(_fingerprint(torch.device(device)))


def digest(value: object) -> str:
    """A short hash of JSON-like data that is the same in every process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


@cache
def _fingerprint(device: torch.device) -> dict[str, str]:
    facts = {"device": device.type, "torch": str(torch.__version__)}
    if device.type == "npu":
        import torch_npu
        from torch_npu.npu.utils import get_cann_version

        facts["chip"] = torch_npu.npu.get_device_name(device)
        facts["torch_npu"] = torch_npu.__version__
        facts["cann"] = get_cann_version("CANN")
        facts["driver"] = get_cann_version("DRIVER")
        facts["triton"] = _installed_version("triton-ascend")
    elif device.type == "cuda":
        facts["chip"] = torch.cuda.get_device_name(device)
        facts["cudnn"] = str(torch.backends.cudnn.version())
        facts["triton"] = _installed_version("triton")
    else:
        facts["chip"] = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return facts


def _installed_version(distribution: str) -> str:
    return next((found.version for found in metadata.distributions(name=distribution)), "none")
