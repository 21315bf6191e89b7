"""Seeded LoRA adapters as peft saves them, with peft as the judge of their tokens."""

from typing import Any, NamedTuple

import torch
from engines import assert_greedy, reference

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Adapter(NamedTuple):
    request: Any  # None for the base model
    judge: Any


def base(model):
    return Adapter(None, reference(model))


def adapter(model, folder, number, targets, rank):
    from peft import LoraConfig, get_peft_model
    from vllm.lora.request import LoRARequest

    torch.manual_seed(number)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    judge = get_peft_model(reference(model), config).eval()
    with torch.no_grad():
        for name, weight in judge.named_parameters():
            if "lora_" in name:  # peft starts one of each pair at zero.
                weight.copy_((torch.randn_like(weight) * 0.12).half())
    path = str(folder / f"adapter{number}")
    judge.save_pretrained(path, save_embedding_layers=False)
    return Adapter(LoRARequest(f"adapter{number}", number, path), judge)


def assert_each_follows_its_adapter(llm, prompts, adapters, counts):
    from vllm import SamplingParams

    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(temperature=0, ignore_eos=True, max_tokens=count) for count in counts],
        lora_request=[each.request for each in adapters],
        use_tqdm=False,
    )
    tokens = [list(output.outputs[0].token_ids) for output in outputs]
    for prompt, each, answer in zip(prompts, adapters, tokens, strict=True):
        assert_greedy(each.judge, [prompt], [answer])
    return tokens
