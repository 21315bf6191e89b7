"""Quantised checkpoints. Beside each is "<folder>-float", with the weights that it stands for."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from engines import prompts, reference
from safetensors.torch import load_file, save_file

PROJECTIONS = r"_proj(_with_mqa)?$"


def modules(source, rule=PROJECTIONS):
    names = (name.removesuffix(".weight") for name in load_file(f"{source}/model.safetensors"))
    return [name for name in names if re.search(rule, name)]


def input_ranges(source):
    judge, ranges = reference(source), {}
    for name, module in judge.named_modules():
        if isinstance(module, torch.nn.Linear):

            def note(module, inputs, name=name):
                ranges[name] = [float(extreme) for extreme in inputs[0].aminmax()]

            module.register_forward_pre_hook(note)
    with torch.inference_mode():
        judge(torch.tensor(prompts(450)))
    return ranges


def modelslim(jobs):
    """Each job is a float checkpoint, a new folder, and {pattern of module names: scheme}."""
    listed = [
        {
            "source": str(source),
            "target": str(target),
            "schemes": {m: scheme for rule, scheme in rules.items() for m in modules(source, rule)},
            "ranges": input_ranges(source) if "W8A8" in rules.values() else {},
        }
        for source, target, rules in jobs
    ]
    file = Path(jobs[0][1]).with_name("jobs.json")
    file.write_text(json.dumps(listed))
    # It quantises on the CPU, so it needs no simulator.
    env = {name: os.environ[name] for name in ("HOME", "PATH")}
    env |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}
    script = Path(__file__).with_name("modelslim_writer.py")
    subprocess.run([sys.executable, script, file], env=env, check=True)


def _rewrite(source, target, config, convert):
    """`convert` takes a module's name and weight, and gives its tensors and what they mean."""
    stored = load_file(f"{source}/model.safetensors")
    meant = dict(stored)
    for name in modules(source):
        tensors, meant[f"{name}.weight"] = convert(name, stored.pop(f"{name}.weight"))
        stored |= {f"{name}.{part}": tensor for part, tensor in tensors.items()}
    for folder, tensors in ((Path(target), stored), (Path(f"{target}-float"), meant)):
        folder.mkdir()
        shutil.copy(f"{source}/config.json", folder)
        save_file(
            {k: v.data.contiguous() for k, v in tensors.items()}, folder / "model.safetensors"
        )
    file = Path(target, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    return str(target)


def compressed(source, target, weights, inputs=None):
    """By compressed-tensors' own quantiser, compressor and config."""
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization import initialize_module_for_quantization as initialise
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    ranges = input_ranges(source) if inputs and not inputs.get("dynamic") else None

    def calibrate(layer, name, extremes, arguments):
        found = calculate_qparams(*extremes, arguments)
        for part, value in zip(("scale", "zero_point"), found, strict=True):
            parameter = getattr(layer, f"{name}_{part}")
            parameter.data.copy_(value.reshape(parameter.shape))

    def convert(name, weight):
        layer = torch.nn.Linear(*reversed(weight.shape), bias=False, dtype=weight.dtype)
        layer.weight.data = weight
        initialise(layer, scheme)
        groups = weight.reshape(layer.weight_scale.numel(), -1)
        calibrate(layer, "weight", groups.aminmax(dim=1), scheme.weights)
        if ranges:
            extremes = torch.tensor(ranges.get(name, [-4.0, 4.0]))[:, None]
            # Unequal ranges among the parts of a merged layer.
            calibrate(
                layer, "input", extremes * (1.2 if "k_" in name else 1), scheme.input_activations
            )
        compress_module(layer)
        tensors = dict(layer.state_dict())
        decompress_module(layer)
        return tensors, layer.weight.data

    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format="int-quantized" if inputs else "pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head", "re:.*mlp.gate$"],
    )
    return _rewrite(source, target, config.model_dump(mode="json"), convert)


def gptq_or_awq(source, target, **config):
    """Their own writers need CUDA, so the packing is that of vLLM's test utilities."""
    from vllm.model_executor.layers.quantization.utils import quant_utils

    bits, top = config["bits"], 2 ** config["bits"] - 1

    def convert(name, weight):
        n, k = weight.shape
        size = config["group_size"] if config["group_size"] > 0 else k
        groups = weight.float().T.unflatten(0, (-1, size))
        low, high = groups.aminmax(dim=1, keepdim=True)
        if config.get("sym"):
            high = torch.maximum(high, -low)
            low = -high
        scale = ((high - low) / top).half().float()
        zero = torch.full_like(low, top // 2 + 1) if config.get("sym") else (-low / scale).round()
        values = (groups / scale + zero).round().clamp(0, top)
        meant = ((values - zero) * scale).flatten(0, 1).T
        values, zero = values.flatten(0, 1).int(), zero[:, 0].int()
        tensors = {"scales": scale[:, 0].half()}
        if config["quant_method"] == "awq":
            tensors["qweight"] = quant_utils.awq_pack(values, bits, k, n)
            tensors["qzeros"] = quant_utils.awq_pack(zero, bits, *zero.shape)
        else:
            zero = zero if config.get("checkpoint_format") == "gptq_v2" else zero - 1
            tensors["qweight"] = quant_utils.gptq_pack(values, bits, k, n)
            tensors["qzeros"] = quant_utils.pack_cols(zero & top, bits, *zero.shape)
            tensors["g_idx"] = torch.arange(k, dtype=torch.int32) // size
        return tensors, meant

    return _rewrite(source, target, config, convert)


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}
