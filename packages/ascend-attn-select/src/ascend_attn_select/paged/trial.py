"""Checks and times paged decode as a server runs it: replayed from a graph.

The vendor's operator takes lengths from the host, so its time includes re-binding every layer.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ascend_attn_select.devices import synchronize
from ascend_attn_select.kernels.ascend import UNLIMITED, triangle
from ascend_attn_select.paged.launch import paged_decode
from ascend_attn_select.paged.shape import DecodeShape
from ascend_attn_select.probe import noise, rows_differ
from ascend_attn_select.problem import Problem
from ascend_attn_select.reference import reference
from ascend_attn_select.structure import Structure
from ascend_attn_select.table import Entry
from ascend_attn_select.timing import race

VENDOR, TRITON = "vendor", "triton"
_LAYERS = 4  # enough for one layer's re-binding to overlap the layer before it


class Step:
    """Requests of half to all of the context, with their pages in falling order."""

    def __init__(self, shape: DecodeShape, device: torch.device) -> None:
        s = self.shape = shape
        longest = s.context + s.query_tokens
        self.lengths = [longest - (n * 7919 + 3) % (s.context // 2) for n in range(s.batch)]
        blocks = s.batch * -(-longest // s.block_size)
        cache = (blocks, s.block_size, s.kv_heads * s.head_size)
        self.query = noise((s.batch * s.query_tokens, s.heads, s.head_size), s.dtype, device, 0)
        self.keys, self.values = (noise(cache, s.dtype, device, seed) for seed in (1, 2))
        pages = torch.arange(blocks - 1, -1, -1, dtype=torch.int32, device="cpu")
        self.table = pages.view(s.batch, -1).to(device)
        self.device_lengths = torch.tensor(self.lengths, dtype=torch.int32).to(device)

    def ours(self, splits: int) -> Tensor:
        tensors = (self.query, self.keys, self.values, self.table, self.device_lengths)
        return paged_decode(*tensors, window=self.shape.window, splits=splits)

    def vendors(self) -> Tensor:
        s = self.shape
        masked = s.query_tokens > 1 or s.window is not None
        return torch.ops.npu.npu_fused_infer_attention_score_v2.default(
            self.query,
            self.keys,
            self.values,
            atten_mask=triangle(self.query.device)() if masked else None,
            actual_seq_qlen=list(accumulate([s.query_tokens] * s.batch)),
            actual_seq_kvlen=self.lengths,
            block_table=self.table,
            num_query_heads=s.heads,
            num_key_value_heads=s.kv_heads,
            softmax_scale=s.head_size**-0.5,
            pre_tokens=UNLIMITED if s.window is None else s.window - 1,
            next_tokens=UNLIMITED if s.window is None else 0,
            input_layout="TND",
            sparse_mode=4 if s.window is not None else 3 * masked,
            block_size=s.block_size,
        )[0]

    def fault(self, out: Tensor) -> str | None:
        """Compares the first and the last request with plain attention over their pages."""
        s = self.shape
        for request in {0, s.batch - 1}:
            length, size = self.lengths[request], s.head_size
            rows = slice(request * s.query_tokens, (request + 1) * s.query_tokens)
            keys, values = (
                cache.index_select(0, self.table[request]).view(-1, s.kv_heads, size)[:length]
                for cache in (self.keys, self.values)
            )
            problem = Problem(
                *(out.device, torch.float32, 1, s.heads, s.kv_heads, s.query_tokens, length),
                *(size, size, size**-0.5, "TND"),
                structure=Structure.of(
                    causal=True, window=s.window, offset=length - s.query_tokens
                ),
            )
            expected = reference(problem, self.query[rows].float(), keys, values, None)
            if fault := rows_differ(out[rows], expected):
                return fault
        return None


def run_trial(shape: DecodeShape, device: torch.device, names: list[str]) -> tuple[Entry, bool]:
    module = torch.get_device_module(device)
    replays: dict[str, Callable[[], None]] = {}

    def capture_and_check(name: str) -> str | None:
        call = step.vendors if name == VENDOR else partial(step.ours, int(name.split("/")[1]))
        call()  # compiles, which a capture cannot
        graph = module.NPUGraph() if device.type == "npu" else module.CUDAGraph()
        options = {"auto_dispatch_capture": True} if name == VENDOR else {}
        with module.graph(graph, **options):
            outs = [call() for _ in range(_LAYERS)]

        def replay() -> None:
            graph.replay()
            if name == VENDOR:
                graph.update([{"actual_seq_kvlen": step.lengths}])
            synchronize(outs[0].device)  # the next re-binding must not overtake this replay

        replay()
        replays[name] = replay
        return step.fault(outs[-1])

    with module.device(device):
        step = Step(shape, device)
        rivals = {name: partial(lambda name: replays[name](), name) for name in names}
        entry, lasting = race(device, rivals, capture_and_check)
    replays.clear()
    per_layer = {name: t and round(t / _LAYERS, 1) for name, t in entry.microseconds.items()}
    return entry._replace(microseconds=per_layer), lasting
