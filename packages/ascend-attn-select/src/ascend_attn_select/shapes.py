"""Shapes written as text, and the calls that they stand for."""

import math
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ascend_attn_select.candidates import bind_all
from ascend_attn_select.dispatch import describe, dispatch
from ascend_attn_select.errors import ParametersInvalid
from ascend_attn_select.layouts import allocate
from ascend_attn_select.paged import DecodeShape, choose_decode
from ascend_attn_select.plans import plan_for
from ascend_attn_select.probe import noise
from ascend_attn_select.routing import forget_masks, route_key
from ascend_attn_select.selector import selector
from ascend_attn_select.structure import Structure

SHAPE_HELP = """\
A SHAPE is one argument of words, such as "batch=2 heads=32 kv_heads=8 q=4096 size=128 causal":

  heads, q, size   query heads, query tokens, head size
  batch, kv_heads  default: 1, and heads
  kv, dtype        default: q, and float16
  layout           BNSD or BSND (attention_forward's default); TND is packed_attention
  order, kv_order  BNSD or BSND in memory, if not as the layout: models often transpose views
  causal, window   aligned to the last key
  lengths          real keys of each sequence, as 77,20; with TND, the sequences' lengths
  left             the padding comes first
  tensor           the mask is passed as a bool tensor
  block            paged decode with this block size, q new tokens and a context of kv
"""
_CHOICES = {
    "dtype": ("float16", "bfloat16", "float32"),
    "layout": ("bnsd", "bsnd", "tnd"),
    "order": ("bnsd", "bsnd"),
    "kv_order": ("bnsd", "bsnd"),
}
_FLAGS = ("causal", "left", "tensor")


@dataclass(frozen=True)
class Shape:
    heads: int
    q: int
    size: int
    batch: int = 1
    kv_heads: int = 0
    kv: int = 0
    dtype: str = "float16"
    layout: str = "bnsd"
    order: str = ""
    kv_order: str = ""
    causal: bool = False
    window: int | None = None
    lengths: tuple[int, ...] | None = None
    left: bool = False
    tensor: bool = False
    block: int = 0


def parse_shape(text: str) -> Shape:
    values: dict[str, Any] = {}
    for word in text.lower().split():
        name, _, value = word.partition("=")
        numbers = value.split(",") if name == "lengths" else [value]
        if name not in (each.name for each in fields(Shape)) or name in values:
            raise ParametersInvalid(f"In {text!r}, {name!r} is unknown or repeated; see --help")
        if name in _FLAGS:
            values[name], valid, wanted = True, not value, "no value"
        elif name in _CHOICES:
            values[name], valid, wanted = (
                value,
                value in _CHOICES[name],
                " or ".join(_CHOICES[name]),
            )
        else:
            valid = all(n.isdecimal() and 0 < int(n[:10]) < 2**24 for n in numbers)
            wanted = "whole numbers from 1 to 16 million"
            if valid:
                values[name] = tuple(map(int, numbers)) if name == "lengths" else int(value)
        if not valid:
            raise ParametersInvalid(f"In {text!r}, {name} takes {wanted}, not {value!r}")
    if missing := {"heads", "q", "size"} - values.keys():
        raise ParametersInvalid(f"{text!r} lacks {' and '.join(sorted(missing))}")
    if "block" in values and (extra := values.keys() & {*_FLAGS, "lengths", *_CHOICES} - {"dtype"}):
        raise ParametersInvalid(f"In {text!r}, paged decode takes no {' or '.join(sorted(extra))}")
    if "left" in values and "lengths" not in values:
        raise ParametersInvalid(f"In {text!r}, left needs lengths")
    if values.get("layout") == "tnd" and (extra := values.keys() & {"left", "tensor"}):
        raise ParametersInvalid(
            f"In {text!r}, packed sequences take no {' or '.join(sorted(extra))}"
        )
    return Shape(**({"kv_heads": values["heads"], "kv": values["q"]} | values))


def read_shapes(path: Path) -> list[Shape]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ParametersInvalid(f"{path} is not UTF-8 text; save it as that") from error
    return [parse_shape(text) for line in lines if (text := line.partition("#")[0].strip())]


def run_shape(s: Shape, device: torch.device) -> dict[str, dict[str, str]]:
    """Makes the call. For each table key that it consulted: the candidates that refused it."""
    dtype, layout = getattr(torch, s.dtype), s.layout.upper()
    if s.block:
        decode = DecodeShape(
            dtype, s.heads, s.kv_heads, s.size, s.block, s.batch, s.q, s.kv, s.window
        )
        choice, name = choose_decode(decode, device, pin="auto"), decode.bucketed().key
        return {name: {} if selector().table.get(device, name) else {"triton": choice.reason}}

    order = s.order.upper() or layout.replace("TND", "BSND")
    kv_order = s.kv_order.upper() or order
    query, key, value = [
        allocate(partial(noise, dtype=dtype, device=device, seed=0), shape, layout, stored)
        for shape, stored in [((s.batch, s.heads, s.q, s.size), order)]
        + 2 * [((s.batch, s.kv_heads, s.kv, s.size), kv_order)]
    ]
    problem_with = partial(describe, query, key, value, scale=None, layout=layout)
    structured = problem_with(_structure(s))
    problems = [structured]
    mask: Any = structured.structure
    if s.tensor:
        mask = structured.structure.to_mask(s.q, s.kv, device)
        mask = mask.expand(s.batch, -1, -1, -1)
        problems.insert(0, problem_with(mask))
        if account := selector().accounts.get((device, problems[0].key)):
            account.credit = math.inf  # several shapes of one bucket must not run it dry
        forget_masks()
    dispatch(query, key, value, mask, None, layout, "runtime")
    keys = {p.key: bind_all(plan_for(p, "runtime").offered)[1] for p in problems}
    return keys | ({route_key(*problems): {}} if s.tensor else {})


def _structure(s: Shape) -> Structure:
    band = partial(Structure.of, causal=s.causal, window=s.window)
    if s.layout == "tnd":
        edges = tuple(torch.tensor([0, *(s.lengths or [s.q])]).cumsum(0).tolist())
        return replace(band(), offsets=(edges, edges))
    starts = [s.kv - n for n in s.lengths] if s.left and s.lengths else None
    return band(key_lengths=s.lengths, key_starts=starts, offset=s.kv - s.q)
