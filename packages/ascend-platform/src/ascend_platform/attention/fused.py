"""Launches the vendor's fused attention so that a graph can give it new lengths at each replay."""

from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ascend_platform.graphs import HostLengths, capturing

_OPERATOR = torch.ops.npu.npu_fused_infer_attention_score_v2.out._op  # without its Python wrapper


def attend(arguments: dict[str, Any], lengths: HostLengths, out: list[Tensor]) -> None:
    """`arguments` are the operator's, less the lengths of the keys."""
    arguments["actual_seq_kvlen"] = lengths.argument()
    if (graph := capturing()) is None:
        _OPERATOR(**arguments, out=out)
        return
    largest = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace
    kind = arguments["query"].shape, arguments["key"].shape, arguments.get("pre_tokens")
    workspace = graph.workspace(kind, partial(largest, **arguments))
    task = arguments | {"workspace": workspace, "out": out}
    graph.add_task(_OPERATOR, task, "actual_seq_kvlen", lengths)
