"""Compiled graphs and each rank's KV size, in one folder for each configuration.

The root may hold anything else: only folders with our names are ever read or removed.
"""

import json
import os
import re
import shutil
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ascend_core import Store, digest, write_atomically

_PREFIX = "ascend-graphs-1-"  # with the version of the format
_OURS = re.compile(r"ascend-graphs-\d+-[0-9a-f]{32}")
_FACTS = "configuration.json"


def cache_home() -> Path:
    """Read anew at each call. The default is TorchAir's own."""
    return Path(os.environ.get("TORCHAIR_CACHE_HOME") or ".torchair_cache").expanduser().absolute()


@dataclass(frozen=True)
class Program:
    """One graph, as the Python that TorchAir generates for it."""

    code: str
    inputs: list[str]  # the names of the tensors that it takes
    workshop: str | None  # the folder in which Graph Engine keeps what it compiled from it


@dataclass(frozen=True)
class Cache:
    folder: Path

    @classmethod
    def of(cls, facts: dict[str, Any]) -> Self:
        """`facts` is everything that the graphs and the KV size depend on."""
        cache = cls(cache_home() / (_PREFIX + digest(facts)))
        if cache.facts() is None:
            write_atomically(cache.folder / _FACTS, json.dumps(facts, default=str).encode())
        return cache

    @classmethod
    def all(cls) -> list[Self]:
        found = sorted(cache_home().glob("ascend-graphs-*"))
        ours = (path for path in found if _OURS.fullmatch(path.name) and not path.is_symlink())
        return [cls(path) for path in ours if path.is_dir()]

    def facts(self) -> dict[str, Any] | None:
        try:
            facts = json.loads((self.folder / _FACTS).read_bytes())
        except (OSError, ValueError):
            return None
        return facts if isinstance(facts, dict) else None

    def delete(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def kv_bytes(self, rank: int) -> int | None:
        try:
            saved = self._kv_path(rank).read_bytes()
        except OSError:
            return None
        # Without its newline, a number may be the start of a larger one.
        return int(saved) if re.fullmatch(rb"[1-9]\d{0,19}\r?\n", saved) else None

    def save_kv_bytes(self, rank: int, size: int) -> None:
        if type(size) is not int or size <= 0:
            raise ValueError(f"A KV cache's size must be a positive int of bytes, not {size!r}.")
        write_atomically(self._kv_path(rank), b"%d\n" % size)

    def graphs(self) -> list[str]:
        return self._store.keys()

    def new_workshop(self) -> str:
        """Graph Engine's writes are not atomic, so no two compilations share a folder."""
        name = f"engine-{uuid.uuid4().hex}"
        (self.folder / name).mkdir(parents=True)
        return name

    def load(self, key: str) -> Program | None:
        """None unless it is whole and this user's: it is code, and it will run."""
        data = self._store.get(key)
        if data is None or self._store.path(key).stat().st_uid != os.getuid():
            return None
        fields = json.loads(data)
        files, program = fields.pop("files"), Program(**fields)
        return program if files.items() <= self._sizes(program).items() else None

    def save(self, key: str, program: Program) -> None:
        """Call once the program has run, and so Graph Engine has finished its files."""
        self._store.put(key, json.dumps(asdict(program) | {"files": self._sizes(program)}).encode())

    @property
    def _store(self) -> Store:
        return Store(self.folder / "graphs")

    def _kv_path(self, rank: int) -> Path:
        return self.folder / ".kv_cache_bytes" / f"{rank}_kv_cache_bytes"

    def _sizes(self, program: Program) -> dict[str, int]:
        files = (self.folder / program.workshop).rglob("*") if program.workshop else ()
        return {str(f.relative_to(self.folder)): f.stat().st_size for f in files if f.is_file()}


def has_graphs() -> bool:
    return any(cache.graphs() for cache in Cache.all())


def clear() -> int:
    """Removes every configuration's folder, and says how many there were."""
    caches = Cache.all()
    for cache in caches:
        cache.delete()
    return len(caches)
