"""The process's settings, kernels and choices."""

import logging
import os
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ascend_attn_select.devices import capture_test, release_large_constants
from ascend_attn_select.errors import ParametersInvalid, summary
from ascend_attn_select.kernels import ascend, laser, pytorch, triton_spans
from ascend_attn_select.kernels.base import Kernel
from ascend_attn_select.layouts import LAYOUTS
from ascend_attn_select.table import Entry, Machines, Table, machine, merge
from ascend_core import cache_root, is_passing

logger = logging.getLogger(__name__)

MODES = ("runtime", "static")
_kernels = [*ascend.KERNELS, laser.LASER, *pytorch.KERNELS, triton_spans.TRITON_SPANS]
# Whatever is worked out from the selector's state puts its `clear` here.
on_change: list[Callable[[], None]] = []


class Selector:
    def __init__(self, table: Path | str | None, mode: str | None, kernel: str | None) -> None:
        path = table or os.environ.get("ASCEND_ATTN_TABLE") or cache_root() / "attention.json"
        self.table = Table(Path(path).expanduser())
        self.mode = setting("ASCEND_ATTN_MODE", mode, MODES)
        self.kernel = kernel or os.environ.get("ASCEND_ATTN_KERNEL", "").strip()
        self.accounts: dict[tuple[torch.device, str], Any] = {}  # of mask analysis
        self._unsettled: dict[tuple[torch.device, str], tuple[Entry, int, int]] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def decide(
        self,
        device: torch.device,
        key: str,
        names: Collection[str],
        measure: Callable[[], tuple[Entry, bool]],
    ) -> tuple[Entry, bool]:
        """The stored entry if it covers `names`, else a measured one; and whether it will hold."""
        assert not capture_test(device.type)()
        with self._lock:
            stored = self.table.get(device, key)
            if stored is not None and stored.covers(names):
                return stored, True
            entry, calls_left, pause = self._unsettled.get((device, key), (None, 0, 0))
            if entry is not None and calls_left:
                self._unsettled[device, key] = entry, calls_left - 1, pause
                return entry, False
            try:
                with torch.no_grad():
                    entry, lasting = measure()
            except Exception as error:
                if not is_passing(error):
                    raise
                logger.warning("Cannot check kernels for %s now: %s", key, summary(error))
                entry, lasting = stored or Entry(None, {}, {}), False
            finally:
                release_large_constants()
            if not lasting:
                # Try again at the next call, then ever more rarely.
                self._unsettled[device, key] = entry, pause, 8 * pause + 8
                return entry, False
            logger.info("Attention for %s: %s of %s", key, entry.winner, entry.microseconds)
            self.table.add({machine(device): {key: entry}})
            return self.table.machines[machine(device)][key], True

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


_selector: Selector | None = None


def selector() -> Selector:
    global _selector
    _selector = _selector or Selector(None, None, None)
    return _selector


def configure(
    *, table: Path | str | None = None, mode: str | None = None, kernel: str | None = None
) -> None:
    """Start afresh. What is left out comes from ASCEND_ATTN_TABLE, _MODE and _KERNEL.

    mode    "runtime" checks and times new shapes; "static" uses the table, or else the default
    kernel  a candidate such as "fused_attn_score/BSND", used for every call without timing
    """
    global _selector
    _selector = Selector(table, mode, kernel)
    _changed()


def setting(variable: str, given: str | None, valid: tuple[str, ...]) -> str:
    value = (given or os.environ.get(variable, "")).strip().lower() or valid[0]
    if value not in valid:
        source = "The setting" if given else variable
        raise ParametersInvalid(f"{source} is {value!r}; use one of {', '.join(valid)}")
    return value


def agree(group: dist.ProcessGroup | None = None) -> None:
    """Make every rank use the lowest rank's choices so far. All ranks of the group must call it.

    Tuning itself never communicates, since ranks may meet different shapes and would then hang.
    """
    table = selector().table
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, table.machines, group)
    agreed: Machines = {}
    for machines in gathered:
        agreed = merge(agreed, machines)
    table.add(agreed, prefer_added=True)
    table.machines = agreed
    _changed()


def register_kernel(kernel: Kernel) -> None:
    """Offer a kernel from now on. Stored choices that have not met it are tuned again."""
    if not kernel.name.isidentifier() or kernel.name == "reference":
        raise ParametersInvalid(f"Name the kernel like a Python variable, not {kernel.name!r}")
    if any(kernel.name == each.name for each in _kernels):
        raise ParametersInvalid(f"A kernel named {kernel.name} exists; unregister it first")
    if not kernel.layouts or not set(kernel.layouts) <= set(LAYOUTS):
        raise ParametersInvalid(f"layouts must be some of {LAYOUTS}, not {kernel.layouts!r}")
    _kernels.append(kernel)
    _changed()


def unregister_kernel(name: str) -> None:
    """Stop offering a kernel, built in or not."""
    names = sorted({each.name for each in _kernels})
    if name not in names:
        raise ParametersInvalid(f"No kernel is named {name!r}; there are {', '.join(names)}")
    _kernels[:] = [each for each in _kernels if each.name != name]
    _changed()


def kernels_for(device: torch.device) -> list[Kernel]:
    """The kernels of this device, in the order of preference when nothing has been timed."""
    found = [each for each in _kernels if each.available(device)]
    if not found:
        raise RuntimeError(f"No attention kernel is registered for {device}; use register_kernel")
    return found


def _changed() -> None:
    for clear in on_change:
        clear()
