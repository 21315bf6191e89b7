"""A vLLM worker extension: these methods are mixed into the worker and called by name."""

import cProfile
import io
import pstats
from contextlib import ExitStack
from typing import Any


class Probe:
    def sample_one_token(self) -> None:
        """Stand in for the one result that the engine reads from a device without arithmetic.

        It is the number of tokens sampled for each request, which is 1 unless a prompt is chunked.
        """
        from vllm.v1.worker.gpu.async_utils import AsyncOutput

        get_output = AsyncOutput.get_output

        def with_one_token(output: Any) -> Any:
            output.num_sampled_tokens_np.fill(1)
            return get_output(output)

        AsyncOutput.get_output = with_one_token

    def begin_count(self) -> None:
        import ascend_sim

        self.counting = ExitStack()
        self.counted = self.counting.enter_context(ascend_sim.count())

    def end_count(self) -> dict[str, Any]:
        self.counting.close()
        return vars(self.counted)

    def begin_host_profile(self) -> None:
        self.host_profile = cProfile.Profile()
        self.host_profile.enable()

    def end_host_profile(self) -> str:
        self.host_profile.disable()
        text = io.StringIO()
        stats = pstats.Stats(self.host_profile, stream=text).strip_dirs()
        stats.sort_stats("cumulative").print_stats(45)
        stats.sort_stats("tottime").print_stats(25)
        return text.getvalue()
