"""vLLM's block tables, with new blocks sent in one copy and no tables of raw pointers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu import block_table

from ascend_platform.runner_kernels.own import map_slots
from ascend_uva_buffer import UvaTable


class _Table:
    """The part of vLLM's StagedWriteTensor that block tables use."""

    def __init__(self, like: Tensor) -> None:
        # A mirror: with zero-copy, the next step's blocks would reach a step that is still queued.
        self.cells = UvaTable(like.shape, like.dtype, like.device, zero_copy=False)
        self.gpu = self.cells.uva()

    def stage_write(self, row: int, start: int, blocks: Sequence[int]) -> None:
        if len(blocks):
            self.cells[row, start : start + len(blocks)] = blocks


class BlockTables(block_table.BlockTables):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.block_tables: list[_Table] = [_Table(table.gpu) for table in self.block_tables]
        self.init_block_table_layout_tensors()

    def _make_ptr_tensor(self, tensors: Sequence[Tensor]) -> Tensor:
        # NPU kernels refuse uint64.
        return torch.tensor([t.data_ptr() for t in tensors], dtype=torch.int64, device=self.device)

    def apply_staged_writes(self) -> None:
        for table in self.block_tables:
            table.cells.uva()

    def gather_block_tables(
        self,
        idx_mapping: Tensor,
        num_reqs_padded: int,
        out: Sequence[Tensor] | None = None,
        **unused: Any,
    ) -> tuple[Tensor, ...]:
        """Cells past a request's length, and padding rows, keep older blocks' valid numbers."""
        targets = self.input_block_tables if out is None else out
        for table, target in zip(self.block_tables, targets, strict=True):
            torch.index_select(table.gpu, 0, idx_mapping, out=target[: len(idx_mapping)])
        return tuple(target[:num_reqs_padded] for target in targets)

    def compute_slot_mappings(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        positions: Tensor,
        num_tokens_padded: int,
        out: Tensor | None = None,
    ) -> Tensor:
        slots = self.slot_mappings if out is None else out
        for group, table in enumerate(self.block_tables):
            map_slots[(len(idx_mapping) + 1,)](
                slots[group],
                idx_mapping,
                query_start_loc,
                positions,
                table.gpu,
                table.gpu.stride(0),
                # All of it, as vLLM does: a drafter's graph may be padded further than this step.
                slots.shape[1],
                BLOCK_SIZE=self.block_sizes[group],
            )
        return slots[:, :num_tokens_padded]
