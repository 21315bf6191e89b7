import sys
from types import SimpleNamespace

import pytest
import torch

from ascend_torchair_models.metadata import BatchMetadata
from ascend_torchair_models.streams import stream_switch, wait_tensor

ND, NZ = 2, 29


def test_outside_a_graph_nothing_is_padded():
    batch = BatchMetadata(2, 2, 1, [1, 2])
    assert (batch.graph_pad_size, batch.mask) == (-1, None)


def test_a_graphs_batch_covers_drafts_and_padding():
    mask = torch.ones(1)
    batch = BatchMetadata.for_graph(2, 3, 4, mask)
    assert (batch.num_reqs, batch.num_actual_tokens, batch.graph_pad_size) == (2, 6, 6)
    assert batch.actual_seq_lengths_q == [3, 6, 9, 12]
    assert batch.mask is batch.spec_attn_mask is mask and batch.attn_mask is None
    assert BatchMetadata.for_graph(2, 1, 2, mask).attn_mask is mask
    with pytest.raises(ValueError, match="cannot hold 5"):
        BatchMetadata.for_graph(5, 1, 4)


@pytest.mark.parametrize(
    ("place", "switch"), [("scope", "npu_stream_switch"), ("ops", "NpuStreamSwitch")]
)
def test_stream_helpers_are_found_in_either_place(npu, monkeypatch, place, switch):
    helpers = {switch: lambda *given: given, "npu_wait_tensor": lambda *given: given}
    release = SimpleNamespace(**{place: SimpleNamespace(**helpers)})
    monkeypatch.setitem(sys.modules, "torchair", release)
    assert stream_switch("side", 3) == ("side", 3)
    assert wait_tensor("x", "dependency") == ("x", "dependency")


def test_experts_are_cast_weight_by_weight(npu):
    import torch_npu
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    from ascend_platform.quantisation.packing import to_nz
    from ascend_torchair_models.weight_format import cast_experts

    values, layers = torch.randn(2, 32, 32).half(), []
    for _ in range(2):
        layers.append(layer := object.__new__(RoutedExperts))
        torch.nn.Module.__init__(layer)
        for name in ("w13_weight", "w2_weight"):
            layer.register_parameter(name, torch.nn.Parameter(values.to(npu), False))
    layers[0].w13_weight.data = to_nz(layers[0].w13_weight.data)
    model, done = torch.nn.Sequential(*layers), layers[0].w13_weight.data_ptr()
    assert [cast_experts(model, NZ), cast_experts(model, NZ)] == [3, 0]
    assert layers[0].w13_weight.data_ptr() == done
    assert [torch_npu.get_npu_format(weight) for weight in model.parameters()] == [NZ] * 4
    assert cast_experts(model, ND) == 4
    assert all(torch.equal(weight.cpu(), values) for weight in model.parameters())
