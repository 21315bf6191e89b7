"""The 310P's attention: write the cache, then prefill, extend and decode from it."""

import pytest
import torch
import torch_npu
from torch.nn.functional import scaled_dot_product_attention

import ascend_sim

LENGTHS, HEADS = [70, 9], {"num_heads": 4, "num_kv_heads": 2, "scale_value": 0.2}


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def tiled(mask):
    padded = torch.nn.functional.pad(mask, (0, -mask.shape[1] % 16, 0, -len(mask) % 16))
    tiles = padded.unflatten(1, (-1, 16)).transpose(0, 1)[None].contiguous()
    return torch_npu.npu_format_cast(tiles.npu(), 29)


def attend(query, key, value, duo):
    """Each operator's result, with the rows of the full causal result that it must equal."""
    shape = (4, 8, 64, 16) if duo else (4, 64, 2, 64)
    caches = [torch.full(shape, torch.nan, dtype=torch.half).npu() for _ in "kv"]
    if duo:
        caches = [torch_npu.npu_format_cast(cache, 29) for cache in caches]
    slots, table = [*range(192, 256), *range(6), *range(64, 73)], int32([[3, 0], [1, -1]]).npu()
    key, value = key.npu(), value.npu()
    torch_npu._npu_reshape_and_cache(key, value, *caches, int32(slots).npu())
    paged = {"key_cache": caches[0], "value_cache": caches[1], "block_table": table}
    paged["context_lens"] = int32(LENGTHS).npu() if duo else int32(LENGTHS)
    results = {}

    def run(name, rows, **arguments):
        out = torch.empty_like(query[rows].npu())
        getattr(torch_npu, name)(query=query[rows].npu(), out=out, **HEADS, **arguments)
        results[name] = rows, out.cpu()

    run("_npu_paged_attention", [69, 78], **paged)
    if duo:
        causal = torch.full((2048, 2048), -torch.inf, dtype=torch.half).triu(1)
        whole = {"key": key, "value": value, "seq_len": int32(LENGTHS)}
        run("_npu_flash_attention", slice(None), mask=tiled(causal[:80, :80]), **whole)
        run("_npu_flash_attention_v3", slice(None), mask=tiled(causal), **whole)
        rows, paged["seq_len"] = [67, 68, 69, 78], int32([3, 1])
        run(
            "_npu_paged_attention_splitfuse",
            rows,
            mask=tiled(causal[[67, 68, 69, 8], :80]),
            **paged,
        )
        run("_npu_paged_attention_splitfuse_v2", rows, mask=causal.clamp(-10000).npu(), **paged)
    return results


def attend_on_duo(*tensors):
    torch.npu.config.allow_internal_format = True
    return attend(*tensors, duo=True)


@pytest.mark.parametrize("chip", ["a2", pytest.param("duo", marks=pytest.mark.simulator_only)])
def test_atb_attention(ops, close, chip):
    tensors = [torch.randn(sum(LENGTHS), heads, 64).half() for heads in (4, 2, 2)]
    requests = zip(*(x.double().transpose(0, 1).split(LENGTHS, 1) for x in tensors), strict=True)
    expected = torch.cat(
        [
            scaled_dot_product_attention(*r, is_causal=True, scale=0.2, enable_gqa=True)
            for r in requests
        ],
        1,
    ).transpose(0, 1)
    duo = chip == "duo"
    results = ascend_sim.run(attend_on_duo, *tensors, chip=chip) if duo else attend(*tensors, duo)
    assert len(results) == (5 if duo else 1)
    for rows, out in results.values():
        close(out, expected[rows])
