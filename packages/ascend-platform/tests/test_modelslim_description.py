"""ModelSlim's description file: found without a flag, read once, and checked before loading."""

import json
import os
import pickle
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from ascend_core import CHIPS

FILE = "quant_model_description.json"
LAYER = "model.layers.0.mlp.down_proj"


@pytest.fixture(autouse=True)
def _own_environment(npu):
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def parts():
    tensors = {
        f"{LAYER}.weight": torch.zeros(8, 4, dtype=torch.int8),
        f"{LAYER}.weight_scale": torch.ones(8, 1),
        f"{LAYER}.weight_offset": torch.zeros(8, 1),
    }
    described = dict.fromkeys(tensors, "W8A8_DYNAMIC") | {"model.norm.weight": "FLOAT"}
    described |= {"version": "1.0.0", "group_size": 0, "metadata": {}}
    return tensors | {"model.norm.weight": torch.ones(4)}, described


def configured(folder, tensors, described, config=None, **options):
    from transformers import Qwen3Config
    from vllm import EngineArgs

    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 512, "dtype": "float16"}
    Qwen3Config(architectures=["Qwen3ForCausalLM"], **sizes).save_pretrained(folder)
    if config:
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    if tensors:
        save_file(tensors, folder / "quant_model_weights.safetensors")
    if described is not None:
        data = described if isinstance(described, bytes) else json.dumps(described).encode()
        (folder / FILE).write_bytes(data)
    return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()


