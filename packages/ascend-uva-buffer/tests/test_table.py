import tracemalloc

import numpy as np
import pytest
import torch

from ascend_uva_buffer import UvaTable

HEIGHT, WIDTH = 64, 100
ROW = WIDTH * 4
MASK = np.arange(HEIGHT) == 9


@pytest.fixture
def table(device):
    return UvaTable((HEIGHT, WIDTH), torch.int32, device, zero_copy=False)


@pytest.fixture
def upload(table, watch, read):
    def run():
        with watch() as traffic:
            table.uva()
        assert read(table.gpu) == table.np.tobytes()
        return traffic

    return run


def test_a_clean_table_uploads_nothing(table, upload):
    assert upload().copies == []
    table[3] = 1
    assert upload().copies == [ROW]
    assert table[3].sum() == WIDTH and len(table) == HEIGHT and table.shape == (HEIGHT, WIDTH)
    for nothing in (np.zeros(HEIGHT, bool), [], slice(5, 5), False, (3, slice(900, None))):
        table[nothing] = 2
    assert upload().copies == []


def test_each_way_to_name_a_row_uploads_that_row(table, upload):
    keys = [9, 9 - HEIGHT, np.int64(9), slice(9, 10), (9, ...), (9, slice(None)), (None, 9), [9]]
    keys += [torch.tensor(9), torch.tensor([9]), MASK, MASK.tolist(), torch.from_numpy(MASK)]
    for value, key in enumerate(keys, 1):
        table[key] = value
        assert (table[9] == value).all() and upload().copies == [ROW], key


@pytest.mark.parametrize("key", [..., True, (), slice(None, None, -1), np.arange(HEIGHT)])
def test_dense_writes_are_one_plain_copy(table, upload, key):
    table[key] = 1
    traffic = upload()
    assert traffic.copies == [HEIGHT * ROW] and not traffic.scatters


def test_ranges_coalesce_in_any_order(table, upload):
    for row in (7, 5, 8, 4, 6, 5):
        table[row] = row
    traffic = upload()
    assert traffic.copies == [5 * ROW] and not traffic.scatters


def test_scattered_rows_travel_sorted_in_one_copy(table, upload):
    table[50] = table[[30, 2]] = 1
    traffic = upload()
    assert traffic.copies == [32 + 3 * ROW] and traffic.scatters == [[2, 30, 50]]


def test_scattered_cells_travel_alone(table, upload):
    table[np.array([60, 1, -1, 1]), np.array([5, -1, 0, -1])] = [1, 2, 3, 4]
    traffic = upload()
    assert traffic.copies == [4 * 12] and traffic.scatters == [[6005, 199, 6300, 199]]
    assert table[1, 99] == 4


def test_long_ragged_ranges_cost_little_more_than_their_bytes(device, watch, read):
    table = UvaTable((5, 30_001), torch.int32, device, zero_copy=False)
    table[0, 3:10_000] = 1
    table[4, -7_777:] = 2
    with watch() as traffic:
        table.uva()
    assert read(table.gpu) == table.np.tobytes()
    assert sum(traffic.copies) < 1.1 * 4 * np.count_nonzero(table)


def test_the_steady_state_allocates_nothing(table, watch):
    def step(i):
        table[(np.arange(8) * 7 + i) % HEIGHT, i % WIDTH] = i
        table.uva()

    step(0)
    with watch() as traffic:
        for i in range(100):
            step(i)
    assert len(traffic.copies) == 100 and traffic.allocations == 0


def test_writes_that_cannot_be_tracked_are_refused():
    table = UvaTable((4, 3), torch.int32, "cpu")
    for write in (
        lambda: table[1].__setitem__(2, 7),
        lambda: table.np.fill(1),
        lambda: np.copyto(np.asarray(table), 1),
        lambda: np.add(table.np, 1, out=table.np),
        lambda: table.np.setflags(write=True),
    ):
        with pytest.raises(ValueError, match=r"(?i)read-only|writeable"):
            write()
    assert not table.np.any()


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        (4, 1, IndexError),
        (-5, 1, IndexError),
        ((0, 3), 1, IndexError),
        ((0, 0, 0), 1, IndexError),
        ([0, 1, 4], 1, IndexError),
        ((np.array([0, 1]), np.array([0, 3])), np.ones(2, np.int32), IndexError),
        ((np.array([0, 1]), np.array([0.0, 1.0])), 1, IndexError),
        ((np.array([0, 1]), np.array([0, 1])), np.ones(3, np.int32), ValueError),
        (1.0, 1, IndexError),
        ("a", 1, IndexError),
        (np.ones(3, bool), 1, IndexError),
        (0, [1, 2], ValueError),
        (0, [1, 2, "x"], ValueError),
        (0, np.array([1, 2, None]), TypeError),
        (0, [1, 2, 2**40], OverflowError),
        (0, 2**40, OverflowError),
    ],
)
def test_a_bad_write_changes_nothing(key, value, error):
    table = UvaTable((4, 3), torch.int32, "cpu")
    table[:] = before = np.arange(10, 22).reshape(4, 3).tolist()
    with pytest.raises(error):
        table[key] = value
    assert table.np.tolist() == table.uva().tolist() == before


def test_tensors_as_values_and_one_element_masks():
    table = UvaTable((1, 2), torch.bfloat16, "cpu")
    table[0] = torch.tensor([[1.5, 0], [2.5, 0]], requires_grad=True)[:, 0]
    table[torch.tensor([False])] = 9
    table[0, 1] += torch.tensor(1).item()
    assert table.uva().tolist() == [[1.5, 3.5]]


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_tensors_column_of_any_length_is_a_value(table, rows):
    source = torch.arange(8, dtype=torch.int32).view(2, 4)
    table[:rows, 0] = source[:rows, 1]
    table[:rows, 1] = source[1, 2].expand(rows)
    assert table[:rows, :2].tolist() == [[1, 6], [5, 6]][:rows]


def test_the_caller_may_reuse_its_index_arrays(table, upload):
    rows, columns = np.array([60, 1]), np.array([5, 6])
    table[rows, columns] = 1
    assert rows.tolist() == [60, 1]
    rows[:] = columns[:] = 0
    assert upload().scatters == [[6005, 106]]


def test_a_long_range_is_one_mark(watch):
    table = UvaTable(100_000, torch.int32, "cpu")
    tracemalloc.start()
    table[:] = 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with watch() as traffic:
        table.uva()
    assert peak < 10_000 and traffic.copies == [400_000]


def test_marks_do_not_pile_up_between_uploads(watch):
    table = UvaTable((2000, 100), torch.int32, "cpu")
    table[1999, 10:20] = 1
    tracemalloc.start()
    for value in range(2000):
        table[::2, 3] = value
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    with watch() as traffic:
        assert np.array_equal(table.uva(), table)
    assert held < 4e6  # Keeping every index would take 16 MB.
    assert len(traffic.scatters[0]) == 1010
