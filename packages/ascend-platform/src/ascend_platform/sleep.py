"""Sleep mode: weights and KV cache give up their memory and keep their addresses.

Captured graphs hold addresses, so they stay valid. Their own memory and the runner's small
buffers stay on the NPU.
"""

import ctypes
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_int, c_size_t, c_void_p
from functools import cache

import torch
from torch_npu import _C, npu
from vllm.device_allocator import DEFERRABLE_TAGS
from vllm.device_allocator.alloc_conf import EXPANDABLE_SEGMENTS, conf_flag_enabled
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend

from ascend_platform.virtual_memory import Segment

_PAGE = 2 << 20


class _Allocator:
    """Gives torch_npu's pools segments of virtual memory."""

    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}
        self._callbacks = (
            ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)(self._allocate),
            ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(self._free),
        )
        self.native = _C._npu_customAllocator(
            *(ctypes.cast(callback, c_void_p).value for callback in self._callbacks)
        )

    def _allocate(self, size: int, device: int, stream: int | None) -> int | None:
        """None makes torch_npu raise its out-of-memory error. An exception could not reach it."""
        with ExitStack() as undo:
            try:
                segment = Segment(size, device)
                undo.callback(segment.close)
                segment.map()
            except (MemoryError, RuntimeError):
                return None
            undo.pop_all()
        self.segments[segment.address] = segment
        return segment.address

    def _free(self, address: int, size: int, device: int, stream: int | None) -> None:
        self.segments.pop(address).close()


# One for the process: torch_npu calls it for as long as any tensor of any engine lives.
_allocator = cache(_Allocator)


class Sleeper(SleepModeBackend):
    def __init__(self) -> None:
        self._tags: dict[tuple[int, int], str] = {}  # by the id of each of our pools

    @staticmethod
    def check_driver(device: torch.device) -> None:
        try:
            segment = Segment(_PAGE, device.index)
            segment.map()
            segment.close()
        except RuntimeError as error:
            raise ValueError(
                f"This NPU's driver has no virtual memory, which sleep mode needs ({error}). "
                "Upgrade the driver, or leave --enable-sleep-mode out."
            ) from None

    @contextmanager
    def holding(self, tag: str) -> Iterator[None]:
        """What the block allocates will sleep under `tag`, if that is one that users can wake."""
        if tag not in DEFERRABLE_TAGS:
            yield
            return
        # Once the pool object is gone, `empty_cache` frees its unused segments like any others.
        pool = npu.MemPool(_allocator().native)
        self._tags[pool.id] = tag
        with _whole_segments(), npu.use_mem_pool(pool):
            yield
        npu.synchronize()

    def suspend(self, discardable: Collection[int] = ()) -> None:
        """`discardable` has the addresses of the weights that will be loaded anew."""
        npu.empty_cache()
        # Every copy first: if the host is short of memory, the engine is still whole.
        for segment, tensors in self._find(["weights"]):
            if tensors.issubset(discardable):
                segment.forget()
            elif segment.mapped:
                try:
                    segment.save()
                except MemoryError:
                    raise MemoryError(
                        "The host has too little memory for a copy of the weights, so the engine "
                        "stays awake. Use level 2, which keeps no copy."
                    ) from None
        self.discard(DEFERRABLE_TAGS)

    def discard(self, tags: Collection[str]) -> None:
        npu.synchronize()
        for segment, _ in self._find(tags):
            segment.unmap()

    def resume(self, tags: Collection[str] | None = None) -> None:
        npu.empty_cache()
        asleep = [each for each, _ in self._find(tags or DEFERRABLE_TAGS) if not each.mapped]
        for done, segment in enumerate(asleep):
            try:
                segment.map()
            except MemoryError:
                missing = sum(each.size for each in asleep[done:])
                raise torch.OutOfMemoryError(
                    f"Waking needs {missing / 2**30:.2f} GiB more on the NPU. Free what was "
                    "allocated during the sleep, then call wake_up again."
                ) from None
            segment.restore()

    def _find(self, tags: Collection[str]) -> Iterator[tuple[Segment, set[int]]]:
        """Each segment under `tags`, with the addresses of the tensors in it."""
        for held in npu.memory_snapshot():
            if self._tags.get(held["segment_pool_id"]) in tags:
                tensors = {b["address"] for b in held["blocks"] if b["state"] != "inactive"}
                yield _allocator().segments[held["address"]], tensors


@contextmanager
def _whole_segments() -> Iterator[None]:
    """With expandable segments, which most launch scripts ask for, a pool ignores its allocator."""
    with ExitStack() as undo:
        if conf_flag_enabled(torch._C._accelerator_getAllocatorSettings(), EXPANDABLE_SEGMENTS):
            npu.memory._set_allocator_settings(f"{EXPANDABLE_SEGMENTS}:False")
            undo.callback(npu.memory._set_allocator_settings, f"{EXPANDABLE_SEGMENTS}:True")
        yield
