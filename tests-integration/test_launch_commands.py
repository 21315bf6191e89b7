"""The dense launch commands of vllm-ascend's tutorials at one rank, and requests over HTTP."""

import base64
import io
import json
import os
import re
import shlex
import shutil

import pytest
import torch
from engines import (
    PINNED,
    assert_greedy,
    checkpoint,
    engine,
    generate,
    prompts,
    reference,
    reference_logits,
    runner_of,
)
from quantisers import PROJECTIONS, modelslim
from servers import served
from test_encoders import (
    EMBEDDER,
    IMAGE,
    PASSAGES,
    QUESTION,
    expected_embeddings,
    pictures,
    vision_checkpoint,
)
from texts import tokenizer

QWEN3_DENSE = """
    --served-model-name qwen3 --trust-remote-code --quantization ascend --tensor-parallel-size 1
    --distributed-executor-backend mp --max-model-len 5500 --max_num_batched_tokens 40960
    --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' --gpu-memory-utilization 0.9
    --additional-config '{"pa_shape_list": [4], "enable_cpu_binding": true}' --max-num-seqs 4
"""
VARIABLES = {
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    "HCCL_OP_EXPANSION_MODE": "AIV",
    "HCCL_BUFFSIZE": "512",
    "TASK_QUEUE_ENABLE": "1",
    "OMP_PROC_BIND": "false",
    "OMP_NUM_THREADS": "1",
    "VLLM_USE_V1": "1",
    "VLLM_ASCEND_ENABLE_FLASHCOMM1": "1",
}
# Rounding activations to 8 bits moves a log-probability by up to this much.
INT8_ERROR = 0.3


class TestQwen3Dense:
    @pytest.fixture(scope="class")
    def folder(self, tmp_path_factory):
        root = tmp_path_factory.mktemp("dense")
        source = checkpoint(root / "source", "qwen3", head_dim=64, max_position_embeddings=5500)
        modelslim([(source, root / "w8a8", {PROJECTIONS: "W8A8_DYNAMIC"})])
        tokenizer().save_pretrained(root / "w8a8")
        return root

    @pytest.fixture(scope="class")
    def post(self, folder):
        env = os.environ | PINNED | VARIABLES
        with served(folder / "w8a8", shlex.split(QWEN3_DENSE), folder / "log", env) as web:
            yield lambda path, **body: web.post(f"/v1/{path}", json={"model": "qwen3"} | body)

    def test_logprobs_and_prompt_logprobs(self, post, folder):
        [prompt] = prompts(20)
        asked = {"logprobs": 1, "prompt_logprobs": 0, "return_token_ids": True, "max_tokens": 6}
        [choice] = post("completions", prompt=prompt, temperature=0, **asked).json()["choices"]
        actual = [
            entry["logprob"] for top in choice["prompt_logprobs"][1:] for entry in top.values()
        ]
        actual += choice["logprobs"]["token_logprobs"]
        text = prompt + choice["token_ids"]
        expected = reference_logits(reference(folder / "w8a8-float"), text[:1], text[1:])
        expected = expected.log_softmax(1)[range(25), text[1:]]
        torch.testing.assert_close(torch.tensor(actual), expected, atol=INT8_ERROR, rtol=0)

    def test_structured_output_and_a_stop_string(self, post):
        chat = {"messages": [{"role": "user", "content": "Hello"}], "seed": 1, "max_tokens": 20}
        chat["structured_outputs"] = {"regex": "[0-9]{3}-[a-f]{2}"}
        [whole] = post("chat/completions", **chat).json()["choices"]
        assert re.fullmatch("[0-9]{3}-[a-f]{2}", whole["message"]["content"])
        [stopped] = post("chat/completions", stop="-", **chat).json()["choices"]
        assert stopped["message"]["content"] == whole["message"]["content"][:3]

    def test_an_over_long_prompt_gets_a_clear_error(self, post):
        answer = post("completions", prompt=prompts(5501)[0])
        assert answer.status_code == 400
        assert "5500" in answer.json()["error"]["message"]
        assert post("completions", prompt="Hello", max_tokens=1).is_success

    @pytest.mark.parametrize("name", ["pa_shape_list", "VLLM_USE_V1", "ENABLE_FLASHCOMM1"])
    def test_what_has_no_effect_is_reported_once(self, post, folder, name):
        [line] = [
            line
            for line in (folder / "log").read_text().splitlines()
            if name in line and "WARNING" in line
        ]
        assert "has no effect here" in line


