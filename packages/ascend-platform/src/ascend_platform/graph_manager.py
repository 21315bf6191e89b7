"""Chooses the graph for a step, and keeps count of the steps that have none."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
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
    _capture_descs: dict[CUDAGraphMode, list[BatchExecutionDescriptor]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eager_decode_steps = self.eager_prefill_steps = 0
        self._captured_inputs: dict[Any, dict[str, Any]] = {}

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
        if desc.cg_mode != CUDAGraphMode.NONE or not self._graphs_captured:
            return desc
        if uniform_token_count:
            self.eager_decode_steps += 1
            if self.eager_decode_steps == 1:
                logger.warning(
                    "A decode step of %d requests with %d tokens each has no graph and runs "
                    "eagerly, which is several times slower. Raise the capture sizes in "
                    "--compilation-config or lower --max-num-seqs.",
                    num_reqs,
                    uniform_token_count,
                )
        elif num_tokens:
            self._count_eager_prefill(f"no graph holds its {num_tokens} tokens")
        return desc

    def run_pw_graph(self, model: Any, model_inputs: dict[str, Any]) -> Any:
        # A replay reads the tensors of its capture. Rerankers, for one, bring others.
        inputs = {
            name: value.data_ptr()
            for name, value in model_inputs.items()
            if isinstance(value, torch.Tensor)
        }
        batch = get_forward_context().batch_descriptor
        if self._captured_inputs.setdefault(batch, inputs) == inputs:
            return super().run_pw_graph(model, model_inputs)
        self._count_eager_prefill("it has inputs that the graphs were captured without")
        return model(**model_inputs)

    def release_graphs(self) -> None:
        super().release_graphs()
        self._captured_inputs.clear()

    def _count_eager_prefill(self, reason: str) -> None:
        self.eager_prefill_steps += 1
        if self.eager_prefill_steps == 1:
            logger.info("A step that reads prompts runs eagerly, because %s.", reason)

    @property
    def _max_len(self) -> int:
        return self.vllm_config.model_config.max_model_len


def metadata_builders(attn_groups: list[list[Any]]) -> list[Any]:
    return [builder for groups in attn_groups for g in groups for builder in g.metadata_builders]
