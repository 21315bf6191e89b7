"""Torch's own operators that the layers and the sampler use, against torch on the CPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ascend_platform.selftest.checks import Checks, random, same

CHECKS = Checks()

# Each takes two [48, 256] tensors and 48 distinct row numbers.
_CALLS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "linear": lambda x, y, rows: functional.linear(x, y, y[0, :48]),
    "bmm": lambda x, y, rows: torch.bmm(x.view(4, 12, 256), y.view(4, 12, 256).mT),
    "add, mul and silu": lambda x, y, rows: functional.silu(x) * y + x,
    "sigmoid": lambda x, y, rows: x.sigmoid(),
    "layer_norm": lambda x, y, rows: functional.layer_norm(x, (256,), y[0], y[1]),
    "softmax and cumsum": lambda x, y, rows: x.float().softmax(1).cumsum(1),
    "log_softmax": lambda x, y, rows: x.float().log_softmax(1),
    "argmax": lambda x, y, rows: x.gather(1, x.float().argmax(1, keepdim=True)),
    "topk": lambda x, y, rows: x.gather(1, x.topk(5).indices),
    "sort": lambda x, y, rows: x.gather(1, x.sort().indices),
    "embedding": lambda x, y, rows: functional.embedding(rows, x),
    "index_select": lambda x, y, rows: x.index_select(0, rows[:9]),
    "index_copy_": lambda x, y, rows: x.clone().index_copy_(0, rows[:9], y[:9]),
    "cat and pad": lambda x, y, rows: functional.pad(torch.cat((x[:, :64], y), 1), (0, 8, 0, 1)),
    "masked_fill": lambda x, y, rows: x.masked_fill(y > 0, -torch.inf),
}


def _compare(call: Callable[[Tensor, Tensor, Tensor], Tensor], dtype: torch.dtype) -> None:
    (x, y), (plain_x, plain_y) = random(dtype, (48, 256), (48, 256))
    rows = torch.randperm(48)
    same(call(x, y, rows.to(x.device)), call(plain_x, plain_y, rows))


for _name, _call in _CALLS.items():
    CHECKS.add(f"torch's {_name}")(partial(_compare, _call))
