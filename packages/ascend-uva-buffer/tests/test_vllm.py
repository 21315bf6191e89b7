"""vLLM's own pools, running on our buffer."""

import numpy as np
import pytest
import torch

from ascend_uva_buffer import UvaBuffer


def test_it_stands_in_for_vllms_buffer(npu, monkeypatch):
    buffers = pytest.importorskip("vllm.v1.worker.gpu.buffer_utils")
    monkeypatch.setattr(buffers, "is_uva_available", lambda: True)
    monkeypatch.setattr(buffers, "UvaBuffer", UvaBuffer)

    pool = buffers.UvaBufferPool(2, torch.int32)
    assert pool.copy_to_uva([1, 2]).tolist() == [1, 2]
    assert pool.copy_to_gpu(torch.arange(5)).tolist() == [0, 1, 2, 3, 4]
    chunks = [np.array([7, 8]), np.array([9])]
    assert pool.copy_chunks_to_uva(chunks, 3).tolist() == [7, 8, 9]

    backed = buffers.UvaBackedTensor(3, torch.uint64)
    backed.np[1] = 2**63
    assert backed.copy_to_uva(2).cpu().tolist() == [0, 2**63]

    # vLLM keeps this view, and only kernels write to it.
    tokens = buffers.StagedWriteTensor((2, 4), torch.int32, npu, uva_instead_of_gpu=True)
    tokens.gpu[1, 2:] = 6
    assert tokens.gpu.tolist() == [[0] * 4, [0, 0, 6, 6]]
