"""Top-k and top-p filtering."""

import torch
from torch import Tensor

from ascend_sim.operators.contract import FLOAT, I32, Call
from ascend_sim.operators.registry import A2_ONWARD, Compute, operator


@operator("npu_top_k_top_p", A2_ONWARD)
def top_k_top_p(call: Call, logits: Tensor, p: Tensor | None, k: Tensor | None) -> Compute:
    call.dtype("logits", *FLOAT)
    call.dtype("p", logits.dtype)
    call.dtype("k", I32)
    call.rank("logits", 2)
    call.shape("p k", logits.shape[:1])
    call.require(p is not None or k is not None, "p", "or `k` is required")

    def compute() -> Tensor:
        ranked, order = logits.float().sort(stable=True)
        if k is not None:
            call.indices("k", k, 1, min(logits.shape[1], 1024) + 1)
            floor = ranked.gather(1, logits.shape[1] - k.long()[:, None])
            ranked.masked_fill_(ranked < floor, -torch.inf)
        if p is not None:
            call.require(((p >= 0) & (p <= 1)).all(), "p", "must hold values from 0 to 1")
            dropped = ranked.softmax(1).cumsum(1) <= 1 - p.float()[:, None]
            dropped[:, -1] = False
            ranked.masked_fill_(dropped, -torch.inf)
        return torch.empty_like(ranked).scatter_(1, order, ranked).to(logits.dtype)

    return compute
