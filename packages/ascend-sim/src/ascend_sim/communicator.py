"""The ranks of one HCCL communicator, joined by gloo on the loopback interface."""

import os
import pickle
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_sim.errors import SimulationError
from ascend_sim.memory import CPU

_PACKET = 8192  # gloo needs a message's size in advance, so the first of each has this one.
_COLLECTIVE, _OVERFLOW, _DESCRIPTION, _FIRST_DATA_TAG = range(4)

by_name: dict[str, "Communicator"] = {}


class Communicator:
    def __init__(self, name: str, rank: int, size: int) -> None:
        self.name, self.rank, self.size = name, rank, size
        self.timeout = timedelta(seconds=int(os.environ.get("HCCL_EXEC_TIMEOUT", 0)) or 300)
        self._failure: SimulationError | None = None
        by_name[name] = self

    def connect(self, meeting_file: str, device: int) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout, options._threads = self.timeout, 1
        self._gloo = gloo(dist.FileStore(meeting_file, self.size), self.rank, self.size, options)
        devices = self.exchange("HcclCommInit", device)
        if self.rank == 0:
            os.unlink(meeting_file)
        if len(set(devices)) < self.size:
            raise SimulationError(
                f"The ranks of {self.name} are on devices {devices}, and each needs its own. "
                "Call torch.npu.set_device in each, and raise --devices."
            )

    def exchange(self, call: str, value: Any) -> list[Any]:
        """Every rank's value. `call` describes the collective, and all ranks must agree on it."""
        message = pickle.dumps((call, value))
        message = (len(message).to_bytes(8, "little") + message).ljust(_PACKET, b"\0")
        mine = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        peers = [rank for rank in range(self.size) if rank != self.rank]
        parts = [(mine[:_PACKET], _COLLECTIVE), (mine[_PACKET:], _OVERFLOW)]
        sent = [self._post("send", call, p, *part) for p in peers for part in parts if len(part[0])]
        received = [
            (call, value) if r == self.rank else self._read(call, r) for r in range(self.size)
        ]
        for finish in sent:
            finish()
        if any(theirs != call for theirs, _ in received):
            calls = "; ".join(f"rank {r} called {c}" for r, (c, _) in enumerate(received))
            raise SimulationError(f"Mismatched collectives on {self.name}: {calls}.")
        return [value for _, value in received]

    def transfer(self, sends: bool, peer: int, data: Tensor, what: str) -> Callable[[], None]:
        """Start sending or receiving `data`, and return the function that waits for the end."""
        way, call = ("send", f"HcclSend({what})") if sends else ("recv", f"HcclRecv({what})")
        label = torch.frombuffer(bytearray(what.encode().ljust(128)), dtype=torch.uint8)
        labelled = self._post(way, call, peer, label, _DESCRIPTION)
        # gloo would abort the process on a message of the wrong size: the tag keeps it away.
        tag = _FIRST_DATA_TAG + zlib.crc32(what.encode()) % 2**30
        moved = self._post(way, call, peer, data, tag)

        def finish() -> None:
            labelled()
            if (theirs := label.numpy().tobytes().decode().rstrip()) != what:
                raise SimulationError(
                    f"Rank {peer} sent {theirs}; rank {self.rank} expects {what}."
                )
            moved()

        return finish

    def _read(self, call: str, peer: int) -> tuple[str, Any]:
        message = torch.empty(_PACKET, dtype=torch.uint8, device=CPU)
        self._post("recv", call, peer, message, _COLLECTIVE)()
        size = 8 + int(message[:8].view(torch.int64))
        if size > _PACKET:
            message = torch.cat([message, message.new_empty(size - _PACKET)])
            self._post("recv", call, peer, message[_PACKET:], _OVERFLOW)()
        return pickle.loads(message.numpy()[8:size].data)

    def _post(self, way: str, call: str, peer: int, data: Tensor, tag: int) -> Callable[[], None]:
        def attempt(action: Callable[..., Any], *args: Any) -> Any:
            if self._failure:
                raise self._failure
            try:
                return action(*args)
            except RuntimeError as error:
                late = "Timed out" in str(error)
                fate = f"did not come within {self.timeout.seconds} s" if late else "has gone"
                self._failure = SimulationError(
                    f"Rank {self.rank} of {self.name} called {call}, but rank {peer} {fate}."
                )
                raise self._failure from error

        work = attempt(getattr(self._gloo, way), [data], peer, tag)
        return lambda: attempt(work.wait, self.timeout)


def exchange(name: str, value: Any) -> tuple[int, list[Any]]:
    """For the fused communication operators, which take a communicator's name."""
    if name not in by_name:
        raise SimulationError(f"No communicator is named {name!r}. Use get_hccl_comm_name.")
    return by_name[name].rank, by_name[name].exchange("a fused communication operator", value)
