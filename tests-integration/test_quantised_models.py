"""Quantised checkpoints, against float arithmetic on the weights that they stand for."""

import math
import shutil
from pydoc_data.topics import topics

import pytest
import torch
from engines import SMALL_ENGINE, SMOL, UNCOMPILED, engine, reference, runner_of
from expert_models import BUDGET, addresses, answers, assert_nearly_greedy, tiny
from quantisers import AWQ, GPTQ, PROJECTIONS, compressed, gptq_or_awq, modelslim
from safetensors.torch import load_file, save_file

import ascend_sim
from ascend_core import mismatch

pytestmark = pytest.mark.usefixtures("npu")

STATIC, DYNAMIC, INT4 = ({PROJECTIONS: s} for s in ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC"))
FLOAT_LATENT = r"(?<!kv_b)" + PROJECTIONS
# As DeepSeek's published checkpoints are, and with an expert's two products unlike each other.
MIXED = {
    FLOAT_LATENT: "W8A8",
    r"mlp.*_proj$": "W8A8_DYNAMIC",
    r"\d\.(gate|up)_proj$": "W4A8_DYNAMIC",
}
INT8 = {"num_bits": 8, "strategy": "channel"}
TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
FIXED = {"num_bits": 8, "strategy": "tensor"}
GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
OTHER_WRITERS = {
    "compressed-dynamic": (compressed, {"weights": INT8, "inputs": TOKENS}),
    "compressed-static": (compressed, {"weights": FIXED, "inputs": FIXED | {"symmetric": False}}),
    "compressed-w4a16": (compressed, {"weights": GROUPS | {"symmetric": False}}),
    "compressed-w8a16": (compressed, {"weights": INT8}),
    "awq": (gptq_or_awq, AWQ),
    "gptq": (gptq_or_awq, GPTQ),
    "gptq-v2": (
        gptq_or_awq,
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2", "group_size": 128},
    ),
    "gptq-int8": (gptq_or_awq, GPTQ | {"sym": False, "bits": 8, "group_size": -1}),
}
NO_PIECES = {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
PROLOG = {
    "hidden_size": 1024,
    "q_lora_rank": 1536,
    "num_hidden_layers": 1,
    "initializer_range": 0.03,
}


DEEPSEEK_SHIFTS = {
    "0.input_layernorm": ("0.self_attn.q_a_proj", "0.self_attn.kv_a_proj_with_mqa"),
    "0.post_attention_layernorm": ("0.mlp.gate_proj", "0.mlp.up_proj"),
    "0.self_attn.kv_a_layernorm": ("0.self_attn.kv_b_proj",),
    "1.self_attn.q_a_layernorm": ("1.self_attn.q_b_proj",),
}
LLAMA_SHIFTS = {
    "1.input_layernorm": tuple(f"1.self_attn.{part}_proj" for part in "qkv"),
    "0.post_attention_layernorm": ("0.mlp.gate_proj", "0.mlp.up_proj"),
}


def shifted(folder, users_of_norms):
    """The same function, with biases where ModelSlim's outlier suppression puts them."""
    shutil.copytree(folder, target := f"{folder}-shifted")
    tensors = load_file(f"{target}/model.safetensors")
    for norm, users in users_of_norms.items():
        shift = torch.randn_like(tensors[f"model.layers.{norm}.weight"])
        tensors[f"model.layers.{norm}.bias"] = shift
        for name in (f"model.layers.{user}" for user in users):
            tensors[f"{name}.bias"] = -(tensors[f"{name}.weight"].float() @ shift.float()).half()
    save_file(tensors, f"{target}/model.safetensors")
    return target


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    """A folder of ModelSlim's checkpoints, all from one run of it."""
    from huggingface_hub import snapshot_download

    root = tmp_path_factory.mktemp("modelslim")
    qwen, deepseek = (
        tiny(root / "q", "qwen3_moe", attention_bias=True),
        tiny(root / "d", "deepseek_v3"),
    )
    bfloat = tiny(root / "b", "qwen3_moe", torch.bfloat16, attention_bias=True)
    wide = tiny(root / "w", "deepseek_v3", torch.bfloat16, **PROLOG)
    jobs = {
        "static": (qwen, STATIC),
        "static-bf16": (bfloat, STATIC),
        "dynamic": (qwen, DYNAMIC),
        "dynamic-bf16-nd": (bfloat, DYNAMIC),
        "int4": (qwen, INT4),
        "int4-bf16-nd": (bfloat, INT4),
        "mixed": (deepseek, MIXED),
        "mixed-other": (tiny(root / "o", "deepseek_v3", seed=3), MIXED),
        "shifted-d": (shifted(deepseek, DEEPSEEK_SHIFTS), DYNAMIC),
        "shifted-l": (
            shifted(tiny(root / "l", "llama", initializer_range=0.06), LLAMA_SHIFTS),
            DYNAMIC,
        ),
        "prolog-half": (wide, {"q_b_proj$": "W8A8_DYNAMIC"}),
        "prolog-int8": (wide, {FLOAT_LATENT: "W8A8"}),
        "smol": (snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"]), DYNAMIC),
    }
    modelslim([(source, root / name, rules) for name, (source, rules) in jobs.items()])
    return root


def lossless_input(layer, dtype):
    """Rows that quantising leaves as they are, so that the comparison can be tight."""
    x = torch.randint(-40, 41, (5, layer.input_size)).float()
    if hasattr(layer, "x_scale"):
        return (x * layer.x_scale.cpu()).to(dtype)
    x[:, 0] = 127
    return (x / 64).to(dtype)


@torch.inference_mode()
def check_layers(model, meant, dtype):
    layer, name = model.model.layers[0], "model.layers.0"
    meant = {key: tensor.double() for key, tensor in meant.items()}
    torch.manual_seed(0)
    for linear, parts in ((layer.self_attn.qkv_proj, "qkv"), (layer.self_attn.o_proj, "o")):
        weight, bias = (
            torch.cat([meant[f"{name}.self_attn.{part}_proj.{tensor}"] for part in parts])
            for tensor in ("weight", "bias")
        )
        x = lossless_input(linear, dtype)
        fault = mismatch(linear(x.npu())[0], x.double() @ weight.T + bias)
        assert fault is None

    experts = layer.mlp.experts.routed_experts
    x, weights = torch.randn(9, 128).to(dtype), torch.rand(9, 2)
    ids = torch.rand(9, 7).topk(2).indices.int()  # One expert gets nothing.
    expected = torch.zeros(9, 128, dtype=torch.float64)
    for token, place in torch.cartesian_prod(torch.arange(9), torch.arange(2)).tolist():
        gate, up, down = (
            meant[f"{name}.mlp.experts.{ids[token, place]}.{part}_proj.weight"]
            for part in ("gate", "up", "down")
        )
        row = x[token].double()
        expected[token] += weights[token, place] * (
            down @ (torch.nn.SiLU()(gate @ row) * (up @ row))
        )
    got = experts.quant_method.run(experts, x.npu(), weights.npu(), ids.npu()).cpu()
    # Two roundings of the activations to int8 cost about a hundredth each.
    limit = 0.025 if experts.quant_method.takes_int8 else 0.002
    assert (got - expected).norm() / expected.norm() < limit


class TestLayers:
    @pytest.fixture(scope="class")
    def load(self, slim):
        """Checkpoint -> vLLM's loaded model. One engine provides the process groups."""
        from vllm import EngineArgs
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import get_model

        def loaded(folder, **options):
            options = SMALL_ENGINE | {"enforce_eager": True} | options
            config = EngineArgs(str(folder), **options).create_engine_config()
            with set_current_vllm_config(config):
                return get_model(vllm_config=config)

        with engine(str(slim / "q"), enforce_eager=True):
            yield loaded

    @pytest.mark.parametrize(
        "name", ["static", "static-bf16", "dynamic", "dynamic-bf16-nd", "int4", "int4-bf16-nd"]
    )
    def test_modelslim(self, slim, load, name):
        import torch_npu

        dtype = torch.bfloat16 if "bf16" in name else torch.float16
        options = {"additional_config": {"weight_nz_mode": 0}, "quantization": "ascend"}
        options = options if name.endswith("nd") else {}
        model = load(slim / name, dtype=dtype, **options)
        check_layers(model, load_file(slim / f"{name}-float/model.safetensors"), dtype)
        weight = model.model.layers[0].mlp.experts.routed_experts.w2_weight
        assert (torch_npu.get_npu_format(weight) == 29) == (not options)

    @pytest.mark.parametrize("name", OTHER_WRITERS)
    def test_other_writers(self, slim, load, name):
        write, options = OTHER_WRITERS[name]
        folder = write(slim / "q", slim / name, **options)
        check_layers(load(folder), load_file(f"{folder}-float/model.safetensors"), torch.float16)

    @pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.experts.3.down_proj"])
    @pytest.mark.parametrize("fault", ["has shape", "is not zero"])
    def test_tensors_that_do_not_fit_are_named(self, slim, load, tmp_path, module, fault):
        shutil.copytree(slim / "dynamic", folder := tmp_path / "model")
        tensors, name = (
            load_file(file := next(folder.glob("*.safetensors"))),
            f"model.layers.1.{module}",
        )
        if fault == "has shape":
            tensors[f"{name}.weight"] = tensors[f"{name}.weight"][:, :64].contiguous()
        else:
            tensors[f"{name}.weight_offset"] += 1
        save_file(tensors, file)
        with pytest.raises(ValueError, match=rf"model\.layers\.1\..*\.weight\w* {fault}"):
            load(folder)


def test_mixed_schemes_in_compiled_graphs_and_after_reloads(slim):
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    with engine(str(slim / "mixed"), **BUDGET) as llm:
        runner, first = runner_of(llm), answers(llm)
        assert_nearly_greedy(slim / "mixed-float", first)
        before = addresses(runner.model)
        for name in ("mixed-other", "mixed"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(slim / name)})
            llm.reset_prefix_cache()
            assert_nearly_greedy(slim / f"{name}-float", answers(llm))
        with torch.inference_mode():
            process_weights_after_loading(runner.model, runner.model_config, runner.device)
        llm.reset_prefix_cache()
        assert answers(llm) == first
        assert addresses(runner.model) == before


@pytest.mark.parametrize("name", ["d", "l"], ids=["deepseek", "llama"])
def test_biases_from_outlier_suppression_are_applied(slim, name):
    """DeepSeek's latent projection is quantised too, and Llama is transformers' own model."""
    with engine(str(slim / f"shifted-{name}"), **BUDGET | NO_PIECES) as llm:
        assert_nearly_greedy(slim / name, answers(llm))


def test_awq_deepseek_in_graphs(tmp_path):
    folder = gptq_or_awq(tiny(tmp_path / "source", "deepseek_v3"), tmp_path / "awq", **AWQ)
    with engine(folder, **BUDGET | NO_PIECES) as llm:
        assert_nearly_greedy(f"{folder}-float", answers(llm))


@pytest.mark.parametrize("name", ["w", "prolog-half", "prolog-int8"])
def test_the_fused_prolog(slim, name):
    with engine(str(slim / name), dtype="bfloat16", max_num_seqs=2, **BUDGET | UNCOMPILED) as llm:
        before = addresses(runner_of(llm).model)
        llm.collective_rpc("reload_weights")
        assert addresses(runner_of(llm).model) == before
        with ascend_sim.count() as counts:
            tokens = answers(llm)
    assert_nearly_greedy(slim / (name if name == "w" else f"{name}-float"), tokens)
    assert any("MlaProlog" in kernel for kernel in counts.replayed)


def test_smollm2_keeps_its_perplexity(slim):
    from transformers import AutoTokenizer
    from vllm import SamplingParams

    encode = AutoTokenizer.from_pretrained(SMOL).encode
    texts = [encode(" ".join(topics[name].split()))[:256] for name in ("exceptions", "objects")]
    with engine(str(slim / "smol"), dtype="bfloat16", enforce_eager=True, max_num_seqs=2) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        outputs = llm.generate([{"prompt_token_ids": text} for text in texts], params)
    logprobs = [
        got[token].logprob
        for text, output in zip(texts, outputs, strict=True)
        for token, got in zip(text[1:], output.prompt_logprobs[1:], strict=True)
    ]
    with torch.inference_mode():
        expected = math.exp(reference(SMOL)(torch.tensor(texts), labels=torch.tensor(texts)).loss)
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    print(f"perplexity {perplexity:.3f}, float {expected:.3f}")
    assert perplexity == pytest.approx(expected, rel=0.05)
