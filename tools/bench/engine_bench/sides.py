"""The stacks under test, and the arguments and environment that all of them are given."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ascend_sim
from engine_bench.cases import TOKEN_BUDGET, Engine
from engine_bench.folders import model_folder

ATTENTION = ("triton", "vendor")

_LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# These would move a cache out of the home folder, or tune one side from outside.
_NOT_INHERITED = ("VLLM_", "XDG_", "TRITON_", "TORCHINDUCTOR_", "ASCEND_STACK_CACHE", "PYTHONDONT")


@dataclass(frozen=True)
class Side:
    name: str
    python: Path
    variables: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)  # for --additional-config
    libraries: tuple[Path, ...] = ()  # its own native code that links against CANN
    chip: str | None = "a2"  # the simulated one; None on a real NPU

    def options(self, engine: Engine) -> dict[str, Any]:
        options = {
            "model": str(model_folder(engine)),
            "load_format": "dummy",
            "max_model_len": 2048,
            "max_num_seqs": 256,
            "max_num_batched_tokens": TOKEN_BUDGET,
            "worker_extension_cls": "engine_bench.probe.Probe",
            **engine.options,
        }
        return options | {"additional_config": options.get("additional_config", {}) | self.settings}

    def environment(self, engine: Engine, home: Path, modules: Path) -> dict[str, str]:
        """Every cache lands in `home`. `modules` is added to the import path."""
        inherited = dict(os.environ)
        if self.chip:
            inherited = ascend_sim.environment(
                chip=self.chip,
                devices=engine.ranks,
                memory="64GiB",
                timing=True,
                graph_streams=1 << 16,  # The peer's graphs for two ranks exceed the default.
                libraries=self.libraries,
            )
        path = [*filter(None, [inherited.get("PYTHONPATH")]), str(modules)]
        return {
            **{k: v for k, v in inherited.items() if not k.startswith(_NOT_INHERITED)},
            **_LOOPBACK_ONLY,
            "HOME": str(home),
            "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(engine.served)),
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # The peer's workers cannot be forked.
            "VLLM_SERVER_DEV_MODE": str(int(engine.served)),  # lets HTTP reach the probe
            **self.variables,
        }


def ours(attention: str, chip: str | None = "a2") -> Side:
    variables = {"ASCEND_ATTN_DECODE": attention}
    if chip:  # Without arithmetic, a kernel can be neither checked nor timed.
        variables |= {"ASCEND_TRITON_KERNELS": "on", "ASCEND_ATTN_MODE": "static"}
    return Side(attention, Path(sys.executable), variables, chip=chip)
