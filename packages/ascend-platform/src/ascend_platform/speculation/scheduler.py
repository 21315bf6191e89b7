"""The scheduler's short cuts for requests that go on decoding with all their drafts."""

from collections import defaultdict
from copy import copy
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_platform.scheduler import SteadyScheduler


class DraftScheduler(SteadyScheduler):
    knows_drafts = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.width = self.num_spec_tokens + 1
        self._unreported: list[int] = []  # accepted drafts, of the requests that took a short cut

    def _schedule_decodes(self) -> SchedulerOutput | None:
        width = self.width
        if (
            self._may_change(width)
            or 0 < self.scheduler_config.long_prefill_token_threshold < width
        ):
            return None
        manager, block_size = self.kv_cache_manager, self.block_size
        held = manager.coordinator.single_type_managers[0].req_to_blocks
        batch: list[Request] = []
        growing = []
        for request in self.running:
            if self._needs_no_more_steps(request):
                continue
            computed, length = request.num_computed_tokens, len(request._all_token_ids)
            if (
                request.is_prefill_chunk
                or request.structured_output_request is not None
                or len(request.spec_token_ids) + 1 != width
                or computed + 1 != length + request.num_output_placeholders
                or computed + width >= self.max_model_len
            ):
                return None
            end = computed + width + self.num_lookahead_tokens
            # Allocating is also what enters a block that has just filled into the prefix cache.
            if end > len(held[request.request_id]) * block_size or length % block_size <= width:
                growing.append(len(batch))
            batch.append(request)
        if (step := self._step_of(batch, growing, width)) is None:
            return None
        unused = (self._drafts_unused(r, r.num_computed_tokens, width) for r in batch)
        step.scheduled_spec_decode_tokens = {r.request_id: r.spec_token_ids for r in batch}
        step.num_spec_tokens_to_schedule = width - 1
        step.skip_drafts = self.can_skip_drafts and all(unused)
        self._update_after_schedule(step)
        return step

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        result, drafted = model_runner_output, scheduler_output.scheduled_spec_decode_tokens
        if not (self.short_cuts and drafted) or result.logprobs or result.prompt_logprobs_dict:
            return AsyncScheduler.update_from_output(self, scheduler_output, result)

        plain: dict[int, list[EngineCoreOutput]] = defaultdict(list)
        rest, width = copy(scheduler_output), self.width
        rest.num_scheduled_tokens = dict(scheduler_output.num_scheduled_tokens)
        for req_id, tokens in zip(result.req_ids, result.sampled_token_ids, strict=True):
            request = self.requests.get(req_id)
            if (
                request
                and len(drafted.get(req_id, ())) + 1 == width
                and self._goes_on(request, tokens)
            ):
                del rest.num_scheduled_tokens[req_id]
                request._output_token_ids.extend(tokens)
                request._all_token_ids.extend(tokens)
                request.num_computed_tokens -= width - len(tokens)
                request.num_in_flight_tokens -= width
                request.num_output_placeholders -= width
                request.num_output_placeholder_steps -= 1
                self._unreported.append(len(tokens) - 1)
                plain[request.client_index].append(
                    EngineCoreOutput(req_id, tokens, trace_headers=request.trace_headers)
                )
        outputs = AsyncScheduler.update_from_output(self, rest, result)
        for client, more in plain.items():
            outputs.setdefault(client, EngineCoreOutputs()).outputs += more
        return outputs

    def make_stats(self, spec_decoding_stats: Any = None, *args: Any, **kwargs: Any) -> Any:
        stats, drafts = spec_decoding_stats, self.width - 1
        for accepted in self._unreported:
            stats = self.make_spec_decoding_stats(stats, drafts, accepted, drafts)
        self._unreported.clear()
        return super().make_stats(stats, *args, **kwargs)

    def _goes_on(self, request: Request, tokens: list[int]) -> bool:
        """Whether `tokens` are neither the first nor the last, and touch no end of a block."""
        params, before = request.sampling_params, len(request._all_token_ids)
        length = before + len(tokens)
        return (
            request.status is RequestStatus.RUNNING
            and request.num_prompt_tokens < before < length < self.max_model_len
            and length < request.num_prompt_tokens + request.max_tokens
            and length % self.block_size > len(tokens) + 1
            and params.eos_token_id not in tokens
            and params.stop_token_ids_set.isdisjoint(tokens)
            and params.repetition_detection is None
            and request.structured_output_request is None
            and request.spec_decode_metrics is None
            and not (request.events or request.num_stale_output_tokens or request.resumable)
        )
