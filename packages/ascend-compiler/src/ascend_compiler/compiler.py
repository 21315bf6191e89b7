"""Compiles a graph, or finds it among those compiled before."""

import json
import logging
import os
import pkgutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from ascend_compiler import keys, routes
from ascend_compiler.bindings import Bindings
from ascend_compiler.fusing import Fusion, Verdicts, fuse
from ascend_compiler.fusions import BUILT_IN
from ascend_compiler.fusions.user import as_fusion
from ascend_compiler.nodes import count_kernels
from ascend_compiler.options import Options
from ascend_compiler.reports import Report, record
from ascend_compiler.simplify import can_rewrite
from ascend_compiler.source import Source, render
from ascend_compiler.tracing import UntraceableError, faked, trace
from ascend_core import Store, digest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extension:
    """What a host such as vLLM adds. `identity` must change whenever the other two do."""

    fusions: Sequence[Fusion] = ()
    passes: Sequence[Callable[[fx.Graph], Any]] = ()
    identity: Any = None


@dataclass(frozen=True)
class _Entry:
    """A cache entry, stored as JSON. Its key covers this package's code, and so this format."""

    code: str  # with gaps for Bindings
    verdicts: dict[str, bool]
    fired: dict[str, int]
    kernels_before: int
    kernels_after: int

    def report(self, outcome: str) -> Report:
        report = Report(Counter(self.fired), self.kernels_before, self.kernels_after)
        setattr(report, outcome, 1)
        return report


class Compiler:
    """For the graphs of one model.

    With `guarded`, the caller compiles again when a guard on a varying size or number fails. vLLM
    drops such guards, and has none when it restores a graph.
    """

    def __init__(
        self, options: Options, extension: Extension | None = None, *, guarded: bool = False
    ) -> None:
        extension = extension or Extension()
        users = [as_fusion(pattern) for pattern in options.patterns]
        fusions = [*(fusion for fusion, _ in users), *BUILT_IN, *extension.fusions]
        self.options = options
        self.route = options.chosen_route()
        self.settings = {
            "route": self.route,
            "options": options.model_dump(
                exclude={"patterns", "trace_layers_once", "cache", "cache_dir"}
            ),
            "patterns": [identity for _, identity in users],
            "extension": extension.identity,
        }
        self._fusions = [f for f in fusions if f.option is None or getattr(options, f.option)]
        self._passes = extension.passes
        self._guarded = guarded
        self._entries: dict[str, _Entry] = {}
        self._functions: dict[str, Callable[..., Any]] = {}  # by their code

    def compile(
        self, graph: fx.GraphModule, inputs: Sequence[Any], store: Store | None
    ) -> tuple[Callable[..., Any], str | None]:
        """The compiled function, and its key if the store now holds it. `graph` is not changed."""
        try:
            return self._compile(graph, inputs, store)
        except UntraceableError as error:
            logger.warning("Running a graph unfused, because this is no torch operator: %s", error)
            return graph.forward, None

    def _compile(
        self, graph: fx.GraphModule, inputs: Sequence[Any], store: Store | None
    ) -> tuple[Callable[..., Any], str | None]:
        mode, inputs = faked(inputs)
        device = _device(graph, inputs)
        routes.prepare(self.route)

        traced, source = None, render(graph)
        if source.objects or not all(map(keys.is_versioned, source.modules)):
            traced = trace(graph, inputs, mode)
            source = render(traced)
        guards = self._guards(mode)
        description = source.text + keys.describe(inputs, guards)
        bindings = Bindings(description)
        factors = [bindings.cut(description), keys.modes(device), keys.environment(device)]
        key = digest([*factors, self.settings])

        if (entry := self._entries.get(key)) is not None:
            outcome = "reused"
        elif store is not None and (entry := _read(store, key, device)) is not None:
            outcome = "loaded"
        else:
            outcome = "compiled"
            traced = traced or trace(graph, inputs, mode)
            # A hit adds no guard, so an entry may rely only on those that are in its key.
            if self._guards(mode) != guards:
                return self._compile(graph, inputs, store)
            entry, code = self._build(traced, inputs, mode)
            assumed_more = self._guards(mode) != guards
            if not isinstance(code, Source) or source.objects or code.objects or assumed_more:
                _announce(entry, outcome, f"route {self.route}; it has no form to cache")
                return _restructured(code.load() if isinstance(code, Source) else code, graph), None
            entry = replace(entry, code=bindings.cut(code.text))
            if store is not None and bindings.covers(code.text):
                _write(store, key, entry)
        self._entries[key] = entry
        stored = store is not None and os.path.isfile(store.path(key))
        place = store.path(key) if store is not None and stored else "not cached"
        _announce(entry, outcome, f"route {self.route}; {place}")

        text = bindings.fill(entry.code)
        if text not in self._functions:
            self._functions[text] = Source(text).load()
        return _restructured(self._functions[text], graph), key if stored else None

    def _guards(self, mode: FakeTensorMode) -> set[Any]:
        guards = mode.shape_env.guards if self._guarded and mode.shape_env else ()
        return {guard.expr for guard in guards}

    def _build(
        self, traced: fx.GraphModule, inputs: Sequence[Any], mode: FakeTensorMode
    ) -> tuple[_Entry, Source | Callable[..., Any]]:
        before, verdicts = count_kernels(traced.graph), Verdicts()
        fired = (
            fuse(traced.graph, self._fusions, mode, verdicts) if can_rewrite(traced.graph) else {}
        )
        for each in self._passes:
            each(traced.graph)
        traced.graph.lint()
        entry = _Entry("", verdicts.asked, dict(fired), before, count_kernels(traced.graph))
        return entry, routes.generate(self.route, traced, inputs, mode, self.options)


def _device(graph: fx.GraphModule, inputs: Sequence[Any]) -> torch.device:
    """The NPU, also where the graph itself moves its inputs there."""
    made = (node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes)
    devices = (x.device for x in chain(inputs, made) if isinstance(x, torch.Tensor))
    return next((device for device in devices if device.type == "npu"), torch.device("cpu"))


def _read(store: Store, key: str, device: torch.device) -> _Entry | None:
    if (data := store.get(key)) is None:
        return None
    entry = _Entry(**json.loads(data))
    kernels = ((pkgutil.resolve_name(name), usable) for name, usable in entry.verdicts.items())
    return entry if all(kernel.usable(device) == usable for kernel, usable in kernels) else None


def _write(store: Store, key: str, entry: _Entry) -> None:
    try:
        store.put(key, json.dumps(asdict(entry)).encode())
    except OSError as error:
        logger.warning("Cannot cache a compiled graph (%s). Choose another cache_dir.", error)


def _announce(entry: _Entry, outcome: str, detail: str) -> None:
    record(entry.report(outcome))
    fired = ", ".join(f"{name} x{count}" for name, count in entry.fired.items()) or "no fusions"
    logger.log(
        logging.DEBUG if outcome == "reused" else logging.INFO,
        "%s a graph (%s): %d kernels became %d; %s.",
        *(outcome.capitalize(), detail, entry.kernels_before, entry.kernels_after, fired),
    )


def _restructured(flat: Callable[..., Any], graph: fx.GraphModule) -> Callable[..., Any]:
    """Generated code returns a flat tuple. This returns whatever structure the graph does."""
    result = graph.graph.output_node().args[0]
    if type(result) is tuple and all(map(pytree.tree_is_leaf, result)):
        return flat
    structure = pytree.tree_structure(_mutable(result))
    return lambda *args: pytree.tree_unflatten(flat(*args), structure)


def _mutable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mutable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_mutable, value))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_mutable, value))
    return value
