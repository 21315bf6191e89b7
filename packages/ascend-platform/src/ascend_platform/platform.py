"""What vLLM asks of a hardware platform.

vLLM imports this file while its own modules are half loaded, so most imports wait for first use.
"""

import logging
import os
from contextlib import ExitStack
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
import torch_npu
from vllm import envs
from vllm.platforms.interface import Platform, PlatformEnum

from ascend_core import current_chip
from ascend_platform.patches import inspecting_models

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.compilation import CUDAGraphCaptureDefaults
    from vllm.config.kernel import IrOpPriorityConfig

_RAY_LEAVES_DEVICES = "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"
_ENVIRONMENT = {
    _RAY_LEAVES_DEVICES: "1",
    # Triton kernels compile for each batch size, and must not do so inside a capture.
    "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME": "0",
}
_PACKAGES = ("attn_select", "compiler", "core", "platform", "torchair_models", "uva_buffer")


class _IntoVllmsLog(logging.Handler):
    """vLLM sets up its handlers after it has chosen the platform, so they cannot be copied."""

    def emit(self, record: logging.LogRecord) -> None:
        for handler in logging.getLogger("vllm").handlers or [logging.StreamHandler()]:
            if handler not in logging.root.handlers:  # Those get the record anyway.
                handler.handle(record)


_INTO_VLLMS_LOG = _IntoVllmsLog()


def require_npu() -> None:
    if torch_npu.npu.device_count() == 0:
        visible = os.environ.get(AscendPlatform.device_control_env_var)
        raise RuntimeError(
            "No Ascend NPU was found. Check that `npu-smi info` lists one and, in a container, "
            "that /dev/davinci* and the driver are mounted."
            + ("" if visible is None else f" ASCEND_RT_VISIBLE_DEVICES is {visible!r}.")
        )


class AscendPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "npu"
    device_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    ray_device_key = "NPU"
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"
    ray_noset_device_env_vars = [_RAY_LEAVES_DEVICES]  # noqa: RUF012
    simple_compile_backend = "eager"
    _configuring = ExitStack()  # open from the first hook of a configuration to the last

    def __init__(self) -> None:
        for package in _PACKAGES:
            logger = logging.getLogger(f"ascend_{package}")
            logger.addHandler(_INTO_VLLMS_LOG)
            if logger.level == logging.NOTSET:
                logger.setLevel(envs.VLLM_LOGGING_LEVEL)

    # Configuration

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        import ascend_platform.quantisation.modelslim  # noqa: F401

        if parser is None:  # An engine is being configured; clients such as `vllm chat` need none.
            require_npu()
            cls._configuring.enter_context(inspecting_models())
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        if not find_spec("ascend_compiler"):
            # Otherwise vLLM drops piecewise graphs for a model that is not compiled.
            os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")

    @classmethod
    def validate_environ(cls, hard_fail: bool) -> None:
        from ascend_platform.carried_over import variables_hidden

        with variables_hidden():
            super().validate_environ(hard_fail)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from ascend_platform.engine_config import fill_defaults

        fill_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from ascend_platform.engine_config import finish

        cls._configuring.close()
        finish(vllm_config)
        if torch_npu.npu.is_initialized():
            # A forked child could not use the NPU, and vLLM checks that only for CUDA and XPU.
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from ascend_platform.quantisation import admit

        admit(quant)

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return list(current_chip().dtypes)

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        if dtype not in current_chip().dtypes:
            raise ValueError(f"{cls.get_device_name()} has no {dtype}; pass --dtype float16.")

    # Devices and memory

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return torch_npu.npu.get_device_name(device_id)

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        if not torch_npu.npu.is_initialized():
            # Asking would initialise the NPU, after which vLLM could not fork its engine.
            raise NotImplementedError("the NPU's memory size is known only in a worker")
        return torch_npu.npu.get_device_properties(device_id).total_memory

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch_npu.npu.get_device_properties(device_id).vector_core_num

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch_npu.npu.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch_npu.npu.manual_seed_all(seed)

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        torch_npu.npu.empty_cache()
        torch_npu.npu.reset_peak_memory_stats(device)
        return torch_npu.npu.max_memory_allocated(device)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return True

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor: torch.Tensor) -> torch.Tensor:
        from ascend_uva_buffer import device_view

        return device_view(cpu_tensor)

    def is_sleep_mode_available(self) -> bool:
        from ascend_platform.virtual_memory import has_virtual_memory

        return has_virtual_memory()

    # Kernels

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "ascend_platform.lora.Punica"

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own extension modules are for CUDA."""

    @classmethod
    def import_ir_kernels(cls) -> None:
        import ascend_platform.layers  # noqa: F401

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> "IrOpPriorityConfig":
        from vllm.config.kernel import IrOpPriorityConfig

        fused = ("rms_norm", "fused_add_rms_norm", "rotary_embedding")
        return IrOpPriorityConfig.with_default(
            ["native"], **{name: ["ascend", "native"] for name in fused}
        )

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from ascend_platform.attention import choose_backend

        return choose_backend(selected_backend, attn_selector_config)

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True

    # Compilation and graphs

    @classmethod
    def get_compile_backend(cls) -> str:
        from ascend_platform.engine_config import compiler

        return adapter.COMPILER if (adapter := compiler()) else cls.simple_compile_backend

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        from ascend_platform.engine_config import compiler

        return adapter.PASS_MANAGER if (adapter := compiler()) else super().get_pass_manager_cls()

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        return torch_npu.npu.is_current_stream_capturing()

    def get_cudagraph_capture_defaults(
        self, vllm_config: "VllmConfig"
    ) -> "CUDAGraphCaptureDefaults":
        from ascend_platform.graph_plan import capture_limits

        return capture_limits(vllm_config)

    @classmethod
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        from ascend_platform.graph_plan import decode_sizes

        return decode_sizes(max_requests)

    @classmethod
    def get_prefill_cudagraph_capture_grid(
        cls, max_tokens: int, dense_head: bool = False
    ) -> list[int]:
        from ascend_platform.graph_plan import prefill_sizes

        return prefill_sizes(max_tokens)

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "ascend_platform.graph_plan.wrap_piece"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        from ascend_platform.attention import uses_atb

        return not uses_atb()  # whose layers cannot share memory

    # Communication

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "ascend_platform.communicator.HcclCommunicator"

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True

    @classmethod
    def stateless_init_device_torch_dist_pg(
        cls, backend: str, prefix_store: Any, group_rank: int, group_size: int, timeout: timedelta
    ) -> torch.distributed.ProcessGroup:
        from ascend_platform.communicator import stateless_group

        return stateless_group(prefix_store, group_rank, group_size, timeout)
