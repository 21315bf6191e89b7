"""Whole forward passes of a transformers and a diffusers model, before and after the switch.

The weights are random, and the sizes those of Qwen3-0.6B and of Qwen-Image with 12 layers.

    python tools/bench/attention_models.py [--device cuda] [--shrink N]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

import ascend_attn_select as select

Switch = Callable[[bool], object]
Forward = Callable[[int], Tensor]  # takes the number of the pass, which varies the padding


def language_model(shrink: int) -> tuple[Switch, Forward]:
    from transformers import Qwen3Config, Qwen3Model

    config = Qwen3Config(
        vocab_size=1000,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=max(1, 28 // shrink),
        num_attention_heads=16,
        num_key_value_heads=8,
    )
    model = Qwen3Model(config).bfloat16().eval()
    name, length = select.register_with_transformers(), 4096 // shrink
    tokens, positions = torch.randint(1000, (4, length)), torch.arange(length)

    def forward(number: int) -> Tensor:
        padding = [0, *(length // part + number for part in (8, 3, 2))]
        mask = torch.stack([positions >= count for count in padding])
        return model(tokens, attention_mask=mask, use_cache=False).last_hidden_state[:, -1]

    return lambda on: model.set_attn_implementation(name if on else "sdpa"), forward


def diffusion_model(shrink: int) -> tuple[Switch, Forward]:
    from diffusers import QwenImageTransformer2DModel

    model = QwenImageTransformer2DModel(
        num_layers=max(1, 12 // shrink), num_attention_heads=max(1, 24 // shrink)
    )
    model = model.bfloat16().eval()
    side, words = 104 // shrink, 512 // shrink  # a 1664 x 1664 image
    image = torch.randn(1, side * side, 64, dtype=torch.bfloat16)
    text = torch.randn(1, words, 3584, dtype=torch.bfloat16)
    mask, timestep = (torch.arange(words) < words // 5)[None], torch.tensor([0.5])

    def forward(number: int) -> Tensor:  # one prompt serves all steps of an image
        return model(
            hidden_states=image,
            encoder_hidden_states=text,
            encoder_hidden_states_mask=mask,
            timestep=timestep,
            img_shapes=[[(1, side, side)]],
        ).sample

    return lambda on: select.use_in_diffusers(model, on), forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    args = parser.parse_args()
    synchronize = torch.get_device_module(args.device).synchronize
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        select.configure(table=Path(folder, "table.json"))
        for label, build in (
            ("Qwen3 prefill, 4 left-padded prompts", language_model),
            ("Qwen-Image step, padded prompt", diffusion_model),
        ):
            with torch.device(args.device):
                switch, forward = build(args.shrink)
            times: dict[bool, list[float]] = {False: [], True: []}
            outs = {}
            for number in range(12):
                for on in times:
                    switch(on)
                    synchronize()
                    began = time.perf_counter()
                    outs[on] = forward(number).float()
                    synchronize()
                    times[on].append((time.perf_counter() - began) * 1e3)
            before, after = (median(each[5:]) for each in times.values())
            error = (outs[True] - outs[False]).norm() / outs[False].norm()
            print(
                f"{label}: {before:.1f} ms to {after:.1f} ms, {before / after:.2f}x; "
                f"outputs differ by {error:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
