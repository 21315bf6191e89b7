import pytest
import torch

from ascend_uva_buffer import UvaArena

FIELDS = {
    "flags": (3, torch.bool),
    "none": (0, torch.int64),
    "count": ((), torch.int64),
    "scale": (5, torch.bfloat16),
    "table": ((8, 4), torch.int32),
}


def test_all_fields_travel_in_one_copy(device, watch, read):
    arena = UvaArena(FIELDS, device)
    for value, name in enumerate(FIELDS, 1):
        assert not any(read(arena[name].gpu))
        arena[name].np[...] = value
    with watch() as traffic:
        arena.upload()
    assert len(traffic.copies) == 1
    for value, (name, (_, dtype)) in enumerate(FIELDS.items(), 1):
        field = arena[name]
        assert (field.gpu.dtype, field.gpu.shape) == (dtype, field.np.shape)
        assert read(field.gpu) == read(torch.full_like(field.cpu, value))
        assert field.gpu.storage_offset() * dtype.itemsize % 512 == 0


def test_an_upload_can_stop_inside_a_field(device):
    arena = UvaArena(FIELDS, device)
    arena["count"].np[...] = arena["table"].np[:] = 1
    arena.upload("table", 3)
    assert arena["count"].gpu == 1 and arena["table"].gpu[:, 3].tolist() == [1] * 3 + [0] * 5
    arena.upload("table")
    assert arena["table"].gpu.all()


def test_bad_fields_are_named():
    with pytest.raises(ValueError, match=r"'b'.*negative"):
        UvaArena({"a": (1, torch.int8), "b": (-1, torch.int8)}, "cpu")
    with pytest.raises(TypeError, match=r"'a'.*\(size, dtype\)"):
        UvaArena({"a": 4}, "cpu")
    arena = UvaArena(FIELDS, "cpu")
    for arguments in (("tables",), (None, 2)):
        with pytest.raises(KeyError, match="flags"):
            arena.upload(*arguments)
    with pytest.raises(IndexError, match="9 rows"):
        arena.upload("table", 9)
