import os

import pytest
import torch

import ascend_attn_select
from ascend_attn_select import selector
from ascend_attn_select.kernels.triton_spans import attend_spans
from ascend_attn_select.paged.triton_kernels import attend_pages, merge_splits
from ascend_attn_select.proof import find_difference


@pytest.fixture(autouse=True)
def table_path(tmp_path):
    """Each test gets its own table, default settings and the built-in kernels."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("ASCEND_ATTN", "MINDIE"))]:
            patch.delenv(name)
        patch.setenv("ASCEND_ATTN_TABLE", str(tmp_path / "table.json"))
        # The check in a child process takes seconds, and has a test of its own.
        patch.setenv("ASCEND_TRITON_KERNELS", "on")
        for kernel in (attend_spans, attend_pages, merge_splits, find_difference):
            patch.setattr(kernel, "_usable", {})
        patch.setattr(selector, "_kernels", list(selector._kernels))
        patch.setattr(selector, "_selector", None)
        ascend_attn_select.configure()
        torch.manual_seed(0)
        yield tmp_path / "table.json"
        ascend_attn_select.configure()


@pytest.fixture
def accelerator(request):
    return torch.device("cuda", 0) if torch.cuda.is_available() else request.getfixturevalue("npu")


@pytest.fixture(params=["cpu", "accelerator"])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("accelerator")


@pytest.fixture
def qkv():
    def make(device="cpu", batch=2, heads=4, kv_heads=4, q_len=24, kv_len=24, size=64, dtype=None):
        dtype = dtype or (torch.float32 if str(device) == "cpu" else torch.float16)
        shapes = [(batch, heads, q_len, size), *[(batch, kv_heads, kv_len, size)] * 2]
        return [torch.randn(shape).to(dtype).to(device) for shape in shapes]

    return make


@pytest.fixture
def assert_attention():
    """Compares with torch in float64 on the CPU."""

    def check(out, query, key, value, mask=None, **options):
        wide = [each.detach().cpu().double() for each in (query, key, value)]
        if mask is not None:
            mask = mask.cpu() if mask.dtype == torch.bool else mask.cpu().double()
        expected = torch.nn.functional.scaled_dot_product_attention(*wide, mask, **options)
        tolerance = max(4 * torch.finfo(query.dtype).eps, 1e-5)
        assert out.dtype == query.dtype
        torch.testing.assert_close(out.cpu().double(), expected, atol=tolerance, rtol=tolerance)

    return check


@pytest.fixture
def toy_kernel():
    """Registers a CPU kernel that counts its calls; `spoil` may change its result or raise."""

    def register(name, spoil=lambda out: out, **traits):
        calls = []

        def bind(problem):
            def run(query, key, value, mask):
                calls.append(key.shape)
                attention = torch.nn.functional.scaled_dot_product_attention
                return spoil(attention(query, key, value, mask, scale=problem.scale))

            return run

        traits = {"dtypes": (torch.float32,)} | traits
        ascend_attn_select.register_kernel(ascend_attn_select.Kernel(name, bind, **traits))
        return calls

    return register
