"""Makes a model's decode step into a graph, or takes that graph from the cache."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.forward_context import set_forward_context
from vllm.ir import enable_torch_wrap

from ascend_core import digest
from ascend_torchair_models.cache import Cache, Program
from ascend_torchair_models.collectives import dispatches_of
from ascend_torchair_models.config import Options
from ascend_torchair_models.metadata import BatchMetadata
from ascend_torchair_models.models import convertible
from ascend_torchair_models.step import Step
from ascend_torchair_models.tensors import planes_of, weights_of, weights_replaced
from ascend_torchair_models.tracing import Tensors, convert

logger = logging.getLogger(__name__)


def on_every_rank(holds: bool) -> bool:
    group, votes = get_world_group(), torch.tensor(int(holds))
    if group.world_size > 1:
        dist.all_reduce(votes, dist.ReduceOp.MIN, group.cpu_group)
    return bool(votes)


@dataclass(frozen=True)
class EngineGraph:
    """Like a captured graph, it reads and writes the same tensors at each replay."""

    replay: Callable[[], Any]


class GraphMaker:
    def __init__(self, config: VllmConfig, cache: Cache | None) -> None:
        self.config, self.options, self.cache = config, Options.of(config), cache
        self.traced = self.loaded = 0
        self.rank, parallel = get_world_group().rank, config.parallel_config
        if parallel.data_parallel_size == 1:  # as each replica of a dense model is told
            self.rank += parallel.data_parallel_index * parallel.world_size

    def make(
        self,
        model: nn.Module,
        architecture: str,
        arguments: dict[str, Tensor | None],
        attention: tuple[Any, Any],
        outputs: list[Tensor],
    ) -> EngineGraph:
        """A graph that puts `model(**arguments)` in `outputs`. It runs once here.

        `attention` is the platform's metadata and slots by layer, all in one group.
        """
        metadata, slots = (next(iter(by_layer.values())) for by_layer in attention)
        size = len(metadata.block_table)
        batch = BatchMetadata.for_graph(size, len(slots) // size, size)
        tensors = {
            **{name: x for name, x in arguments.items() if x is not None},
            **{f"output:{index}": output for index, output in enumerate(outputs)},
            "slots": slots,
            "block_table": metadata.block_table,
            "seq_lens": metadata.seq_lens[:size],
            "query_ends": torch.tensor(batch.actual_seq_lengths_q, device=slots.device),
            "mask": metadata.mask,
            **planes_of(model),
            **weights_of(model),
        }
        layouts = {
            name: (t.dtype, t.shape, t.stride(), torch_npu.get_npu_format(t))
            for name, t in tensors.items()
        }
        key = f"rank{self.rank}-batch{size}-{digest([layouts, dispatches_of(model)])}"
        program = self.cache.load(key) if self.cache else None
        # Converting a collective may set up a communicator, which takes every rank.
        if on_every_rank(program is not None) and program is not None:
            self.loaded += 1
            return self._start(program, tensors)

        logger.info("Compiling %s for a batch of %d.", architecture, size)
        workshop = self.cache.new_workshop() if self.cache else None
        function = partial(self._step, model, architecture, batch, list(arguments))
        # Data-parallel ranks pad a step to the same graph.
        across = torch.full((self.config.parallel_config.data_parallel_size,), len(slots))
        sizes = {"num_tokens": len(slots), "num_tokens_across_dp": across}
        context = set_forward_context(None, self.config, skip_compiled=True, **sizes)
        with context, enable_torch_wrap(False):
            program = Program(*convert(function, tensors, self.options, workshop), workshop)
        self.traced += 1
        graph = self._start(program, tensors)
        if self.cache:
            self.cache.save(key, program)
        return graph

    def _step(
        self,
        model: nn.Module,
        architecture: str,
        batch: BatchMetadata,
        arguments: list[str],
        tensors: Tensors,
    ) -> Tensors:
        size, width = batch.num_reqs, batch.decode_token_per_req
        step = Step(BatchMetadata.for_graph(size, width, size, tensors["mask"]), tensors)
        with weights_replaced(model, tensors), convertible(model, architecture, step, self.options):
            result = model.forward(**{name: tensors.get(name) for name in arguments})
        results = result if isinstance(result, tuple) else (result,)
        return step.written | {f"output:{index}": each for index, each in enumerate(results)}

    def _start(self, program: Program, tensors: Tensors) -> EngineGraph:
        names: dict[str, Any] = {}
        exec(compile(program.code, "<TorchAir>", "exec"), names)
        if self.cache and program.workshop:  # The cache may have been moved.
            names["_update_ge_cache_dir"](str(self.cache.folder / program.workshop))
        graph = EngineGraph(partial(names["kernel"], *(tensors[name] for name in program.inputs)))
        graph.replay()  # Graph Engine compiles at the first run.
        return graph
