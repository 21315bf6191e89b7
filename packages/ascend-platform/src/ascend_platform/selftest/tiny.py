"""Tiny random checkpoints, and transformers as the judge of an engine's tokens."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # Large enough that every token depends on the whole context.
    "initializer_range": 0.12,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def checkpoint(folder: Path | str, model_type: str, **changes: Any) -> str:
    """Saves a seeded random model in which no bias is zero and no norm weight is one."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | changes))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.add_(torch.randn_like(weight) * 0.1)
    model.half().save_pretrained(folder)
    return str(folder)


def reference(model: Path | str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def reference_logits(judge: Any, prompt: list[int], tokens: list[int]) -> Tensor:
    """[tokens, vocab]: what transformers predicts at each of `tokens`, given those before it."""
    with torch.inference_mode():
        return judge(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]


def behind_the_best(judge: Any, prompt: list[int], tokens: list[int]) -> Tensor:
    """How far each token's logit is below that of transformers' first choice."""
    logits = reference_logits(judge, prompt, tokens)
    return logits.amax(1) - logits[range(len(tokens)), tokens]
