"""The Triton paged decode kernel on a CUDA GPU: KV bandwidth beside a copy and torch's kernels.

torch gets contiguous keys of equal length, which is the easier job. All are replayed from graphs.

    python tools/bench/attention_decode.py [--check]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ascend_attn_select
from ascend_attn_select.paged import DecodeShape, choose_decode, paged_decode

LARGE_BYTES = 256 << 20
CALLS = 8
# heads, KV heads, head size, block size, batch, query tokens, context
SHAPES = (
    (16, 8, 128, 128, 1, 1, 1024),
    (32, 8, 128, 128, 1, 1, 32768),
    (32, 8, 128, 128, 32, 1, 4096),
    (32, 8, 128, 128, 32, 4, 4096),
    (16, 8, 128, 128, 256, 1, 2048),
    (28, 4, 128, 128, 8, 1, 32768),
    (8, 1, 128, 128, 128, 1, 8192),
    (32, 8, 64, 128, 64, 1, 4096),
    (16, 8, 256, 128, 24, 1, 3072),
)


def microseconds(call: Callable[[], object]) -> float:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    times = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / CALLS)
    return median(times)


def measure(s: DecodeShape, device: torch.device) -> tuple[int, float, float]:
    """Splits, our time, and that of torch's fastest kernel."""
    randn = partial(torch.randn, dtype=s.dtype, device=device)
    blocks = s.batch * s.context // s.block_size
    query = randn(s.batch * s.query_tokens, s.heads, s.head_size)
    keys, values = randn(2, blocks, s.block_size, s.kv_heads * s.head_size)
    table = torch.randperm(blocks, dtype=torch.int32, device=device).view(s.batch, -1)
    lengths = torch.full((s.batch,), s.context, dtype=torch.int32, device=device)
    choice = choose_decode(s, device)
    assert choice.kernel == "triton", choice.reason
    ours = partial(paged_decode, query, keys, values, table, lengths, splits=choice.splits)

    def by_head(tensor: torch.Tensor, heads: int) -> torch.Tensor:
        return tensor.view(s.batch, -1, heads, s.head_size).transpose(1, 2).contiguous()

    dense = (
        by_head(query, s.heads),
        by_head(keys[table], s.kv_heads),
        by_head(values[table], s.kv_heads),
    )
    torchs = partial(scaled_dot_product_attention, *dense, enable_gqa=True)
    # Only the last query token sees every key.
    torch.testing.assert_close(
        by_head(ours(), s.heads)[:, :, -1], torchs()[:, :, -1], atol=2e-3, rtol=2e-2
    )
    rivals = [microseconds(torchs)]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        rivals.append(microseconds(torchs))
    return choice.splits, microseconds(ours), min(rivals)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail below 70%% at a large size")
    args = parser.parse_args()
    device = torch.device("cuda", 0)
    source, target = torch.empty(2, 1 << 30, dtype=torch.uint8, device=device)
    # The driver's copy, and one made by a kernel; the faster counts.
    words = source.view(torch.int32), target.view(torch.int32)
    copies = partial(target.copy_, source), partial(torch.add, words[0], 0, out=words[1])
    copy_rate = 2 * source.nbytes / min(map(microseconds, copies))
    print(f"{torch.cuda.get_device_name(device)}: a copy moves {copy_rate / 1e6:.2f} TB/s")
    print("heads/KV size batch tokens context   KV MiB splits  ours us  of copy  torch us")
    worst = 1.0
    with tempfile.TemporaryDirectory() as folder:
        ascend_attn_select.configure(table=Path(folder, "table.json"))
        for s in (DecodeShape(torch.bfloat16, *sizes) for sizes in SHAPES):
            splits, ours, torchs = measure(s, device)
            read = 2 * s.batch * s.context * s.kv_heads * s.head_size * s.dtype.itemsize
            share = read / ours / copy_rate
            worst = min(worst, share) if read >= LARGE_BYTES else worst
            print(
                f"{s.heads:5}/{s.kv_heads:<2}{s.head_size:5}{s.batch:6}{s.query_tokens:7}"
                f"{s.context:8}{read >> 20:9}{splits:7}{ours:9.1f}{share:9.0%}{torchs:10.1f}",
                flush=True,
            )
    return int(args.check and worst < 0.7)


if __name__ == "__main__":
    sys.exit(main())
