"""Quantises checkpoints with ModelSlim's own quantisers and saver.

It runs as a script, because importing msmodelslim patches torch and pydantic. The argument is a
file of jobs: a float checkpoint, a folder to write, each module's scheme and its input's range.
Beside each folder goes one with the weights that ModelSlim says the quantised ones stand for.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
from msmodelslim.core.quant_service.modelslim_v1.save.interface import (
    AscendV1GlobalModelDtypeInterface,
)
from msmodelslim.core.quantizer.linear import LinearQConfig, LinearQuantizer
from msmodelslim.model.interface import IModel
from safetensors.torch import load_file, save_file

# The scope and symmetry of the activations, and the type of the weights.
SCHEMES = {
    "W8A8": ("per_tensor", False, "int8"),
    "W8A8_DYNAMIC": ("per_token", True, "int8"),
    "W4A8_DYNAMIC": ("per_token", True, "int4"),
}


class Adapter(IModel, AscendV1GlobalModelDtypeInterface):
    model_type, model_path, trust_remote_code = "any", None, False

    def __init__(self, path, dtype):
        self.model_path, self.dtype = path, dtype

    def get_global_model_torch_dtype(self):
        return self.dtype


def quantised(weight, bias, scheme, extremes):
    scope, symmetric, dtype = SCHEMES[scheme]
    act = {"scope": scope, "dtype": "int8", "symmetric": symmetric, "method": "minmax"}
    weights = {"scope": "per_channel", "dtype": dtype, "symmetric": True, "method": "minmax"}
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight.float())
    linear.bias = None if bias is None else torch.nn.Parameter(bias.float())
    quantiser = LinearQuantizer(LinearQConfig(act=act, weight=weights))
    quantiser.setup(linear)
    quantiser(torch.tensor(extremes)[:, None].expand(-1, weight.shape[1]))
    return quantiser.deploy()


def write(source, target, schemes, ranges):
    source, target = Path(source), Path(target)
    tensors, model = load_file(source / "model.safetensors"), torch.nn.Module()
    dtype = tensors["model.norm.weight"].dtype
    for name in sorted(tensors):
        path, _, leaf = name.rpartition(".")
        parent = model
        for part in path.split("."):
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.register_parameter(leaf, torch.nn.Parameter(tensors[name], requires_grad=False))
    for name, scheme in schemes.items():
        weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
        layer = quantised(weight, bias, scheme, ranges.get(name, [-1.0, 1.0]))
        model.set_submodule(name, layer)
        tensors[f"{name}.weight"] = (layer.weight * layer.weight_scale[:, None]).contiguous()
    target.mkdir(mode=0o750)
    config = AscendV1Config(save_directory=str(target))
    AscendV1Saver(model, config, Adapter(source, dtype)).post_run()
    judge = target.with_name(f"{target.name}-float")
    judge.mkdir()
    shutil.copy(source / "config.json", judge)
    save_file(tensors, judge / "model.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        for job in json.loads(Path(sys.argv[1]).read_text()):
            write(**job)