@pytest.mark.parametrize("scheme", [None, "W8A8"])
def test_the_300i_duo_command(npu, tmp_path, scheme):
    import torch_npu

    from ascend_core import current_chip

    model, shards = checkpoint(tmp_path / "whole", "qwen3", head_dim=128), tmp_path / "shards"
    if scheme:
        if not current_chip().has("npu_quant_matmul"):
            pytest.skip("quantisation is refused on this chip")
        modelslim([(model, tmp_path / "quantised", {PROJECTIONS: scheme})])
    source = tmp_path / ("quantised" if scheme else "whole")
    shutil.copytree(source, shards, ignore=shutil.ignore_patterns("*.safetensors*"))
    batch = prompts(3, 126, 170)
    with engine(str(source), enforce_eager=True) as llm:
        llm.llm_engine.engine_core.save_sharded_state(str(shards))
        unsharded = generate(llm, batch, [8, 5, 3])
    options = json.loads("""{
        "dtype": "float16", "max_num_seqs": 32, "load_format": "sharded_state",
        "enable_prefix_caching": false,
        "compilation_config":
            {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32]},
        "additional_config": {"ascend_compilation_config": {"enable_npugraph_ex": false}}
    }""")
    if not current_chip().needs_nz_weights:
        options["additional_config"]["weight_nz_mode"] = 2
    with engine(str(shards), quantization=scheme and "ascend", **options) as llm:
        outputs = generate(llm, batch, [8, 5, 3])
        assert [tokens[0] for tokens in outputs] == [tokens[0] for tokens in unsharded]
        assert_greedy(reference(model), batch, outputs, *[INT8_ERROR] * bool(scheme))
        loaded = runner_of(llm).model
        for layer in loaded.lm_head, loaded.model.layers[1].mlp.down_proj:
            assert torch_npu.get_npu_format(layer.weight) == torch_npu.Format.FRACTAL_NZ


def test_embeddings_and_reranking_over_http(tmp_path):
    flags = ["--max-model-len", "64", "--max-num-batched-tokens", "64", "--enforce-eager"]
    texts = [QUESTION, *PASSAGES]
    with served(EMBEDDER, flags, tmp_path / "log", os.environ | PINNED) as web:
        data = web.post("/v1/embeddings", json={"input": texts}).json()["data"]
        ranked = web.post("/rerank", json={"query": QUESTION, "documents": PASSAGES}).json()
    expected = expected_embeddings(texts)
    actual = torch.tensor([entry["embedding"] for entry in data])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    scores = {result["index"]: result["relevance_score"] for result in ranked["results"]}
    assert scores == pytest.approx(dict(enumerate((expected[1:] @ expected[0]).tolist())), abs=3e-3)


def test_an_image_over_http(tmp_path):
    from transformers import AutoModelForImageTextToText

    model, processor = vision_checkpoint(tmp_path / "model", "qwen2_5_vl")
    image, file = pictures()[0], io.BytesIO()
    image.save(file, "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    body = {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        ]
    }
    flags = ["--max-model-len", "64", "--max-num-seqs", "1", "--max-num-batched-tokens", "64"]
    flags += ["--limit-mm-per-prompt", '{"image": 1, "video": 0}', "--enforce-eager"]
    flags += ["--chat-template", "{{ messages[0].content }}"]
    with served(model, flags, tmp_path / "log", os.environ | PINNED) as web:
        asked = {"temperature": 0, "max_tokens": 1, "logprobs": True, "return_token_ids": True}
        answer = web.post("/v1/chat/completions", json=body | asked).json()
    inputs = processor(text=IMAGE, images=image, return_tensors="pt")
    assert answer["prompt_token_ids"] == inputs.input_ids[0].tolist()
    judge = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    [choice] = answer["choices"]
    expected = judge(**inputs).logits[0, -1].log_softmax(0)[choice["token_ids"][0]].item()
    assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(expected, abs=0.03)
