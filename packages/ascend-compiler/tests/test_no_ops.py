import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


def assign_to_itself(x):
    x[:2] = x[:2]
    return x.copy_(x)


@pytest.mark.parametrize(
    ("function", "removed", "kernels"),
    [
        (lambda x: x.view(-1, 4).expand(4, 4)[0:9].to(x.dtype).sin(), {"no-op view"}, 1),
        (lambda x: x.flatten().unsqueeze(0).view(4, 4).sin(), {"no-op view"}, 1),
        (lambda x: x.transpose(0, 1).permute(1, 0).sin(), {"no-op view"}, 1),
        (lambda x: x.clone().sin(), {"no-op clone"}, 1),
        (lambda x: (x.sin() * 1.0).clone(), {"no-op clone"}, 1),
        (assign_to_itself, {"self-copy"}, 0),
        (lambda x: x.clone(), set(), 1),
        (lambda x: (y := x.sin(), y.clone()), set(), 2),
        (lambda x: x.clone() + x.zero_(), set(), 3),
        (lambda x: x[:2].copy_(x[2:]), set(), 1),
        (lambda x: x.sin().view(4, 4).t_(), set(), 2),
        (lambda x: x.sin()[0].clone(), set(), 2),
    ],
)
def test_what_is_removed(compare, function, removed, kernels):
    report = compare(function, torch.randn(4, 4))
    assert set(report.fired) == removed
    assert report.kernels_after == kernels


def test_a_clone_stays_when_it_resolves_a_conjugate():
    def function(x):
        return torch.view_as_real(x.conj().clone()).sin()

    x = torch.randn(3, dtype=torch.complex64)
    assert torch.equal(torch.compile(function, backend="ascend")(x), function(x))


def test_a_clone_stays_when_another_input_is_written(npu):
    def function(x, y):
        before = x.clone()
        y.zero_()
        return before + 1

    compiled = torch.compile(function, backend="ascend")
    compiled(torch.ones(2, device=npu), torch.ones(2, device=npu))
    shared = torch.ones(2, device=npu)
    assert compiled(shared, shared[:]).tolist() == [2, 2]


STEPS = {
    "clone": lambda a, b: a.clone(),
    "times one": lambda a, b: a * 1,
    "view": lambda a, b: a.reshape(-1).reshape(4, 4),
    "transpose": lambda a, b: a.transpose(0, 1),
    "slice": lambda a, b: a[0:4],
    "cast": lambda a, b: a.to(torch.float32),
    "contiguous": lambda a, b: a.contiguous(),
    "scale": lambda a, b: a * 0.5,
    "add": lambda a, b: a + b,
    "sin": lambda a, b: a.sin(),
    "scale in place": lambda a, b: a.mul_(1.5),
    "add in place": lambda a, b: a.add_(b.cos()),
    "write a row": lambda a, b: (a[1].fill_(7), a)[1],
}


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 3), st.integers(1, 9)),
        min_size=3,
        max_size=9,
    ),
    returned=st.lists(st.integers(1, 5), min_size=1, max_size=3),
)
def test_random_programs_of_views_copies_and_writes(compare, steps, returned):
    def program(x, y):
        values = [x, y]
        for name, a, b in steps:
            values.append(STEPS[name](values[-a % len(values)], values[-b % len(values)]))
        return [values[-index] for index in returned]

    compare(program, torch.randn(4, 4), torch.randn(4, 4))


def test_nothing_is_fused_where_memory_is_read_by_strides(fired):
    def function(q, k, cos, sin):
        q, k = (x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin for x in (q, k))
        return q.as_strided((40,), (1,)).sin(), k

    assert fired(function, *torch.randn(2, 2, 4, 3, 16), *torch.randn(2, 3, 16)) == {}
