import logging
import os
import pkgutil
from unittest import mock

import pytest

pytestmark = pytest.mark.usefixtures("npu")

WORKER = "ascend_torchair_models.worker.TorchairWorker"


@pytest.fixture
def configure(tmp_path):
    def configured(section=None, model_type="qwen3", architecture="Qwen3ForCausalLM", **options):
        from transformers import AutoConfig
        from vllm.engine.arg_utils import EngineArgs

        model = AutoConfig.for_model(model_type, architectures=[architecture], num_hidden_layers=2)
        model.save_pretrained(tmp_path)
        options = {"dtype": "float16", "max_num_seqs": 20, "max_model_len": 256} | options
        additional = {"torchair_graph_config": {"enabled": True} | (section or {})}
        arguments = EngineArgs(
            str(tmp_path), skip_tokenizer_init=True, additional_config=additional, **options
        )
        return arguments.create_engine_config()

    with mock.patch.dict(os.environ):
        yield configured


@pytest.fixture
def warnings():
    with mock.patch.object(logging.getLogger("ascend_torchair_models.config"), "warning") as warn:
        yield lambda: "\n".join(call.args[0] % call.args[1:] for call in warn.call_args_list)


@pytest.mark.parametrize(
    ("section", "sizes"),
    [
        ({}, [1, 4, 16, 20]),
        ({"graph_batch_sizes": [16, 2]}, [2, 16, 20]),
        ({"graph_batch_sizes": [64]}, [20]),
        ({"graph_batch_sizes_init": True, "mode": "max-autotune"}, [4, 8, 16, 20]),
    ],
)
def test_batch_sizes(configure, section, sizes):
    config = configure(section)
    assert config.parallel_config.worker_cls == WORKER
    assert config.compilation_config.decode_cudagraph_capture_request_sizes == sizes


@pytest.mark.parametrize(
    "limit", ["max_cudagraph_capture_size", "max_decode_cudagraph_capture_requests"]
)
def test_vllms_limit_replaces_the_default_sizes(configure, limit):
    config = configure(compilation_config={limit: 8})
    assert max(config.compilation_config.decode_cudagraph_capture_request_sizes) == 8


@pytest.mark.parametrize("section", [{"enabled": False}, {"mode": "reduce-overhead"}])
def test_otherwise_the_platform_is_left_alone(configure, section):
    config = configure(section, "llama", "LlamaForCausalLM")
    assert config.parallel_config.worker_cls == "ascend_platform.worker.AscendWorker"
    assert config.compilation_config.decode_cudagraph_capture_request_sizes[:3] == [1, 2, 4]


def test_captured_graphs_take_the_sizes_and_report_the_other_keys(configure, warnings):
    config = configure({"mode": "reduce-overhead", "graph_batch_sizes": [8], "enable_kv_nz": True})
    assert config.compilation_config.decode_cudagraph_capture_request_sizes == [8, 20]
    assert warnings().endswith("These have no effect there: enable_kv_nz.")


def test_keys_of_a_section_that_is_not_enabled_are_reported(configure):
    with mock.patch("ascend_platform.graph_engine.report_no_effect") as report:
        configure({"enabled": False})
        report.assert_not_called()
        configure({"enabled": False, "graph_batch_sizes": [4]})
    assert report.call_args.args[0] == "torchair_graph_config"


def test_each_registered_name_is_one_of_vllms():
    from vllm import ModelRegistry

    from ascend_torchair_models.models import ARCHITECTURES, qwen

    assert ARCHITECTURES.keys() <= set(ModelRegistry.get_supported_archs())
    found = {name: pkgutil.resolve_name(target) for name, target in ARCHITECTURES.items()}
    assert found["Qwen3ForCausalLM"] is qwen.dense_methods
    assert found["Qwen3MoeForCausalLM"] is qwen.moe_methods


def test_dense_and_expert_names_keep_their_own_classes(configure):
    from vllm.model_executor.model_loader.utils import get_model_architecture

    for kind, name in (("qwen3", "Qwen3ForCausalLM"), ("qwen3_moe", "Qwen3MoeForCausalLM")):
        config = configure({}, kind, name)
        found, _ = get_model_architecture(config.model_config)
        assert config.parallel_config.worker_cls == WORKER
        assert (found.__module__, found.__name__) == (f"vllm.model_executor.models.{kind}", name)


def test_keys_without_effect_are_reported(configure, warnings):
    configure({"enable_kv_nz": True, "enable_super_kernel": True})
    configure({"mode": "reduce-overhead"})
    for key in ("enable_kv_nz", "enable_super_kernel", "reduce-overhead"):
        assert key in warnings()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "llama", "architecture": "LlamaForCausalLM"}, "Llama.*Qwen3MoeForCausalLM"),
        ({"section": {"graph_batch_size": [4]}}, "graph_batch_size"),
        ({"section": {"graph_batch_sizes": [0]}}, "greater than 0"),
        ({"section": {"graph_batch_sizes": [4], "graph_batch_sizes_init": True}}, "both"),
        ({"enforce_eager": True}, "--enforce-eager"),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, "cudagraph_mode PIECEWISE"),
        ({"dtype": "float32"}, "float32"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"enable_sleep_mode": True}, "--enable-sleep-mode"),
        ({"model_impl": "transformers"}, "transformers|Transformers"),
        ({"runner": "pooling"}, "--runner pooling"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"worker_cls": "mine.Worker"}, "--worker-cls"),
    ],
)
def test_what_cannot_run_is_refused(configure, options, message):
    with pytest.raises(ValueError, match=message):
        configure(**options)


def test_without_the_package_the_error_says_how_to_install_it(configure):
    with (
        mock.patch("ascend_platform.graph_engine.entry_points", return_value=[]),
        pytest.raises(ValueError, match=r"pip install .*packages/ascend-torchair-models"),
    ):
        configure()
