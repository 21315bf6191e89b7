"""Loads stand-ins for CANN's libraries, exporting whatever the installed wheel asks of them."""

import ctypes
import os
import re
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ascend_sim import elf, hccl, shim
from ascend_sim.errors import SimulationError
from ascend_sim.settings import Settings

# Loaded under these names, they are found before any installed CANN, by links and by dlopen.
_LIBRARIES = """
    ascendcl acl_op_compiler acl_rt acl_tdt_channel ascend_dump ascend_hal ascend_ml
    ascend_protobuf ascendalog ascendsk atb c_sec dcmi error_manager fmk_parser ge_common_base
    ge_runner graph graph_base hccl hcomm lcal mmpa ms_tools_ext msprofiler mspti nnopbase opapi
    opapi_cv opapi_legacy opapi_math opapi_nn opapi_transformer platform profapi register runtime
    shmem tiling_api unified_dlog
"""
_LINKED = re.compile(
    r"acl|Hccl|Msprof|rt[A-Z]|mm[A-Z]|[A-Z]?[Dd]log|CheckLogLevel|(v?sn?printf|(str|mem)\w+)_s$"
    r"|_Z(T[ISV])?NK?(2fe|2ge|3atb|4gert|12ErrorManager|13error_message|16platform_ascendc)"
)
_LOOKED_UP = re.compile(rb"(?:acl|Hccl|Atb)[A-Za-z0-9_]+(?=\0)")
_WORKSPACE = "GetWorkspaceSize"
_POOL_SIZE = 4096
# Without these, torch_npu starts every communicator from root information.
_ABSENT = re.compile(r"Hccl(CreateSubComm|CommInitCluster|\w+Scalable)")
# Reporting success for these would give wrong results.
_REFUSED = re.compile(
    r"aclrt(Ipc|Mem\w+Shareable|LaunchKernel|LaunchCallback|ResetEvent)|rtKernelLaunch"
    r"|aclmdlRI\w*(Cond|CaptureToModel)|aclGetViewShape|HcclCommInitAll|HcclAlltoAllVC"
)
_ATB_OBJECTS = {
    "_ZN3atb13CreateContext": "sim_atb_create_context",
    "_ZN3atb15CreateOperation": "sim_atb_create_operation",
}


def load(wheel: Path, settings: Settings) -> None:
    names = [f"lib{name}.so" for name in _LIBRARIES.split()]
    _refuse_installed_cann(names)
    clients = [*wheel.rglob("*.so"), *map(Path, settings.libraries)]
    exports = _exports(clients)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            path = Path(folder, name)
            if name == names[0]:
                elf.write_library(path, exports)
            else:
                elf.write_library(path, {}, needed=names[:1])
            ctypes.CDLL(str(path))


def _refuse_installed_cann(names: list[str]) -> None:
    for name in names:
        try:
            ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            continue
        raise SimulationError(
            f"A real {name} is already loaded, and must not be mixed with the simulator. "
            "Unset LD_PRELOAD, or import torch before anything that loads CANN."
        )


def _exports(clients: Iterable[Path]) -> dict[str, int]:
    exports = {name: shim.callback(function) for name, function in hccl.ENTRY_POINTS.items()}
    own = set(elf.read_symbols(shim.PATH, defined=True))
    wanted = set(filter(_LINKED.match, own))
    for client in clients:
        wanted.update(filter(_LINKED.match, elf.read_symbols(client, defined=False)))
        wanted.update(name.decode() for name in _LOOKED_UP.findall(elf.read_constants(client)))
    kernels = {name.removesuffix(_WORKSPACE) for name in wanted if name.endswith(_WORKSPACE)}
    kernels |= {n for n in wanted if n.startswith("aclnn") and "WorkspaceSize" not in n}
    pool: Any = (ctypes.c_void_p * _POOL_SIZE).in_dll(shim.library, "sim_kernels")
    for name in sorted(kernels - own):
        atb = name.startswith("Atb")
        exports[name] = _c("sim_atb_launch") if atb else pool[shim.slot(name)]
        wanted.add(name + _WORKSPACE)
    for name in wanted - exports.keys():
        if _REFUSED.match(name):
            exports[name] = shim.callback(partial(_refuse, name))
        elif not _ABSENT.match(name):
            creator = next((c for p, c in _ATB_OBJECTS.items() if name.startswith(p)), name)
            exports[name] = _c(creator if creator in own else "sim_succeed")
    return exports


def _c(name: str) -> int:
    return shim.address(getattr(shim.library, name))


def _refuse(name: str) -> None:
    raise SimulationError(f"{name} is not simulated.")
