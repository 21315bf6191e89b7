import copy
import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

from ascend_uva_buffer import UvaArena, UvaBuffer, UvaTable

WRITES = {
    "chained index": lambda b: b.np[1].__setitem__(2, 7),
    "add_": lambda b: b.cpu[1].add_(1),
    "fill": lambda b: b.np.fill(3),
    "fill_": lambda b: b.cpu.fill_(3),
    "copy_": lambda b: b.cpu.copy_(torch.ones(4, 3)),
    "flat": lambda b: b.np.flat.__setitem__(5, 9),
    "asarray": lambda b: np.asarray(b.np).put(4, 9),
    "numpy": lambda b: b.cpu.numpy().put(4, 9),
    "copyto": lambda b: np.copyto(b.np[:2], 5),
    "concatenate": lambda b: np.concatenate([[[1, 2, 3]], [[4, 5, 6]]], out=b.np[:2]),
    "torch out": lambda b: torch.add(b.cpu, 1, out=b.cpu),
    "raw pointer": lambda b: ctypes.memset(b.cpu.data_ptr(), 1, 8),
}
DTYPES = "bool uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"


def test_no_way_of_writing_is_lost(device, zero_copy):
    for name, write in WRITES.items():
        buffer = UvaBuffer((4, 3), torch.int32, device, zero_copy=zero_copy)
        assert not buffer.uva().any()
        write(buffer)
        assert buffer.np.any() and buffer.uva().tolist() == buffer.np.tolist(), name


def test_a_view_kept_across_uploads_still_reaches_the_device(device, zero_copy):
    buffer = UvaBuffer((4, 3), torch.int32, device, zero_copy=zero_copy)
    row = buffer.np[2]
    for value in (1, 2, 3):
        row[:] = value
        assert buffer.uva()[2].tolist() == [value] * 3


def test_the_views_are_real(device, zero_copy):
    buffer = UvaBuffer(4, torch.int32, device, zero_copy=zero_copy)
    assert type(buffer.np) is np.ndarray and type(buffer.cpu) is torch.Tensor
    assert buffer.np.ctypes.data == buffer.cpu.data_ptr()
    assert device.type == "cpu" or buffer.cpu.is_pinned()
    buffer.np += 2
    assert len(buffer.np) == 4 and (buffer.np == 2).all()
    assert copy.copy(buffer.np).tolist() == [2] * 4
    assert buffer.uva().clone().device == buffer.device == torch.empty(0, device=device).device
    assert buffer.uva().tolist() == [2] * 4


@pytest.mark.parametrize("kind", [UvaBuffer, UvaTable])
def test_uva_gives_rows_at_one_address(kind, device, zero_copy):
    buffer = kind((5, 2), torch.int64, device, zero_copy=zero_copy)
    for n in (None, 1, np.int32(3), 5):
        view = buffer.uva(n)
        assert view.shape == (n or 5, 2) and view.data_ptr() == buffer.gpu.data_ptr()
    assert buffer.uva(0).shape == (0, 2)


def test_the_views_can_be_updated_in_place_but_not_replaced():
    for views in (UvaBuffer(2, torch.int32, "cpu"), UvaArena({"a": (2, torch.int32)}, "cpu")["a"]):
        views.np += 1
        views.cpu += 1
        with pytest.raises(AttributeError, match=r"np\[...\] = value"):
            views.np = np.zeros(2)
        assert views.np.tolist() == [2, 2]


def test_only_the_rows_asked_for_travel(device, watch):
    buffer = UvaBuffer((1024, 2), torch.int32, device, zero_copy=False)
    buffer.np[:] = 1
    with watch() as traffic:
        buffer.uva(256)
    assert traffic.copies == [256 * 8]
    assert buffer.uva().sum() == 2048


def test_zero_copy_moves_nothing(device, zero_copy, watch):
    buffer = UvaBuffer(8, torch.int32, device, zero_copy=zero_copy)
    with watch() as traffic:
        buffer.uva()
    assert traffic.copies == ([] if zero_copy else [32])
    assert buffer.mode.zero_copy == zero_copy


def test_a_host_write_replaces_a_device_write_even_if_its_value_is_old(device, zero_copy):
    buffer = UvaBuffer(4, torch.int32, device, zero_copy=zero_copy)
    assert buffer.uva().fill_(9).tolist() == [9] * 4
    buffer.np[:] = 0
    assert buffer.uva().tolist() == [0] * 4


