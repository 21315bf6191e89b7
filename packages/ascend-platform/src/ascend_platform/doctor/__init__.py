"""Finds what would stop vLLM from serving here, without importing torch into this process."""

from ascend_platform.doctor import device, packages
from ascend_platform.doctor.finding import Finding


def examine() -> list[Finding]:
    facts = device.probe()
    return [*packages.findings(torch_npu_loads="torch_npu" in facts), *device.findings(facts)]
