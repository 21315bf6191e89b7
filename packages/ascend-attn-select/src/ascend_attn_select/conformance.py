"""One suite for every kernel, built in or not: awkward shapes and masks, against the reference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ascend_attn_select.candidates import bind_all, candidates
from ascend_attn_select.errors import summary
from ascend_attn_select.kernels.base import Kernel
from ascend_attn_select.probe import Probe
from ascend_attn_select.problem import MaskForm, Problem
from ascend_attn_select.structure import Structure


class Result(NamedTuple):
    candidate: str
    problem: Problem
    fault: str | None


def check_kernel(kernel: Kernel, device: torch.device | str, length: int = 37) -> list[Result]:
    """Every case that the kernel accepts, in every form. Raise `length` if it needs long ones."""
    results = []
    for problem in _problems(torch.empty(0, device=device).device, kernel.dtypes, length):
        bound, _ = bind_all(candidates(problem, [kernel]))
        probe = Probe(problem) if bound else None
        for name, run in bound.items():
            assert probe is not None
            try:
                fault = probe.fault(run)
            except Exception as error:
                fault = f"it failed: {summary(error)}"
            results.append(Result(name, problem, fault))
    return results


def _problems(device: torch.device, dtypes: tuple[torch.dtype, ...], n: int) -> Iterator[Problem]:
    more = n + 11
    plain = Problem(device, dtypes[0], 2, 4, 4, n, more, 64, 64, scale=0.2)
    grouped = replace(plain, kv_heads=2, head_size=128, value_size=128)
    by_token = replace(grouped, layout="BSND", q_order="BSND", kv_order="BSND")
    decode = replace(grouped, q_len=1)
    tall = replace(plain, q_len=more, kv_len=n, q_order="BSND")
    packed = replace(by_token, batch=1, layout="TND")
    offsets = ((0, 5, 5, 6, n), (0, 9, 9, 10, more))

    yield from (replace(plain, dtype=dtype) for dtype in dtypes)
    yield from (by_token, decode, tall, replace(plain, value_size=32), replace(plain, scale=-0.1))
    for problem, shape, dtype in (
        (plain, (1, 1, n, more), torch.bool),
        (plain, (1, 4, n, more), torch.bool),
        (by_token, (2, 1, 1, more), torch.bool),
        (decode, (2, 1, 1, more), torch.bool),
        (grouped, (2, 4, n, more), dtypes[0]),
    ):
        yield replace(problem, mask=MaskForm(shape, dtype))
    for problem, structure in (
        (grouped, Structure.of(causal=True)),
        (by_token, Structure.of(causal=True, offset=11)),
        (tall, Structure.of(causal=True)),
        (tall, Structure.of(causal=True, offset=-11)),
        (plain, Structure.of(causal=True, window=7, offset=11)),
        (tall, Structure.of(window=15)),
        (plain, Structure.of(key_lengths=[20])),
        (by_token, Structure.of(key_lengths=[20, more])),
        (grouped, Structure.of(key_lengths=[20, more], causal=True)),
        (
            grouped,
            Structure.of(key_lengths=[n, 20], key_starts=[11, n - 9], causal=True, offset=11),
        ),
        (decode, Structure.of(key_lengths=[3, 20], key_starts=[1, 9])),
        (plain, Structure.of(key_lengths=[0, 20])),
        (plain, Structure((((0, 3), (9, more)), ((0, more),)))),
        (packed, Structure(offsets=offsets)),
        (packed, Structure(last=0, offsets=offsets)),
        (packed, Structure(first=-3, last=2, offsets=offsets)),
    ):
        yield replace(
            problem, structure=structure.fitted(problem.batch, problem.q_len, problem.kv_len)
        )
