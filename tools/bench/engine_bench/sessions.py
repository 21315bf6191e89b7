"""One side's engine, in a process group of its own that is frozen while another is measured."""

import ctypes
import os
import shutil
import signal
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

import ascend_sim
from engine_bench.cases import Case, Engine
from engine_bench.folders import bench_root
from engine_bench.load import BenchError
from engine_bench.sides import Side

PATIENCE = 1200  # seconds for any one call, start-up included


class Session(ABC):
    def __init__(self, side: Side, engine: Engine, home: Path | None = None) -> None:
        """Begins the start-up. Without a `home`, caches are kept from run to run."""
        self.side, self.engine = side, engine
        self.home = home or bench_root() / "homes" / side.name
        self.home.mkdir(parents=True, exist_ok=True)
        self.scratch = tempfile.TemporaryDirectory(prefix="engine-bench-")
        self.log = Path(self.scratch.name, "log")
        # The peer's environment sees these two packages and nothing else of the checkout.
        for package in (Path(__file__).parent, Path(ascend_sim.__file__).parent):
            Path(self.scratch.name, package.name).symlink_to(package)
        self.process = self._launch()

    @abstractmethod
    def _launch(self) -> subprocess.Popen[bytes]: ...

    @abstractmethod
    def _wait_until_ready(self) -> None: ...

    @abstractmethod
    def probe(self, method: str) -> Any:
        """Call a method of Probe on every rank. Returns the first rank's answer."""

    @abstractmethod
    def fill(self, case: Case, seed: int) -> None: ...

    @abstractmethod
    def advance(self, steps: int) -> int: ...

    @abstractmethod
    def drain(self) -> None: ...

    def ready(self) -> None:
        self._wait_until_ready()
        if self.side.chip:
            self.probe("sample_one_token")
        os.killpg(self.process.pid, signal.SIGSTOP)

    @contextmanager
    def running(self, case: Case, seed: int) -> Iterator[None]:
        # Idle workers spin, and would take a core from the side that is being measured.
        os.killpg(self.process.pid, signal.SIGCONT)
        self.fill(case, seed)
        yield
        self.drain()
        os.killpg(self.process.pid, signal.SIGSTOP)

    def cpu_clocks(self) -> list[int]:
        """A clock for the CPU time of each process. psutil's own figure ticks only every 10 ms."""
        clocks, clock = [], ctypes.c_int()
        leader = psutil.Process(self.process.pid)
        for process in (leader, *leader.children(recursive=True)):
            if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
                clocks.append(clock.value)
        return clocks

    def close(self) -> None:
        # Asked first, so that vLLM's helpers remove their shared memory.
        with suppress(ProcessLookupError):
            for request in (signal.SIGTERM, signal.SIGCONT):
                os.killpg(self.process.pid, request)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
            time.sleep(0.2)
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        shutil.copy(self.log, bench_root() / f"{self.side.name}.log")
        self.scratch.cleanup()

    def _spawn(self, arguments: Sequence[str], *descriptors: int) -> subprocess.Popen[bytes]:
        with self.log.open("wb") as log:
            return subprocess.Popen(
                [self.side.python, *arguments],
                env=self.side.environment(self.engine, self.home, Path(self.scratch.name)),
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                process_group=0,
            )

    def _failure(self, what: str) -> BenchError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-40:])
        return BenchError(f"The {self.side.name} side {what}. Its log ends:\n{tail}")


class DriverSession(Session):
    """The engine runs inside driver.py."""

    def _launch(self) -> subprocess.Popen[bytes]:
        self.socket, theirs = Pipe()
        self.socket.send(("start", [self.side.options(self.engine)]))
        with theirs:
            return self._spawn(["-m", "engine_bench.driver", str(theirs.fileno())], theirs.fileno())

    def _wait_until_ready(self) -> None:
        self.start_seconds: dict[str, float] = self._answer()

    def probe(self, method: str) -> Any:
        return self._call("probe", method)

    def fill(self, case: Case, seed: int) -> None:
        self._call("fill", case, seed)

    def advance(self, steps: int) -> int:
        return self._call("advance", steps)

    def drain(self) -> None:
        self._call("drain")

    def _call(self, method: str, *args: Any) -> Any:
        with suppress(ConnectionError):  # Reported below, with the log.
            self.socket.send((method, args))
        return self._answer()

    def _answer(self) -> Any:
        if not self.socket.poll(PATIENCE):
            raise self._failure(f"gave no answer in {PATIENCE} s")
        try:
            return self.socket.recv()
        except (EOFError, ConnectionError):
            raise self._failure("stopped") from None
