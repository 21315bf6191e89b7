"""Whether paged decode runs our Triton kernel or the vendor's operator, as this chip decides."""

from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from ascend_attn_select.devices import capture_test
from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.paged.launch import MAX_HEAD_SIZE
from ascend_attn_select.paged.shape import DecodeShape
from ascend_attn_select.paged.trial import TRITON, VENDOR, run_trial
from ascend_attn_select.paged.triton_kernels import MAX_SPLITS, attend_pages, merge_splits
from ascend_attn_select.selector import agree, selector, setting
from ascend_core import check_kernels

_PROGRAMS = (32, 128, 512)  # how many it takes to fill a chip; NPUs have about 24 cores
_KEYS_PER_SPLIT = 256
_MAX_PROGRAMS = 65535


class DecodeChoice(NamedTuple):
    kernel: str  # "triton" or "vendor"
    splits: int  # for `paged_decode`
    reason: str


def choose_decode(
    shape: DecodeShape,
    device: torch.device,
    *,
    pin: str | None = None,
    group: dist.ProcessGroup | None = None,
) -> DecodeChoice:
    """Call it before capture. Our kernel is chosen only where it is right and wins.

    pin    "vendor" or "triton" times nothing; the default is ASCEND_ATTN_DECODE, then "auto"
    group  ranks that all call this, and get the same answer
    """
    pinned = setting("ASCEND_ATTN_DECODE", pin, ("auto", VENDOR, TRITON))
    if pinned == VENDOR:
        return DecodeChoice(VENDOR, 1, "pinned")
    timed = shape.bucketed()
    obstacle = _obstacle(shape, device)
    if group is not None:  # A check can fail on one rank alone, for want of memory, say.
        obstacles: list[str | None] = [None] * dist.get_world_size(group)
        dist.all_gather_object(obstacles, obstacle, group)
        obstacle = next(filter(None, obstacles), None)
    if pinned == TRITON:
        if obstacle:
            raise ParametersInvalid(f"Decode is pinned to triton, but {obstacle}; use auto")
        return DecodeChoice(TRITON, _split_counts(timed)[0], "pinned")

    entry = selector().table.get(device, timed.key)
    if not obstacle and selector().mode == "runtime" and not capture_test(device.type)():
        names = [VENDOR] if device.type == "npu" else []
        names += [f"{TRITON}/{splits}" for splits in _split_counts(timed)]
        entry, _ = selector().decide(
            device, timed.key, names, partial(run_trial, timed, device, names)
        )
    if group is not None:
        agree(group)
        entry = selector().table.get(device, timed.key)
    if obstacle or entry is None or entry.winner is None:
        return DecodeChoice(VENDOR, 1, obstacle or "our kernel has not passed a trial at this size")
    kernel, _, splits = entry.winner.partition("/")
    reason = f"microseconds per layer for {timed.key}: {entry.microseconds}"
    if kernel != TRITON or not splits.isdecimal() or not 1 <= int(splits) <= MAX_SPLITS:
        return DecodeChoice(VENDOR, 1, reason)
    fits = shape.batch * shape.query_tokens * shape.heads * int(splits) <= _MAX_PROGRAMS
    return DecodeChoice(TRITON, int(splits) if fits else 1, reason)


def _obstacle(shape: DecodeShape, device: torch.device) -> str | None:
    if shape.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"our kernel does not take {shape.dtype}"
    if shape.head_size > MAX_HEAD_SIZE or shape.block_size % 16:
        return f"our kernel needs heads of {MAX_HEAD_SIZE} at most, and blocks that divide by 16"
    row_tiles = -(-shape.query_tokens * shape.heads // shape.kv_heads // 32)
    if shape.batch * shape.kv_heads * row_tiles > _MAX_PROGRAMS:
        return f"our kernel would need over {_MAX_PROGRAMS} programs"
    check_kernels([attend_pages, merge_splits], device)
    if not (attend_pages.usable(device) and merge_splits.usable(device)):
        return "Triton is not available here, or our kernel failed its check"
    return None


def _split_counts(shape: DecodeShape) -> list[int]:
    most = min(MAX_SPLITS, shape.context // _KEYS_PER_SPLIT)
    counts = (max(1, min(n // (shape.batch * shape.kv_heads), most)) for n in _PROGRAMS)
    return list(dict.fromkeys([*counts, 1]))
