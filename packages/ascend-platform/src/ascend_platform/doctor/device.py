"""What loading torch_npu shows. A child process does that, since it can abort or hang."""

import ctypes
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ascend_platform.doctor.finding import Finding
from ascend_platform.guard import SET_UP_CANN

_DRIVER_NODE = Path("/dev/davinci_manager")
_CHECK_DRIVER = "npu-smi info  # In a container, mount /dev/davinci* and /usr/local/Ascend/driver."
_SECONDS = 180


def probe() -> dict[str, str]:
    """The facts that the child got to, and under "stopped" why it got no further."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as journal:
        try:
            child = subprocess.run(
                [sys.executable, "-c", f"import {__name__} as d; d.record({journal.name!r})"],
                env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
                capture_output=True,
                timeout=_SECONDS,
                check=False,
            )
            stopped = f"it ended with status {child.returncode}"
        except subprocess.TimeoutExpired:
            stopped = f"it hung for {_SECONDS} s"
        return {"stopped": stopped} | dict(map(json.loads, journal))


def findings(facts: dict[str, str]) -> Iterator[Finding]:
    if "no_cann" in facts:
        yield Finding("CANN", "error", f"cannot be loaded: {facts['no_cann']}", SET_UP_CANN)
    elif "torch_npu" not in facts:
        detail = f"torch_npu does not load: {facts['stopped']}"
        yield Finding("CANN", "error", detail, f"Mend the errors above, then: {SET_UP_CANN}")
    else:
        yield Finding("CANN", "ok", facts.get("cann") or "version unknown")

    if "soc" in facts:
        yield Finding("driver", "ok", facts["driver"] or "version unknown")
    elif "torch_npu" in facts or not _DRIVER_NODE.exists():
        yield Finding("driver", "error", "no NPU is visible", _CHECK_DRIVER)
    else:
        yield Finding("driver", "unknown", f"{_DRIVER_NODE} exists")

    if "memory" in facts:
        yield Finding("chip", "ok", f"{facts['count']} x {facts['soc']}, {facts['memory']} free")
    elif "soc" in facts:
        yield Finding("chip", "error", f"{facts['soc']}: {facts['stopped']}", _CHECK_DRIVER)
    else:
        yield Finding("chip", "unknown", "no NPU answered")
    yield _if_known("zero-copy", facts.get("zero_copy"))

    folder = shlex.quote(facts.get("cache", ""))
    if "cache_error" in facts:
        detail = f"{facts['cache_error']}, so each start checks and compiles again"
        yield Finding("caches", "warning", detail, "export ASCEND_STACK_CACHE=/a/writable/folder")
    elif facts.get("refused"):
        detail = f"these Triton kernels failed their check and are not used: {facts['refused']}"
        yield Finding("caches", "warning", detail, f"rm -r {folder}/verdicts  # to check again")
    else:
        yield _if_known("caches", facts.get("cache"))


def _if_known(topic: str, fact: str | None) -> Finding:
    return Finding(topic, "ok", fact) if fact else Finding(topic, "unknown", "see the errors above")


def _look() -> Iterator[tuple[str, str]]:
    import torch

    from ascend_core import Store, cache_root, current_chip

    yield "cache", str(cache_root())
    verdicts = Store(cache_root() / "verdicts")
    try:
        verdicts.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=verdicts.folder).close()
    except OSError as error:
        yield "cache_error", f"{verdicts.folder} cannot be written ({error.strerror})"
    refused = {key.rpartition("-")[0] for key in verdicts.keys() if verdicts.get(key)}  # noqa: SIM118
    yield "refused", ", ".join(sorted(refused))

    try:
        import torch_npu
    except ImportError:
        try:
            ctypes.CDLL("libascendcl.so")
        except OSError as error:
            yield "no_cann", str(error)
        raise
    from torch_npu.npu.utils import get_cann_version

    from ascend_uva_buffer import default_mode

    yield "torch_npu", torch_npu.__version__
    yield "cann", get_cann_version("CANN")
    yield "driver", get_cann_version("DRIVER")
    yield "count", str(torch_npu.npu.device_count())
    yield "soc", torch_npu.npu.get_device_name(0)
    current_chip()  # raises for a chip that we do not support
    torch.ones(1, device="npu").add(1).item()
    yield "memory", f"{torch_npu.npu.mem_get_info()[0] / 2**30:.1f} GiB"
    yield "zero_copy", str(default_mode())


def record(path: str) -> None:
    """The child's part: write down each fact as soon as it is known."""
    with open(path, "w", encoding="utf-8", buffering=1) as journal:
        try:
            for fact in _look():
                print(json.dumps(fact), file=journal)
        except Exception as error:
            print(json.dumps(["stopped", " ".join(str(error).split())[:400]]), file=journal)