def test_every_dtype(device, zero_copy, read):
    for name in [*DTYPES.split(), "complex128", "float8_e4m3fn"]:
        dtype = getattr(torch, name)
        buffer = UvaBuffer(3, dtype, device, zero_copy=zero_copy)
        table = UvaTable(300, dtype, device, zero_copy=zero_copy)
        buffer.np[1] = table[[7, 290]] = 3
        expected = torch.tensor([0, 3, 0]).to(dtype)
        assert buffer.uva().dtype == table.uva().dtype == dtype
        assert read(buffer.gpu) == read(expected) == read(table.gpu[289:292]), name


def test_pointers_keep_their_top_bit(device, read):
    buffer = UvaBuffer(1, torch.uint64, device)
    buffer.np[0] = 2**64 - 1
    assert read(buffer.uva()) == b"\xff" * 8


@pytest.mark.parametrize("kind", [UvaBuffer, UvaTable])
def test_odd_sizes(kind, device, zero_copy):
    for size in (0, (3, 0), (), [2, 3], torch.Size([1]), np.int64(2)):
        buffer = kind(size, torch.float32, device, zero_copy=zero_copy)
        getattr(buffer, "cpu", buffer)[...] = 2
        assert buffer.uva().tolist() == np.full(size, 2).tolist()


def test_a_large_buffer_can_be_rewritten_at_once(device):
    buffer = UvaBuffer(1 << 19, torch.int32, device, zero_copy=False)
    buffer.np[:] = 1
    view = buffer.uva()
    buffer.np[::-1] = 2
    assert (view == 1).all()


@pytest.mark.parametrize("kind", [UvaBuffer, UvaTable])
@pytest.mark.parametrize(
    ("size", "dtype", "device", "error", "message"),
    [
        (-1, torch.int32, "cpu", ValueError, "negative"),
        ((2, -3), torch.int32, "cpu", ValueError, "negative"),
        (2.5, torch.int32, "cpu", TypeError, "integer"),
        ("12", torch.int32, "cpu", TypeError, "integer"),
        (None, torch.int32, "cpu", TypeError, "integer"),
        ((1 << 40, 1 << 40), torch.int32, "cpu", ValueError, "1 TiB"),
        (4, np.int32, "cpu", TypeError, "torch.dtype"),
        (4, torch.qint8, "cpu", TypeError, "torch.uint8"),
        (4, torch.int4, "cpu", TypeError, "torch.uint8"),
        (4, torch.float4_e2m1fn_x2, "cpu", TypeError, "torch.uint8"),
        (4, torch.int32, "meta", ValueError, "npu, cuda or cpu"),
    ],
)
def test_bad_arguments(kind, size, dtype, device, error, message):
    with pytest.raises(error, match=message):
        kind(size, dtype, device)


@pytest.mark.parametrize("kind", [UvaBuffer, UvaTable])
@pytest.mark.parametrize(
    ("n", "error"), [(5, IndexError), (-1, IndexError), (1.0, TypeError), (True, TypeError)]
)
def test_bad_row_counts(kind, n, error):
    buffer = kind(4, torch.int32, "cpu")
    buffer.uva(1)
    (buffer.np if kind is UvaBuffer else buffer)[0] = 6
    with pytest.raises(error, match="rows"):
        buffer.uva(n)
    assert buffer.uva().tolist() == [6, 0, 0, 0]


def test_inference_mode_and_default_device_do_not_matter(device):
    with torch.inference_mode(), torch.device("meta"):
        buffer = UvaBuffer(4, torch.int32, device)
        table = UvaTable(999, torch.int32, device)
        table[[1, 900]] = 1
        buffer.uva(2), table.uva()
    buffer.cpu[0] = table[[2, 800]] = 5
    assert buffer.uva(2).tolist() == [5, 0] and table.uva().sum() == 12


@pytest.mark.parametrize("kind", [UvaBuffer, UvaTable])
def test_memory_is_freed_without_the_cycle_collector(kind):
    buffer = kind(4, torch.int32, "cpu")
    buffer.uva(2)
    storage = weakref.ref(buffer.gpu.untyped_storage())
    gc.disable()
    try:
        del buffer
        assert storage() is None
    finally:
        gc.enable()
