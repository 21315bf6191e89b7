"""Outside code, unchanged: transformers generating on "npu"."""

import pytest
import torch

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_generation_matches_the_cpu(npu, attention):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=2048,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        attn_implementation=attention,
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model, prompts = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 256, (2, 9))
    mask = torch.ones_like(prompts)
    mask[0, :4] = 0

    def generate(device, **options):
        inputs = {"input_ids": prompts.to(device), "attention_mask": mask.to(device)}
        return model.to(device).generate(**inputs, max_new_tokens=12, pad_token_id=0, **options)

    expected = generate("cpu").tolist()
    assert generate(npu).tolist() == expected
    assert generate(npu, do_sample=True, top_k=1, top_p=0.9).tolist() == expected
