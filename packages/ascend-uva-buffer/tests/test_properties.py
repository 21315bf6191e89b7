"""Random sequences of writes and uploads, against a plain array."""

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from ascend_uva_buffer import UvaArena, UvaBuffer, UvaTable
from ascend_uva_buffer.keys import Writer

SHAPES = [(1,), (700,), (9, 1), (40, 33), (6, 1201), (12, 5, 7), (3, 4, 2, 5)]
DTYPES = [torch.uint8, torch.int16, torch.int32, torch.uint64, torch.float32]


def random_key(rng, shape):
    """Any mix of integers, slices, lists, arrays, tensors, masks, None and Ellipsis."""
    count, parts, axis, skipped = int(rng.integers(1, 5)), [], 0, False
    while axis < len(shape) and (not parts or rng.random() < 0.75):
        length, kind = shape[axis], rng.integers(12)
        picks = rng.integers(-length, length, count)
        ends = sorted(rng.integers(-1, length + 2, 2).tolist())
        if kind == 0 and not skipped:
            skipped = True
            parts.append(...)
            axis = int(rng.integers(axis, len(shape) + 1))
        elif kind == 1:
            parts.append([None, True][rng.integers(2)])
        elif kind == 2 and not parts:
            axis = int(rng.integers(1, len(shape) + 1))
            return (rng.random(shape[:axis]) < rng.choice([0, 0.03, 0.9]),)
        else:
            step = int(rng.choice([-3, -1, 2, 7]))
            options = [picks.item(0), picks[0], picks, picks[:, None], picks.tolist()]
            options += [torch.from_numpy(picks).int(), slice(None), slice(*ends), slice(*ends)]
            options += [slice(*ends[::-1]), picks % length, picks % length]
            options += [slice(ends[0], None, step)]
            parts.append(options[rng.integers(len(options))])
            axis += 1
    if skipped:
        parts += [slice(None)] * (len(shape) - axis)
    return tuple(parts)


def for_numpy(key):
    return tuple(part.numpy() if isinstance(part, torch.Tensor) else part for part in key)


def test_keys_select_what_numpy_selects():
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        for _ in range(400):
            key = random_key(rng, shape)
            actual, expected = np.zeros((2, *shape), np.int8)
            expected[for_numpy(key)] = 1
            starts, length = Writer(actual).write(key[0] if len(key) == 1 else key, 1)
            found = np.add.outer(starts, np.arange(length))
            assert np.array_equal(actual, expected), (shape, key)
            assert np.array_equal(np.unique(found), np.flatnonzero(expected)), (shape, key)


def test_the_device_sees_every_write(device, zero_copy, read):
    class Machine(RuleBasedStateMachine):
        @initialize(shape=st.sampled_from(SHAPES), dtype=st.sampled_from(DTYPES))
        def create(self, shape, dtype):
            self.buffer = UvaBuffer(shape, dtype, device, zero_copy=zero_copy)
            self.table = UvaTable(shape, dtype, device, zero_copy=zero_copy)
            self.arena = UvaArena({"before": (3, torch.int8), "field": (shape, dtype)}, device)
            self.model = np.zeros_like(self.buffer.np)
            self.hosts = [self.buffer, self.arena["field"]]
            self.kept = []
            self.value = 0

        def values(self, key):
            self.value += 1
            shape = np.shape(self.model[key])
            values = (np.arange(np.prod(shape)).reshape(shape) + self.value) % 250 + 1
            self.model[key] = values = values.astype(self.model.dtype)
            return values

        @rule(seed=st.integers(0, 1 << 32), form=st.sampled_from([np.array, np.ndarray.tolist]))
        def assign(self, seed, form):
            key = random_key(np.random.default_rng(seed), self.model.shape)
            values = np.asarray(self.values(for_numpy(key)))
            self.table[key[0] if len(key) == 1 else key] = form(values) if values.size else 0
            for host in self.hosts:
                host.np[for_numpy(key)] = values

        @rule(data=st.data())
        def keep_a_view(self, data):
            key = data.draw(arrays.basic_indices(self.model.shape, min_dims=1, allow_newaxis=True))
            self.kept.append((key, [self.buffer.np[key], self.hosts[1].cpu.numpy()[key]]))

        @rule(which=st.integers(0, 9), how=st.sampled_from(["copyto", "out", "flat"]))
        def write_through_a_view(self, which, how):
            if not self.kept:
                return
            key, views = self.kept[which % len(self.kept)]
            self.table[key] = values = self.values(key)
            for view in views:
                if how == "copyto":
                    np.copyto(view, values)
                elif how == "out":
                    np.concatenate([values[:1], values[1:]], out=view)
                else:
                    view.flat = values

        @rule(row=st.integers(0, 999))
        def write_through_torch(self, row):
            row %= len(self.model)
            self.table[row] = values = torch.from_numpy(np.asarray(self.values(row)))
            for host in self.hosts:
                host.cpu[row].copy_(values)

        @rule(n=st.none() | st.integers(0, 50))
        def upload(self, n):
            n = n and min(n, len(self.model))
            expected = self.model[:n].tobytes()
            self.arena.upload("field", n)
            assert read(self.hosts[1].gpu[:n]) == expected
            assert read(self.buffer.uva(n)) == expected
            assert read(self.table.uva(n)) == expected
            assert read(self.table.gpu) == self.table.np.tobytes() == self.model.tobytes()

        def teardown(self):
            if hasattr(self, "model"):
                self.upload(None)

    quick = settings(
        max_examples=20, stateful_step_count=25, deadline=None, derandomize=True, database=None
    )
    run_state_machine_as_test(Machine, settings=quick)
