"""Decode steps that the host only has to start.

vLLM's runner keeps each request's position and last token on the device. While the same requests
go on decoding, a step is three replays (inputs, model, sampling) and one download of the tokens.
The host uploads only a change of batch or a new KV block.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch_npu import npu
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from ascend_platform import lora
from ascend_platform.attention.metadata import PagedBuilder
from ascend_platform.graph_manager import metadata_builders
from ascend_platform.graphs import Graph
from ascend_platform.host_buffers import Downloads
from ascend_platform.runner_kernels.own import start_decode
from ascend_platform.sampler import EXAMPLES, Sampler, Work
from ascend_uva_buffer import UvaBuffer


def can_run_steadily(runner: Any) -> bool:
    """False where vLLM's runner has work on the host in every step."""
    config = runner.vllm_config
    return (
        runner.cudagraph_manager.cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
        and type(runner.model_state) is DefaultModelState
        and type(runner.sampler) is Sampler
        and all(isinstance(b, PagedBuilder) for b in metadata_builders(runner.attn_groups))
        and not (
            runner.use_pp
            or runner.dp_size > 1
            or runner.uses_inputs_embeds
            or runner.model_state.rope_state
            or runner.batch_sharder
            or runner.aux_output_connector
            or config.kv_transfer_config
            or config.parallel_config.enable_eplb
            or config.observability_config.cudagraph_metrics
        )
    )


@dataclass
class _Tokens(AsyncModelRunnerOutput):
    req_ids: list[str]
    tokens: np.ndarray  # [at least the requests, 1]; filled once `arrived`
    arrived: npu.Event

    def get_output(self) -> ModelRunnerOutput:
        self.arrived.synchronize()
        return ModelRunnerOutput(self.req_ids, self.tokens[: len(self.req_ids)].tolist())

    def get_kv_connector_output(self) -> None:
        return None


