"""Reads what a shared library needs, and writes libraries that hold only names.

A written library maps each name to an address in this process. It has no code, so it needs no
compiler and suits any 64-bit little-endian machine.
"""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from elftools.elf.elffile import ELFFile

_SYMBOL = struct.Struct("<IBBHQQ")  # Name, kind, visibility, section, address, size.
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_GLOBAL_FUNCTION, _ABSOLUTE = 0x12, 0xFFF1
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 1, 4, 5, 6, 10, 11, 14


def read_symbols(path: Path, *, defined: bool) -> list[str]:
    """The names that a library exports, or else those that it is linked against."""
    names, table = _read_sections(path, ".dynstr"), _read_sections(path, ".dynsym")
    return [
        names[name : names.index(0, name)].decode()
        for name, _, _, section, _, _ in _SYMBOL.iter_unpack(table)
        if name and bool(section) == defined
    ]


def read_constants(path: Path) -> bytes:
    """Constant data, which holds the names that a library looks up as it runs."""
    return _read_sections(path, ".rodata")


def _read_sections(path: Path, name: str) -> bytes:
    with path.open("rb") as file:
        return b"".join(s.data() for s in ELFFile(file).iter_sections() if name in s.name)


def write_library(path: Path, exports: Mapping[str, int], needed: Sequence[str] = ()) -> None:
    strings, offsets = bytearray(1), {}
    for name in (path.name, *needed, *exports):
        offsets[name] = len(strings)
        strings += name.encode() + b"\0"
    symbols = bytes(_SYMBOL.size) + b"".join(
        _SYMBOL.pack(offsets[name], _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
        for name, address in exports.items()
    )
    buckets, chains = [0] * (len(exports) + 1), [0]
    for index, name in enumerate(exports, start=1):
        bucket = _hash(name) % len(buckets)
        chains.append(buckets[bucket])
        buckets[bucket] = index
    words = (len(buckets), len(chains), *buckets, *chains)
    table = struct.pack(f"<{len(words)}I", *words)

    tags_at = _HEADER.size + 3 * _SEGMENT.size
    tags_size = 16 * (len(needed) + 7)
    symbols_at = tags_at + tags_size
    table_at = symbols_at + len(symbols)
    strings_at = table_at + len(table)
    size = strings_at + len(strings)
    tags = [
        *((_NEEDED, offsets[name]) for name in needed),
        (_SONAME, offsets[path.name]),
        (_HASH, table_at),
        (_STRINGS, strings_at),
        (_STRINGS_SIZE, len(strings)),
        (_SYMBOLS, symbols_at),
        (_SYMBOL_SIZE, _SYMBOL.size),
        (0, 0),
    ]
    with open("/proc/self/exe", "rb") as interpreter:
        identity, _, machine, *_ = _HEADER.unpack(interpreter.read(_HEADER.size))
    shared_object, read_write = 3, 6
    sizes = (_HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    parts = (
        _HEADER.pack(identity, shared_object, machine, 1, 0, _HEADER.size, 0, 0, *sizes),
        _SEGMENT.pack(_LOAD, read_write, 0, 0, 0, size, size, 1 << 16),
        _SEGMENT.pack(_DYNAMIC, read_write, tags_at, tags_at, tags_at, tags_size, tags_size, 8),
        _SEGMENT.pack(_STACK, read_write, 0, 0, 0, 0, 0, 16),
        *(struct.pack("<qQ", *tag) for tag in tags),
    )
    path.write_bytes(b"".join((*parts, symbols, table, strings)))


def _hash(name: str) -> int:
    """The System V ABI's symbol hash."""
    value = 0
    for byte in name.encode():
        value = (value << 4) + byte
        value = (value ^ (value >> 24) & 0xF0) & 0x0FFFFFFF
    return value
