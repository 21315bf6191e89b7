import os

import pytest
import torch

MOONCAKE = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer"}


def test_defaults(configure):
    from vllm.config import CUDAGraphMode

    config = configure()
    assert config.cache_config.block_size == 128
    assert config.cache_config.enable_prefix_caching
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    assert config.parallel_config.worker_cls == "ascend_platform.worker.AscendWorker"
    assert config.scheduler_config.async_scheduling


def test_a_configuration_without_a_model(npu):
    from vllm.config import VllmConfig

    assert VllmConfig().cache_config.block_size == 128


def test_the_users_choices_stay(configure, monkeypatch):
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES", "0")
    config = configure(
        block_size=256,
        worker_cls="mine.Worker",
        scheduler_cls="mine.Scheduler",
        compilation_config={"custom_ops": ["none", "+rms_norm"], "cudagraph_mode": "NONE"},
    )
    assert config.cache_config.block_size == 256
    assert config.parallel_config.worker_cls == "mine.Worker"
    assert config.scheduler_config.scheduler_cls == "mine.Scheduler"
    assert config.compilation_config.custom_ops == ["none", "+rms_norm"]
    assert not config.compilation_config.cudagraph_mode
    assert os.environ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"] == "0"


@pytest.mark.parametrize("requests", [1, 12, 20, 256, 700])
@pytest.mark.parametrize(
    "sizes", [{}, {"cudagraph_capture_sizes": [1]}, {"decode_cudagraph_capture_request_sizes": [1]}]
)
def test_the_largest_batch_is_always_captured(configure, requests, sizes):
    config = configure(max_num_seqs=requests, compilation_config=sizes)
    assert config.compilation_config.decode_cudagraph_capture_request_sizes[-1] == requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 16}, "--block-size 16"),
        ({"additional_config": {"ascend_scheduler_config": {"enabled": "perhaps"}}}, "enabled"),
        (
            {
                "scheduler_cls": "mine.Scheduler",
                "additional_config": {"ascend_scheduler_config": {}},
            },
            "--scheduler-cls",
        ),
    ],
)
def test_what_cannot_run_is_refused(configure, options, message):
    with pytest.raises(ValueError, match=message):
        configure(**options)


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, {}, "--kv-cache-dtype fp8"),
        ({"kv_transfer_config": MOONCAKE}, {}, "--kv-transfer-config with MooncakeConnectorV1"),
        ({"kv_offloading_size": 1}, {}, "--kv-offloading-size"),
        ({"cpu_offload_gb": 1}, {}, "--cpu-offload-gb"),
        ({"prefill_context_parallel_size": 2}, {}, "--prefill-context-parallel-size"),
        (
            {
                "tensor_parallel_size": 2,
                "decode_context_parallel_size": 2,
                "hf_overrides": {"num_key_value_heads": 1},
            },
            {},
            "--decode-context-parallel-size",
        ),
        (
            {
                "hf_overrides": {
                    "layer_types": ["full_attention", "sliding_attention"],
                    "sliding_window": 24,
                }
            },
            {},
            "--model-impl transformers",
        ),
        ({"use_fp64_gumbel": True}, {}, "--use-fp64-gumbel"),
        ({"compilation_config": {"backend": "inductor"}}, {}, "backend inductor"),
        ({"compilation_config": {"mode": 1}}, {}, "modes 1 and 2"),
        ({}, {"TASK_QUEUE_ENABLE": "2"}, "TASK_QUEUE_ENABLE=2"),
        ({}, {"VLLM_ASCEND_ENABLE_NZ": "yes"}, "VLLM_ASCEND_ENABLE_NZ must be a number"),
        ({"additional_config": {"weight_nz_mode": 3}}, {}, "weight_nz_mode"),
        ({"additional_config": {"strict": True, "enable_mlap": 1}}, {}, "'enable_mlapo'"),
        ({"additional_config": {"graph_stream_budget": 5}}, {}, "list fewer capture sizes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_go_wrong_is_refused_by_name(configure, monkeypatch, options, env, message):
    from vllm.config import KVTransferConfig

    if transfer := options.get("kv_transfer_config"):
        options = {"kv_transfer_config": KVTransferConfig(**transfer)}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        configure(**options)


@pytest.mark.parametrize(
    ("kind", "architecture", "message"),
    [
        ("mamba", "MambaForCausalLM", "Mamba"),
        ("falcon_h1", "FalconH1ForCausalLM", "Mamba"),
        ("whisper", "WhisperForConditionalGeneration", "cross-attention"),
    ],
)
def test_models_that_cannot_run_are_refused(npu, tmp_path, kind, architecture, message):
    from transformers import AutoConfig
    from vllm import EngineArgs

    AutoConfig.for_model(kind, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{architecture} cannot run on Ascend.*{message}"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()


@pytest.mark.parametrize("layers", [2, 61, 94, 500])
@pytest.mark.parametrize("sizes", [{}, {"cudagraph_capture_sizes": [*range(8, 257, 8)]}], ids=len)
def test_a_deep_models_pieces_fit_the_streams(configure, layers, sizes):
    from vllm.config import replace

    config = configure(
        tensor_parallel_size=2,
        distributed_executor_backend="mp",
        hf_overrides={"num_hidden_layers": layers, "layer_types": ["full_attention"] * layers},
        compilation_config=sizes,
        max_num_seqs=256,
    )
    graphs = config.compilation_config
    prefill = graphs.prefill_cudagraph_capture_token_sizes
    decode = graphs.decode_cudagraph_capture_request_sizes
    assert 2 * (len(prefill) * (layers + 1) + 7 * len(decode)) <= 1800
    assert (decode[-1], prefill[-1]) == (256, 256 if sizes else 512)
    # vLLM copies its configuration, which must then still agree with itself.
    copied = replace(config).compilation_config
    assert copied.prefill_cudagraph_capture_token_sizes == prefill


@pytest.fixture
def warnings(monkeypatch):
    from ascend_platform import carried_over, settings

    lines = []
    for module in carried_over, settings:
        monkeypatch.setattr(module.logger, "warning_once", lambda t, *a: lines.append(t % a))
    return lines


def test_a_misspelt_key_is_reported(configure, warnings):
    configure(additional_config={"ascend_schedular_config": {}})
    configure(additional_config={"ascend_scheduler_config": {"enable": False}})
    assert "Did you mean 'ascend_scheduler_config'" in warnings[0]
    assert "Did you mean 'ascend_scheduler_config.enabled'" in warnings[1]


def test_older_names_and_variables_are_translated(configure, monkeypatch, warnings):
    from ascend_platform.settings import Settings

    monkeypatch.setenv("VLLM_ASCEND_ENABLE_MLAPO", "0")
    given = {"enable_weight_nz_layout": True, "fuse_muls_add": False}
    settings = Settings.of(configure(additional_config=given, fail_on_environ_validation=True))
    assert (settings.weight_nz_mode, settings.enable_mlapo) == (2, False)
    assert settings.ascend_compilation_config == {"fuse_muls_add": False}
    assert len(given) == 2
    assert not warnings

    monkeypatch.setenv("VLLM_ASCEND_ENABLE_NZ", "2")
    assert Settings.of(configure(additional_config={"weight_nz_mode": 0})).weight_nz_mode == 0
    assert warnings == ["Ignoring VLLM_ASCEND_ENABLE_NZ, because weight_nz_mode is set too."]


def test_every_setting_in_vllm_ascends_tutorials_is_known(configure, monkeypatch, warnings):
    from ascend_platform.settings import Settings

    variables = ["VLLM_USE_V1", "VLLM_ASCEND_BALANCE_SCHEDULING", "VLLM_ASCEND_ENABLE_FLASHCOMM1"]
    for name in variables:
        monkeypatch.setenv(name, "1")
    switches = (
        "enable_cpu_binding multistream_overlap_shared_expert recompute_scheduler_enable "
        "enable_shared_expert_dp enable_dsa_cp weight_nz_mode enable_sparse_li_c8 enable_fused_mc2 "
        "enable_balance_scheduling enable_flashcomm1 enable_reduce_sample"
    )
    given = dict.fromkeys(switches.split(), 1) | {
        "finegrained_tp_config": {"lmhead_tensor_parallel_size": 2},
        "ascend_fusion_config": {"fusion_ops_gmmswigluquant": False},
        "scheduler_config": {},
        "pa_shape_list": [4],
        "layer_sharding": ["o_proj"],
        "weight_prefetch_config": {"enabled": True},
        "ascend_scheduler_config": {"enabled": True, "enable_chunked_prefill": True},
    }
    config = configure(additional_config=given | {"strict": True})
    assert "PrefillFirstScheduler" in config.scheduler_config.scheduler_cls
    unread = {*variables, "ascend_scheduler_config.enable_chunked_prefill"}
    unread |= given.keys() - Settings.model_fields.keys()
    assert sorted(line.partition(" has no effect here: ")[0] for line in warnings) == sorted(unread)


@pytest.mark.parametrize(
    ("backend", "head_size", "dtype", "message"),
    [
        ("FLASH_ATTN", 128, torch.float16, "--attention-backend FLASH_ATTN"),
        (None, 128, torch.float64, "float64"),
    ],
)
def test_attention_is_honoured_or_refused(npu, backend, head_size, dtype, message):
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    wanted = AttentionSelectorConfig(head_size, dtype, "auto", None)
    with pytest.raises(ValueError, match=message):
        current_platform.get_attn_backend_cls(backend and AttentionBackendEnum[backend], wanted)
