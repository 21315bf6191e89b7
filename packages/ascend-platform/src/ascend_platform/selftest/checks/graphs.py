"""Graph replay and host buffers, where a fault would be silent and depend on timing."""

import torch
from torch_npu import npu

from ascend_platform.graphs import Graph
from ascend_platform.selftest.checks import CHAINED, NPU, Checks, random, same
from ascend_platform.selftest.checks.attention import Paged, metadata
from ascend_uva_buffer import UvaBuffer, UvaTable

CHECKS = Checks()


@CHECKS.add("graph replay with new inputs")
def _replay(dtype: torch.dtype) -> None:
    (inputs, weight), (plain, plain_weight) = random(dtype, (3, 8, 256), (256, 256))
    x, graph = inputs[0].clone(), Graph()
    with npu.graph(graph):
        y = (x @ weight).relu() + x
    for new, values in zip(inputs, plain, strict=True):
        x.copy_(new)
        graph.replay()
        same(y, (values @ plain_weight).relu() + values, CHAINED)


@CHECKS.add("graph replay of attention with new lengths")
def _replay_attention(dtype: torch.dtype) -> None:
    paged, step, graph = Paged(dtype, [1, 1, 1]), metadata([1, 1, 1], [1, 1, 1]), Graph()
    paged.attend(step)
    with npu.graph(graph):
        output = paged.attend(step)
    steps = [[127, 300, 1], [128, 301, 2], [129, 302, 3], [384, 5, 200]]
    uploads, outputs = torch.tensor(steps, dtype=torch.int32, device=NPU), []
    for lengths, uploaded in zip(steps, uploads, strict=True):  # with no wait between them
        step.lengths.values = lengths
        step.seq_lens.copy_(uploaded)
        graph.replay()
        outputs.append(output.clone())
    for lengths, result in zip(steps, outputs, strict=True):
        paged.judge(result, lengths)


@CHECKS.add("host buffers, written whole and in cells")
def _buffers(_: torch.dtype) -> None:
    buffer, table = UvaBuffer(4096, torch.int32), UvaTable((512, 1024), torch.int32)
    for step in range(1, 4):
        buffer.np[:] = step
        table[[step, 500], [7, step]] = [step, -step]
        same(buffer.uva() + 0, torch.full((4096,), step))
        same(table.uva() + 0, torch.from_numpy(table[:].copy()))
