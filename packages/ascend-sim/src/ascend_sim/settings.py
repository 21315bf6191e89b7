"""What to simulate, and the environment that passes it on to other processes."""

import json
import os
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from ascend_sim.errors import NotSimulatedError

VARIABLE = "ASCEND_SIM"
ANNOUNCED = "ASCEND_SIM_ANNOUNCED"
ON_HARDWARE = "ASCEND_SIM_ON_HARDWARE"
BOOT = str(Path(__file__).with_name("boot"))
_HOME = Path(__file__).with_name("cann")  # The folders that torch_npu expects, and no more.
MAX_DEVICES = 64
MAX_MEMORY = 256 << 30

# Through these, torch_npu would load parts of an installed CANN beside the stand-ins.
_CANN_VARIABLES = re.compile(r"ASCEND_(HOME|OPP|CUSTOM_OPP|AICPU|TOOLKIT|LATEST)_\w+|ATB_HOME_PATH")
_FAULT = re.compile(r"oom:[1-9]\d*|(fail|wrong):[\w:.]+|die:\d+:[1-9]\d*")


@dataclass(frozen=True)
class Chip:
    soc: str
    cube_cores: int
    vector_cores: int


CHIPS = {
    "duo": Chip("Ascend310P3", 8, 7),
    "a2": Chip("Ascend910B3", 20, 40),
    "a3": Chip("Ascend910_9382", 24, 48),
    "a5": Chip("Ascend950PR_9579", 28, 56),
}


@dataclass(frozen=True)
class Settings:
    chip: Literal["duo", "a2", "a3", "a5"] = "a2"
    devices: int = 1
    memory: int = 4 << 30
    timing: bool = False
    graph_streams: int = 2048
    faults: tuple[str, ...] = ()
    libraries: tuple[Path, ...] = ()
    trace: Path | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.devices <= MAX_DEVICES:
            raise ValueError(f"devices must be from 1 to {MAX_DEVICES}, not {self.devices}")
        if not 2 << 20 <= self.memory <= MAX_MEMORY:
            raise ValueError(f"memory must be from 2MiB to 256GiB, not {self.memory} bytes")
        if self.graph_streams < 0:
            raise ValueError(f"graph_streams must not be negative, and is {self.graph_streams}")
        for fault in self.faults:
            check_fault(fault, self.timing)

    def announcement(self) -> str:
        effect = "arithmetic is off" if self.timing else "speed says nothing about an NPU"
        return f"ascend-sim: the NPU is SIMULATED ({self.devices} x {self.chip}); {effect}"


def check_fault(fault: str, timing: bool) -> None:
    if not _FAULT.fullmatch(fault):
        raise ValueError(
            f"{fault!r} is no fault: use oom:N, fail:KERNEL, wrong:KERNEL or die:RANK:N"
        )
    if timing and fault.startswith(("fail", "wrong")):
        raise ValueError(f"{fault} needs arithmetic: turn timing off")


def environment(**options: Any) -> dict[str, str]:
    """A copy of this process's environment, in which Python programs see simulated NPUs.

    The options are the fields of `Settings`; `memory` may be text such as "8GiB". When pytest is
    running on a real NPU, so do its children, unless they ask for what only a simulator has.
    """
    from pydantic import ByteSize, TypeAdapter

    options = {name: value for name, value in options.items() if value is not None}
    if "memory" in options:
        options["memory"] = int(TypeAdapter(ByteSize).validate_python(options["memory"]))
    if unknown := options.keys() - Settings.__annotations__.keys():
        raise TypeError(f"no such setting: {unknown.pop()}; use {list(Settings.__annotations__)}")
    settings = TypeAdapter(Settings).validate_python(options)
    for library in settings.libraries:
        if not library.is_file():
            raise ValueError(f"there is no library at {library}")
    if ON_HARDWARE in os.environ and {n for n in options if options[n]} <= {"devices", "memory"}:
        return dict(os.environ)

    variables = {k: v for k, v in os.environ.items() if not _CANN_VARIABLES.fullmatch(k)}
    variables |= {"ASCEND_HOME_PATH": str(_HOME), "ASCEND_OPP_PATH": str(_HOME / "opp")}
    if not settings.timing:  # Page faults would cost more than the arithmetic on large temporaries.
        variables.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    variables[VARIABLE] = json.dumps(asdict(settings), default=os.path.abspath)
    for name, first in (("PYTHONPATH", [BOOT]), ("LD_LIBRARY_PATH", [])):
        folders = variables.pop(name, "").split(os.pathsep)
        kept = first + [f for f in folders if f and f != BOOT and "Ascend" not in Path(f).parts]
        if kept:
            variables[name] = os.pathsep.join(kept)
    return variables


def from_environment() -> Settings:
    return Settings(**json.loads(os.environ[VARIABLE]))


def require_simulator() -> Settings:
    """Start this process's simulator, if torch_npu has not been imported yet."""
    if VARIABLE not in os.environ:
        raise NotSimulatedError("This needs the simulator. Start the program with ascend-sim.")
    import torch_npu  # noqa: F401

    from ascend_sim import shim

    return shim.settings()


def announce(settings: Settings) -> None:
    """Say that the device is simulated, unless a parent process already has."""
    if ANNOUNCED not in os.environ:
        os.environ[ANNOUNCED] = "1"
        print(settings.announcement(), file=sys.stderr, flush=True)
