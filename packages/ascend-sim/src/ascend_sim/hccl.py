"""HCCL's entry points. The real ProcessGroupHCCL calls them; names follow hccl.h."""

import ctypes
import os
import struct
import tempfile
import uuid
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from ascend_sim import shim
from ascend_sim.collectives import Call, communicators, start_transfer
from ascend_sim.communicator import Communicator
from ascend_sim.runtime import plain_torch, stream_for

Small = Annotated[int, ctypes.c_uint32]

_NAME_IN_CONFIG = 32

ENTRY_POINTS: dict[str, Callable[..., None]] = {}
_open_groups: list[list[tuple[Any, ...]]] = []


def entry_point(function: Callable[..., None]) -> Callable[..., None]:
    """Exports `all_reduce` as HcclAllReduce."""
    name = "Hccl" + function.__name__.title().replace("_", "")
    ENTRY_POINTS[name.replace("AllToAll", "AlltoAll")] = function
    return function


@entry_point
def get_root_info(info: int) -> None:
    _write_text(info, os.path.join(tempfile.gettempdir(), f"hccl-{uuid.uuid4().hex}"))


@entry_point
def comm_init_root_info_config(size: Small, info: int, rank: Small, config: int, out: int) -> None:
    meeting_file = ctypes.string_at(info).decode()
    name = ctypes.string_at(config + _NAME_IN_CONFIG).decode() if config else ""
    communicator = Communicator(name or os.path.basename(meeting_file), rank, size)
    if not shim.settings().timing:
        device = ctypes.c_int32()
        shim.library.aclrtGetLogicDevIdByUserDevId(shim.local.thread.device, ctypes.byref(device))
        with plain_torch():
            communicator.connect(meeting_file, device.value)
    communicators.append(communicator)
    ctypes.c_uint64.from_address(out).value = len(communicators)


@entry_point
def comm_init_root_info(size: Small, info: int, rank: Small, out: int) -> None:
    comm_init_root_info_config(size, info, rank, 0, out)


@entry_point
def get_comm_name(comm: int, name: int) -> None:
    _write_text(name, communicators[comm - 1].name)


@entry_point
def all_reduce(
    source: int, target: int, count: int, dtype: Small, op: Small, comm: int, stream: int
) -> None:
    call = Call("HcclAllReduce", dtype, comm, stream, count=count, op=op)
    call.submit(source, call.same(count), target, call.same(count))


@entry_point
def reduce(
    source: int,
    target: int,
    count: int,
    dtype: Small,
    op: Small,
    root: Small,
    comm: int,
    stream: int,
) -> None:
    call = Call("HcclReduce", dtype, comm, stream, count=count, op=op, root=root)
    received = call.same(count * (call.communicator.rank == root))
    call.submit(source, call.only(root, count), target, received)


@entry_point
def broadcast(buffer: int, count: int, dtype: Small, root: Small, comm: int, stream: int) -> None:
    call = Call("HcclBroadcast", dtype, comm, stream, count=count, root=root)
    if call.communicator.rank == root:  # Its buffer is only read.
        sent = [(0, count * (rank != root)) for rank in call.ranks]
        call.submit(buffer, sent, buffer, call.same(0))
    else:
        call.submit(buffer, call.same(0), buffer, call.only(root, count))


@entry_point
def scatter(
    source: int, target: int, count: int, dtype: Small, root: Small, comm: int, stream: int
) -> None:
    call = Call("HcclScatter", dtype, comm, stream, count=count, root=root)
    sent = call.even(count * (call.communicator.rank == root))
    call.submit(source, sent, target, call.only(root, count))


@entry_point
def all_gather(source: int, target: int, count: int, dtype: Small, comm: int, stream: int) -> None:
    call = Call("HcclAllGather", dtype, comm, stream, count=count)
    call.submit(source, call.same(count), target, call.even(count))


@entry_point
def all_gather_v(
    source: int,
    count: int,
    target: int,
    counts: int,
    offsets: int,
    dtype: Small,
    comm: int,
    stream: int,
) -> None:
    call = Call("HcclAllGatherV", dtype, comm, stream)
    call.submit(source, call.same(count), target, call.listed(counts, offsets))


@entry_point
def reduce_scatter(
    source: int, target: int, count: int, dtype: Small, op: Small, comm: int, stream: int
) -> None:
    call = Call("HcclReduceScatter", dtype, comm, stream, count=count, op=op)
    call.submit(source, call.even(count), target, call.same(count))


@entry_point
def reduce_scatter_v(
    source: int,
    counts: int,
    offsets: int,
    target: int,
    count: int,
    dtype: Small,
    op: Small,
    comm: int,
    stream: int,
) -> None:
    call = Call("HcclReduceScatterV", dtype, comm, stream, op=op)
    call.submit(source, call.listed(counts, offsets), target, call.same(count))


@entry_point
def all_to_all(
    source: int,
    count: int,
    dtype: Small,
    target: int,
    wanted: int,
    _: Small,
    comm: int,
    stream: int,
) -> None:
    call = Call("HcclAlltoAll", dtype, comm, stream, count=count)
    call.submit(source, call.even(count), target, call.even(wanted))


@entry_point
def all_to_all_v(
    source: int,
    counts: int,
    offsets: int,
    dtype: Small,
    target: int,
    wanted: int,
    places: int,
    _: Small,
    comm: int,
    stream: int,
) -> None:
    call = Call("HcclAlltoAllV", dtype, comm, stream)
    call.submit(source, call.listed(counts, offsets), target, call.listed(wanted, places))


@entry_point
def send(buffer: int, count: int, dtype: Small, peer: Small, comm: int, stream: int) -> None:
    _transfer([(True, buffer, count, dtype, peer, comm, stream)])


@entry_point
def recv(buffer: int, count: int, dtype: Small, peer: Small, comm: int, stream: int) -> None:
    _transfer([(False, buffer, count, dtype, peer, comm, stream)])


@entry_point
def batch_send_recv(items: int, count: Small, comm: int, stream: int) -> None:
    layout = struct.Struct("IPQII")  # Receives, buffer, count, dtype, peer.
    listed = layout.iter_unpack(ctypes.string_at(items, count * layout.size))
    _transfer([(not receives, *rest, comm, stream) for receives, *rest in listed])


@entry_point
def group_start() -> None:
    _open_groups.append([])


@entry_point
def group_end() -> None:
    _transfer(_open_groups.pop())


def _transfer(transfers: Sequence[tuple[Any, ...]]) -> None:
    """All start at once. The host is held up only when it waits for their streams."""
    if _open_groups:
        _open_groups[-1] += transfers
        return
    for stream, end in [start_transfer(*transfer) for transfer in transfers]:
        if end:
            stream_for(stream).submit(end)


def _write_text(address: int, text: str) -> None:
    ctypes.memmove(address, text.encode() + b"\0", len(text.encode()) + 1)
