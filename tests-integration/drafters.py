"""Tiny targets with drafters that equal them, and those drafters in plain torch.

A target is one layer of attention, whose heads share their scores. It reads the first half of the
channels and writes the second, and the head sees only that. So the tokens that a drafter never
reads, which embed to zero, scale the logits and change no choice. The drafter has the same weights,
and ignores the hidden states until `blur` makes it depend on them.
"""

import copy
import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from engines import TINY, checkpoint, prompts, reference, runner_of
from expert_models import MODELS
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm

HIDDEN = TINY["hidden_size"]
HALF = HIDDEN // 2
SPOKEN = torch.arange(7, 400, 13)  # Few tokens have any chance, so ties are rare and text repeats.
BLUR = 0.15
LAYER = "model.layers.0."


def texts(*lengths, seed=0):
    return [[0, 0, *prompt[2:]] for prompt in prompts(*lengths, seed=seed)]


def _save(folder, weights, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    tensors = {name: tensor.clone() for name, tensor in weights.items()}
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def _attention_only(folder, model_type, **changes):
    weights = load_file(f"{checkpoint(folder, model_type, **changes)}/model.safetensors")
    for name, weight in weights.items():
        if "down_proj" in name or ("o_proj" in name and not name.startswith(LAYER)):
            weight.zero_()
    weights["model.embed_tokens.weight"][:, HALF:] = weights["model.embed_tokens.weight"][0] = 0
    weights[f"{LAYER}self_attn.o_proj.weight"][:HALF] = weights["model.norm.weight"][:HALF] = 0
    spoken = weights["lm_head.weight"][SPOKEN] * 4
    weights["lm_head.weight"].zero_()[SPOKEN] = spoken
    return weights


class Eagle3:
    def __init__(self, root, layers=(0, 1, 2)):
        self.target, self.folder = str(root / "target"), root / "drafter"
        changes = {"head_dim": 64, "num_key_value_heads": 1, "rms_norm_eps": 1e-9}
        weights = _attention_only(self.target, "llama", **changes)
        query = weights[f"{LAYER}self_attn.q_proj.weight"]
        query.copy_(query[:64].repeat(4, 1) * 2)
        _save(self.target, weights)

        own = {n.replace(LAYER, "midlayer."): w for n, w in weights.items() if LAYER in n}
        for name in (f"midlayer.self_attn.{part}_proj.weight" for part in "qkv"):
            own[name] = torch.cat([own[name], own[name].roll(1, 0)], 1)
        self.own = own | {
            "midlayer.hidden_norm.weight": torch.zeros(HIDDEN).half(),
            "fc.weight": torch.randn(HIDDEN, 3 * HIDDEN).half() * 0.1,
            "norm.weight": weights["model.norm.weight"],
            "lm_head.weight": weights["lm_head.weight"][SPOKEN],
            "d2t": SPOKEN - torch.arange(len(SPOKEN)),
        }
        self.folder.mkdir()
        Path(self.folder, "config.json").write_text(Path(self.target, "config.json").read_text())
        _save(
            self.folder,
            self.own,
            architectures=["LlamaForCausalLMEagle3"],
            num_hidden_layers=1,
            draft_vocab_size=len(SPOKEN),
            norm_before_residual=True,
            eagle_aux_hidden_state_layer_ids=layers,
        )
        self.config = {"method": "eagle3", "model": str(self.folder)}
        self.judge = reference(self.target)
        self.attention = copy.deepcopy(self.judge.model.layers[0].self_attn)
        for name in ("q_proj", "k_proj", "v_proj"):
            wide = self.own[f"midlayer.self_attn.{name}.weight"]
            getattr(self.attention, name).weight.data = wide.float()

    def hidden_states(self, tokens):
        # The second layer changes nothing.
        before, after, _ = self.judge.model(tokens[None], output_hidden_states=True).hidden_states
        return linear(torch.cat([before, after, after], 2)[0], self.own["fc.weight"].float())

    def predict(self, tokens, hidden):
        model, hidden = self.judge.model, rms_norm(hidden, [HIDDEN], eps=1e-9) * BLUR
        both = torch.cat([model.layers[0].input_layernorm(model.embed_tokens(tokens)), hidden], 1)
        angles = model.rotary_emb(both, torch.arange(len(both))[None])
        hidden = hidden + self.attention(both[None], angles, None)[0][0]
        logits = self.judge.lm_head(model.norm(hidden[-1]))
        return torch.full_like(logits, -torch.inf).index_copy(0, SPOKEN, logits[SPOKEN]), hidden[-1]


class Mtp:
    config = {"method": "deepseek_mtp"}  # noqa: RUF012

    def __init__(self, root, experts=False):
        """With `experts`, those add to the output, and the drafter is only near its target."""
        self.target = str(root / "target")
        changes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "rms_norm_eps": 1e-9}
        weights = _attention_only(self.target, "deepseek_v3", **MODELS["deepseek_v3"] | changes)
        queries = weights[f"{LAYER}self_attn.q_b_proj.weight"].unflatten(0, (4, -1))
        queries.copy_(queries[0] * 4)
        keys = weights[f"{LAYER}self_attn.kv_b_proj.weight"].unflatten(0, (4, -1))[:, :128]
        keys.copy_(keys[0].clone())
        for name, weight in weights.items():
            if experts and "down_proj" in name:
                weight.normal_(std=0.06)
        self.mix = torch.cat([torch.eye(HIDDEN), torch.randn(HIDDEN, HIDDEN) * 0.1], 1).half()
        own = {name.removeprefix(LAYER): w for name, w in weights.items() if LAYER in name} | {
            "enorm.weight": torch.ones(HIDDEN).half(),
            "hnorm.weight": torch.zeros(HIDDEN).half(),
            "eh_proj.weight": self.mix,
            "embed_tokens.weight": weights["model.embed_tokens.weight"],
            "shared_head.norm.weight": weights["model.norm.weight"],
            "shared_head.head.weight": weights["lm_head.weight"],
        }
        weights |= {f"model.layers.1.{name}": weight for name, weight in own.items()}
        _save(self.target, weights, num_nextn_predict_layers=1)
        self.judge = reference(self.target)

    def hidden_states(self, tokens):
        return self.judge.model(tokens[None]).last_hidden_state[0]

    def predict(self, tokens, hidden):
        model = self.judge.model
        embedded, hidden = (
            rms_norm(x, [HIDDEN], eps=1e-9) for x in (model.embed_tokens(tokens), hidden)
        )
        mixed = linear(torch.cat([embedded, hidden * BLUR], 1), self.mix.float())
        hidden = model(inputs_embeds=mixed[None]).last_hidden_state[0, -1]
        return self.judge.lm_head(hidden), hidden


