"""One exact problem, and the function that computes it."""

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ascend_attn_select.candidates import Candidate, bind_all, candidates
from ascend_attn_select.devices import capture_test
from ascend_attn_select.errors import ParametersInvalid, Unsuited, Unsupported, summary
from ascend_attn_select.probe import Probe
from ascend_attn_select.problem import Problem, Run
from ascend_attn_select.reference import reference
from ascend_attn_select.selector import MODES, kernels_for, on_change, selector
from ascend_attn_select.table import Entry
from ascend_attn_select.timing import race
from ascend_core import is_passing

REFERENCE = "reference"
# MindIE-SD replaces these where a chip lacks them, and models rely on that.
_RETIRED = ("prompt_flash_attn", "ascend_laser_attention")
_PLANNING = 50_000  # microseconds, about what cuDNN takes for a new shape
_reviewed: set[tuple[torch.device, str]] = set()  # entries known to cover today's kernels


class Plan:
    """`run` chooses at its first call, and then replaces itself with the chosen function.

    `policy` is a mode, or the name of a candidate, or that name's beginning.
    """

    def __init__(self, problem: Problem, policy: str) -> None:
        self.problem = problem
        self.policy = policy
        self.capturing = capture_test(problem.device.type)
        self.run: Run = self._first_call
        self.name: str | None = None  # of the candidate in use
        self.entry: Entry | None = None
        self._measured = False  # on these very lengths

    @cached_property
    def offered(self) -> dict[str, Candidate]:
        return candidates(self.problem, kernels_for(self.problem.device))

    def decide(self, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> bool:
        """Sets `entry`, tuning if the policy allows. False if that has to be tried again."""
        p = self.problem
        if self.policy not in MODES or p.is_empty:
            return True
        self.entry = selector().table.get(p.device, p.key)
        if self.policy == "static" or (p.device, p.key) in _reviewed:
            return True
        bound, _ = bind_all(self.offered)
        if not bound:
            return True

        def measure() -> tuple[Entry, bool]:
            probe, self._measured = Probe(p), True
            rivals = {name: partial(run, query, key, value, mask) for name, run in bound.items()}
            return race(p.device, rivals, lambda name: probe.fault(bound[name]))

        self.entry, lasting = selector().decide(p.device, p.key, bound, measure)
        if lasting:
            _reviewed.add((p.device, p.key))
        return lasting

    def captured(self, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        """Goes by what is known: nothing may be timed or read back now."""
        if self.entry is None and self.policy in MODES:
            self.entry = selector().table.get(self.problem.device, self.problem.key)
        _, run = next(self._choices(capturing=True))
        return run(query, key, value, mask)

    def _first_call(self, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        lasting = self.decide(query, key, value, mask)
        for name, run in self._choices():
            run = self._spared_planning(name, run)
            try:
                out = run(query, key, value, mask)
            except Exception as error:
                # It was checked on another length of this bucket, or not at all.
                if name == REFERENCE or self.policy not in MODES:
                    raise
                lasting = lasting and not is_passing(error)
                selector().warn_once(f"{name} failed on {self.problem.key}: {summary(error)}")
                continue
            self.name = name
            if lasting:
                self.run = run
            return out
        raise AssertionError("the reference is always a choice")

    def _spared_planning(self, name: str, run: Run) -> Run:
        """Lengths that follow a mask may never come back, and cuDNN plans for each new one.

        So the best kernel without that cost runs, until it has lost the time of a planning.
        """

        def plans_anew(name: str) -> bool:
            candidate = self.offered.get(name)
            return candidate is not None and candidate.cuts and candidate.kernel.plans_each_shape

        times = self.entry.microseconds if self.entry else {}
        if self._measured or not plans_anew(name) or not times.get(name):
            return run
        other, stand_in = next(each for each in self._choices() if not plans_anew(each[0]))
        loss = max((times.get(other) or math.inf) - (times[name] or 0), 1)
        if loss == math.inf:
            return run
        calls = count(_PLANNING * len(self.problem.pieces) // loss, -1)
        return lambda *tensors: (stand_in if next(calls) > 0 else run)(*tensors)

    def _choices(self, *, capturing: bool = False) -> Iterator[tuple[str, Run]]:
        """Best first."""
        p = self.problem
        if self.policy != REFERENCE and not p.is_empty:
            for name in self._names():
                if capturing and not self.offered[name].kernel.capturable:
                    if self.policy not in MODES:
                        selector().warn_once(f"{name} cannot be captured; another kernel is.")
                    continue
                try:
                    yield name, self.offered[name].bind()
                except Unsupported:
                    continue
            selector().warn_once(
                f"No attention kernel takes {p.key}, so the slow reference runs. "
                "`ascend-attn-select explain` gives each kernel's reason."
            )
        yield REFERENCE, partial(reference, p)

    def _names(self) -> list[str]:
        if self.policy not in MODES:
            return self._named() + self._defaults()
        if self.entry is None:
            return self._defaults()
        if self.entry.winner not in (None, REFERENCE, *self.offered):
            selector().warn_once(f"The table names {self.entry.winner}, which is not offered here.")
        if self.entry.winner == REFERENCE:
            return []
        ranked = [name for name in self.entry.ranking if name in self.offered]
        return ranked + [name for name in self._defaults() if name not in self.entry.rejected]

    def _defaults(self) -> list[str]:
        return [name for name, each in self.offered.items() if each.kernel.trusted]

    def _named(self) -> list[str]:
        wanted, p = self.policy, self.problem
        kernel, _, rest = wanted.partition("/")
        layout, _, form = rest.partition("+")
        layouts = {each.name: each.layouts for each in kernels_for(p.device)}
        kernel = kernel or next(iter(layouts))
        if kernel in _RETIRED and kernel not in layouts and p.device.type == "npu":
            selector().warn_once(f"{kernel} is not available here; the default kernel takes over.")
            return []
        if kernel not in layouts:
            raise ParametersInvalid(f"No kernel {kernel!r} on {p.device}; use {', '.join(layouts)}")
        if layout and layout not in layouts[kernel]:
            valid = ", ".join(layouts[kernel])
            raise ParametersInvalid(f"{kernel} has no layout {layout!r}; use {valid}")
        if form not in ("", "each", "dense"):
            raise ParametersInvalid(f"{wanted!r} must end in a layout, +each or +dense")
        prefix = f"{kernel}/{layout}"
        names = [name for name in self.offered if name.startswith(prefix)]
        names.sort(key=lambda name: name != wanted)
        reasons = []
        for name in names:
            try:
                self.offered[name].bind()
            except Unsupported as reason:
                reasons.append(reason)
            else:
                return [name]
        if isinstance(reasons[0], Unsuited):
            selector().warn_once(f"The default kernel stands in for {kernel}: {reasons[0]}.")
            return []
        raise ParametersInvalid(
            f"{wanted} cannot take {p.key}: {reasons[0]}. "
            f"These can: {', '.join([*bind_all(self.offered)[0], REFERENCE])}"
        )


plan_for = lru_cache(512)(Plan)
on_change += [plan_for.cache_clear, _reviewed.clear]
