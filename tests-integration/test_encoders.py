"""Embedding and reranking with real weights, and Qwen-VL with tiny ones, against transformers."""

import numpy as np
import pytest
import torch
from engines import TINY, UNCOMPILED, checkpoint, engine, prompts, reference, runner_of
from PIL import Image
from texts import tokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "How many people live in Berlin?"
PASSAGES = ["Berlin has 3.5 million inhabitants.", "Cats purr.", "The river runs to the sea. " * 5]
POOLING = {
    "runner": "pooling",
    "skip_tokenizer_init": False,
    "max_model_len": 96,
    "max_num_batched_tokens": 96,
    "compilation_config": {"prefill_cudagraph_capture_token_sizes": [64]},
}


def encoded(model, *texts):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)(*texts, return_tensors="pt")


@torch.inference_mode()
def expected_embeddings(texts):
    from transformers import AutoModel

    judge = AutoModel.from_pretrained(EMBEDDER)
    means = [judge(**encoded(EMBEDDER, text)).last_hidden_state[0].mean(0) for text in texts]
    return torch.nn.functional.normalize(torch.stack(means))


def test_embeddings(npu):
    texts = [QUESTION, *PASSAGES]
    with engine(EMBEDDER, **POOLING) as llm:
        outputs = llm.embed(texts[:3], use_tqdm=False) + llm.embed(texts[3:], use_tqdm=False)
        assert runner_of(llm).cudagraph_manager.breakable_cg_runner.entries
    actual = torch.tensor([output.outputs.embedding for output in outputs])
    torch.testing.assert_close(actual, expected_embeddings(texts), atol=1e-3, rtol=0)


def test_reranking(npu):
    from transformers import AutoModelForSequenceClassification

    # Token types tell question from passage, and graphs are captured without them.
    with engine(RERANKER, env={"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}, **POOLING) as llm:
        outputs = llm.score(QUESTION, PASSAGES, use_tqdm=False)
    judge = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    with torch.inference_mode():
        expected = [judge(**encoded(RERANKER, QUESTION, text)).logits.item() for text in PASSAGES]
    assert [output.outputs.score for output in outputs] == pytest.approx(expected, abs=0.03)
    assert expected[0] > 5 > -5 > expected[1]


def test_a_decoder_embeds_and_reranks_with_tiled_weights(npu, tmp_path):
    """As Qwen3-Embedding and Qwen3-Reranker do on the 300I Duo."""
    model, batch = checkpoint(tmp_path, "qwen3", head_dim=32), prompts(5, 90, 40)
    tokenizer().save_pretrained(model)
    judge, given = reference(model), [{"prompt_token_ids": prompt} for prompt in batch]
    with torch.inference_mode():
        last = torch.cat([judge.model(torch.tensor([each]))[0][:, -1] for each in batch])
        chances = judge.lm_head(last)[:, tokenizer().convert_tokens_to_ids(["n", "y"])].softmax(1)
    options = POOLING | UNCOMPILED | {"additional_config": {"weight_nz_mode": 2}}

    with engine(model, convert="embed", **options) as llm:
        outputs = llm.embed(given, use_tqdm=False)
    actual = torch.tensor([output.outputs.embedding for output in outputs])
    torch.testing.assert_close(actual, torch.nn.functional.normalize(last), atol=2e-3, rtol=0)

    reranker = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    with engine(model, hf_overrides=reranker, **options) as llm:
        outputs = llm.classify(given, use_tqdm=False)
    actual = torch.tensor([output.outputs.probs for output in outputs])
    torch.testing.assert_close(actual, chances[:, 1:], atol=5e-3, rtol=0)


MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VISION = {"depth": 2, "hidden_size": 160, "num_heads": 2, "intermediate_size": 64}
FAMILIES = {
    "qwen2_5_vl": VISION | {"window_size": 56, "fullatt_block_indexes": [1], "patch_size": 14},
    "qwen3_vl": VISION
    | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16, "patch_size": 16},
}


def pictures():
    noise = np.random.default_rng(0)
    sizes = (96, 160, 3), (64, 64, 3)
    return [Image.fromarray(noise.integers(256, size=size, dtype=np.uint8)) for size in sizes]


def vision_checkpoint(folder, kind):
    import transformers as hf

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    rope["mrope_interleaved"] = kind == "qwen3_vl"
    names = "vision_start", "vision_end", "image", "video"
    config = hf.AutoConfig.for_model(
        kind,
        text_config=TINY | {"hidden_size": 256, "head_dim": 64, "rope_parameters": rope},
        vision_config=FAMILIES[kind] | {"out_hidden_size": 256, "initializer_range": 0.12},
        tie_word_embeddings=False,
        **{f"{name}_token_id": number for number, name in enumerate(names, 2)},
    )
    config.text_config.initializer_range = 0.08
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).half().save_pretrained(folder)
    sizes = {"shortest_edge": 32 * 32, "longest_edge": 160 * 160}
    pixels = {"patch_size": FAMILIES[kind]["patch_size"], "size": sizes}
    processor, videos = {
        "qwen2_5_vl": (hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor),
        "qwen3_vl": (hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor),
    }[kind]
    processor = processor(hf.Qwen2VLImageProcessor(**pixels), tokenizer(*MARKS), videos(**pixels))
    processor.save_pretrained(folder)
    return str(folder), processor


@pytest.mark.parametrize("kind", FAMILIES)
def test_images(npu, tmp_path, kind):
    from transformers import AutoModelForImageTextToText
    from vllm import SamplingParams

    model, processor = vision_checkpoint(tmp_path, kind)
    asked = [(f"compare {IMAGE} with {IMAGE} please", pictures()), ("no picture", None)]
    # Alone, this leaves a last step of one token of the picture, which no decode graph can read.
    picture = pictures()[1:]
    ending = IMAGE.removesuffix("<|vision_end|>")
    filler = 33 - len(processor(text=ending, images=picture).input_ids[0])
    asked.append(("<|vision_end|>" * filler + ending, picture))
    options = {"skip_tokenizer_init": False, "max_num_seqs": 2, "max_num_batched_tokens": 32}
    options |= {"limit_mm_per_prompt": {"image": 2, "video": 0}}
    with engine(model, **options | ({} if kind == "qwen3_vl" else UNCOMPILED)) as llm:
        given = [
            {"prompt": text} | ({"multi_modal_data": {"image": images}} if images else {})
            for text, images in asked
        ]
        params = SamplingParams(temperature=0, max_tokens=5, logprobs=5, ignore_eos=True)
        results = llm.generate(given[:2], params, use_tqdm=False)
        results += llm.generate(given[2], params, use_tqdm=False)
    assert len(results[2].prompt_token_ids) == options["max_num_batched_tokens"] + 1
    judge = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    for (text, images), result in zip(asked, results, strict=True):
        [output] = result.outputs
        inputs = processor(text=text, images=images, return_tensors="pt")
        assert inputs.input_ids[0].tolist() == result.prompt_token_ids
        start, tokens = inputs.input_ids.shape[1], torch.tensor([output.token_ids])
        longer = {"input_ids": tokens, "attention_mask": tokens**0, "mm_token_type_ids": tokens * 0}
        for name in longer.keys() & inputs.keys():
            inputs[name] = torch.cat([inputs[name], longer[name]], 1)
        with torch.inference_mode():
            expected = judge(**inputs).logits[0, start - 1 : -1].log_softmax(1)
        for row, top in zip(expected, output.logprobs, strict=True):
            actual = torch.tensor([entry.logprob for entry in top.values()])
            torch.testing.assert_close(actual, row[list(top)], atol=0.03, rtol=0)
