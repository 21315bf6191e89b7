"""What the simulator costs: transformers decoding on "npu", against the same model on the CPU.

ascend-sim python tools/bench/simulator.py
"""

import argparse
import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import ascend_sim

CASES = [("float32", 1, 32), ("bfloat16", 1, 32), ("bfloat16", 8, 128)]  # dtype, batch, prompt.


def decode_steps(model: Any, prompt: torch.Tensor) -> Iterator[list[int]]:
    tokens, cache = prompt.to(model.device), None
    while True:
        output = model(tokens, cache=cache, logits_to_keep=1)
        tokens, cache = output.logits.argmax(-1), output.cache
        yield tokens.flatten().tolist()


def measure(name: str, dtype: str, batch: int, length: int, steps: int) -> str:
    on_cpu = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    on_npu = copy.deepcopy(on_cpu).to("npu")
    prompt = torch.randint(1000, (batch, length), generator=torch.Generator().manual_seed(0))
    sides = {"cpu": decode_steps(on_cpu, prompt), "npu": decode_steps(on_npu, prompt)}
    times: dict[str, list[float]] = {side: [] for side in sides}
    with torch.inference_mode():
        for _ in range(steps + 1):
            for side, decoding in sides.items():
                start = time.process_time()
                next(decoding)
                times[side].append(1000 * (time.process_time() - start))
        with ascend_sim.count() as counts:
            next(sides["npu"])
    cpu, npu = (statistics.median(times[side][1:]) for side in sides)
    launches = counts.launches.total()
    return f"| {dtype} | {batch} | {cpu:.0f} | {npu:.0f} | {npu / cpu:.2f} | {launches} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| dtype | Batch | CPU, ms a step | Simulator, ms a step | Ratio | Launches a step |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        print(measure(options.model, *case, options.steps), flush=True)


if __name__ == "__main__":
    main()
