"""Chooses the graph for a step, and keeps count of the decode steps that have none."""

from dataclasses import dataclass
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, ModelCudaGraphManager

from ascend_platform.attention.metadata import PagedBuilder
from ascend_platform.graphs import Graph, HostLengths

logger = init_logger(__name__)


@dataclass(frozen=True)
class _ByContext:
    """Two graphs of one batch size: our attention kernel wins only up to `limit` tokens."""

    short: Graph
    long: Graph
    limit: int
    lengths: HostLengths

    def replay(self) -> None:
        (self.short if max(self.lengths.values) <= self.limit else self.long).replay()


class GraphManager(ModelCudaGraphManager):
    eager_decode_steps = 0

    def capture(
        self,
        model: Any,
        model_state: Any,
        input_buffers: Any,
        intermediate_tensors: Any,
        block_tables: Any,
        attn_groups: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        inputs = model, model_state, input_buffers, intermediate_tensors, block_tables, attn_groups
        super().capture(*inputs, *args, **kwargs)

        builders = [b for b in metadata_builders(attn_groups) if isinstance(b, PagedBuilder)]
        limits = {}
        for desc in self.graphs:
            plans = [b.plan(desc.num_reqs, desc.uniform_token_count) for b in builders]
            if partial := [plan.limit for plan in plans if 0 < plan.limit < self._max_len]:
                limits[desc] = min(partial)
        if not limits:
            return
        long = {desc: self.graphs.pop(desc) for desc in limits}
        everything, self._capture_descs = self._capture_descs, {CUDAGraphMode.FULL: list(limits)}
        for builder in builders:
            builder.capture_context = 1
        super().capture(*inputs, *args, **kwargs)
        for builder in builders:
            builder.capture_context = self._max_len
        self._capture_descs = everything
        for desc, limit in limits.items():
            self.graphs[desc] = _ByContext(
                self.graphs[desc], long[desc], limit, builders[0].lengths
            )

    def dispatch(
        self, num_reqs: int, num_tokens: int, uniform_token_count: int | None, *args: Any, **kw: Any
    ) -> BatchExecutionDescriptor:
        desc = super().dispatch(num_reqs, num_tokens, uniform_token_count, *args, **kw)
        if desc.cg_mode == CUDAGraphMode.NONE and uniform_token_count and self._graphs_captured:
            self.eager_decode_steps += 1
            if self.eager_decode_steps == 1:
                logger.warning(
                    "A decode step of %d requests with %d tokens each has no graph and runs "
                    "eagerly, which is several times slower. Raise the capture sizes in "
                    "--compilation-config or lower --max-num-seqs.",
                    num_reqs,
                    uniform_token_count,
                )
        return desc

    @property
    def _max_len(self) -> int:
        return self.vllm_config.model_config.max_model_len


def metadata_builders(attn_groups: list[list[Any]]) -> list[Any]:
    return [builder for groups in attn_groups for g in groups for builder in g.metadata_builders]
