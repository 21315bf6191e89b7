"""Ties one of vLLM's Triton kernels to a torch function that does the same."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

from ascend_core import Kernel, Launch
from ascend_platform.runner_kernels.scene import REQUESTS, scene


class Twin(Kernel):
    def __init__(
        self,
        target: str,
        function: Callable[..., None],
        grid: tuple[int, ...],
        cases: tuple[dict[str, Any], ...],
    ) -> None:
        self.target = f"vllm.v1.worker.gpu.{target}"
        # Without Triton this is the bare function; with it, heuristics may wrap the JITFunction.
        original = pkgutil.resolve_name(self.target)
        while hasattr(getattr(original, "fn", None), "fn"):
            original = original.fn
        source = getattr(original, "fn", original)
        names = [name.removesuffix("_ptr") for name in inspect.signature(source).parameters]
        wanted = inspect.signature(function).parameters.keys()
        if missing := wanted - {*names, "grid"}:
            raise RuntimeError(f"{self.target} no longer takes {missing}; install vLLM 0.36")

        @wraps(function)
        def reference(grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
            given = dict(zip(names, args, strict=False), grid=grid)
            given.update((name.removesuffix("_ptr"), value) for name, value in kwargs.items())
            function(**{name: given[name] for name in wanted if name in given})

        def samples() -> Iterator[Launch]:
            for case in cases:
                values = scene() | case
                args = tuple(_argument(name, values) for name in names)
                yield Launch(grid, args)

        super().__init__(source, reference, samples)
        self.name = f"{function.__module__}:{function.__name__}"
        self.jit = original
        original.torch_reference = reference

    def stand_in(self) -> "_StandIn":
        return _StandIn(self)


class _StandIn:
    """Launched like a kernel; always runs the twin."""

    def __init__(self, twin: Twin) -> None:
        self.twin = twin

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self.twin.reference, grid)


def twin(
    target: str, *cases: dict[str, Any], grid: tuple[int, ...] = (REQUESTS,)
) -> Callable[[Callable[..., None]], Twin]:
    """`target` is the kernel's path under `vllm.v1.worker.gpu`.

    Each case is one sample launch: the scene's values by name, with the case's laid over them.
    A value that is a string names another value.
    """
    return lambda function: Twin(target, function, grid, cases or ({},))


def _argument(name: str, values: dict[str, Any]) -> Any:
    if name not in values and name.endswith("_stride"):
        tensor = _argument(name.removesuffix("_stride"), values)
        return 0 if tensor is None else tensor.stride(0)
    value = values[name]
    return values[value] if isinstance(value, str) else value
