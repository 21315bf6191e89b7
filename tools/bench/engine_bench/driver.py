"""The process that holds one engine, the same for every side. It answers calls on a socket."""

import os
import signal
import sys
import time
import traceback
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from engine_bench.cases import Case
from engine_bench.load import Load


class Driver:
    def start(self, options: dict[str, Any]) -> dict[str, float]:
        """The seconds that each part took."""
        begun = time.perf_counter()
        from vllm import LLM, SamplingParams
        from vllm.sampling_params import RequestOutputKind

        wall, cpu = time.perf_counter(), sum(os.times()[:4])
        self.llm = LLM(**options, skip_tokenizer_init=True)
        self.make_params = partial(SamplingParams, output_kind=RequestOutputKind.DELTA)
        return {
            "imports": wall - begun,
            "wall": time.perf_counter() - wall,
            "cpu": sum(os.times()[:4]) - cpu,
            "compile": self.llm.llm_engine.vllm_config.compilation_config.compilation_time,
        }

    def probe(self, method: str) -> Any:
        return self.llm.collective_rpc(method)[0]

    def fill(self, case: Case, seed: int) -> None:
        self.load = Load(self.llm.llm_engine, self.make_params, case, seed)
        self.load.fill()

    def advance(self, steps: int) -> int:
        return self.load.advance(steps)

    def drain(self) -> None:
        self.load.drain()


if __name__ == "__main__":
    driver, socket = Driver(), Connection(int(sys.argv[1]))
    try:
        while True:
            method, args = socket.recv()
            socket.send(getattr(driver, method)(*args))
    except BaseException:
        traceback.print_exc()
        # Forked workers hold the socket too, so the caller would not see this process end.
        os.killpg(os.getpid(), signal.SIGKILL)
