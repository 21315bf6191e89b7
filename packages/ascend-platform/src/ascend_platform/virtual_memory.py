"""CANN's virtual memory, in which an address outlives the memory behind it. See acl_rt.h."""

import ctypes
from ctypes import POINTER, byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

_OUT_OF_MEMORY = 207001
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2
_ON_DEVICE, _HBM_HUGE_PAGES, _RESERVE_HUGE_PAGES = 1, 4, 1


class _Properties(ctypes.Structure):
    _fields_ = (
        ("handle_type", c_int),
        ("allocation_type", c_int),
        ("attribute", c_int),
        ("device", c_uint32),
        ("location", c_int),
        ("reserved", c_uint64),
    )


_OUT = POINTER(c_void_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "aclrtReserveMemAddress": (_OUT, c_size_t, c_size_t, c_void_p, c_uint64),
    "aclrtReleaseMemAddress": (c_void_p,),
    "aclrtMallocPhysical": (_OUT, c_size_t, POINTER(_Properties), c_uint64),
    "aclrtFreePhysical": (c_void_p,),
    "aclrtMapMem": (c_void_p, c_size_t, c_size_t, c_void_p, c_uint64),
    "aclrtUnmapMem": (c_void_p,),
    "aclrtMallocHost": (_OUT, c_size_t),
    "aclrtFreeHost": (c_void_p,),
    "aclrtMemcpy": (c_void_p, c_size_t, c_void_p, c_size_t, c_int),
    "aclrtMemset": (c_void_p, c_size_t, c_int, c_size_t),
}


@cache
def _library() -> ctypes.CDLL:
    # Keeps the GIL: some calls run under the lock of torch_npu's allocator, and a thread that took
    # the GIL to free a tensor would wait for that lock for ever.
    return ctypes.PyDLL("libascendcl.so")


def has_virtual_memory() -> bool:
    """Does not initialise the NPU, so the driver may still refuse."""
    return all(hasattr(_library(), name) for name in _SIGNATURES)


def _call(name: str, *args: Any) -> None:
    function = getattr(_library(), name)
    function.argtypes = _SIGNATURES[name]
    if error := function(*args):
        kind = MemoryError if error == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{name} failed with CANN error {error}")


class Segment:
    """A range of device addresses. It starts with no memory behind it."""

    def __init__(self, size: int, device: int) -> None:
        self.size, self.device = size, device
        self._start, self._memory, self._copy = c_void_p(), c_void_p(), c_void_p()
        _call("aclrtReserveMemAddress", byref(self._start), size, 0, None, _RESERVE_HUGE_PAGES)
        self.address = self._start.value or 0

    @property
    def mapped(self) -> bool:
        return bool(self._memory)

    def map(self) -> None:
        properties = _Properties(attribute=_HBM_HUGE_PAGES, device=self.device, location=_ON_DEVICE)
        memory = c_void_p()
        _call("aclrtMallocPhysical", byref(memory), self.size, byref(properties), 0)
        _call("aclrtMapMem", self._start, self.size, 0, memory, 0)
        self._memory = memory

    def unmap(self) -> None:
        if self.mapped:
            _call("aclrtUnmapMem", self._start)
            _call("aclrtFreePhysical", self._memory)
            self._memory = c_void_p()

    def save(self) -> None:
        """The host's copy is kept for the next time, since pinning takes longer than copying."""
        if not self._copy:
            _call("aclrtMallocHost", byref(self._copy), self.size)
        _call("aclrtMemcpy", self._copy, self.size, self._start, self.size, _DEVICE_TO_HOST)

    def forget(self) -> None:
        if self._copy:
            _call("aclrtFreeHost", self._copy)
            self._copy = c_void_p()

    def restore(self) -> None:
        """What was saved, or else zeros: attention reads unused slots, which must be finite."""
        if self._copy:
            _call("aclrtMemcpy", self._start, self.size, self._copy, self.size, _HOST_TO_DEVICE)
        else:
            _call("aclrtMemset", self._start, self.size, 0, self.size)

    def close(self) -> None:
        self.unmap()
        self.forget()
        _call("aclrtReleaseMemAddress", self._start)