class SteadyDecode:
    def __init__(self, runner: Any, columns: int = 1) -> None:
        self.runner = runner
        self.width = runner.decode_query_len  # tokens of one request in a step
        self.builders = metadata_builders(runner.attn_groups)
        capacity = runner.max_num_reqs
        # For each place in the batch: the state row to write (-1 for padding), the row to read
        # (padding borrows a live one), and the number of live places up to it.
        self.places = UvaBuffer((3, capacity), torch.int64, runner.device, zero_copy=False)
        self.tokens = torch.zeros(capacity, columns, dtype=torch.int64, device=runner.device)
        # The engine reads a step's tokens before it starts more than this many further steps.
        depth = runner.vllm_config.max_concurrent_batches + 1
        self.downloads = Downloads(self.tokens, depth, runner.main_stream)
        self.starters: dict[int, Graph] = {}
        self.finishers: dict[tuple[int, Work], Graph] = {}
        self.batches: list[InputBatch] = []  # the graphs read their tensors
        self.req_ids: list[str] | None = None
        self.started = False

    def capture(self) -> None:
        """Call after the model's graphs are captured, and before the first request."""
        runner, manager = self.runner, self.runner.cudagraph_manager
        self._place(np.empty(0, dtype=np.int64))
        sizes = sorted(
            {d.num_reqs for d in manager.graphs if d.num_reqs * self.width == d.num_tokens}
        )
        self.batches = [self._batch(size) for size in sizes]

        def captured(step: Callable[[InputBatch], None]) -> dict[int, Graph]:
            # One eager run compiles the kernels. Every place is padding, so it changes no state.
            step(self.batches[0])
            graphs = {}
            for batch in reversed(self.batches):  # Largest first: the others reuse its memory.
                graphs[batch.num_reqs] = graph = Graph()
                with npu.graph(graph, manager.pool, manager.capture_stream):
                    step(batch)
            return graphs

        self.starters = captured(self._start)
        for work, params in EXAMPLES.items():
            runner.sampler.add_request(0, params)
            runner.sampler.apply_staged_writes()
            self.finishers |= {(size, work): g for size, g in captured(self._finish).items()}

    def start(self, step: SchedulerOutput) -> bool:
        """Run the model for `step`. Returns False, having done nothing, if it is not steady."""
        cached = step.scheduled_cached_reqs
        if (
            step.scheduled_new_reqs
            or not 0 < len(cached.req_ids) * self.width == step.total_num_scheduled_tokens
        ):
            self.req_ids = None
            return False
        if cached.req_ids != self.req_ids and not self._regroup(step):
            return False
        runner = self.runner
        if step.finished_req_ids or step.preempted_req_ids:
            runner.finish_requests(step)
        if any(cached.new_block_ids) or step.kv_cache_block_copies or step.new_block_ids_to_zero:
            runner.update_requests(step)
            runner.block_tables.apply_staged_writes()
        lengths = self._lengths(cached.num_computed_tokens)
        for builder in self.builders:
            builder.lengths.values = lengths
        self.starter.replay()
        self.run_model()
        self.started = True
        return True

    def finish(self) -> AsyncModelRunnerOutput:
        """Sample for the step that was started."""
        assert self.req_ids is not None
        self.started = False
        self.finisher.replay()
        return _Tokens(self.req_ids, *self.downloads.start())

    def _lengths(self, computed: list[int]) -> list[int]:
        width = self.width
        return [tokens + width for tokens in computed] + self.padding

    def _regroup(self, step: SchedulerOutput) -> bool:
        runner, cached = self.runner, step.scheduled_cached_reqs
        states, manager, count = runner.req_states, runner.cudagraph_manager, len(cached.req_ids)
        self.req_ids = None
        rows = np.fromiter(map(states.req_id_to_index.__getitem__, cached.req_ids), np.int64, count)
        # One token is not enough: the end of a prompt can be one token too.
        if (states.prefill_len.np[rows] > cached.num_computed_tokens).any():
            return False
        work = runner.sampler.work(rows)
        if work == Work.VARYING or count > max(self.starters):
            return False
        adapters = lora.activate(runner, cached.req_ids, rows)
        desc = manager.dispatch(count, count * self.width, self.width, adapters, self.width)
        self.starter = self.starters[desc.num_reqs]
        self.run_model = partial(manager.run_fullgraph, desc)
        self.finisher = self.finishers[desc.num_reqs, work]
        self.padding = [self.width] * (desc.num_reqs - count)
        self.req_ids = cached.req_ids
        self._place(rows)
        return True

    def _place(self, rows: np.ndarray) -> None:
        written, read, ends = self.places.np
        written[:], read[:] = -1, rows[0] if len(rows) else 0
        written[: len(rows)] = read[: len(rows)] = rows
        np.cumsum(written >= 0, out=ends)
        self.places.uva()

    def _batch(self, size: int) -> InputBatch:
        read = self.places.gpu[1, :size]
        return replace(
            InputBatch.make_dummy(size, size, self.runner.input_buffers),
            idx_mapping=read,
            expanded_idx_mapping=read,
            # The sampler's branches on the host follow row 0, which holds the example request.
            idx_mapping_np=np.zeros(size, dtype=np.intp),
        )

    def _start(self, batch: InputBatch) -> None:
        states, tables, size = self.runner.req_states, self.runner.block_tables, batch.num_reqs
        written, read, ends = self.places.gpu[:, :size]
        start_decode[(size,)](
            written,
            ends,
            states.num_computed_tokens.gpu,
            states.last_sampled_tokens,
            batch.input_ids,
            batch.positions,
            batch.seq_lens,
            batch.query_start_loc,
            batch.is_padding,
        )
        tables.gather_block_tables(read, size)
        tables.compute_slot_mappings(written, batch.query_start_loc, batch.positions, size)

    def _finish(self, batch: InputBatch) -> None:
        runner, size = self.runner, batch.num_reqs
        output, *counts = runner.sample(runner.cudagraph_manager.hidden_states, batch, None)
        self.tokens[:size] = output.sampled_token_ids
        runner.postprocess_sampled(
            self.places.gpu[0, :size], output.sampled_token_ids, *counts, batch.query_start_loc
        )
