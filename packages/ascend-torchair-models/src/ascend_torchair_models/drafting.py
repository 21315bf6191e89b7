"""DeepSeek's MTP layer as a Graph Engine graph, between captured graphs of the rest of a pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch_npu import npu
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import graph_capture
from vllm.forward_context import get_forward_context
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from ascend_torchair_models.graphs import EngineGraph, GraphMaker


@dataclass(frozen=True)
class _Diverted:
    """A model whose calls go elsewhere."""

    model: Any
    call: Callable[..., Any]

    def __call__(self, **arguments: Any) -> Any:
        return self.call(**arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


@dataclass(frozen=True)
class _InTurn:
    parts: list[Any]

    def replay(self) -> None:
        for part in self.parts:
            part.replay()


class DraftGraphManager(CudaGraphManager):
    def __init__(self, replaced: Any, drafter: Any, maker: GraphMaker) -> None:
        mode, widths = replaced.cudagraph_mode, replaced.decode_max_reqs
        super().__init__(replaced.vllm_config, replaced.device, mode, widths)
        self.drafter, self.model, self.maker = drafter, drafter.model, maker
        # Later passes work out their inputs first; the first pass starts with the model.
        self.prepares = replaced is drafter.later_graphs

    def capture(self, create_forward_fn: Any, *_: Any) -> None:
        descs = self._capture_descs[CUDAGraphMode.FULL]
        like = self.drafter.hidden[: descs[0].num_tokens]
        states = torch.zeros_like(like), torch.zeros_like(like)  # for the head and the next pass
        for desc in descs:
            passes, outputs = create_forward_fn(desc), [x[: desc.num_tokens] for x in states]
            self.graphs[desc] = self._around(self._compiled(passes, outputs), passes, outputs)
        self._graphs_captured = True

    def _compiled(self, passes: Any, outputs: list[Tensor]) -> EngineGraph:
        """Runs the passes once, which warms up the rest. They all read the same tensors."""
        made: list[EngineGraph] = []

        def call(**arguments: Tensor | None) -> list[Tensor]:
            if not made:
                context = get_forward_context()
                attention = context.attn_metadata, context.slot_mapping
                name = self.drafter.draft_model_config.architecture
                made.append(self.maker.make(self.model, name, arguments, attention, outputs))
            return outputs

        self._run(passes, call)
        return made[0]

    def _around(self, model: EngineGraph, passes: Any, outputs: list[Tensor]) -> _InTurn:
        parts: list[Any] = []

        def begin() -> None:
            parts.append(npu.NPUGraph())
            parts[-1].capture_begin(pool=self.pool)

        def cut(**_: Any) -> list[Tensor]:
            if parts:
                parts[-1].capture_end()
            parts.append(model)
            begin()
            return outputs

        npu.synchronize()
        with graph_capture(self.device):
            if self.prepares:
                begin()
            self._run(passes, cut)
            parts[-1].capture_end()
        return _InTurn(parts)

    def _run(self, passes: Any, call: Callable[..., Any]) -> None:
        with patch.object(self.drafter, "model", _Diverted(self.model, call)):
            passes()
