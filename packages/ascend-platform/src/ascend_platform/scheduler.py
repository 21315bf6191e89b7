"""vLLM's scheduler, with short cuts for requests that only go on decoding.

The decisions are vLLM's, step for step. Whatever is not the plain case is left to its code.
"""

from collections import defaultdict
from copy import copy
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus


class SteadyScheduler(AsyncScheduler):
    knows_drafts = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        self.short_cuts = (
            len(self.kv_cache_config.kv_cache_groups) == 1
            and self.hash_block_size == self.block_size
            and not (
                self.use_pp
                or self.has_mamba_layers
                or self.connector
                or self.ec_connector
                or self.aux_output_connector
                or self.prefill_hold
                or self.return_sampling_mask
                or (self.perf_metrics and self.perf_metrics.is_enabled())
                or (config.speculative_config and not self.knows_drafts)
                or config.model_config.supports_multimodal_inputs
                or config.model_config.runner_type != "generate"
                or config.parallel_config.data_parallel_size > 1
                or config.observability_config.enable_logging_iteration_details
                or config.profiler_config.profiler
            )
        )

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        step = self._schedule_decodes() if self.short_cuts else None
        return super().schedule(throttle_prefills) if step is None else step

    def _schedule_decodes(self) -> SchedulerOutput | None:
        """One token for each running request, or None if anything else could happen."""
        if self._may_change(width=1):
            return None
        batch, block_size, max_len = [], self.block_size, self.max_model_len
        for request in self.running:
            length = request.num_computed_tokens + 1
            if (
                request.is_prefill_chunk
                or request.structured_output_request is not None
                or length != len(request._all_token_ids) + request.num_output_placeholders
            ):
                return None
            # Otherwise the steps in flight already end it.
            if length < request.num_prompt_tokens + request.max_tokens and length < max_len:
                batch.append(request)
        growing = [i for i, r in enumerate(batch) if r.num_computed_tokens % block_size == 0]
        if (step := self._step_of(batch, growing, width=1)) is None:
            return None
        for request in batch:
            request.num_computed_tokens += 1
            request.num_in_flight_tokens += 1
            request.num_output_placeholders += 1
            request.num_output_placeholder_steps += 1
        self.finished_req_ids: set[str] = set()
        self.reset_preempted_req_ids: set[str] = set()
        return step

    def _may_change(self, width: int) -> bool:
        """Whether a step could be anything but `width` tokens for each running request."""
        running, waiting = self.get_request_counts()
        return (
            self._pause_state != PauseState.UNPAUSED
            or running * width > self.max_num_scheduled_tokens
            or (waiting and running < self.max_num_active_reqs)
        )

    def _step_of(self, batch: list[Request], growing: list[int], width: int) -> Any:
        """`growing` has the places of requests that may need a block. None if blocks are short."""
        manager, ahead = self.kv_cache_manager, self.num_lookahead_tokens
        if not batch or len(growing) > manager.block_pool.get_num_free_blocks():
            return None
        self.current_step += 1
        manager.new_step_starts()
        new_blocks = [None] * len(batch)
        for place in growing:
            blocks = manager.allocate_slots(batch[place], width, num_lookahead_tokens=ahead)
            new_blocks[place] = blocks.get_block_ids(allow_none=True)
        req_ids = [request.request_id for request in batch]
        computed = [request.num_computed_tokens for request in batch]
        generated = [r.num_computed_tokens + 1 - r.num_prompt_tokens for r in batch]
        return SchedulerOutput(
            scheduled_new_reqs=[],
            scheduled_cached_reqs=CachedRequestData(req_ids, [], new_blocks, computed, generated),
            num_scheduled_tokens=dict.fromkeys(req_ids, width),
            total_num_scheduled_tokens=len(batch) * width,
            scheduled_spec_decode_tokens={},
            scheduled_encoder_inputs={},
            finished_req_ids=self.finished_req_ids,
            preempted_req_ids=self.reset_preempted_req_ids,
            free_encoder_mm_hashes=[],
            new_block_ids_to_zero=self._get_new_block_ids_to_zero() if growing else None,
        )

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        result = model_runner_output
        if not (self.short_cuts and result.sampled_token_ids) or (
            result.logprobs or result.prompt_logprobs_dict or result.num_nans_in_logits
        ):
            return super().update_from_output(scheduler_output, result)

        plain: dict[int, list[EngineCoreOutput]] = defaultdict(list)
        sampled = dict(zip(result.req_ids, result.sampled_token_ids, strict=True))
        rest = copy(scheduler_output)
        rest.num_scheduled_tokens = {}
        find, running = self.requests.get, RequestStatus.RUNNING
        block_size, max_len = self.block_size, self.max_model_len
        for req_id, scheduled in scheduler_output.num_scheduled_tokens.items():
            request, tokens = find(req_id), sampled.get(req_id)
            if tokens and request is not None and request.status is running:
                token, params = tokens[0], request.sampling_params
                length = len(request._all_token_ids) + 1
                if (
                    # Neither the first token nor the last,
                    1 < length - request.num_prompt_tokens < request.max_tokens
                    and length < max_len
                    and token != params.eos_token_id
                    and token not in params.stop_token_ids_set
                    and params.repetition_detection is None
                    # nor one at which a full block is hashed or enters the prefix cache.
                    and length % block_size > 1
                    and request.structured_output_request is None
                    and not (request.events or request.num_stale_output_tokens or request.resumable)
                    and scheduled == 1
                ):
                    request._output_token_ids.append(token)
                    request._all_token_ids.append(token)
                    request.num_in_flight_tokens -= 1
                    request.num_output_placeholders -= 1
                    request.num_output_placeholder_steps -= 1
                    plain[request.client_index].append(
                        EngineCoreOutput(req_id, tokens, trace_headers=request.trace_headers)
                    )
                    continue
            rest.num_scheduled_tokens[req_id] = scheduled

        outputs = super().update_from_output(rest, result)
        for client, more in plain.items():
            outputs.setdefault(client, EngineCoreOutputs()).outputs += more
        return outputs
