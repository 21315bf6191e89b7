"""Times ascend-uva-buffer against hand-written copies and against a row-set mirror.

Each figure is the median of write + upload + synchronise, in microseconds, on int32 data. The
contenders take turns within one run, and each one's device contents are checked afterwards.

    python tools/bench/buffer.py --device cuda
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import torch

from ascend_uva_buffer import UvaArena, UvaBuffer, UvaTable

# Makes one write, uploads it and returns the device tensor.
Step = Callable[[Any, np.ndarray], torch.Tensor]
Wait = Callable[[], None]
ROUNDS = 100  # Short turns, because the host's speed drifts.


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    keys: list[Any]
    rows: int | None = None  # the argument of uva()


def cases(scale: int) -> Iterator[Case]:
    """The scale multiplies both the buffer and the write."""
    rng = np.random.default_rng(0)
    rows, first, run, cells = 1024 * scale, 256 * scale, 100 * scale, 64 * scale
    yield Case(f"first {first} entries", (rows,), [slice(first)], first)
    yield Case("all entries", (8192 * scale,), [slice(None)])
    # More places than the table keeps views for.
    places = rng.integers((rows, 1024), size=(300, 2)).tolist()
    keys: list[Any] = [(row, slice(start, start + run)) for row, start in places]
    yield Case(f"{run} cells of one row", (rows, 2048), keys)
    for height, width in ((rows, 2048), (256 * scale, 131072)):
        keys = [
            (rng.choice(height, cells, replace=False), rng.integers(width, size=cells))
            for _ in range(16)
        ]
        yield Case(f"one cell in each of {cells} rows", (height, width), keys)
    yield Case("everything", (rows, 2048), [slice(None)])


def pair(shape: Any, device: torch.device) -> tuple[np.ndarray, torch.Tensor, torch.Tensor]:
    cpu = torch.zeros(shape, dtype=torch.int32, pin_memory=device.type != "cpu")
    return cpu.numpy(), cpu, torch.zeros_like(cpu, device=device)


def by_hand(case: Case, device: torch.device) -> Step:
    """The least work for this one write, with no checks and no guard against races."""
    host, cpu, gpu = pair(case.shape, device)
    example = case.keys[0]
    if isinstance(example, slice):
        source, target = cpu[example], gpu[example]

        def prefix(key: slice, values: np.ndarray) -> torch.Tensor:
            host[key] = values
            target.copy_(source, non_blocking=True)
            return gpu

        return prefix

    width, flat_cpu, flat_gpu = case.shape[1], cpu.view(-1), gpu.view(-1)
    if isinstance(example[1], slice):

        def run(key: tuple[int, slice], values: np.ndarray) -> torch.Tensor:
            host[key] = values
            span = slice(key[0] * width + key[1].start, key[0] * width + key[1].stop)
            flat_gpu[span].copy_(flat_cpu[span], non_blocking=True)
            return gpu

        return run

    count = len(example[0])
    packet, source, target = pair(3 * count, device)  # int64 indices, then int32 values
    host_indices, host_values = packet[: 2 * count].view(np.int64), packet[2 * count :]
    indices, cells = target[: 2 * count].view(torch.int64), target[2 * count :]

    def scatter(key: tuple[np.ndarray, np.ndarray], values: np.ndarray) -> torch.Tensor:
        host[key] = values
        host_indices[:] = key[0] * width + key[1]
        host_values[:] = values
        target.copy_(source, non_blocking=True)
        flat_gpu.index_copy_(0, indices, cells)
        return gpu

    return scatter


def row_set(case: Case, device: torch.device) -> Step:
    """vllm-ascend's design at its best: a set of exactly the written rows, sent by list index."""
    host, cpu, gpu = pair(case.shape, device)

    def step(key: Any, values: np.ndarray) -> torch.Tensor:
        host[key] = values
        first = key[0] if isinstance(key, tuple) else range(len(host))[key]
        rows = sorted(set(first if isinstance(first, range) else np.ravel(first).tolist()))
        gpu[rows] = cpu[rows].to(device, non_blocking=True)
        return gpu

    return step


def plain(case: Case, device: torch.device) -> Step:
    buffer = UvaBuffer(case.shape, torch.int32, device, zero_copy=False)

    def step(key: Any, values: np.ndarray) -> torch.Tensor:
        buffer.np[key] = values
        buffer.uva(case.rows)
        return buffer.gpu

    return step


