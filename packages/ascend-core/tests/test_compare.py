import pytest
import torch

from ascend_core import mismatch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3])
def test_rounding_passes_and_one_wrong_value_does_not(dtype, size):
    exact = torch.randn(50, 20, generator=torch.Generator().manual_seed(0)).double() * size
    rounded = exact.to(dtype)
    assert mismatch(rounded, exact) is None
    for wrong in (float("nan"), float("inf"), rounded[3, 4] + size / 2):
        spoilt = rounded.clone()
        spoilt[3, 4] = wrong
        assert mismatch(spoilt, exact).startswith("1 of 1000 values differ, the first at [3, 4]")


def test_integers_are_exact_but_quantised_values_may_round():
    values = torch.arange(5)
    assert mismatch(values + 1, values)
    assert mismatch((values + 1).to(torch.int8), values) is None
    assert mismatch((values + 2).to(torch.int8), values)
    assert "shape" in mismatch(values[None], values)
