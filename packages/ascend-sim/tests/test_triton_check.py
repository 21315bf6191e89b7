import os

import pytest
import torch

from ascend_sim import triton_check

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def normalise(x, out, stride, epsilon, WIDTH: tl.constexpr):
    places = tl.program_id(0) * stride + tl.arange(0, WIDTH)
    row = tl.load(x + places).to(tl.float32)
    tl.store(out + places, row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon))


def check(width, dtype=torch.bfloat16, **options):
    x = torch.empty(16, dtype=dtype)
    triton_check.check(normalise, x, x, width, 1e-6, WIDTH=width, **options)


def test_a_sound_kernel_passes_on_every_chip_and_leaves_no_trace():
    before = dict(os.environ)
    check(4096, num_warps=4)
    assert dict(os.environ) == before


@pytest.mark.parametrize("chip", triton_check.TARGETS)
def test_a_row_too_wide_for_the_unified_buffer_fails(chip):
    with pytest.raises(triton_check.CompileError, match=f"(?s)normalise .* {chip}.*ub overflow"):
        check(131072, chips=[chip])


def test_float64_fails_in_the_front_end():
    with pytest.raises(triton_check.CompileError, match=r"fp64|float64"):
        check(128, torch.float64)


def test_a_chip_without_triton_is_refused():
    with pytest.raises(ValueError, match="no target for 'duo'"):
        check(128, chips=["duo"])