def sparse(case: Case, device: torch.device) -> Step:
    table = UvaTable(case.shape, torch.int32, device, zero_copy=False)

    def step(key: Any, values: np.ndarray) -> torch.Tensor:
        table[key] = values
        return table.uva()

    return step


def timed(step: Step, writes: Iterator[Any], synchronize: Wait, seconds: float) -> list[float]:
    times, deadline = [], time.perf_counter() + seconds
    for key, values in writes:
        start = time.perf_counter()
        step(key, values)
        synchronize()
        end = time.perf_counter()
        times.append(end - start)
        if end > deadline:
            break
    return times


def race(steps: list[Step], case: Case, synchronize: Wait, seconds: float) -> list[float]:
    blank = np.broadcast_to(0, case.shape)
    rng = np.random.default_rng(1)
    writes = [(k, rng.integers(1, 1 << 30, blank[k].shape, np.int32)) for k in case.keys]
    samples: list[list[float]] = [[] for _ in steps]
    streams = [cycle(writes) for _ in steps]
    for turn in range(ROUNDS):
        for step, stream, times in zip(steps, streams, samples, strict=True):
            if len(times) >= 3 and sum(times) > seconds * turn / ROUNDS:
                continue  # A slow contender sits out until the others have had as much time.
            # The previous contender has emptied the caches, so the first half is not counted.
            timed(step, stream, synchronize, seconds / ROUNDS)
            times += timed(step, stream, synchronize, seconds / ROUNDS)

    for step in steps:
        for key, values in writes[:3]:
            result = step(key, -values)[key].cpu()
            assert np.array_equal(result, -values), f"{step} lost a write"
    return [statistics.median(times) * 1e6 for times in samples]


def packing(device: torch.device, length: int, synchronize: Wait, seconds: float) -> list[float]:
    """20 buffers by hand, as UvaBuffers, and as one arena."""
    raw = [pair(length, device) for _ in range(20)]
    buffers = [UvaBuffer(length, torch.int32, device, zero_copy=False) for _ in range(20)]
    arena = UvaArena({str(i): (length, torch.int32) for i in range(20)}, device)
    fields = [arena[str(i)] for i in range(20)]

    def hand(key: slice, values: np.ndarray) -> torch.Tensor:
        for host, cpu, gpu in raw:
            host[key] = values
            gpu.copy_(cpu, non_blocking=True)
        return gpu

    def apart(key: slice, values: np.ndarray) -> torch.Tensor:
        for buffer in buffers:
            buffer.np[key] = values
            gpu = buffer.uva()
        return gpu

    def packed(key: slice, values: np.ndarray) -> torch.Tensor:
        for field in fields:
            field.np[key] = values
        arena.upload()
        return field.gpu

    return race([hand, apart, packed], Case("", (length,), [slice(None)]), synchronize, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    args = parser.parse_args()
    device = args.device
    module = torch.get_device_module(device)
    synchronize = module.synchronize
    name = "CPU" if device.type == "cpu" else module.get_device_name(device)
    print(f"{name}, torch {torch.__version__}. In brackets: time relative to the hand-written.\n")

    print("| Write | Shape | By hand | Row set | `UvaBuffer.np` | `UvaTable` |")
    print("|---|---|---|---|---|---|")
    for case in (case for scale in args.scales for case in cases(scale)):
        steps = [make(case, device) for make in (by_hand, row_set, plain, sparse)]
        hand, *others = race(steps, case, synchronize, args.seconds)
        figures = " | ".join(f"{other:.1f} ({other / hand:.2f})" for other in others)
        shape = " x ".join(map(str, case.shape))
        print(f"| {case.name} | {shape} | {hand:.1f} | {figures} |", flush=True)

    print("\n| 20 buffers of | One by one, by hand | One by one, `UvaBuffer` | `UvaArena` | Gain |")
    print("|---|---|---|---|---|")
    for length in (256 * scale for scale in args.scales):
        hand, apart, packed = packing(device, length, synchronize, args.seconds)
        gain = min(hand, apart) / packed
        print(f"| {length} | {hand:.1f} | {apart:.1f} | {packed:.1f} | {gain:.1f}x |")


if __name__ == "__main__":
    main()
