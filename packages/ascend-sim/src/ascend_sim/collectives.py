"""Turns one HCCL call into tasks for its stream."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_sim import faults, memory, operators, shim
from ascend_sim.communicator import Communicator
from ascend_sim.errors import SimulationError
from ascend_sim.memory import Operand
from ascend_sim.runtime import plain_torch, stream_for
from ascend_sim.tasks import Task

Piece = tuple[int, int]  # Offset and length, in elements.

_DTYPES = {
    **dict(enumerate((torch.int8, torch.int16, torch.int32, torch.float16, torch.float32))),
    **dict(enumerate((torch.int64, torch.uint64, torch.uint8, torch.uint16, torch.uint32), 5)),
    10: torch.float64,
    11: torch.bfloat16,
    15: torch.float8_e4m3fn,
    16: torch.float8_e5m2,
}
_REDUCTIONS = ("sum", "prod", "amax", "amin")

communicators: list[Communicator] = []  # A handle is a position here, plus one.


class Call:
    """Every collective sends each rank a piece of the source, and stores or reduces what comes."""

    def __init__(self, name: str, dtype: int, comm: int, stream: int, **agreed: Any) -> None:
        self.name, self.stream, self.dtype = name, stream, _DTYPES[dtype]
        self.communicator = communicators[comm - 1]
        self.ranks = range(self.communicator.size)
        self.reduction = _REDUCTIONS[agreed["op"]] if "op" in agreed else None
        self.agreed = (
            agreed | {"dtype": self.dtype} | ({"op": self.reduction} if "op" in agreed else {})
        )
        faults.enter_collective(self.communicator.rank)
        shim.library.sim_count(shim.slot(name), stream, 0)

    def even(self, count: int) -> list[Piece]:
        return [(rank * count, count) for rank in self.ranks]

    def only(self, root: int, count: int) -> list[Piece]:
        return [(0, count * (rank == root)) for rank in self.ranks]

    def same(self, count: int) -> list[Piece]:
        return [(0, count)] * len(self.ranks)

    def listed(self, counts: int, offsets: int) -> list[Piece]:
        array = ctypes.c_uint64 * len(self.ranks)
        return list(zip(array.from_address(offsets), array.from_address(counts), strict=True))

    def submit(self, source: int, sent: list[Piece], target: int, received: list[Piece]) -> None:
        if shim.settings().timing:
            return
        if self.reduction:
            operators.check_dtypes(self.name, [self.dtype], shim.settings().chip)
        with plain_torch():
            reads, writes = self._operands(source, sent), self._operands(target, received)
        run = partial(self._run, reads, writes)
        task = Task(self.name, run, reads, writes, collective=True)
        faults.sabotage(task)
        stream_for(self.stream).submit(task)

    def _operands(self, start: int, pieces: list[Piece]) -> list[Operand]:
        size = self.dtype.itemsize
        unique = {p: memory.raw(start + p[0] * size, p[1], self.dtype) for p in set(pieces)}
        return [unique[piece] for piece in pieces]

    def _run(self, reads: list[Operand], writes: list[Operand]) -> None:
        data = {
            read: bytearray(ctypes.string_at(read.start, read.end - read.start)) for read in reads
        }
        wanted = [write.end - write.start for write in writes]
        call = f"{self.name}({', '.join(f'{k}={v}' for k, v in self.agreed.items())})"
        with plain_torch():
            everyone = self.communicator.exchange(call, ([data[read] for read in reads], wanted))
            _check_sizes(call, everyone)
            parts = [
                (write.view, torch.frombuffer(theirs[self.communicator.rank], dtype=self.dtype))
                for write, (theirs, _) in zip(writes, everyone, strict=True)
                if write.end > write.start
            ]
            if self.reduction and parts:
                stacked = torch.stack([part for _, part in parts])
                parts = [(parts[0][0], getattr(stacked, self.reduction)(0))]
            for view, part in parts:
                view.copy_(part)


def start_transfer(
    sends: bool, buffer: int, count: int, dtype: int, peer: int, comm: int, stream: int
) -> tuple[int, Task | None]:
    call = Call("HcclSend" if sends else "HcclRecv", dtype, comm, stream)
    if shim.settings().timing:
        return stream, None
    with plain_torch():
        data = memory.raw(buffer, count * call.dtype.itemsize)
    started: list[tuple[Tensor, Callable[[], None]]] = []

    def start() -> None:
        staged = data.view.clone()
        what = f"{count} x {call.dtype}"
        started.append((staged, call.communicator.transfer(sends, peer, staged, what)))

    def finish() -> None:
        staged, wait = started.pop()
        wait()
        if not sends:
            data.view.copy_(staged)

    stream_for(stream).submit(Task(call.name, start, collective=True))
    end = Task(call.name, finish, [data] * sends, [data] * (not sends))
    end.late = True
    return stream, end


def _check_sizes(call: str, everyone: list[tuple[list[bytearray], list[int]]]) -> None:
    for sender, (pieces, _) in enumerate(everyone):
        for receiver, (_, wanted) in enumerate(everyone):
            if len(pieces[receiver]) != wanted[sender]:
                raise SimulationError(
                    f"Mismatched {call}: rank {sender} sends {len(pieces[receiver])} bytes to "
                    f"rank {receiver}, which expects {wanted[sender]}."
                )
