import os

import pytest
import torch


def test_defaults(configure):
    from vllm.config import CUDAGraphMode

    config = configure()
    assert config.cache_config.block_size == 128
    assert config.cache_config.enable_prefix_caching
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    assert config.parallel_config.worker_cls == "ascend_platform.worker.AscendWorker"
    assert config.scheduler_config.async_scheduling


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


def test_a_misspelt_key_is_reported(configure, monkeypatch):
    from ascend_platform import settings

    lines = []
    monkeypatch.setattr(
        settings.logger, "warning_once", lambda text, *args: lines.append(text % args)
    )
    configure(additional_config={"ascend_schedular_config": {}})
    assert "Did you mean 'ascend_scheduler_config'" in lines[0]


@pytest.mark.parametrize(
    ("backend", "head_size", "dtype", "message"),
    [
        ("FLASH_ATTN", 128, torch.float16, "--attention-backend FLASH_ATTN"),
        (None, 7, torch.float16, "head size 7"),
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
