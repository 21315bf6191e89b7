"""Steady decode with drafts: one more download, and the drafter's replays after it."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch_npu import npu
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import (
    InputBatch,
    combine_sampled_and_draft_tokens,
    prepare_pos_seq_lens,
)

from ascend_platform.graphs import UpperBounds
from ascend_platform.steady import SteadyDecode


@dataclass
class _Accepted(AsyncModelRunnerOutput):
    req_ids: list[str]
    rows: np.ndarray  # each has the number of accepted drafts and then tokens, once `arrived`
    arrived: npu.Event

    def get_output(self) -> ModelRunnerOutput:
        self.arrived.synchronize()
        rows = self.rows[: len(self.req_ids)].tolist()
        return ModelRunnerOutput(self.req_ids, [row[1 : row[0] + 2] for row in rows])

    def get_kv_connector_output(self) -> None:
        return None


def drafted_batch(runner: Any, size: int) -> InputBatch:
    """`size` requests with all their drafts. Each is state row 0 until the mappings are filled."""
    width, device = runner.decode_query_len, runner.device
    starts = np.arange(size + 1, dtype=np.int32) * width
    on_device, token = (
        torch.from_numpy(starts).to(device),
        torch.arange(size * width, device=device),
    )
    return replace(
        InputBatch.make_dummy(size, size * width, runner.input_buffers),
        idx_mapping_np=np.zeros(size, dtype=np.intp),
        expanded_idx_mapping=torch.zeros_like(token),
        expanded_local_pos=(token % width).int(),
        num_draft_tokens=size * (width - 1),
        query_start_loc=on_device,
        cu_num_logits=on_device,
        cu_num_logits_np=starts,
        logits_indices=token,
    )


class SteadySpeculation(SteadyDecode):
    def __init__(self, runner: Any, columns: int = 1) -> None:
        super().__init__(runner, columns + runner.decode_query_len)

    def finish(self) -> AsyncModelRunnerOutput:
        assert self.req_ids is not None
        self.started = False
        self.finisher.replay()
        # Before the drafter, which keeps the device busy while the host takes these.
        output = _Accepted(self.req_ids, *self.downloads.start())
        self.runner.download_progress()
        with torch.inference_mode():
            self.runner.speculator.draft(len(self.req_ids) + len(self.padding), self.exact_lengths)
        return output

    def _lengths(self, computed: list[int]) -> list[int]:
        """The scheduler counts every draft in flight as accepted."""
        progress, width, padding = self.runner.progress, self.width, self.padding
        rows = self.places.np[1, : len(computed)]
        self.exact_lengths = exact = cache(lambda: progress()[rows] + width)
        return UpperBounds(super()._lengths(computed), lambda: exact().tolist() + padding)

    def _batch(self, size: int) -> InputBatch:
        return replace(drafted_batch(self.runner, size), idx_mapping=self.places.gpu[1, :size])

    def _start(self, batch: InputBatch) -> None:
        runner, size, tokens = self.runner, batch.num_reqs, batch.num_tokens
        states, tables, starts = runner.req_states, runner.block_tables, batch.query_start_loc
        written, read, _ = self.places.gpu[:, :size]
        computed, seq_lens = states.num_computed_tokens.gpu, batch.seq_lens
        prepare_pos_seq_lens(read, starts, computed, batch.positions, runner.input_buffers.seq_lens)
        combine_sampled_and_draft_tokens(
            batch.input_ids,
            read,
            states.last_sampled_tokens,
            starts,
            seq_lens,
            states.prefill_len.gpu,
            states.draft_tokens,
            batch.cu_num_logits,
            tokens,
        )
        seq_lens.mul_(written >= 0)
        batch.expanded_idx_mapping.view(size, -1).copy_(read[:, None])
        tables.gather_block_tables(read, size)
        tables.compute_slot_mappings(written, starts, batch.positions, tokens)

    def _finish(self, batch: InputBatch) -> None:
        runner, size, manager = self.runner, batch.num_reqs, self.runner.cudagraph_manager
        rows, hidden = self.places.gpu[0, :size], manager.hidden_states
        output, *counts = runner.sample(hidden, batch, None)
        self.tokens[:size, 0] = output.num_sampled - 1
        self.tokens[:size, 1:] = output.sampled_token_ids
        runner.record_sampled(rows, output.sampled_token_ids, *counts, batch.query_start_loc)
        runner.speculator.take(batch, rows, hidden, manager.aux_hidden_states, *counts)
