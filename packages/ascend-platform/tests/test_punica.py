"""The LoRA matmuls against one adapter at a time in float64."""

import random
from types import SimpleNamespace

import pytest
import torch

from ascend_core import mismatch

SLOTS, RANK, INPUTS, OUTPUTS = 3, 8, 32, (48, 16)
IDS = [7, 2, 5]  # of the adapter in each slot


@pytest.mark.parametrize("seed", range(4))
def test_each_row_gets_its_own_adapter_only(npu, seed):
    from vllm.lora.layers import LoRAMapping

    from ascend_platform.lora import Punica

    torch.manual_seed(seed)
    chance = random.Random(seed)
    ids = tuple(chance.choices([0, *IDS], k=chance.randint(1, 12)))
    punica = Punica(16, 16, npu, lora_config=SimpleNamespace(max_loras=SLOTS))
    punica.update_metadata(LoRAMapping((5,) * 16, (5,) * 16), IDS, SLOTS + 1)  # an earlier step
    punica.update_metadata(LoRAMapping(ids, ids[::-1]), IDS, SLOTS + 1)
    x, y = torch.randn(len(ids), INPUTS).half(), torch.randn(len(ids), sum(OUTPUTS)).half()
    a = [torch.randn(SLOTS, 1, RANK, INPUTS).half() / 4 for _ in OUTPUTS]
    b = [torch.randn(SLOTS, 1, size, RANK).half() / 4 for size in OUTPUTS]
    on_x, on_a, on_b = x.to(npu), [each.to(npu) for each in a], [each.to(npu) for each in b]

    def expected(ids):
        result = y.double()
        for row, slot in ((row, IDS.index(each)) for row, each in enumerate(ids) if each):
            deltas = [q[slot, 0].double() @ p[slot, 0].double() for p, q in zip(a, b, strict=True)]
            result[row] += torch.cat(deltas) @ x[row].double()
        return result

    punica.add_lora_linear(found := y.to(npu), on_x, on_a, on_b, 1.0, OUTPUTS)
    assert mismatch(found, expected(ids)) is None

    punica.add_shrink(low := torch.zeros(2, len(ids), RANK, device=npu), on_x, on_a, 1.0)
    punica.add_expand(found := y.to(npu), low, on_b, OUTPUTS)
    assert mismatch(found, expected(ids)) is None

    punica.add_lora_logits(found := y.to(npu), on_x, on_a[0], on_b[0], 1.0)
    assert mismatch(found[:, :48], expected(ids[::-1])[:, :48]) is None

    # A classifier's whole head, which only the adapter in slot 0 replaces.
    bias, enabled = torch.randn(SLOTS, RANK).half(), torch.tensor([True, False, False])
    found, heads = y[:, :RANK].to(npu), x.double() @ a[0][0, 0].double().T + bias[0]
    punica.apply_lora_full_linear(found, on_x, on_a[0], bias.to(npu), enabled.to(npu))
    replaced = torch.tensor(ids[::-1])[:, None] == IDS[0]
    assert mismatch(found, torch.where(replaced, heads, y[:, :RANK])) is None
