"""Adapters of a model whose checkpoint stores its projections fused."""

from adapters import adapter, assert_each_follows_its_adapter, base
from engines import checkpoint, engine, prompts


def test_phi3(npu, tmp_path):
    model = checkpoint(tmp_path / "model", "phi3", original_max_position_embeddings=1024)
    adapters = [
        base(model),
        adapter(model, tmp_path, 1, ["qkv_proj"], rank=4),
        adapter(model, tmp_path, 2, ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"], rank=8),
    ]
    with engine(model, enable_lora=True, max_loras=2, enforce_eager=True) as llm:
        answers = assert_each_follows_its_adapter(llm, prompts(9) * 3, adapters, [5] * 3)
    assert len(set(map(tuple, answers))) == 3
