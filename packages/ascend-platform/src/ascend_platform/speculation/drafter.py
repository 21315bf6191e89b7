"""Drafts with a small model that reads the target's hidden states: EAGLE-3, or DeepSeek's MTP.

The first pass follows the target's tokens. Each later pass adds one token to every request, at a
position that only the device knows, since it depends on how many drafts were rejected. The vendor's
attention wants lengths on the host. So such a pass gives each request a window of 1 + drafts
queries that ends where the token would be had none been rejected. The token is read at its true
place in the window, the causal mask hides what lies behind it, and the other places are padding.
The lengths are then the target's plus a constant, and the host never waits for a verdict.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState

from ascend_platform.graph_manager import metadata_builders
from ascend_platform.graphs import HostLengths, UpperBounds
from ascend_platform.runner_kernels.drafts import start_drafting
from ascend_platform.runner_kernels.indexing import store
from ascend_platform.weight_format import tile_weights

Lengths = Callable[[], np.ndarray]  # the target's in this step; asking may wait for the last step
Attention = tuple[Any, Any]  # metadata and slots, each by layer


class ModelDrafter(DraftModelSpeculator):
    def __init__(self, config: VllmConfig, device: torch.device, states: RequestState) -> None:
        super().__init__(config, device)
        self.states, self.width = states, self.num_speculative_steps + 1
        self.lengths = [HostLengths() for _ in range(self.num_speculative_steps)]
        self.numbers = torch.arange(self.max_num_tokens + self.width, device=device).int()
        like = {"dtype": self.dtype, "device": device}
        self.hidden = torch.zeros(self.max_num_tokens, self.hidden_size, **like)
        # By place in the batch, like `idx_mapping`, which is -1 for padding.
        self.carried = torch.zeros(self.max_num_reqs, self.hidden_size, **like)
        self.tokens, self.newest, self.rejected = self.idx_mapping.new_zeros(3, self.max_num_reqs)

    def load_draft_model(self, target_model: nn.Module, target_attn_layer_names: Any) -> nn.Module:
        model = load_eagle_model(target_model, self.vllm_config)
        if self.method == "mtp":
            # In float16 DeepSeek's layers shrink what they add to the residual, and layer 0 shrinks
            # the residual to match. The drafter's block starts a residual too.
            for layer in model.model.layers.values():
                layer.mtp_block.layer_idx = 0
        # Together, since the drafter's head may be the target's embedding.
        tile_weights(nn.ModuleList([target_model, model]), self.vllm_config)
        return model

    def _configure_decode_metadata_update(self) -> None:
        """Every pass has metadata of its own."""

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        wanted = cudagraph_mode.has_full_cudagraphs() and not self.speculative_config.enforce_eager
        mode = CUDAGraphMode.FULL_DECODE_ONLY if wanted else CUDAGraphMode.NONE
        self.first_graphs, self.later_graphs = (
            CudaGraphManager(self.vllm_config, self.device, mode, {self.width: self.max_num_reqs})
            for _ in range(2)
        )
        self.slots = torch.full_like(self.block_tables.slot_mappings, -1)

    def capture(self) -> None:
        self.idx_mapping.fill_(-1)
        self.newest.zero_()
        self.rejected.zero_()
        self.target_input_buffers.seq_lens.zero_()
        self.block_tables.get_dummy_block_tables(self.max_num_reqs)
        self.block_tables.get_dummy_slot_mappings(self.max_num_tokens)

        def prepared(steps: range, desc: Any) -> Callable[[CUDAGraphMode], None]:
            attention = [self._attention(step, desc.num_reqs, capture=True) for step in steps]
            return partial(self._passes, steps, desc.num_reqs, attention)

        for steps, graphs in self._stages():
            if graphs.needs_capture():
                graphs.capture(partial(prepared, steps), "Capturing the drafter's graphs")

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        num_rejected: Tensor,
        *_: Any,
        dp_sync_state: DPSyncState | None = None,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **__: Any,
    ) -> Tensor:
        """For any step. Data-parallel ranks decide from what they share, so they call alike."""
        batch, shared, tokens = input_batch, dp_sync_state, input_batch.num_tokens_after_padding
        rows = torch.full_like(batch.idx_mapping, -1) if dummy_run else batch.idx_mapping
        self.take(batch, rows, last_hidden_states, aux_hidden_states, num_sampled, num_rejected)
        lengths = batch.seq_lens_cpu_upper_bound.numpy
        if shared is None:
            uniform = batch.decode_graph_eligible and all(batch.num_scheduled_tokens == self.width)
        else:
            uniform = shared.uniform_token_count == self.width and not shared.eager
        size, excess = divmod(tokens, self.width)
        if attn_metadata is not None and uniform and not excess and size <= self.max_num_reqs:
            self._run(*self._stages()[0], size, lengths)
        else:
            across = shared and shared.num_tokens_across_dp
            newest = self.newest[: batch.num_reqs]
            self._predict(0, batch.positions, newest, (attn_metadata, slot_mappings), across)
        if attn_metadata is not None and num_speculative_tokens != 0:
            # Requests whose windows do not fit, those that read prompts, repeat their first draft.
            requests = min((shared or batch).num_reqs, self.max_num_tokens // self.width)
            for stage in self._stages()[1:]:
                self._run(*stage, requests, lengths)
        return self.states.draft_tokens[batch.idx_mapping]

    def take(
        self,
        batch: InputBatch,
        rows: Tensor,
        hidden: Tensor,
        aux_hidden: list[Tensor] | None,
        num_sampled: Tensor,
        num_rejected: Tensor,
    ) -> None:
        """The first pass's inputs: each of the target's hidden states, with the token after it."""
        tokens, ids = batch.num_tokens_after_padding, self.input_buffers.input_ids
        if aux_hidden:
            hidden = self.model.combine_hidden_states(
                torch.cat([part[:tokens] for part in aux_hidden], 1)
            )
        self.hidden[:tokens] = hidden[:tokens]
        ids[: tokens - 1] = batch.input_ids[1:]
        start_drafting[(self.max_num_reqs,)](
            ids,
            self.idx_mapping,
            self.newest,
            self.rejected,
            rows,
            batch.query_start_loc,
            num_sampled,
            num_rejected,
            self.states.last_sampled_tokens,
            self.states.next_prefill_tokens,
            len(rows),
        )

    def draft(self, requests: int, lengths: Lengths) -> None:
        """All passes, after `take`, for a step in which every request had all its drafts."""
        for stage in self._stages():
            self._run(*stage, requests, lengths)

    def _stages(self) -> list[tuple[range, CudaGraphManager]]:
        """Later passes have one shape whatever the step was, so they have graphs of their own."""
        later = range(1, self.num_speculative_steps)
        return [(range(1), self.first_graphs), *([(later, self.later_graphs)] if later else [])]

    def _run(self, steps: range, graphs: CudaGraphManager, requests: int, lengths: Lengths) -> None:
        desc = graphs.dispatch(requests, requests * self.width, self.width, 0)
        size, replay = desc.num_reqs, desc.cg_mode == CUDAGraphMode.FULL
        attention = [] if replay else [self._attention(step, size) for step in steps]

        def ends(step: int) -> list[int]:
            known = (lengths()[:size] + step).clip(self.width, self.max_model_len).tolist()
            return known + [self.width] * (size - len(known))

        for step in steps:
            self.lengths[step].values = (
                UpperBounds([self.max_model_len] * size, partial(ends, step))
                if replay
                else ends(step)
            )
        if replay:
            graphs.run_fullgraph(desc)
        else:
            self._passes(steps, size, attention)

    def _attention(self, step: int, size: int, capture: bool = False) -> Attention:
        tokens, starts = size * self.width, torch.arange(size + 1, dtype=torch.int32) * self.width
        buffers = self.input_buffers if step else self.target_input_buffers
        slots = (self.slots if step else self.block_tables.slot_mappings)[:, :tokens]
        for builder in metadata_builders(self.attn_groups):
            builder.lengths = self.lengths[step]
        metadata = build_attn_metadata(
            attn_groups=self.attn_groups,
            num_reqs=size,
            num_tokens=tokens,
            query_start_loc_gpu=self.numbers[: tokens + 1 : self.width],
            query_start_loc_cpu=starts,
            max_query_len=self.width,
            seq_lens=buffers.seq_lens,
            seq_lens_cpu_upper_bound=starts.diff(),
            max_seq_len=self.max_model_len,
            block_tables=[table[:size] for table in self.block_tables.input_block_tables],
            slot_mappings=slots,
            kv_cache_config=self.kv_cache_config,
            for_cudagraph_capture=capture,
        )
        return metadata, build_slot_mappings_by_layer(slots, self.kv_cache_config)

    def _passes(self, steps: range, size: int, attention: list[Attention], *_: Any) -> None:
        tokens = size * self.width
        across = (
            torch.full((self.dp_size,), tokens, dtype=torch.int32) if self.dp_size > 1 else None
        )
        for step, each in zip(steps, attention, strict=True):
            if step:
                self._later_pass(step, size, each, across)
            else:
                positions = self.target_input_buffers.positions[:tokens]
                self._predict(0, positions, self.newest[:size], each, across)

    def _later_pass(self, step: int, size: int, attention: Attention, across: Any) -> None:
        width, limit, buffers = self.width, self.max_model_len, self.input_buffers
        tokens, unrejected = size * width, self.target_input_buffers.seq_lens[:size] + step
        ends = torch.clamp(unrejected, width, limit, out=buffers.seq_lens[:size])
        position = unrejected - self.rejected[:size].int() - 1
        place = position - ends + width  # Beyond the context's limit it is in no window.
        rows = torch.where(
            self.numbers[:width] == place[:, None], self.idx_mapping[:size, None], -1
        )
        for buffer, values in (
            (buffers.input_ids, self.tokens[:size]),
            (buffers.positions, position.clamp(max=limit - 1)),
            (self.hidden, self.carried[:size]),
        ):
            buffer[:tokens].unflatten(0, (size, width)).copy_(values[:, None])
        positions = buffers.positions[:tokens]
        self.block_tables.compute_slot_mappings(
            rows.view(-1), self.numbers, positions, tokens, out=self.slots[:, :tokens]
        )
        newest = self.numbers[:tokens:width] + place.clamp(max=width - 1)
        self._predict(step, positions, newest, attention, across)

    def _predict(
        self, step: int, positions: Tensor, newest: Tensor, attention: Attention, across: Any
    ) -> None:
        """Runs the model, and drafts from its rows `newest`."""
        tokens, size, (metadata, slots) = len(positions), len(newest), attention
        with set_forward_context(
            metadata, self.vllm_config, tokens, num_tokens_across_dp=across, slot_mapping=slots
        ):
            for_head, for_next_pass = self.model(
                input_ids=self.input_buffers.input_ids[:tokens],
                positions=positions,
                hidden_states=self.hidden[:tokens],
                inputs_embeds=None,
            )
        self.tokens[:size] = self._best(for_head.index_select(0, newest))
        torch.index_select(for_next_pass, 0, newest, out=self.carried[:size])
        rows, columns = self.idx_mapping[:size, None], self.numbers[step : self.width - 1]
        store(self.states.draft_tokens, (rows, columns), self.tokens[:size, None], rows >= 0)

    def _best(self, hidden: Tensor) -> Tensor:
        model = self.model
        if (offsets := getattr(model, "draft_id_to_target_id", None)) is None:
            return model.compute_logits(hidden).argmax(1)
        # The model would first spread its logits over the target's larger vocabulary.
        best = model.logits_processor(model.lm_head, hidden).argmax(1)
        return best + offsets[best]
