"""Sends a call with a mask tensor either to a kernel as it is, or by the mask's structure.

The first way is right whatever the mask holds. The second must confirm at each call that the mask
still equals its structure, and is taken only where it wins the race with that included.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ascend_attn_select.analysis import Analysis
from ascend_attn_select.plans import Plan, plan_for
from ascend_attn_select.problem import Problem
from ascend_attn_select.selector import on_change, selector
from ascend_attn_select.timing import race

AS_GIVEN, BY_STRUCTURE = "as given", "by structure"
# Rough costs in microseconds. They only pace the analysis; winners are decided by timing.
_ANALYSIS = 600
_COMPARISON = 40
_MAX_CREDIT = 4 * _ANALYSIS
_EXPLORING = 0.005  # share of a call's time that may go on analyses that do not pay
_KEPT = 4


@dataclass
class Account:
    """Microseconds that analysing may still cost for one bucket of shapes.

    Analyses are paid from what their routes save. So masks that have no structure, or are new at
    every call of a short kernel, soon stop being looked at.
    """

    credit: float = _MAX_CREDIT


class Route(NamedTuple):
    plan: Plan
    time: float
    saving: float


class Seen:
    """A mask that this thread analysed lately. The tensor may have changed since."""

    def __init__(self, mask: Tensor) -> None:
        self.source = weakref.ref(mask)
        self.shape = mask.shape
        self.analysis = Analysis(mask)
        self.routes: dict[Router, Route | None] = {}


class _Local(threading.local):
    def __init__(self) -> None:
        self.recent: list[Seen] = []  # newest first


_local = _Local()


def forget_masks() -> None:
    _local.recent.clear()


on_change.append(forget_masks)


class Router:
    """Stands where a `Plan` would."""

    def __init__(self, plain: Plan) -> None:
        p = plain.problem
        self.plain = plain
        self.capturing = plain.capturing
        self.captured = plain.captured  # a replay may find other contents in the mask
        self._account = selector().accounts.setdefault((p.device, p.key), Account())
        # Until something is timed: multiply-adds at the speed of a good device of the kind.
        work = p.batch * p.heads * max(p.q_len, 16) * p.kv_len * (p.head_size + p.value_size)
        self._allowance = _EXPLORING * max(10, work / (1e5 if p.device.type == "cpu" else 2e8))
        self._routeless: Callable[[], Tensor | None] = lambda: None  # the last such mask, weakly

    def run(self, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        if self._routeless() is not mask:
            out = self._by_structure(query, key, value, mask)
            if out is not None:
                return out
        self._account.credit += self._allowance
        return self.plain.run(query, key, value, mask)

    def _by_structure(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor | None:
        account, recent = self._account, _local.recent
        account.credit = min(account.credit, _MAX_CREDIT)
        for seen in recent:
            if seen.source() is mask and seen.shape == mask.shape:
                route = self._route(seen, query, key, value, mask)
                if route is None:
                    return None
                out = seen.analysis.if_equal(mask, partial(route.plan.run, query, key, value, None))
                if out is not None:
                    account.credit += route.saving
                    return out
                recent.remove(seen)
                account.credit -= route.time
                break
        if account.credit <= 0:
            return None
        route = self._route(self._look_at(mask), query, key, value, mask)
        if route is None:
            return None
        account.credit += route.saving
        return route.plan.run(query, key, value, None)

    def _look_at(self, mask: Tensor) -> Seen:
        recent = _local.recent
        # Some models build the same mask anew in each layer.
        last = next((each for each in recent if each.shape == mask.shape), None)
        if last is not None and last.analysis.structure is not None:
            self._account.credit -= _COMPARISON
            if last.analysis.if_equal(mask, lambda: True):
                last.source = weakref.ref(mask)
                return last
        self._account.credit -= _ANALYSIS
        recent[:] = [Seen(mask), *recent[: _KEPT - 1]]
        return recent[0]

    def _route(
        self, seen: Seen, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Route | None:
        if self not in seen.routes:
            route, lasting = self._find_route(seen.analysis, query, key, value, mask)
            if not lasting:
                return route
            seen.routes[self] = route
        if seen.routes[self] is None:
            self._routeless = seen.source
        return seen.routes[self]

    def _find_route(
        self, analysis: Analysis, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> tuple[Route | None, bool]:
        if analysis.structure is None:
            return None, True
        p = self.plain.problem
        plan = plan_for(replace(p, mask=None, structure=analysis.structure), self.plain.policy)
        rivals: dict[str, Callable[[], object]] = {
            AS_GIVEN: lambda: self.plain.run(query, key, value, mask),
            BY_STRUCTURE: lambda: analysis.if_equal(
                mask, lambda: plan.run(query, key, value, None)
            ),
        }
        name = route_key(p, plan.problem)
        entry, lasting = selector().table.get(p.device, name), True
        if entry is None and self.plain.policy == "runtime":
            entry, lasting = selector().decide(
                p.device, name, rivals, lambda: race(p.device, rivals)
            )
        if entry is None:
            return None, lasting
        given, structured = (entry.microseconds.get(each) or 0.0 for each in rivals)
        self._allowance = max(self._allowance, _EXPLORING * given)
        route = Route(plan, structured, given - structured if given else _ANALYSIS)
        return (route if entry.winner == BY_STRUCTURE else None), lasting


def route_key(given: Problem, structured: Problem) -> str:
    return f"{structured.key} from {given.mask_label}"
