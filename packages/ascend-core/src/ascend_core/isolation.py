"""Runs kernel checks in a child process, where a crash or a hang costs the server nothing."""

import faulthandler
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from ascend_core.compare import mismatch

_CHILD = "import sys; from ascend_core.isolation import _child; _child(*sys.argv[1:])"


def check_in_child(
    names: list[str], device: torch.device, timeout: float
) -> Iterator[tuple[str, str, bool]]:
    """For each `module:kernel`: its name, its fault or "", and whether that will stay so."""
    while names:
        with tempfile.TemporaryDirectory() as folder:
            status = _run_child([folder, str(device), str(timeout), *names], device)
            journal, log = (_text(Path(folder, name)) for name in ("journal", "log"))
        reached = dict(map(json.loads, journal.splitlines()))
        if not reached:
            # The device may be busy or full, which says nothing about the kernels.
            cause = log.strip().rpartition("\n")[2] or f"exit status {status}"
            yield from ((name, f"its check could not start ({cause})", False) for name in names)
            return
        for name, result in reached.items():
            if result is not None:
                yield name, result[0], result[1]
            elif "Timeout (" in log:
                yield name, f"it hung for {timeout:g} s", True
            else:
                yield name, f"it crashed with exit status {status}", True
        names = names[len(reached) :]


def _run_child(arguments: list[str], device: torch.device) -> int:
    if torch.get_device_module(device).is_initialized():
        # PYTHONPATH may have been set since this process started, so sys.path can lack it.
        folders = filter(None, [os.environ.get("PYTHONPATH"), *sys.path])
        with Path(arguments[0], "log").open("wb") as log:
            return subprocess.run(
                [sys.executable, "-c", _CHILD, *arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                check=False,
            ).returncode
    # Until the device is initialised a fork can use it, and saves importing everything again.
    if (child := os.fork()) == 0:
        _child(*arguments)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def find_fault(kernel: Any, device: torch.device) -> str:
    """Launch a kernel's samples in this process. Returns "" if all match the reference."""
    for number, launch in enumerate(kernel.samples()):
        copies: dict[int, torch.Tensor] = {}
        args = [_copied(value, device, copies) for value in launch.args]
        kwargs = {name: _copied(value, device, copies) for name, value in launch.kwargs.items()}
        kernel.jit[launch.grid](*args, **kwargs)
        kernel.run_reference(launch.grid, *launch.args, **launch.kwargs)
        pairs = zip([*args, *kwargs.values()], [*launch.args, *launch.kwargs.values()], strict=True)
        for position, (actual, expected) in enumerate(pairs):
            compared = isinstance(actual, torch.Tensor) and position not in launch.scratch
            if compared and (difference := mismatch(actual, expected)):
                return f"in argument {position} of sample {number}, {difference}"
    return ""


def _copied(value: Any, device: torch.device, copies: dict[int, torch.Tensor]) -> Any:
    """Copies the whole storage, to keep strides, offsets and aliasing as the sample has them."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    if storage.data_ptr() not in copies:
        whole = torch.empty(0, dtype=value.dtype).set_(storage)
        copies[storage.data_ptr()] = whole.to(device, copy=True)
    whole = copies[storage.data_ptr()].view(value.dtype)
    return whole.as_strided(value.shape, value.stride(), value.storage_offset())


def _child(folder: str, device: str, timeout: str, *names: str) -> NoReturn:
    try:
        log = Path(folder, "log").open("w", encoding="utf-8")  # noqa: SIM115
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        sys.stdout = sys.stderr = log
        # This watchdog is a C thread, so it also ends a process that is stuck inside the driver.
        faulthandler.dump_traceback_later(max(float(timeout), 300), exit=True)
        _check(Path(folder, "journal"), device, float(timeout), names)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(0)


def _check(journal: Path, device_name: str, timeout: float, names: tuple[str, ...]) -> None:
    def note(name: str, result: tuple[str, bool] | None) -> None:
        with journal.open("a", encoding="utf-8") as file:
            print(json.dumps([name, result]), file=file)

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    if device_name.startswith("npu"):
        import torch_npu  # noqa: F401
    device = torch.device(device_name)
    if device.index is not None:
        torch.get_device_module(device).set_device(device)
    torch.zeros(1, device=device).cpu()
    kernels = [pkgutil.resolve_name(name) for name in names]
    for name, kernel in zip(names, kernels, strict=True):
        note(name, None)
        faulthandler.dump_traceback_later(timeout, exit=True)
        torch.manual_seed(0)
        try:
            note(name, (find_fault(kernel, device), True))
        except Exception as error:
            summary = " ".join(str(error).split())[-300:]
            passing = isinstance(error, torch.OutOfMemoryError | MemoryError | OSError)
            note(name, (f"{type(error).__name__}: {summary}", not passing))
            return  # A device error sticks to its process, so the other kernels get a fresh one.
