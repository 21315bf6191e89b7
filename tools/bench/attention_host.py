"""Host time that the selector and MindIE-SD add to the operator that they call.

It runs on the simulator in timing mode, so CANN's own time is left out of every figure.

    uv pip install --no-deps --target DIR mindiesd==3.4.1
    ascend-sim --timing python tools/bench/attention_host.py --mindiesd DIR [--check]
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch_npu

import ascend_attn_select as select
from ascend_attn_select.kernels.ascend import triangle
from ascend_attn_select.selector import selector
from ascend_attn_select.table import Entry

HEADS, LENGTH, SIZE = 8, 256, 128
Calls = dict[str, Callable[[], object]]


def cases(mindie: Callable[..., object]) -> dict[str, Calls]:
    """In each, all three end in the same operator with the same tensors."""
    device = torch.device("npu", 0)
    q, k, v = (torch.empty(1, HEADS, LENGTH, SIZE, device=device).half() for _ in range(3))
    qs, ks, vs = (each.view(1, LENGTH, HEADS, SIZE) for each in (q, k, v))
    qt, kt, vt = qs[0], ks[0], vs[0]
    mask = torch.empty(LENGTH, LENGTH, dtype=torch.bool, device=device)
    fixed, scale, offsets = triangle(device)(), SIZE**-0.5, [0, 100, LENGTH]
    operator = torch_npu.npu_fusion_attention
    manual = {"opt_mode": "manual", "op_type": "fused_attn_score", "layout": "BSND"}
    return {
        "attention_forward": {
            "direct": lambda: operator(q, k, v, HEADS, "BNSD", scale=scale)[0],
            "ours": lambda: select.attention_forward(q, k, v, head_first=True),
            "MindIE-SD": lambda: mindie(q, k, v, head_first=True),
        },
        "attention_forward, manual": {
            "direct": lambda: operator(qs, ks, vs, HEADS, "BSND", scale=scale)[0],
            "ours": lambda: select.attention_forward(qs, ks, vs, **manual),  # type: ignore[arg-type]
            "MindIE-SD": lambda: mindie(qs, ks, vs, **manual),
        },
        "attention_forward, mask": {
            "direct": lambda: operator(
                q, k, v, HEADS, "BNSD", None, None, ~mask, scale, inner_precise=2
            )[0],
            "ours": lambda: select.attention_forward(q, k, v, mask, head_first=True),
            "MindIE-SD": lambda: mindie(q, k, v, mask, head_first=True),
        },
        "scaled_dot_product_attention": {
            "direct": lambda: operator(q, k, v, HEADS, "BNSD", scale=scale)[0],
            "ours": lambda: select.scaled_dot_product_attention(q, k, v),
        },
        "the same, causal": {
            "direct": lambda: operator(
                q, k, v, HEADS, "BNSD", None, None, fixed, scale, sparse_mode=2
            )[0],
            "ours": lambda: select.scaled_dot_product_attention(q, k, v, is_causal=True),
        },
        "packed_attention": {
            "direct": lambda: operator(
                *(qt, kt, vt, HEADS, "TND"),
                scale=scale,
                actual_seq_qlen=offsets[1:],
                actual_seq_kvlen=offsets[1:],
            )[0],
            "ours": lambda: select.packed_attention(qt, kt, vt, offsets),
        },
    }


def pin_choices(all_calls: list[Calls], table: Path) -> None:
    """Timings and results mean nothing here, so both sides get the same winner written in."""
    from mindiesd.layers.flash_attn import attention_func

    offered = attention_func.get_test_func_lists
    attention_func.get_test_func_lists = lambda *args: [
        each for each in offered(*args) if each[:2] == ["fused_attn_score", "BNSD"]
    ]
    select.configure(table=table)
    for calls in all_calls:
        for call in calls.values():
            call()
    pins = {
        name: {
            key: Entry(f"fused_attn_score/{'TND' if 'TND' in key else 'BNSD'}", {}, {})
            for key in entries
        }
        for name, entries in selector().table.machines.items()
    }
    table.unlink()
    selector().table.add(pins)
    select.configure(table=table)


def added_microseconds(calls: Calls) -> dict[str, float]:
    """From short, interleaved rounds. The quickest tenth shows the cost without other programs."""
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1000):
        for name, call in calls.items():
            began = time.thread_time_ns()
            for _ in range(20):
                call()
            rounds[name].append((time.thread_time_ns() - began) / 20e3)
    quiet = {name: median(sorted(times)[:100]) for name, times in rounds.items()}
    return {name: each - quiet["direct"] for name, each in quiet.items()} | {
        "direct": quiet["direct"]
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mindiesd", required=True, help="the folder it was installed into")
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    args = parser.parse_args()
    sys.path.append(args.mindiesd)
    os.environ["MINDIESD_PLUGIN_VARIANT"] = "torch213"  # it refuses torch 2.14 otherwise
    os.environ["ASCEND_TRITON_KERNELS"] = "off"
    from mindiesd import attention_forward

    logging.getLogger("ascend_attn_select").setLevel(logging.ERROR)  # all results are garbage
    missed = False
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        all_cases = cases(attention_forward)
        pin_choices(list(all_cases.values()), Path(folder, "table.json"))
        print(f"{'microseconds':30}{'operator':>9}{'we add':>8}{'MindIE-SD adds':>16}")
        for name, calls in all_cases.items():
            times = added_microseconds(calls)
            ours, theirs = times["ours"], times.get("MindIE-SD")
            peer = "" if theirs is None else f"{theirs:16.1f}"
            print(f"{name:30}{times['direct']:9.1f}{ours:8.1f}{peer}")
            missed |= ours > 5 or (theirs is not None and ours > theirs / 2)
    return int(args.check and missed)


if __name__ == "__main__":
    sys.exit(main())
