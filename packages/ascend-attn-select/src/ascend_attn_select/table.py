"""The winners, in a JSON file that processes share and machines can exchange."""

import json
import logging
import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from ascend_core import fingerprint, write_atomically

logger = logging.getLogger(__name__)

FORMAT = "ascend-attn-select"
VERSION = 1
_MAX_BYTES = 64 << 20
_LOCK_SECONDS = 30


class Entry(NamedTuple):
    winner: str | None  # None: no candidate is right, so the reference runs
    microseconds: dict[str, float | None]  # those that are right; None for a lone one
    rejected: dict[str, str]

    @property
    def ranking(self) -> list[str]:
        rest = sorted(self.microseconds, key=lambda name: self.microseconds[name] or 0)
        return [name for name in dict.fromkeys([self.winner, *rest]) if name is not None]

    def covers(self, names: Iterable[str]) -> bool:
        """Whether all were tried. A winner without times was pinned by hand, and stands."""
        pinned = self.winner is not None and not self.microseconds
        return pinned or all(name in self.microseconds or name in self.rejected for name in names)


Machines = dict[str, dict[str, Entry]]  # machine -> problem key -> entry


class TableError(ValueError):
    """The file is damaged, or is not a table that this release reads."""


@cache
def machine(device: torch.device) -> str:
    return ", ".join(f"{name} {value}" for name, value in sorted(fingerprint(device).items()))


def read_table(path: Path) -> Machines:
    if path.stat().st_size > _MAX_BYTES:
        raise TableError(f"{path} is over {_MAX_BYTES >> 20} MiB, too large for an attention table")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise TableError(f"{path} is not valid JSON ({error})") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise TableError(f'{path} is not an attention table: it lacks "format": "{FORMAT}"')
    if data.get("version") != VERSION:
        raise TableError(
            f"{path} has version {data.get('version')!r}; this release reads {VERSION}"
        )
    try:
        return {
            name: {key: _entry(key, **fields) for key, fields in entries.items()}
            for name, entries in data["machines"].items()
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise TableError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def _entry(key: str, winner: Any, microseconds: Any = None, rejected: Any = None) -> Entry:
    entry = Entry(winner, microseconds or {}, rejected or {})
    times = [each for each in entry.microseconds.values() if each is not None]
    if (
        not isinstance(winner, str | None)
        or not all(type(each) in (int, float) and 0 <= each < math.inf for each in times)
        or not all(isinstance(reason, str) for reason in entry.rejected.values())
        or not entry.rejected.keys().isdisjoint(entry.ranking)
    ):
        raise TypeError(f"the entry for {key!r} is not consistent")
    return entry


def merge(kept: Machines, added: Machines) -> Machines:
    """Where both have an entry, `kept` wins. A candidate that either rejected is rejected."""
    result = {name: dict(entries) for name, entries in kept.items()}
    for name, entries in added.items():
        section = result.setdefault(name, {})
        for key, new in entries.items():
            old = section.get(key, new)
            first, second = (old, new) if old.covers(new.ranking) else (new, old)
            rejected = second.rejected | first.rejected
            times = second.microseconds | first.microseconds if first.microseconds else {}
            right = [each for each in first.ranking + second.ranking if each not in rejected]
            times = {each: time for each, time in times.items() if each not in rejected}
            section[key] = Entry(next(iter(right), None), times, rejected)
    return result


def update_table(path: Path, added: Machines, *, prefer_added: bool = False) -> Machines:
    """Merge into the file and return its new content. A damaged file raises, and is left alone."""
    path = path.resolve()  # replacing a link would split a shared table in two
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
        stored = read_table(path) if path.exists() else {}
        result = merge(added, stored) if prefer_added else merge(stored, added)
        if result != stored or not path.exists():
            machines = {
                name: {key: entries[key]._asdict() for key in sorted(entries)}
                for name, entries in sorted(result.items())
            }
            text = json.dumps(
                {"format": FORMAT, "version": VERSION, "machines": machines}, indent=1
            )
            write_atomically(path, f"{text}\n".encode())
    return result


class Table:
    """One process's view of the file. Trouble with it is reported once, and never fatal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.machines: Machines = {}
        self._stamp: tuple[int, int] | None = None
        self._reported: set[str] = set()

    def get(self, device: torch.device, key: str) -> Entry | None:
        name = machine(device)
        if key not in self.machines.get(name, ()):
            self._refresh(name)  # another process may have tuned it by now
        return self.machines.get(name, {}).get(key)

    def add(self, added: Machines, *, prefer_added: bool = False) -> None:
        """The entry written first wins, so processes that share the file agree."""
        try:
            stored = update_table(self.path, added, prefer_added=prefer_added)
            added = {name: {key: stored[name][key] for key in added[name]} for name in added}
        except (TableError, OSError) as error:
            self._report_unusable(error)
        # Choices that this process already runs on stay as they are.
        for name, entries in added.items():
            self.machines.setdefault(name, {}).update(entries)

    def _refresh(self, name: str) -> None:
        try:
            status = self.path.stat()
            if self._stamp == (stamp := (status.st_mtime_ns, status.st_size)):
                return
            self._stamp = stamp
            stored = read_table(self.path)
        except FileNotFoundError:
            return
        except (TableError, OSError) as error:
            self._report_unusable(error)
            return
        if stored and name not in stored:
            self._report(
                f"{self.path} was tuned for other chips or library versions, so its choices are "
                f"not used. It has: {'; '.join(stored)}. This machine is: {name}."
            )
        for each, entries in stored.items():
            self.machines[each] = entries | self.machines.get(each, {})

    def _report_unusable(self, error: Exception) -> None:
        self._report(
            f"Cannot use the attention table: {error}. It is left as it is, and new choices last "
            "for this process only. Repair or remove it, or set ASCEND_ATTN_TABLE to another file."
        )

    def _report(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            logger.warning("%s", message)