@pytest.mark.parametrize("flag", [None, "ascend"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_is_found_however_it_was_saved(tmp_path, parts, flag, encoding):
    text = json.dumps(parts[1], indent=2).replace("\n", "\r\n").replace("DYNAMIC", "dynamic")
    config = configured(tmp_path, parts[0], text.encode(encoding), quantization=flag)
    assert config.model_config.quantization == "ascend"
    assert config.quant_config.schemes[f"{LAYER}.weight"] == "W8A8_DYNAMIC"


def test_it_is_fetched_from_modelscope(tmp_path, parts, monkeypatch):
    from vllm import envs
    from vllm.model_executor.model_loader import weight_utils

    from ascend_platform.quantisation.description import summarise

    (tmp_path / FILE).write_text(json.dumps(parts[1]))
    download = mock.Mock(return_value=str(tmp_path))
    monkeypatch.setitem(vars(envs), "VLLM_USE_MODELSCOPE", True)
    monkeypatch.setattr(weight_utils, "maybe_download_from_modelscope", download)
    assert summarise("owner/model", "v1")[f"{LAYER}.weight"] == "W8A8_DYNAMIC"
    download.assert_called_once_with("owner/model", "v1", allow_patterns=[FILE])


def test_a_copy_in_the_model_config_is_no_obstacle(tmp_path, parts):
    copy = parts[1] | {"model_quant_type": "W8A8_DYNAMIC"}
    assert configured(tmp_path, *parts, copy).quant_config.schemes["model.norm.weight"] == "FLOAT"


def test_a_float_tensor_that_it_omits_is_taken_as_float(tmp_path, parts):
    tensors = parts[0] | {"visual.merger.weight": torch.ones(2, 2)}
    schemes = configured(tmp_path, tensors, parts[1]).quant_config.schemes
    assert schemes["visual.merger.weight"] == "FLOAT"


@pytest.mark.parametrize(
    ("tensor", "stored", "scheme", "fault"),
    [
        ("weight", ..., None, "is not described"),
        ("weight_scale", ..., None, "is not described"),
        ("weight", ..., "W3A3", "has the scheme 'W3A3'"),
        ("weight", ..., ["W8A8"], "has the scheme"),
        ("weight", ..., "FLOAT", "is FLOAT, but the weights hold it as I8"),
        ("weight", torch.ones(8, 4), ..., "is F32"),
        ("weight_scale", None, ..., "in none of the safetensors files"),
        ("weight_scale", None, None, "is missing"),
        ("weight_scale", torch.ones(8, 2), ..., "one scale for each output"),
        ("weight_scale_second", torch.ones(8, 2), "W8A8_DYNAMIC", "is no part of"),
    ],
)
def test_a_fault_names_file_and_tensor(tmp_path, parts, tensor, stored, scheme, fault):
    for table, value in zip(parts, (stored, scheme), strict=True):
        if value is None:
            del table[f"{LAYER}.{tensor}"]
        elif value is not ...:
            table[f"{LAYER}.{tensor}"] = value
    with pytest.raises(ValueError, match=f"{FILE}: {LAYER}.{tensor} .*{fault}"):
        configured(tmp_path, *parts)


@pytest.mark.parametrize(
    "data", [None, b"", b'{"a.weight": "FLO', b"[]", b"\xff\xfe\x00", b"[" * 10**5]
)
def test_a_file_that_is_no_description(tmp_path, parts, data):
    with pytest.raises(ValueError, match=FILE):
        configured(tmp_path, parts[0], data, quantization="ascend")


def test_online_rotations_are_refused(tmp_path, parts):
    with pytest.raises(ValueError, match=f"{FILE} asks for online rotations"):
        configured(tmp_path, parts[0], parts[1] | {"metadata": {"quarot": {"heads": True}}})


def test_layers_that_it_lacks_or_splits(tmp_path):
    from vllm.model_executor.layers.linear import LinearBase

    described = {"a.q_proj.weight": "W8A8", "a.k_proj.weight": "W8A8", "a.v_proj.weight": "FLOAT"}
    config, layer = (
        configured(tmp_path, None, described).quant_config,
        LinearBase.__new__(LinearBase),
    )
    with pytest.raises(ValueError, match=f"{FILE} does not describe a.o_proj.weight"):
        config.get_quant_method(layer, "a.o_proj")
    with pytest.raises(ValueError, match=f"{FILE}: .*a.v_proj.weight is FLOAT"):
        config.get_quant_method(layer, "a.qkv_proj")


def test_experts_of_one_layer_must_agree(tmp_path):
    described = {
        "m.experts.0.up_proj.weight": "W8A8_DYNAMIC",
        "m.experts.1.up_proj.weight": "FLOAT",
    }
    with pytest.raises(ValueError, match=f"{FILE}: m.experts.1.up_proj.weight is FLOAT"):
        configured(tmp_path, None, described)


def test_schemes_are_part_of_the_compilation_key(tmp_path):
    first, same, other = (
        configured(tmp_path, None, {"a.weight": scheme}).model_config.compile_factors()
        for scheme in ("W8A8", "W8A8", "W8A16")
    )
    assert first == same != other


def test_a_million_keys_are_read_once_and_travel_small(tmp_path):
    from vllm.config import VllmConfig

    described = {
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.{tensor}": "W4A8_DYNAMIC"
        for layer in range(82)
        for expert in range(1024)
        for part in ("gate", "up", "down")
        for tensor in ("weight", "weight_scale", "weight_offset", "scale_bias")
    }
    data, start = json.dumps(described).encode(), time.process_time()
    config = configured(tmp_path, None, data)
    print(f"{len(described)} keys in {time.process_time() - start:.1f} s")
    (tmp_path / FILE).unlink()
    again = VllmConfig.get_quantization_config(config.model_config, config.load_config)
    assert again.schemes == config.quant_config.schemes
    assert len(pickle.dumps(again)) < 20_000


FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": True}
FP8_GROUP = {"targets": ["Linear"], "weights": FP8}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "fp8 quantisation cannot run"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"g": FP8_GROUP}}
            | {"format": "float-quantized"},
            "8-bit float weights",
        ),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"group_size": 16}, "multiple of 32"),
        (GPTQ | {"checkpoint_format": "marlin"}, "not 'marlin'"),
        (GPTQ | {"quant_method": "awq", "zero_point": True, "version": "gemv"}, "not 'gemv'"),
        (GPTQ | {"lm_head": True}, "LM head only in float"),
        (GPTQ | {"quant_method": "awq", "zero_point": True, "lm_head": True}, "only in float"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": INT8}
            | {"format": "int-quantized"},
            "quantised KV cache",
        ),
    ],
)
def test_other_formats_are_refused_before_loading(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        configured(tmp_path, None, None, config)


def test_a_scheme_that_the_chip_lacks_is_refused_before_loading(tmp_path, parts, monkeypatch):
    from ascend_platform.quantisation import matmuls

    monkeypatch.setattr(matmuls, "current_chip", lambda: CHIPS["duo"])
    with pytest.raises(ValueError, match=f"{LAYER}.weight is W8A8_DYNAMIC, which this chip"):
        configured(tmp_path, *parts)
