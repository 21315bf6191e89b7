"""Reads ModelSlim's description file, and checks it against the weights before any is loaded."""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from ascend_platform.quantisation.formats import MODELSLIM, Stored
from ascend_platform.quantisation.matmuls import require_chip_for

FILE = "quant_model_description.json"
FLOAT = "FLOAT"

_LARGEST_FILE = 1 << 30  # about ten million tensors
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+\.")
# The types in which safetensors may hold what we load as the key. int64 is a float32's bits.
_TYPES = {
    torch.int8: ("I8",),
    torch.int32: ("I32",),
    torch.float32: ("F32", "F16", "BF16", "I64", "I32", "I8"),
}


def summarise(model: str, revision: str | None) -> dict[str, str]:
    """The scheme of each weight and bias. A layer's experts are one entry, without the number."""
    path, folder = Path(model, FILE), model
    if envs.VLLM_USE_MODELSCOPE:
        from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

        folder = maybe_download_from_modelscope(model, revision, allow_patterns=[FILE])
    described = _read(Path(folder, FILE), folder, revision)
    # ModelScope gives no headers before the weights are downloaded, and shards hold merged layers.
    whole = folder == model and not any(Path(model).glob("model-rank-*-part-*"))
    if whole and (headers := get_safetensors_params_metadata(model, revision=revision)):
        _compare(path, described, headers)
    summary: dict[str, str] = {}
    for name, scheme in described.items():
        if name.endswith((".weight", ".bias")):
            shared = _EXPERT_NUMBER.sub("", name)
            if summary.setdefault(shared, scheme) != scheme:
                raise ValueError(
                    f"{path}: {name} is {scheme}, but other experts of its layer are "
                    f"{summary[shared]}. They run as one product, so quantise them alike."
                )
    for scheme, name in {scheme: name for name, scheme in summary.items()}.items():
        if scheme != FLOAT:
            require_chip_for(MODELSLIM[scheme], f"{path}: {name}")
    return summary


def _read(path: Path, model: str, revision: str | None) -> dict[str, str]:
    if path.is_file() and path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is over {_LARGEST_FILE >> 30} GiB, so it is no description.")
    absent = Path(model).is_dir() and not path.is_file()
    if absent or (data := get_hf_file_bytes(FILE, model, revision)) is None:
        raise ValueError(
            f"{path} is missing, and --quantization ascend is for ModelSlim checkpoints, which "
            "have it. Leave the flag out for any other checkpoint."
        )
    try:
        entries = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}). Download it again.") from error
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must map tensor names to schemes. Download it again.")
    if isinstance(metadata := entries.get("metadata"), dict) and metadata.get("quarot"):
        raise ValueError(f"{path} asks for online rotations; quantise the model without them.")
    # Keys without a dot describe the whole model, and the tensors say the same.
    described = {name: str(scheme).upper() for name, scheme in entries.items() if "." in name}
    if unknown := set(described.values()) - {FLOAT, *MODELSLIM}:
        name = next(name for name, scheme in described.items() if scheme in unknown)
        raise ValueError(
            f"{path}: {name} has the scheme {entries[name]!r}, which is not among "
            f"{', '.join([FLOAT, *MODELSLIM])}. Quantise the model again with one of those."
        )
    return described


@cache
def _expected(scheme: str, rows: int, k: int) -> dict[str, Stored]:
    return MODELSLIM[scheme].tensors(rows * 8 // MODELSLIM[scheme].bits, k)


def _compare(path: Path, described: dict[str, str], headers: Mapping[str, Any]) -> None:
    """Float tensors that the description leaves out, such as a drafter's, are added to it."""

    def refuse(name: str, fault: str) -> ValueError:
        return ValueError(
            f"{path}: {name} {fault}. Download the checkpoint again, or quantise it again."
        )

    if absent := described.keys() - headers.keys():
        raise refuse(min(absent), "is described, but in none of the safetensors files")
    for name, header in headers.items():
        module, _, tensor = name.rpartition(".")
        scheme = described.get(f"{module}.weight", FLOAT)
        if scheme == FLOAT:
            if tensor == "weight" and header["dtype"] not in ("F32", "F16", "BF16"):
                stated = "is FLOAT" if name in described else "is not described"
                raise refuse(name, f"{stated}, but the weights hold it as {header['dtype']}")
            described.setdefault(name, FLOAT)
        elif name not in described:
            raise refuse(name, f"is not described, though its layer is {scheme}")
        elif tensor == "weight":
            if len(header["shape"]) != 2:
                raise refuse(name, f"is {scheme}, but has shape {header['shape']}")
            for part, stored in _expected(scheme, *header["shape"]).items():
                if (found := headers.get(f"{module}.{part}")) is None:
                    raise refuse(f"{module}.{part}", f"is missing, and {scheme} needs it")
                shape = tuple(found["shape"]) or (1,)
                if shape != stored.shape or found["dtype"] not in _TYPES[stored.dtype]:
                    raise refuse(
                        f"{module}.{part}",
                        f"is {found['dtype']} {shape}, where {scheme} with one scale for each "
                        f"output has {_TYPES[stored.dtype][0]} {stored.shape}",
                    )
        elif tensor not in (*_expected(scheme, 0, 0), *MODELSLIM[scheme].unused, "bias"):
            raise refuse(name, f"is no part of {scheme} with one scale for each output")
