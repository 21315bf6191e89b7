"""The scheduler behind `ascend_scheduler_config`: decoding waits while a prompt can be read."""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from ascend_platform.scheduler import SteadyScheduler


class PrefillFirstScheduler(Scheduler):
    # The numbers of running and waiting requests when none of the latter could start.
    _stuck_at: tuple[int, int] | None = None

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        running, waiting = counts = self.get_request_counts()
        can_start = waiting and running < self.max_num_active_reqs
        if not (can_start or any(request.is_prefill_chunk for request in self.running)):
            self._stuck_at = None
            return super().schedule(throttle_prefills)
        if counts == self._stuck_at:
            # vLLM's mixed steps go on trying, until a request comes or goes.
            return super().schedule(throttle_prefills)
        for request in self.running:
            if not request.is_prefill_chunk:
                # vLLM counts the step first, so this sits out exactly one.
                earliest = max(request.next_decode_eligible_step, self.current_step + 2)
                request.next_decode_eligible_step = earliest
        step = super().schedule(throttle_prefills)
        self._stuck_at = None if step.total_num_scheduled_tokens else self.get_request_counts()
        return step


class AsyncPrefillFirstScheduler(PrefillFirstScheduler, SteadyScheduler):
    pass
