"""A tiny checkpoint in place of one that an example names and that is too large to rehearse.

It runs as a script beside the example, because torch cannot be imported beside torch_npu without
CANN or the simulator.
"""

import string
from pathlib import Path

NAME = "Qwen/Qwen3-0.6B"


def save(folder: Path) -> None:
    """vLLM prefers a folder of the model's name, in the working directory, to a download."""
    import torch
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

    letters = {letter: token for token, letter in enumerate(string.ascii_letters + " .")}
    by_letter = Tokenizer(models.BPE(letters, merges=[]))
    by_letter.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=by_letter).save_pretrained(folder / NAME)

    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=len(letters),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.12,
    )
    model = Qwen3ForCausalLM(config).half()
    # Examples sample as the checkpoint says, and only greedy tokens can be judged.
    model.generation_config.update(do_sample=True, top_k=1)
    model.save_pretrained(folder / NAME)


if __name__ == "__main__":
    save(Path.cwd())
