"""The settings, shared by torch.compile's `options` and vLLM's `ascend_compilation_config`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ImportString, InstanceOf, PositiveInt, model_validator

from ascend_compiler.patterns import Pattern

Route = Literal["passes", "npugraph_ex", "torchair"]


class Options(BaseModel):
    """docs/compiler.md describes each field."""

    model_config = ConfigDict(frozen=True, extra="forbid", title="ascend-compiler options")

    route: Route | None = None
    enable_npugraph_ex: bool | None = None
    enable_static_kernel: bool = False
    static_kernel_sizes: tuple[PositiveInt, ...] | None = None

    fuse_norm: bool = True
    fuse_norm_quant: bool = True
    fuse_swiglu: bool = True
    fuse_swiglu_quant: bool = True
    fuse_rope: bool = True
    fuse_qknorm_rope: bool = True
    fuse_muls_add: bool = True
    fuse_matmul_collective: bool = True
    patterns: tuple[ImportString[InstanceOf[Pattern]], ...] = ()

    trace_layers_once: bool = True
    cache: bool = True
    cache_dir: Path | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        vendor_wishes = {self.enable_npugraph_ex, self.route and self.route != "passes"}
        if vendor_wishes >= {True, False}:
            raise ValueError(
                f"route={self.route!r} contradicts enable_npugraph_ex={self.enable_npugraph_ex}; "
                "set only one of them"
            )
        if self.enable_static_kernel and False in vendor_wishes:
            raise ValueError(
                "enable_static_kernel needs npugraph_ex or TorchAir; "
                "remove route='passes' and enable_npugraph_ex=False"
            )
        if self.static_kernel_sizes is not None and not self.enable_static_kernel:
            raise ValueError("static_kernel_sizes does nothing without enable_static_kernel=True")
        return self

    def chosen_route(self) -> Route:
        """Settled before compiling, so that a failure never switches the route."""
        if self.route is None and not (self.enable_npugraph_ex or self.enable_static_kernel):
            return "passes"
        wanted: list[Route] = [self.route] if self.route else ["npugraph_ex", "torchair"]
        for route in wanted:
            if route == "passes" or find_spec(f"torch_npu.dynamo.{route}"):
                return route
        raise ValueError(
            f"This torch_npu was built without {' and '.join(wanted)}; use route='passes'"
        )
