"""Our Triton kernels: their own samples, and the offline compile check for Ascend chips."""

import pytest
import torch

from ascend_attn_select.conformance import check_kernel
from ascend_attn_select.kernels import triton_spans
from ascend_attn_select.paged import triton_kernels
from ascend_attn_select.proof import find_difference
from ascend_core.samples import find_fault

KERNELS = (
    triton_kernels.attend_pages,
    triton_kernels.merge_splits,
    triton_spans.attend_spans,
    find_difference,
)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.source.__name__)
def test_the_source_matches_its_reference(accelerator, monkeypatch, kernel):
    monkeypatch.delattr(kernel.jit, "torch_reference")
    assert find_fault(kernel, accelerator) == ""


@pytest.mark.simulator_only
def test_the_structured_source_conforms_in_the_interpreter(npu, monkeypatch):
    monkeypatch.delattr(triton_spans.attend_spans.jit, "torch_reference")
    results = check_kernel(triton_spans.TRITON_SPANS, npu)
    assert len(results) > 15
    assert [(each.problem.key, each.fault) for each in results if each.fault] == []


@pytest.mark.parametrize(
    ("chip", "heads", "kv_heads", "size", "queries", "splits"),
    [
        ("a2", 16, 8, 128, 1, 1),  # Qwen3-0.6B
        ("a2", 64, 4, 128, 4, 4),  # Qwen3-235B with three drafts: the largest tiles
        ("a2", 16, 8, 256, 1, 1),  # Gemma
        ("a3", 28, 4, 128, 1, 4),  # Qwen2.5-7B
        ("a5", 32, 8, 64, 1, 4),  # Llama 3.2 1B
    ],
)
def test_paged_decode_compiles_for_ascend(chip, heads, kv_heads, size, queries, splits):
    check = pytest.importorskip("ascend_sim.triton_check").check
    query = torch.empty(queries, heads, size, dtype=torch.bfloat16)
    cache, table = query.new_empty(1, 128, kv_heads * size), torch.empty(1, 8, dtype=torch.int32)
    out = torch.empty(splits, *query.shape) if splits > 1 else query
    log_sums = out[..., 0].contiguous() if splits > 1 else None
    launch = triton_kernels.attend_launch(
        query, cache, cache, table, table[0], out, log_sums, 0.1, 4096
    )
    check(triton_kernels.attend_pages.jit, *launch.args, chips=[chip], **launch.kwargs)
    if splits > 1:
        launch = triton_kernels.merge_launch(out, log_sums, query)
        check(triton_kernels.merge_splits.jit, *launch.args, chips=[chip], **launch.kwargs)


@pytest.mark.parametrize(
    ("kernel", "sample"),
    [(triton_spans.attend_spans, 0), (find_difference, 0), (find_difference, -1)],
)
def test_the_mask_kernels_compile_for_ascend(kernel, sample):
    check = pytest.importorskip("ascend_sim.triton_check").check
    launch = list(kernel.samples())[sample]
    check(kernel.jit, *launch.args, chips=["a2"], **launch.kwargs)
