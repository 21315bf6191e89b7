"""Files that are whole or absent, whoever writes at the same time or is killed half-way."""

import hashlib
import logging
import os
import re
import uuid
from pathlib import Path

logger = logging.getLogger(__name__)

_MAGIC = b"ascend-store 1 "
_SUFFIX = ".entry"
_KEY = re.compile(r"\w[\w.-]{0,199}", re.ASCII)


def cache_root() -> Path:
    """Where every package keeps what it can make again. Read anew at each call."""
    if chosen := os.environ.get("ASCEND_STACK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ascend-stack"


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, never a part. Makes missing folders."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not mkstemp: its mode 0600 would lock other users out of a shared cache.
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with aside.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


class Store:
    """A folder of checksummed entries. It can be moved, and shared between processes.

    An entry is one header line, `ascend-store 1 <sha256 of key, NUL and data>`, then the data.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)

    def path(self, key: str) -> Path:
        if not _KEY.fullmatch(key):
            raise ValueError(f"Store key {key!r} must be 1-200 letters, digits, '_', '.' or '-'")
        return self.folder / (key + _SUFFIX)

    def get(self, key: str) -> bytes | None:
        """The entry's data, or None when it is absent, unreadable or damaged."""
        path = self.path(key)
        try:
            header, _, data = path.read_bytes().partition(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:  # such as another user's entry in a shared folder
            logger.warning("Ignoring %s: it cannot be read (%s).", path, error.strerror)
            return None
        if header != _header(key, data):
            logger.warning("Ignoring %s: its checksum is wrong. It will be made again.", path)
            return None
        return data

    def put(self, key: str, data: bytes) -> None:
        write_atomically(self.path(key), _header(key, data) + b"\n" + data)

    def delete(self, key: str) -> None:
        self.path(key).unlink(missing_ok=True)

    def keys(self) -> list[str]:
        names = (path.name.removesuffix(_SUFFIX) for path in self.folder.glob("*" + _SUFFIX))
        return sorted(filter(_KEY.fullmatch, names))


def _header(key: str, data: bytes) -> bytes:
    # The key is hashed too, so an entry copied to another name is not believed.
    return _MAGIC + hashlib.sha256(key.encode() + b"\0" + data).hexdigest().encode()
