import pytest
import torch
from torch.utils._pytree import tree_map_only


class Operators:
    """`ops.npu_x(...)` calls torch_npu's operator on uploaded copies and downloads the results."""

    def __getattr__(self, name):
        import torch_npu

        def call(*args, **kwargs):
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.npu(), (args, kwargs))
            results = getattr(torch_npu, name)(*args, **kwargs)
            return tree_map_only(torch.Tensor, lambda x: x.cpu(), results)

        return call


@pytest.fixture
def ops(npu):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield Operators()


@pytest.fixture
def close():
    """Compare with a more precise result, to two roundings of the actual dtype at its scale."""

    def compare(actual, expected, roundings=2):
        precision = max(torch.finfo(actual.dtype).eps, 1e-5) * roundings
        expected = expected.double()
        floor = precision * float(expected.abs().mean())
        torch.testing.assert_close(actual.double(), expected, rtol=precision, atol=floor)

    return compare


@pytest.fixture
def nz(npu):
    """Upload a weight in FRACTAL_NZ format."""
    import torch_npu

    before = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT")
    torch.npu.config.allow_internal_format = True
    yield lambda weight: torch_npu.npu_format_cast(weight.npu(), 29)
    torch.npu.config.allow_internal_format = before == b"enable"
