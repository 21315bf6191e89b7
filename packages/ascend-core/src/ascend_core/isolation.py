"""Runs checks in a child process, where a crash or a hang costs the caller nothing."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

import torch

from ascend_core.failures import is_passing

_CHILD = "import sys; from ascend_core.isolation import _child; _child(*sys.argv[1:])"
# Ended from outside: by a shutdown, by Ctrl-C, or for want of host memory. An exception from the
# signal's handler leaves the status at 0.
_STOPPED = (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


def check_in_child(
    names: list[str],
    device: torch.device,
    timeout: float,
    check: Callable[[str, torch.device], str],
) -> Iterator[tuple[str, str, bool]]:
    """For each name, as soon as it is known: its fault or "", and whether that will stay so.

    `check(name, device)` gives the fault, and must be defined at the top level of a module.
    """
    while names:
        reached: dict[str, Any] = {}
        with tempfile.TemporaryDirectory() as folder, Path(folder, "journal").open("a+") as journal:
            function = f"{check.__module__}:{check.__name__}"
            child = _start_child([folder, str(device), str(timeout), function, *names], device)
            status = yield from _follow(child, journal, reached)
            log = Path(folder, "log").read_text(encoding="utf-8", errors="replace")
        if not reached:
            # The device may be busy or full, which says nothing about what was to be checked.
            cause = log.strip().rpartition("\n")[2] or f"exit status {status}"
            yield from ((name, f"its check could not start ({cause})", False) for name in names)
            return
        if reached[last := names[len(reached) - 1]] is None:
            if "Timeout (" in log:
                yield last, f"it hung for {timeout:g} s", True
            elif status in _STOPPED:
                yield last, f"its check was stopped (exit status {status})", False
            else:
                yield last, f"it crashed with exit status {status}", True
        names = names[len(reached) :]


def _follow(
    child: int, journal: IO[str], reached: dict[str, Any]
) -> Generator[tuple[str, str, bool], None, int]:
    """Fills `reached`, with None for a check that has not ended. Returns the exit status."""
    ended, unread = 0, ""
    try:
        while not ended:
            time.sleep(0.02)
            ended, status = os.waitpid(child, os.WNOHANG)
            *lines, unread = (unread + journal.read()).split("\n")
            for name, result in map(json.loads, lines):
                reached[name] = result
                if result is not None:
                    yield name, *result
    finally:
        if not ended:  # The caller was interrupted.
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(status)


def _start_child(arguments: list[str], device: torch.device) -> int:
    (log := Path(arguments[0], "log")).touch()
    if torch.get_device_module(device).is_initialized():
        # PYTHONPATH may have been set since this process started, so sys.path can lack it.
        folders = filter(None, [os.environ.get("PYTHONPATH"), *sys.path])
        files = enumerate([os.devnull, log, log])
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-c", _CHILD, *arguments],
            os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
            file_actions=[(os.POSIX_SPAWN_OPEN, n, file, os.O_RDWR, 0) for n, file in files],
        )
    # Until the device is initialised a fork can use it, and saves importing everything again.
    if (child := os.fork()) == 0:
        _child(*arguments)
    return child


def _child(folder: str, device: str, timeout: str, function: str, *names: str) -> NoReturn:
    try:
        log = Path(folder, "log").open("w", encoding="utf-8")  # noqa: SIM115
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        sys.stdout = sys.stderr = log
        # This watchdog is a C thread, so it also ends a process that is stuck inside the driver.
        faulthandler.dump_traceback_later(max(float(timeout), 300), exit=True)
        _check(Path(folder, "journal"), device, float(timeout), function, names)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(0)


def _check(
    journal: Path, device_name: str, timeout: float, function: str, names: tuple[str, ...]
) -> None:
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
    check = pkgutil.resolve_name(function)
    for name in names:
        note(name, None)
        faulthandler.dump_traceback_later(timeout, exit=True)
        torch.manual_seed(0)
        try:
            note(name, (check(name, device), True))
        except Exception as error:
            summary = " ".join(str(error).split())[-300:]
            passing = is_passing(error) or isinstance(error, ImportError)
            note(name, (f"{type(error).__name__}: {summary}", not passing))
            return  # A device error sticks to its process, so the other checks get a fresh one.
