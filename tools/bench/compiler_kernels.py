"""ascend-compiler's Triton kernels against unfused torch operators, on a CUDA GPU.

    python tools/bench/compiler_kernels.py

The figures show that the kernels are right and move no needless bytes. They are not NPU speeds.
"""

import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from ascend_compiler.kernels.norm_quant import norm_quant
from ascend_compiler.kernels.rope import rope_and_cache
from ascend_compiler.kernels.swiglu import swiglu
from ascend_core import mismatch

Run = Callable[[], list[Tensor]]
randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


@dataclass
class Case:
    name: str
    fused: Run
    unfused: Callable[[torch.dtype], list[Tensor]]  # computes in the given type
    bytes_read: int


def to_int8(y: Tensor) -> Tensor:
    return y.round().clamp(-128, 127).to(torch.int8)


def rope_case(tokens: int, heads: tuple[int, int], head: int, rotary: int, normed: bool) -> Case:
    widths = [heads[0] * head, heads[1] * head, heads[1] * head]
    qkv, table = randn(tokens, sum(widths)), randn(4096, rotary).sin()
    weights = list(randn(2, head)) if normed else [None, None]
    positions = torch.arange(tokens, device="cuda") % 4096
    slots = torch.randperm(tokens, device="cuda")
    ours, theirs = randn(2, 2, tokens, widths[1])
    q, k, v = qkv.split(widths, -1)

    def fused() -> list[Tensor]:
        settings = (weights[0], weights[1], 1e-6, 1e-6, head, rotary, False)
        caches = (ours[0], ours[1])
        return [*rope_and_cache(q, k, table, None, positions, *settings, v, *caches, slots), *ours]

    def unfused(dtype: torch.dtype) -> list[Tensor]:
        cos, sin = table[positions].to(dtype)[:, None].chunk(2, -1)
        results = []
        for x, weight in zip((q, k), weights, strict=True):
            x = x.to(dtype).unflatten(1, (-1, head))
            x = x if weight is None else rms_norm(x, [head], weight.to(dtype), 1e-6)
            x1, x2, rest = x.split([rotary // 2, rotary // 2, head - rotary], -1)
            results.append(torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest], -1))
        theirs[0][slots], theirs[1][slots] = results[1].flatten(1).to(qkv.dtype), v
        return [*results, *theirs]

    name = f"{'norm + ' * normed}rope + KV write, {heads[0]}/{heads[1]} x {head}, rotary {rotary}"
    return Case(name, fused, unfused, qkv.nbytes)


def swiglu_case(tokens: int, width: int, quantized: bool) -> Case:
    # As each reaches the kernel: two matmuls' results from transformers, halves of one from vLLM.
    gate, up = randn(tokens, 2 * width).chunk(2, -1) if quantized else randn(2, tokens, width)
    scale = randn(width).abs() * 4 if quantized else None

    def unfused(dtype: torch.dtype) -> list[Tensor]:
        y = silu(gate.to(dtype)) * up.to(dtype)
        return [y if scale is None else to_int8(y * scale)]

    name = f"swiglu{' + static quant' * quantized}, {width}"
    return Case(name, lambda: [swiglu(gate, up, scale, None, False)], unfused, 2 * gate.nbytes)


def norm_case(tokens: int, width: int, added: bool, dynamic: bool) -> Case:
    x, weight = randn(tokens, width), randn(width)
    residual = randn(tokens, width) if added else None
    scale = None if dynamic else randn(width).abs() * 8

    def unfused(dtype: torch.dtype) -> list[Tensor]:
        total = [] if residual is None else [x.to(dtype) + residual]
        y = rms_norm(total[0] if total else x.to(dtype), [width], weight.to(dtype), 1e-6)
        if scale is not None:
            return [to_int8(y * scale), *total]
        step = y.abs().amax(-1, keepdim=True) / 127
        return [to_int8(y / step), step[:, 0], *total]

    name = f"{'add + ' * added}norm + {'dynamic' if dynamic else 'static'} quant, {width}"
    fused = partial(norm_quant, x, residual, weight, None, 1e-6, scale, None, False)
    return Case(name, fused, unfused, x.nbytes * (1 + added))


def cases(tokens: int) -> Iterator[Case]:
    yield rope_case(tokens, (16, 8), 128, 128, normed=True)
    yield rope_case(tokens, (64, 8), 128, 128, normed=False)
    yield rope_case(tokens, (28, 4), 128, 64, normed=True)
    yield rope_case(tokens, (14, 2), 64, 64, normed=False)
    for width in (3072, 14336):
        yield swiglu_case(tokens, width, quantized=False)
        yield swiglu_case(tokens, width, quantized=True)
    for width in (1024, 5120, 7168):
        yield norm_case(tokens, width, added=False, dynamic=True)
        yield norm_case(tokens, width, added=False, dynamic=False)
        yield norm_case(tokens, width, added=True, dynamic=False)


def microseconds(run: Callable[[], object], repeats: int = 5) -> float:
    """Device time: replayed from a graph, so that launching costs nothing."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            run()
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / repeats)
    return statistics.median(times)


def main() -> None:
    os.environ["ASCEND_TRITON_KERNELS"] = "on"  # a failed check must not time the reference instead
    source, target = randn(2, 2**29)
    # The copy engine is not the fastest way to move memory, so a kernel competes too.
    copies = (partial(target.copy_, source), partial(torch.neg, source, out=target))
    copy_rate = 2 * source.nbytes / min(map(microseconds, copies))
    print(f"{torch.cuda.get_device_name()}, bfloat16; a copy moves {copy_rate / 1e3:.0f} GB/s")
    print(f"{'':<52}{'tokens':>7}{'fused us':>10}{'unfused':>10}{'gain':>7}{'of copy':>9}")
    for tokens in (32, 65536):
        for case in cases(tokens):
            results = case.fused()
            for got, expected in zip(results, case.unfused(torch.float32), strict=True):
                # The last rows have the largest offsets, and all rows are too many for the host.
                if fault := mismatch(got[-256:], expected[-256:]):
                    raise SystemExit(f"{case.name}: {fault}")
            moved = case.bytes_read + sum(result.nbytes for result in results)
            fused = microseconds(case.fused)
            unfused = microseconds(partial(case.unfused, torch.bfloat16))
            print(
                f"{case.name:<52}{tokens:>7}{fused:>10.1f}{unfused:>10.1f}"
                f"{unfused / fused:>6.1f}x{moved / fused / copy_rate:>9.0%}"
            )


if __name__ == "__main__":
    main()
