"""Sends a call with a mask tensor either to a kernel as it is, or by the mask's structure.

The first way is right whatever the mask holds. The second must compare the mask with its snapshot
at each call, and is taken only where it wins the race with that included.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ascend_attn_select import snapshots
from ascend_attn_select.plans import Plan, plan_for
from ascend_attn_select.problem import Problem
from ascend_attn_select.selector import on_change, selector
from ascend_attn_select.snapshots import Snapshot
from ascend_attn_select.structure import Structure
from ascend_attn_select.timing import race

AS_GIVEN, BY_STRUCTURE = "as given", "by structure"
# Rough costs in microseconds. They only pace the analysis; winners are decided by timing.
_ANALYSIS = 400
_ANALYSIS_PER_BYTE = 1e-5
_COMPARISON = 40
_EXPLORING = 0.005  # share of a call's time that may go on analyses that do not pay
_SAVED_ANALYSES = 4
_MAX_ROUTES = 16


@dataclass
class Account:
    """Microseconds that analysing may still cost for one bucket of shapes.

    Analyses are paid from what their routes save. So masks that have no structure, or are new at
    every call of a short kernel, soon stop being looked at.
    """

    credit: float


class Route(NamedTuple):
    plan: Plan
    time: float
    saving: float


class Router:
    """Stands where a `Plan` would."""

    def __init__(self, plain: Plan) -> None:
        p = plain.problem
        assert p.mask is not None
        self.plain = plain
        self.capturing = plain.capturing
        self.captured = plain.captured  # a replay may find other contents in the mask
        batch, heads, rows, keys = p.mask.shape
        self._cost = _ANALYSIS + _ANALYSIS_PER_BYTE * batch * heads * rows * keys
        self._limit = _SAVED_ANALYSES * self._cost
        self._account = selector().accounts.setdefault((p.device, p.key), Account(self._limit))
        # Until something is timed: multiply-adds at the speed of a good device of the kind.
        work = p.batch * p.heads * max(p.q_len, 16) * p.kv_len * (p.head_size + p.value_size)
        self._allowance = _EXPLORING * max(10, work / (1e5 if p.device.type == "cpu" else 2e8))
        self._routes: dict[Structure | None, Route | None] = {}
        self._routeless: Callable[[], Tensor | None] = lambda: None  # the last such mask, weakly

    def run(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        account = self._account
        if self._routeless() is mask:
            account.credit += self._allowance
            return self.plain.run(query, key, value, mask)

        account.credit = min(account.credit, self._limit)
        snapshot = snapshots.recall(mask)
        if snapshot is not None:
            route = self._route(snapshot, query, key, value, mask)
            if route is None:
                return self.plain.run(query, key, value, mask)
            out = snapshot.if_equal(mask, partial(route.plan.run, query, key, value, None))
            if out is not None:
                account.credit += route.saving
                return out
            snapshots.forget(snapshot)
            account.credit -= route.time

        if account.credit > 0:
            account.credit -= _COMPARISON
            snapshot = snapshots.look_up(mask)
            if snapshot is None:
                account.credit -= self._cost
                snapshot = snapshots.take(mask)
            if route := self._route(snapshot, query, key, value, mask):
                account.credit += route.saving
                return route.plan.run(query, key, value, None)
        account.credit += self._allowance
        return self.plain.run(query, key, value, mask)

    def _route(
        self, snapshot: Snapshot, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Route | None:
        structure = snapshot.structure
        if structure is not None and structure not in self._routes:
            route, lasting = self._find_route(snapshot, query, key, value, mask)
            if not lasting:
                return route
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self._routes[structure] = route
        route = self._routes.get(structure)
        if route is None:
            self._routeless = snapshot.source
        return route

    def _find_route(
        self, snapshot: Snapshot, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> tuple[Route | None, bool]:
        structure = snapshot.structure
        assert structure is not None
        p = self.plain.problem
        fitted = structure.fitted(p.batch, p.q_len, p.kv_len)
        plan = plan_for(replace(p, mask=None, structure=fitted), self.plain.policy)
        rivals = {
            AS_GIVEN: lambda: self.plain.run(query, key, value, mask),
            BY_STRUCTURE: lambda: snapshot.if_equal(
                mask, lambda: plan.run(query, key, value, None)
            ),
        }
        name = route_key(p, plan.problem)
        entry, lasting = selector().table.get(p.device, name), True
        if entry is None and self.plain.policy == "runtime":
            entry, lasting = selector().decide(
                p.device, name, rivals, lambda: race(p.device, rivals)
            )

        route = None
        if entry is not None:
            given, structured = (entry.microseconds.get(each) or 0.0 for each in rivals)
            self._allowance = max(self._allowance, _EXPLORING * given)
            if entry.winner == BY_STRUCTURE:
                route = Route(plan, structured, given - structured if given else self._limit)
        return route, lasting


def route_key(given: Problem, structured: Problem) -> str:
    return f"{structured.key} from {given.mask_label}"


on_change.append(snapshots.forget)
