"""vLLM's worker, on an NPU."""

import gc
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
import torch_npu
from vllm import envs
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.mem_utils import MemorySnapshot, format_gib
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.utils import request_memory

from ascend_platform import failures, reloading, runner_kernels
from ascend_platform.affinity import near_npu
from ascend_platform.cache_limit import addressable_bytes, refuse_unaddressable
from ascend_platform.platform import require_npu
from ascend_platform.quantisation import shards
from ascend_platform.runner import AscendRunner
from ascend_platform.sleep import Sleeper
from ascend_platform.speculation.runner import SpeculativeRunner
from ascend_uva_buffer import default_mode

logger = init_logger(__name__)


class AscendWorker(Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sleeper = Sleeper()
        self._until_shutdown = ExitStack()
        self._reloaded = False
        failures.guard(self)

    @property
    def sleep_mode_backend(self) -> SleepModeBackend:
        return self._sleeper

    def _validate_triton(self) -> None:
        """Each Triton kernel of the runner has a torch twin."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return self._sleeper.holding(tag) if self.model_config.enable_sleep_mode else nullcontext()

    def _make_model_runner(self) -> AscendRunner:
        runner = SpeculativeRunner if self.speculative_config else AscendRunner
        return runner(self.vllm_config, self.device)

    def init_device(self) -> None:
        self.device = self._choose_device()
        listed = current_platform.device_id_to_physical_device_id(self.local_rank)
        self._until_shutdown.enter_context(near_npu(self.vllm_config, listed))
        current_platform.check_if_supports_dtype(self.model_config.dtype)
        # Before the NPU is initialised, so that the check of the kernels can fork.
        runner_kernels.install(self.device)
        torch_npu.npu.set_device(self.device)
        if self.model_config.enable_sleep_mode:
            self._sleeper.check_driver(self.device)
        # With JIT on, CANN would compile an operator for each new shape while serving.
        torch_npu.npu.set_compile_mode(jit_compile=False)
        logger.info_once("Host buffers: %s", str(default_mode(self.device)))
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "hccl"
        )
        set_random_seed(self.model_config.seed)
        gc.freeze()  # vLLM collects several times while it starts; this spares it the imports.
        torch_npu.npu.empty_cache()
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        self._init_workspace_and_model_runner()

    def _choose_device(self) -> torch.device:
        require_npu()
        parallel, count = self.parallel_config, torch_npu.npu.device_count()
        if assigned := parallel.assigned_physical_gpu_ids:
            set_assigned_physical_gpu_ids(assigned)
        # A short list is this data-parallel rank's own share, which needs no further offset.
        if not assigned or len(assigned) > parallel.world_size:
            self.local_rank: int = parallel.get_local_gpu_index(self.local_rank)
        if self.local_rank < len(assigned or range(count)):
            index = current_platform.logical_device_id_to_visible_device_id(self.local_rank)
            if index < count:
                return torch.device("npu", index)
        raise ValueError(
            f"There are more workers than NPUs, of which {count} are visible. Lower the parallel "
            "sizes, or list more devices in ASCEND_RT_VISIBLE_DEVICES."
        )

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        available = super().determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes:
            return available
        # vLLM takes this step only on its own platforms.
        if envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS:
            self.cudagraph_memory_estimate = graphs = self.model_runner.profile_cudagraph_memory()
            self.available_kv_cache_memory_bytes -= graphs
            available -= graphs
            logger.info("Keeping %s GiB for graphs.", format_gib(graphs))
        if layers := self.model_runner.get_kv_cache_layer_configs():
            available = min(available, addressable_bytes(self.vllm_config, layers))
        return available

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        refuse_unaddressable(kv_cache_config)
        super().initialize_from_config(kv_cache_config)

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        for model in filter(None, (self.get_model(), self.get_draft_model())):
            reloading.keep_reloadable(model)

    def reload_weights(
        self,
        weights_iterator: Any = None,
        weights_path: Any = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if not is_checkpoint_format and any(map(reloading.is_tiled, self.get_model().parameters())):
            reloading.refuse_plain_copy()
        self._reloaded = True
        super().reload_weights(weights_iterator, weights_path, is_checkpoint_format)

    def save_sharded_state(
        self, path: str, pattern: str | None = None, max_size: int | None = None
    ) -> None:
        if self.vllm_config.quant_config is None:
            super().save_sharded_state(path, pattern, max_size)
        elif self._reloaded:
            raise ValueError(
                "Quantised shards are made from the checkpoint, and these weights were reloaded "
                "since. Start an engine on the checkpoint that you want to shard."
            )
        else:
            shards.save(self.vllm_config, path, pattern=pattern, max_size=max_size)

    def add_lora(self, lora_request: Any) -> bool:
        self._interrupt_steady_decode()
        return super().add_lora(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        self._interrupt_steady_decode()
        return super().remove_lora(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        self._interrupt_steady_decode()
        return super().pin_lora(lora_id)

    def _interrupt_steady_decode(self) -> None:
        """An adapter in use may lose its slot, so the next step must set the batch's again."""
        if (steady := self.model_runner.steady) is not None:
            steady.req_ids = None

    def shutdown(self) -> None:
        with self._until_shutdown:
            super().shutdown()
