"""Each refusal that needs no worker: it must fire, and before vLLM trips over the option itself."""

import os
from copy import deepcopy
from functools import cache
from unittest import mock

import pytest

from ascend_core import CHIPS

# Model type, architecture, and changes to its default configuration.
DEEPSEEK = "deepseek_v3", "DeepseekV3ForCausalLM", {"num_nextn_predict_layers": 1}
EXPERTS = "qwen3_moe", "Qwen3MoeForCausalLM", {}
IMAGES = "qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", {}
QWEN = "qwen3", "Qwen3ForCausalLM", {}
HEAD = "llama", "LlamaForCausalLMEagle3", {"num_hidden_layers": 1, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def _own_environment(npu):
    from vllm import envs

    envs.disable_envs_cache()  # An earlier engine in this process may have turned it on.
    with mock.patch.dict(os.environ):
        yield


def saved(folder, kind, architecture, changes):
    from transformers import AutoConfig

    config = AutoConfig.for_model(kind, architectures=[architecture], dtype="float16", **changes)
    config.save_pretrained(folder)
    return str(folder)


@cache
def parser():
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return EngineArgs.add_cli_args(FlexibleArgumentParser())


def configured(folder, model, flags=""):
    """From a command line, so that a flag which vLLM has renamed fails too."""
    from vllm import EngineArgs

    words = ["--model", saved(folder, *model), "--skip-tokenizer-init", *flags.split()]
    parsed = deepcopy(parser().parse_args(words))  # vLLM writes into the parser's defaults.
    return EngineArgs.from_cli_args(parsed).create_engine_config()


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (QWEN, "--enable-dbo"),
        (QWEN, "--ubatch-size 2"),
        (QWEN, "--enable-batch-sharded-sampling -tp 2"),
        (EXPERTS, "--enable-fault-tolerance -dp 2 --data-parallel-rank 0"),
        (QWEN, '--ec-transfer-config {"ec_connector":"Mine","ec_role":"ec_consumer"}'),
        (QWEN, "--kv-sharing-fast-prefill"),
        (QWEN, "--kv-cache-dtype nvfp4_swa_fp8"),
        (EXPERTS, "--moe-backend triton"),
        (QWEN, "--linear-backend cutlass"),
        (EXPERTS, "--all2all-backend deepep_low_latency"),
        (QWEN, "--offload-group-size 2"),
        (EXPERTS, "--enable-return-routed-experts"),
        (QWEN, '--watermark-config {"key":1}'),
        (QWEN, '--profiler-config {"profiler":"cuda"}'),
        (QWEN, '--weight-transfer-config {"backend":"nccl"}'),
        (QWEN, '--model-share-config {"export":false}'),
        (IMAGES, '--compilation-config {"cudagraph_mm_encoder":true}'),
        (IMAGES, '--compilation-config {"compile_mm_encoder":true}'),
        (QWEN, "--enable-trace-replay"),
        (QWEN, "--return-sampling-mask --logprobs-mode processed_logprobs"),
        (QWEN, "--sleep-mode-backend mine --enable-sleep-mode"),
        (QWEN, "--sleep-mode-offload-cudagraph --enable-sleep-mode"),
        (QWEN, "--enable-nccl-comm-suspend --enable-sleep-mode"),
        (DEEPSEEK, "--enable-lora --lora-target-modules o_proj"),
        (EXPERTS, "--enable-lora"),
        (EXPERTS, "--enable-lora --lora-target-modules o_proj down_proj"),
        (IMAGES, "--mm-encoder-attn-backend TORCH_SDPA"),
        (IMAGES, "--mm-encoder-attn-dtype fp8"),
        (DEEPSEEK, "--prefix-match-unit 16"),
        (DEEPSEEK, "--no-disable-hybrid-kv-cache-manager"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_the_first_flag_is_refused_by_name(tmp_path, model, flags):
    with pytest.raises(ValueError, match=f"on Ascend.*{flags.split()[0]}"):
        configured(tmp_path, model, flags)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_BATCH_INVARIANT", "1"),
        ("VLLM_COMPUTE_NANS_IN_LOGITS", "1"),
        ("VLLM_RELOAD_MODE", "direct"),
    ],
)
def test_a_variable_is_refused_by_name(tmp_path, name, value):
    os.environ[name] = value
    with pytest.raises(ValueError, match=name):
        configured(tmp_path, QWEN, '--additional-config {"weight_nz_mode":2}')


@pytest.mark.parametrize(
    ("dual_stream", "flags", "message"),
    [
        ("0", "--enable-eplb -ep -tp 2", "load balancing is not supported"),
        ("0", "--enable-elastic-ep -ep -tp 2", "only supported with enable_eplb"),
        ("0", "--kv-cache-dtype bfloat16", "incompatible with dtype"),
        ("1", "--enable-lora", "only supported on CUDA"),
    ],
)
def test_what_we_leave_to_vllm_to_refuse(tmp_path, dual_stream, flags, message):
    os.environ["VLLM_LORA_ENABLE_DUAL_STREAM"] = dual_stream
    with pytest.raises(ValueError, match=message):
        configured(tmp_path, DEEPSEEK, flags)


def test_the_300i_duo_matches_only_whole_blocks(tmp_path, monkeypatch):
    from ascend_platform import attention

    monkeypatch.setattr(attention, "current_chip", lambda: CHIPS["duo"])
    with pytest.raises(ValueError, match="--prefix-match-unit on this chip"):
        configured(tmp_path, QWEN, "--prefix-match-unit 16")


def test_the_pieces_of_one_size_must_fit_the_streams(tmp_path):
    flags = '-cc.cudagraph_mode PIECEWISE --additional-config {"graph_stream_budget":5}'
    with pytest.raises(ValueError, match="set cudagraph_mode to FULL_DECODE_ONLY"):
        configured(tmp_path, QWEN, flags)


def test_torchair_needs_its_package(tmp_path, monkeypatch):
    from ascend_platform import graph_engine

    monkeypatch.setattr(graph_engine, "entry_points", lambda **wanted: ())
    with pytest.raises(ValueError, match=r"install .*packages/ascend-torchair-models"):
        configured(tmp_path, QWEN, '--additional-config {"torchair_graph_config":{"enabled":1}}')


def test_layers_whose_keys_differ_in_size(tmp_path):
    """vLLM would choose a CUDA backend for them, and the user would be told to leave it out."""
    with pytest.raises(ValueError, match=r"Gemma4ForCausalLM cannot run on Ascend.*differ in size"):
        configured(tmp_path, ("gemma4_text", "Gemma4ForCausalLM", {}), "--dtype bfloat16")


@pytest.mark.parametrize(
    ("model", "method", "flags", "named"),
    [
        (IMAGES, "eagle3", "", "eagle3 for a multimodal model"),
        (QWEN, "eagle3", "--no-disable-hybrid-kv-cache-manager", "manager with this drafter's"),
        (QWEN, "eagle3", "--prefix-match-unit 16", "--prefix-match-unit with this drafter's"),
        (("glm4_moe", "Glm4MoeForCausalLM", DEEPSEEK[2]), "mtp", "", "mtp with Glm4MoeMTPModel"),
        ((*DEEPSEEK[:2], {"num_nextn_predict_layers": 2}), "mtp", "", "several prediction layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_drafter_that_cannot_run(tmp_path, model, method, flags, named):
    flags += f" --spec-method {method} --spec-tokens 2"
    if method == "eagle3":
        flags += f" --spec-model {saved(tmp_path / 'head', *HEAD)}"
    with pytest.raises(ValueError, match=f"--speculative-config on Ascend .*{named}"):
        configured(tmp_path, model, flags)
