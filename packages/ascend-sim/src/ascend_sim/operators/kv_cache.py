"""Writes keys and values into a paged cache."""

from torch import Tensor

from ascend_sim.operators.contract import I32, I64, Call
from ascend_sim.operators.registry import A2_ONWARD, Compute, operator

_PAGE = "op-plugin torch_npu-npu_scatter_pa_kv_cache.md"


def write_slots(call: Call, name: str, slots: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """Store each pair's rows in its (block, position, ...) pages. Slot -1 is skipped."""
    blocks, size = pairs[0][1].shape[:2]
    if call.indices(name, slots, -1, blocks * size) < 0:
        live = slots >= 0
        slots, pairs = slots[live], tuple((rows[live], pages) for rows, pages in pairs)
    call.unique(name, slots)
    places = slots // size, slots % size
    for rows, pages in pairs:
        pages[places] = rows.reshape(-1, *pages.shape[2:])


def cache_writer(call: Call, fractal: bool) -> Compute:
    """Write `key` and `value` (T, N, D) at `slot_mapping` of `key_cache` and `value_cache`."""
    key, slots = call.arguments["key"], call.arguments["slot_mapping"]
    call.rank("key", 3)
    call.rank("key_cache value_cache", 4)
    call.shape("value", (*key.shape[:2], None))
    call.shape("slot_mapping", key.shape[:1])
    call.dtype("value key_cache value_cache", key.dtype)
    call.contiguous("key_cache value_cache")
    blocks, size = (call.arguments["key_cache"].shape[axis] for axis in (0, 2 if fractal else 1))
    pairs = []
    for name in ("key", "value"):
        rows, cache = call.arguments[name], call.arguments[f"{name}_cache"]
        lane = 32 // rows.element_size()
        tiled = (blocks, rows.shape[1:].numel() // lane, size, lane)
        call.shape(f"{name}_cache", tiled if fractal else (blocks, size, *rows.shape[1:]))
        pairs.append((rows, cache.transpose(1, 2) if fractal else cache))
    return lambda: write_slots(call, "slot_mapping", slots, *pairs)


_TENSORS = "key value key_cache value_cache slot_mapping"
_CACHES = "key_cache value_cache"


@operator("npu_scatter_pa_kv_cache", A2_ONWARD, also=_TENSORS, nz=_CACHES, writes=_CACHES)
def scatter_pa_kv_cache(call: Call, cache_mode: str | None) -> Compute:
    call.among("cache_mode", (None, "Norm", "PA_NZ"))
    call.dtype("slot_mapping", I32, I64)
    call.contiguous(_TENSORS)
    if cache_mode != "PA_NZ":
        call.require(not call.is_nz("key_cache"), "key_cache", "must be ND with cache_mode 'Norm'")
    return cache_writer(call, fractal=cache_mode == "PA_NZ")


@operator("npu_scatter_pa_kv_cache_functional", A2_ONWARD, source=_PAGE, also=_TENSORS)
def scatter_pa_kv_cache_functional(call: Call, cache_mode: str | None) -> Compute:
    return on_copies(call, _CACHES, lambda: scatter_pa_kv_cache(call, cache_mode))


def on_copies(call: Call, names: str, define: Compute) -> Compute:
    """The functional form of an in-place operator: its results, then the changed copies."""
    originals = [call.arguments[name] for name in names.split()]
    copies = [tensor.new_empty(tensor.shape) for tensor in originals]
    call.arguments.update(zip(names.split(), copies, strict=True))
    in_place = define()

    def compute() -> tuple[Tensor | None, ...]:
        for copy, original in zip(copies, originals, strict=True):
            copy.copy_(original)
        return *(in_place() or ()), *copies

    return compute
