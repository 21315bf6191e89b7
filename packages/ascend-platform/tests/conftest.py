import pytest


@pytest.fixture(scope="session")
def configure(tmp_path_factory):
    """Engine options -> vLLM's finished configuration, for a model that is never loaded."""
    from transformers import Qwen3Config
    from vllm import EngineArgs

    folder = tmp_path_factory.mktemp("config-only")
    Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        num_hidden_layers=2,
        vocab_size=512,
        max_position_embeddings=1024,
        dtype="bfloat16",
    ).save_pretrained(folder)

    def configured(**options):
        return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()

    return configured
