"""Triton kernels that are used only after matching a torch reference on the user's device."""

import inspect
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ascend_core.chips import current_chip
from ascend_core.fingerprints import digest, fingerprint
from ascend_core.isolation import check_in_child
from ascend_core.samples import fault_of_named
from ascend_core.store import Store, cache_root

logger = logging.getLogger(__name__)

Grid = tuple[int, ...]
_SETTING = "ASCEND_TRITON_KERNELS"
_LAUNCH_OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas", "multibuffer"})


@dataclass(frozen=True)
class Launch:
    """One sample call with CPU tensors. Every tensor is compared after it, inputs too."""

    grid: Grid
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)


class Kernel:
    """`kernel[grid](*args)` launches Triton where `usable`, and else calls the reference.

    A caller that has a faster vendor operator to fall back on asks `usable` first.
    """

    def __init__(
        self,
        source: Callable[..., Any],
        reference: Callable[..., None],
        samples: Callable[[], Iterable[Launch]],
        **jit_options: Any,
    ) -> None:
        self.source = source
        self.reference = reference
        self.samples = samples
        self.name = f"{source.__module__}:{source.__name__}"
        self._jit_options = jit_options
        self._usable: dict[torch.device, bool] = {}

    @cached_property
    def jit(self) -> Any:
        """The unchecked `triton.JITFunction`."""
        import triton

        compiled = triton.jit(self.source, **self._jit_options)
        compiled.torch_reference = self.reference
        return compiled

    def usable(self, device: torch.device) -> bool:
        """The first call may take seconds, so make it at start-up."""
        if device not in self._usable:
            check_kernels([self], device)
        return self._usable[device]

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Grid, first: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if self.usable(device := first.device):
            with launching_on(device):
                self.jit[grid](first, *args, **kwargs)
        else:
            self.run_reference(grid, first, *args, **kwargs)

    def run_reference(self, grid: Grid, *args: Any, **kwargs: Any) -> None:
        self.reference(grid, *args, **{k: kwargs[k] for k in kwargs.keys() - _LAUNCH_OPTIONS})

    def key(self, device: torch.device) -> str:
        # Whole files, so that an edit to a helper or a sample is a new kernel too.
        parts = (*_with_helpers(self.source), self.reference)
        files = {inspect.getfile(inspect.unwrap(part)) for part in parts}
        code = [Path(file).read_text(encoding="utf-8") for file in sorted(files)]
        return f"{self.source.__name__}-{digest([self.name, code, fingerprint(device)])}"


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    if device.index == torch._C._accelerator_getDeviceIndex():
        return nullcontext()
    return torch.accelerator.device_index(device.index)


def _with_helpers(source: Callable[..., Any]) -> list[Callable[..., Any]]:
    """The function, and the jit functions that it calls, directly or through one another."""
    found = [source]
    for function in found:
        for name in function.__code__.co_names:
            called = getattr(function.__globals__.get(name), "fn", None)
            if inspect.isfunction(called) and called not in found:
                found.append(called)
    return found


def kernel(
    reference: Callable[..., None], samples: Callable[[], Iterable[Launch]], **jit_options: Any
) -> Callable[[Callable[..., Any]], Kernel]:
    """Use in place of `@triton.jit`, at module level. The first argument must be a tensor.

    `reference(grid, *args, **kwargs)` does in torch what the launch does, writing the same tensors.
    """
    return lambda source: Kernel(source, reference, samples, **jit_options)


def check_kernels(kernels: Iterable[Kernel], device: torch.device, timeout: float = 300) -> None:
    """Settle `usable` for several kernels with one child process, or none if verdicts are stored.

    `timeout` is the seconds that one kernel may take to compile and run its samples.
    """
    unsettled = {each.name: each for each in kernels if device not in each._usable}
    setting = (os.environ.get(_SETTING) or "check").lower()
    if setting not in ("check", "on", "off"):
        raise ValueError(f"{_SETTING}={setting!r} is not valid; use check, on or off")
    possible = setting != "off" and has_triton(device)
    if not possible or setting == "on":
        for each in unsettled.values():
            each._usable[device] = possible
        return

    store = Store(cache_root() / "verdicts")
    keys = {name: each.key(device) for name, each in unsettled.items()}
    # A verdict is the fault found, and empty for a kernel that is right.
    faults = {name: data.decode() for name in keys if (data := store.get(keys[name])) is not None}
    if unchecked := [name for name in keys if name not in faults]:
        logger.info("Checking %d Triton kernels on %s; this is done once.", len(unchecked), device)
    for name, fault, lasting in check_in_child(unchecked, device, timeout, fault_of_named):
        faults[name] = fault
        if lasting:
            try:
                store.put(keys[name], fault.encode())
            except OSError as error:
                logger.warning("Cannot keep the verdict (%s); set ASCEND_STACK_CACHE.", error)
    for name, each in unsettled.items():
        each._usable[device] = not faults[name]
        if faults[name]:
            logger.warning(
                "Not using Triton kernel %s: %s. Other operators take over. "
                "Verdicts are kept in %s.",
                name,
                faults[name],
                store.folder,
            )


def has_triton(device: torch.device) -> bool:
    if find_spec("triton") is None:
        return False
    if device.type != "npu":
        return device.type == "cuda"
    from triton.backends import backends

    # Plain Triton has no such backend, and triton-ascend's is inactive without CANN's compiler.
    return current_chip().triton and "ascend" in backends and backends["ascend"].driver.is_active()