@contextmanager
def blur(llm):
    """Lets the drafter read the hidden states, so that some of its drafts are rejected."""
    parameters = runner_of(llm).get_draft_model().named_parameters()
    (weight,) = [w for name, w in parameters if "hnorm" in name or "hidden_norm" in name]
    llm.reset_prefix_cache()
    weight.data.fill_(BLUR)
    try:
        yield
    finally:
        weight.data.zero_()
        llm.reset_prefix_cache()


@contextmanager
def watch(llm):
    """Afterwards holds {prompt length: {text length: drafts}}. It adds no wait for the device."""
    runner, steps, seen = runner_of(llm), [], {}
    states, sample = runner.req_states, runner.sample_tokens

    def sample_and_note(*args):
        output = sample(*args)
        rows = {row: int(states.prompt_len.np[row]) for row in states.index_to_req_id}
        steps.append((rows, states.total_len.gpu.clone(), states.draft_tokens.clone()))
        return output

    with mock.patch.object(runner, "sample_tokens", sample_and_note):
        yield seen
    for rows, lengths, drafts in steps:
        for row, prompt in rows.items():
            if (length := int(lengths[row])) > prompt:
                seen.setdefault(prompt, {})[length] = drafts[row].tolist()


@torch.inference_mode()
def assert_drafts(pair, text, drafts_by_length, limit, tie=0.1):
    """Each draft is the torch drafter's first choice after the text and the drafts before it."""
    states = pair.hidden_states(torch.tensor(text))
    for length, drafts in drafts_by_length.items():
        if length >= len(text):
            continue
        tokens, hidden = text[1:length], states[: length - 1]
        for draft in drafts[: limit - length]:
            logits, carried = pair.predict(torch.tensor(tokens), hidden)
            assert logits.max() - logits[draft] <= tie, f"after {length} tokens: {drafts}"
            tokens, hidden = [*tokens, draft], torch.cat([hidden, carried[None]])


@torch.inference_mode()
def accepted_drafts(pair, prompt, tokens, drafts):
    """For each step that gave `tokens`, how many of the torch drafter's drafts stand, unblurred."""
    text, steps, run = torch.tensor(prompt + tokens), [], 0
    for length in range(len(prompt) + 1, len(text)):
        logits, _ = pair.predict(text[1:length], torch.zeros(length - 1, HIDDEN))
        if run < drafts and logits.argmax() == text[length]:
            run += 1
        else:
            steps, run = [*steps, run], 0
    return [*steps, run] if run else steps
