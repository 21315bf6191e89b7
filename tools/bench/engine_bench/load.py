"""Keeps a batch of requests in flight on an engine, and checks that each of them advances."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from engine_bench.cases import TOKEN_BUDGET, Case

_SILENT_STEPS = 64  # far more than any engine's queue of steps is deep


class BenchError(RuntimeError):
    """A measurement could not be made, or would not be believable."""


def requests(case: Case, seed: int) -> Iterator[tuple[list[int], int]]:
    """Prompts with their output lengths. Those of two seeds share no prefix for a cache to find."""
    rng = random.Random(f"{case.name} {seed}")
    vocabulary = range(case.engine.config["vocab_size"])
    # Drawing each prompt afresh would cost as much as the engine's own work on it.
    tail = rng.choices(vocabulary, k=case.prompt[1])
    while True:
        prompt = rng.choices(vocabulary, k=4) + tail[4 : rng.randint(*case.prompt)]
        # Requests that must not end outlast the window and the admission of the others.
        yield prompt, rng.randint(*case.output) if case.output else 2 * case.steps + 256


class Load:
    """`engine` is vLLM's LLMEngine, and `make_params` makes SamplingParams with delta outputs."""

    def __init__(self, engine: Any, make_params: Callable[..., Any], case: Case, seed: int) -> None:
        self.engine, self.make_params, self.case = engine, make_params, case
        self.names = (f"{case.name}-{seed}-{number}" for number in itertools.count())
        self.source = requests(case, seed)
        self.upcoming = next(self.source)
        self.owed: dict[str, int] = {}  # tokens that each request has yet to get
        self.prefilling: dict[str, int] = {}  # prompt lengths of those that have had none
        self.silent = 0

    def fill(self) -> None:
        """Admit the whole batch and run until only decoding is left."""
        while (
            self.case.output != (1, 1) and len(self.owed) - len(self.prefilling) < self.case.batch
        ):
            self._step(strict=False)
        if self.case.output is None:
            self.advance(4)

    def advance(self, steps: int) -> int:
        """Run for at least `steps` tokens in each place of the batch. Returns the tokens made."""
        tokens = 0
        while tokens < steps * self.case.batch:
            tokens += self._step(strict=True)
        return tokens

    def drain(self) -> None:
        self.engine.abort_request(list(self.owed))
        for _ in range(4):  # The workers still have steps in flight, and requests to forget.
            self.engine.step()

    def _admit(self) -> None:
        while len(self.owed) < self.case.batch:
            prompt, length = self.upcoming
            if sum(self.prefilling.values()) + len(prompt) + self.case.batch > TOKEN_BUDGET:
                return
            name = next(self.names)
            params = self.make_params(**self.case.sampling, max_tokens=length, ignore_eos=True)
            self.engine.add_request(name, {"prompt_token_ids": prompt}, params)
            self.owed[name], self.prefilling[name] = length, len(prompt)
            self.upcoming = next(self.source)

    def _step(self, strict: bool) -> int:
        self._admit()
        owed, prefilling = self.owed, self.prefilling
        decoding, tokens = len(owed) - len(prefilling), 0
        for output in self.engine.step():
            name, gained = output.request_id, len(output.outputs[0].token_ids)
            tokens += gained
            owed[name] -= gained
            if gained and not (prefilling and prefilling.pop(name, 0)):
                decoding -= 1
            if output.finished and (missing := owed.pop(name)):
                raise BenchError(f"Request {name} ended {missing} tokens early.")
        self.silent = 0 if tokens else self.silent + 1
        if self.silent > _SILENT_STEPS:
            raise BenchError(f"{self.case.name}: no token came in {_SILENT_STEPS} steps.")
        if strict and tokens and decoding:
            raise BenchError(f"{self.case.name}: {decoding} running requests missed a step.")
        return tokens
