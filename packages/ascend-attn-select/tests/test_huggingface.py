import copy
import inspect

import pytest
import torch

from ascend_attn_select import (
    ParametersInvalid,
    configure,
    register_with_transformers,
    use_in_diffusers,
)
from ascend_attn_select.plans import plan_for

PADDING = torch.tensor([[0] * 5 + [1] * 7, [1] * 12])


@pytest.fixture
def implementation(monkeypatch):
    transformers = pytest.importorskip("transformers")
    for registry in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        monkeypatch.setattr(registry, "_global_mapping", dict(registry._global_mapping))
    return register_with_transformers()


def test_qwen3_generates_the_same_tokens(device, implementation):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    configure(mode="runtime" if device.type == "cpu" else "static")
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    windows = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    config = Qwen3Config(
        vocab_size=99, hidden_size=32, intermediate_size=32, num_hidden_layers=2, **sizes, **windows
    )
    model, tokens, results = Qwen3ForCausalLM(config).eval(), torch.randint(99, (2, 12)), []
    for name, where in (("eager", "cpu"), (implementation, device)):
        model.to(where).set_attn_implementation(name)
        result = model.generate(
            tokens.to(where),
            attention_mask=PADDING.to(where),
            max_new_tokens=3,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        with torch.no_grad():
            unmasked = model(tokens.to(where)).logits
        results.append([each.cpu() for each in (result.sequences, *result.logits, unmasked)])
    assert plan_for.cache_info().currsize
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_t5_keeps_its_position_bias(implementation):
    from transformers import T5Config, T5Model

    config = T5Config(vocab_size=99, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    tokens, results = torch.randint(99, (2, 12)), []
    for name in ("eager", implementation):
        torch.manual_seed(0)
        model = T5Model._from_config(copy.deepcopy(config), attn_implementation=name).eval()
        with torch.no_grad():
            results.append(model(tokens, PADDING, decoder_input_ids=tokens).last_hidden_state)
    assert plan_for.cache_info().currsize
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def qwen_image(diffusers):
    """Goes through diffusers' dispatcher."""
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=(8, 4, 4),
    )
    return model, {
        "hidden_states": torch.randn(2, 16, 64),
        "encoder_hidden_states": torch.randn(2, 12, 16),
        "encoder_hidden_states_mask": PADDING.flip(1).bool(),
        "timestep": torch.tensor([0.5, 0.5]),
        "img_shapes": [[(1, 4, 4)]] * 2,
    }


def pixart(diffusers):
    """Calls torch itself, with an additive mask."""
    model = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=1,
        cross_attention_dim=32,
        sample_size=4,
        caption_channels=16,
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 4, 4),
        "timestep": torch.tensor([1, 1]),
        "encoder_hidden_states": torch.randn(2, 12, 16),
        "encoder_attention_mask": PADDING,
    }


@pytest.mark.parametrize("build", [qwen_image, pixart])
@torch.no_grad()
def test_a_diffusers_model_switches_over_and_back(accelerator, build):
    model, inputs = build(pytest.importorskip("diffusers"))
    model.to(accelerator).eval()
    inputs = {name: x.to(accelerator) if torch.is_tensor(x) else x for name, x in inputs.items()}
    expected = model(**inputs).sample.cpu()
    use_in_diffusers(model)
    switched = copy.deepcopy(model)
    use_in_diffusers(model, False)
    assert torch.equal(model(**inputs).sample.cpu(), expected)
    assert not plan_for.cache_info().currsize
    torch.testing.assert_close(switched(**inputs).sample.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert plan_for.cache_info().currsize
    layer = next(each for each in model.modules() if hasattr(each, "set_processor"))
    assert "hidden_states" in inspect.signature(layer.forward).parameters


@torch.no_grad()
def test_a_switched_layer_compiles_as_one_graph():
    layer = pytest.importorskip("diffusers.models.attention_processor").Attention(32, heads=2)
    states = torch.randn(2, 9, 32)
    expected = layer(states)
    use_in_diffusers(layer)
    compiled = torch.compile(torch.nn.Sequential(layer), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(states), expected)
    assert plan_for.cache_info().currsize
    torch.compiler.reset()


def test_a_model_without_attention_is_refused():
    with pytest.raises(ParametersInvalid, match="no diffusers attention layer"):
        use_in_diffusers(torch.nn.Linear(2, 2))
