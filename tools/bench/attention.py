"""The selector against torch's default attention, over 24 layers that share one mask tensor.

Every pass gets a new mask and pays for analysing it. Where a case's lengths are drawn, they are
drawn anew for each pass. Tuning happens before the timed passes, into a temporary table.

    python tools/bench/attention.py [--device cuda] [--check]
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as default_attention

import ascend_attn_select as select
from ascend_attn_select import Structure
from ascend_attn_select.routing import forget_masks

LAYERS = 24


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, int, int, int, int, int]  # batch, heads, KV heads, queries, keys, head size
    mask: str = "none"
    real: tuple[float, float] = (1, 1)  # the least and greatest share of keys that are not padding
    window: int | None = None
    by_token: bool = False  # transposed views of [batch, tokens, heads, size], as models pass


BASELINES = (
    Case("image DiT", (1, 24, 24, 4608, 4608, 128)),
    Case("UNet", (2, 10, 10, 4096, 4096, 64)),
    Case("video DiT", (1, 12, 12, 32760, 32760, 128)),
    Case("decode", (32, 32, 8, 1, 4096, 128)),
    Case("image DiT, all true", (1, 24, 24, 4352, 4352, 128), "padded"),
    Case("video DiT, 1% padded", (1, 24, 24, 16640, 16640, 128), "padded", (0.99, 0.99)),
    Case("cross attention, 80% padded", (2, 16, 16, 4096, 300, 72), "padded", (0.2, 0.2)),
    Case("encoder, ragged", (32, 12, 12, 512, 512, 64), "padded", (0.1, 1)),
    Case("prefill, causal", (1, 32, 8, 4096, 4096, 128), "causal"),
    Case("prefill, window", (1, 32, 8, 8192, 8192, 128), "causal", window=1024),
    Case("decode, ragged", (32, 32, 8, 1, 4096, 128), "padded", (0.1, 1)),
)
OTHERS = (
    Case("tiny", (1, 8, 8, 64, 64, 64)),
    Case("ViT", (64, 16, 16, 257, 257, 64), by_token=True),
    Case("prefill, flag", (2, 28, 4, 3000, 3000, 128), "flag", by_token=True),
    Case("tiny, causal", (1, 8, 8, 128, 128, 64), "causal"),
    Case("no structure", (2, 16, 16, 1024, 1024, 64), "random"),
    Case("batch prefill, left", (8, 28, 4, 2048, 2048, 128), "causal left", (0.2, 1), None, True),
    Case("batch prefill, right", (4, 32, 8, 3072, 3072, 128), "causal", (0.3, 1), None, True),
    Case("chunked prefill", (1, 32, 8, 2048, 10240, 128), "causal"),
    Case("static cache decode", (16, 32, 8, 1, 16384, 128), "padded", (0.05, 0.3)),
    Case("local encoder", (4, 16, 16, 4096, 4096, 64), "padded", (1, 1), 129, True),
    Case("text then image", (1, 24, 24, 4608, 4608, 128), "gap", (0.9, 0.92), None, True),
    Case("additive causal", (2, 16, 16, 2048, 2048, 128), "causal additive"),
    Case("long encoder, ragged", (8, 16, 16, 4096, 4096, 64), "padded", (0.1, 1), None, True),
)


def make_mask(case: Case, rng: random.Random, device: torch.device) -> Tensor | None:
    batch, _, _, q_len, kv_len, _ = case.sizes
    if case.mask in ("none", "flag"):
        return None
    if case.mask == "random":
        return torch.rand(batch, 1, q_len, kv_len, device=device) < 0.7
    lengths = [round(kv_len * rng.uniform(*case.real)) for _ in range(batch)]
    structure = Structure.of(
        key_lengths=lengths,
        key_starts=[kv_len - n for n in lengths] if "left" in case.mask else None,
        causal="causal" in case.mask,
        window=case.window,
        offset=kv_len - q_len,
    )
    if case.mask == "gap":
        image = kv_len // 9
        structure = Structure(tuple(((0, image - kv_len + n), (image, kv_len)) for n in lengths))
    mask = structure.to_mask(q_len, kv_len, device)
    if "additive" in case.mask:
        return torch.zeros_like(mask, dtype=torch.bfloat16).masked_fill(~mask, -torch.inf)
    return mask


def time_case(case: Case, device: torch.device, passes: int) -> dict[str, float]:
    """Microseconds per layer."""
    batch, heads, kv_heads, q_len, kv_len, size = case.sizes

    def tensor(count: int, length: int) -> Tensor:
        make = partial(torch.randn, dtype=torch.bfloat16, device=device)
        if case.by_token:
            return make(batch, length, count, size).transpose(1, 2)
        return make(batch, count, length, size)

    tensors = tensor(heads, q_len), tensor(kv_heads, kv_len), tensor(kv_heads, kv_len)
    causal, grouped = case.mask == "flag", heads != kv_heads
    synchronize = torch.get_device_module(device).synchronize

    def layers(attention: Callable[..., Tensor], mask: Any) -> Tensor:
        for _ in range(LAYERS):
            out = attention(*tensors, mask, is_causal=causal, enable_gqa=grouped)
        return out

    ours = partial(layers, select.scaled_dot_product_attention)
    rivals: dict[str, Callable[[Any], Tensor]] = {
        "torch": partial(layers, default_attention),
        "ours": ours,
    }
    if case.mask not in ("none", "flag", "random"):
        rivals["structure"] = lambda mask: ours(select.analyse_mask(mask))
    times: dict[str, list[float]] = {name: [] for name in rivals}
    rng = random.Random(0)
    for number in range(passes + passes // 2):
        mask, outs = make_mask(case, rng, device), {}
        for name in rng.sample(list(rivals), len(rivals)):
            forget_masks()
            synchronize()
            began = time.perf_counter()
            outs[name] = rivals[name](mask)
            synchronize()
            if number >= passes // 2:
                times[name].append((time.perf_counter() - began) * 1e6 / LAYERS)
        for out in outs.values():
            # Rows without keys are left out: not all of torch's kernels give zeros there.
            seen = out.any(-1)
            torch.testing.assert_close(out[seen], outs["torch"][seen], atol=0.03, rtol=0.03)
    return {name: median(each) for name, each in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", default="", help="the cases whose name has this text")
    parser.add_argument("--table", type=Path, help="keep the tuned table here")
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    args = parser.parse_args()
    device = torch.device(args.device)
    print(f"{'us per layer':30}{'torch':>9}{'ours':>9}{'gain':>7}{'Structure':>11}{'gain':>7}")
    gains: dict[Case, tuple[float, float]] = {}
    slower = []
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        select.configure(table=args.table or Path(folder, "table.json"))
        for case in (each for each in BASELINES + OTHERS if args.only in each.name):
            long = case.sizes[3] > 10000
            times = time_case(case, device, passes=4 if long else 14)
            default, ours = times["torch"], times["ours"]
            passed = times.get("structure", ours)
            print(
                f"{case.name:30}{default:9.1f}{ours:9.1f}{default / ours:7.2f}"
                f"{passed:11.1f}{default / passed:7.2f}",
                flush=True,
            )
            if case.mask not in ("none", "flag"):
                gains[case] = default / ours, default / passed
            if default / ours < 0.97 and ours - default > 5:
                slower.append(case.name)
    overall = 2.0
    for label, cases in (("baseline", BASELINES), ("other", OTHERS), ("all", BASELINES + OTHERS)):
        if chosen := [gains[case] for case in cases if case in gains]:
            overall, structured = map(geometric_mean, zip(*chosen, strict=True))
            print(
                f"Geometric mean, {label} masked cases: {overall:.2f}, Structure {structured:.2f}"
            )
    print(f"Below 0.97x and over 5 us slower: {', '.join(slower) or 'none'}")
    return int(args.check and (overall < 2 or bool(slower)))


if __name__ == "__main__":
    sys.exit(main())
