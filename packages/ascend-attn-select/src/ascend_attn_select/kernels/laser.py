"""Laser attention, an operator of MindIE-SD. It is there once the program has imported mindiesd."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_attn_select.errors import Unsuited, require
from ascend_attn_select.kernels.ascend import UNLIMITED, on_chips_with
from ascend_attn_select.kernels.base import Kernel
from ascend_attn_select.problem import Problem, Run
from ascend_attn_select.structure import NO_MASK

_on_chip = on_chips_with("mindiesd.la")


def _bind(p: Problem) -> Run:
    require(p.head_size <= 128 or p.head_size == 256, "the head size must be 256, or 128 at most")
    require(p.head_size == p.value_size, "the value's head size differs")
    if p.mask is not None or p.structure != NO_MASK:
        raise Unsuited("it takes no mask")
    if min(p.q_len, p.kv_len) < 2048:
        raise Unsuited("both lengths must be 2048 or more")

    def padded(tensor: Tensor) -> Tensor:
        missing = (0, -p.head_size % 128, 0, -tensor.shape[2] % 256)
        return pad(tensor, missing) if any(missing) else tensor

    def run(query: Tensor, key: Tensor, value: Tensor, mask: None) -> Tensor:
        _, out = torch.ops.mindiesd.la(
            *map(padded, (query, key, value.half())),
            atten_mask=None,
            alibi_mask=None,
            drop_mask=None,
            scale_value=p.scale,
            head_num=p.heads,
            input_layout="BNSD",
            keep_prob=1.0,
            pre_tokens=-p.kv_len % 256 or UNLIMITED,  # here, the number of padded keys
            next_tokens=1,
            is_highPrecision=True,
        )
        return out[:, :, : p.q_len, : p.head_size].to(p.dtype).contiguous()

    return run


LASER = Kernel(
    "ascend_laser_attention",
    _bind,
    lambda device: _on_chip(device) and hasattr(torch.ops.mindiesd, "la"),
    # So that `_bind` is the one to refuse them.
    bool_masks=True,
    additive_masks=True,
    structures=True,
)
