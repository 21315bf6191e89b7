"""The platform's worker, with Graph Engine's graphs and a KV size that lasts between starts."""

import logging
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config.utils import hash_config

import ascend_core
import ascend_platform
from ascend_core import digest, fingerprint
from ascend_platform.speculation import has_draft_model
from ascend_platform.speculation.drafter import ModelDrafter
from ascend_platform.worker import AscendWorker
from ascend_torchair_models.cache import Cache, cache_home
from ascend_torchair_models.config import Options
from ascend_torchair_models.drafting import DraftGraphManager
from ascend_torchair_models.graphs import GraphMaker, on_every_rank
from ascend_torchair_models.manager import EngineGraphManager

logger = logging.getLogger(__name__)

# Free memory varies between starts. A first start leaves this much, so that its size fits again.
_SLACK = 64 << 20
# A smaller share of today's memory was saved while something else held the NPU.
_LEAST_SHARE = 0.9


def choose_kv_bytes(saved_in: Cache, rank: int, available: int) -> int:
    """Graphs hold the KV cache's shape, so another size would compile them all again."""
    saved, fresh = saved_in.kv_bytes(rank) or 0, available - min(_SLACK, available // 16)
    if on_every_rank(saved > 0 and _LEAST_SHARE * fresh <= saved <= available):
        logger.info("Keeping the KV cache's saved size of %d bytes.", saved)
        return saved
    if saved:
        logger.info("The KV cache's size changes from %d to %d bytes.", saved, fresh)
    if fresh > 0:  # vLLM explains the other case
        saved_in.save_kv_bytes(rank, fresh)
    return fresh


@cache
def _code() -> str:
    files = __file__, ascend_platform.__file__, ascend_core.__file__
    folders = [Path(file).parent for file in files]
    return digest([path.read_bytes() for f in folders for path in sorted(f.rglob("*.py"))])


class TorchairWorker(AscendWorker):
    """Importing this module imports TorchAir, which fails if npugraph_ex comes first."""

    def load_model(self, **options: Any) -> None:
        self.options = Options.of(self.vllm_config)
        self.maker = GraphMaker(self.vllm_config, self.graph_cache)
        super().load_model(**options)

    def determine_available_memory(self) -> int:
        # The memory kept for graphs is measured on the platform's, which take any KV size.
        available = int(super().determine_available_memory())
        reuse = self.options.use_cached_kv_cache_bytes and self.graph_cache
        if not reuse or self.cache_config.kv_cache_memory_bytes:
            return available
        return choose_kv_bytes(reuse, self.maker.rank, available)

    def compile_or_warm_up_model(self) -> Any:
        runner = self.model_runner
        runner.cudagraph_manager = EngineGraphManager(runner.cudagraph_manager, self.maker)
        if isinstance(drafter := runner.speculator, ModelDrafter):
            drafter.first_graphs, drafter.later_graphs = (
                DraftGraphManager(graphs, drafter, self.maker)
                for graphs in (drafter.first_graphs, drafter.later_graphs)
            )
        result = super().compile_or_warm_up_model()
        logger.info("Graph Engine: %d compiled, %d loaded.", self.maker.traced, self.maker.loaded)
        return result

    @cached_property
    def graph_cache(self) -> Cache | None:
        if not self.options.use_cached_graph:
            return None
        config, scheduler = self.vllm_config, self.scheduler_config
        # vLLM's hash leaves out the contents of config.json, and the drafter altogether.
        models = [self.model_config]
        if has_draft_model(config):
            models.append(config.speculative_config.draft_model_config)
        facts = fingerprint(self.device) | {
            "model": self.model_config.model,
            "ranks": self.parallel_config.world_size_across_dp,
            "code": _code(),
            "engine": hash_config(config),
            "architecture": digest([model.hf_config.to_json_string() for model in models]),
            "environment": digest(envs.compile_factors()),
            "memory": self.cache_config.gpu_memory_utilization,
            "batch": [scheduler.max_num_seqs, scheduler.max_num_batched_tokens],
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        try:
            return Cache.of(facts)
        except OSError as error:
            raise OSError(
                f"Compiled graphs cannot be kept in {cache_home()}: {error.strerror}. Set "
                "TORCHAIR_CACHE_HOME to a writable folder, or use_cached_graph to false."
            ) from error
