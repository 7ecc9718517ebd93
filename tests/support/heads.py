"""Tiny random heads in their published formats, each with an oracle for its draft logits.

The oracles are made of transformers' modules, keep no cache, and compute every draft from the whole
text. `tests/bench/conformance/heads.py` compares those of EAGLE-3 and DFlash with speculators.
"""

import json
import math
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from support.checkpoints import random_model, tiny_config


def _randomise(module, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * parameter.shape[-1] ** -0.5
        else:
            parameter.data = 0.2 * noise + (parameter.data if "norm" in name else 0)
    return module.eval().requires_grad_(False)


def _mask(length, window=None):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return torch.where((distance >= 0) & (distance < (window or length)), 0, -math.inf)[None, None]


def _layer_inputs(target, tokens):
    """The residual that enters each of the target's layers, and then the one that leaves them."""
    decoder, last = target.get_decoder(), []
    hook = decoder.layers[-1].register_forward_hook(lambda *seen: last.append(seen[-1]))
    states = decoder(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    hook.remove()
    return [*states[:-1], *last]


class _SeparateHead(nn.Module):
    """What EAGLE-3 and DFlash share: a layer config, and a vocabulary that may be reduced."""

    def __init__(self, target, taps, outputs, layer_fields):
        super().__init__()
        text = target.config.get_text_config()
        self.__dict__["target"] = target.eval()  # not a submodule, so that it is not saved
        self.taps, self.size, self.tokens = list(taps), text.hidden_size, text.vocab_size
        sizes = {"hidden_size": self.size, "vocab_size": self.tokens, "head_dim": 32}
        self.config = tiny_config(**sizes | {"num_key_value_heads": 4} | layer_fields)
        self.config._attn_implementation = "eager"
        self.fc = nn.Linear(len(taps) * self.size, self.size, bias=False)
        self.norm = self.new_norm()
        self.outputs = outputs or self.tokens
        self.ids = torch.randperm(self.tokens, generator=torch.Generator().manual_seed(0))
        self.ids = self.ids[: self.outputs].sort().values
        if outputs:
            self.lm_head = nn.Linear(self.size, outputs, bias=False)

    def new_norm(self, count=1):
        return llama.LlamaRMSNorm(count * self.size, self.config.rms_norm_eps)

    def embed(self, tokens):
        own = getattr(self, "embed_tokens", None) or self.target.get_input_embeddings()
        return own.weight[tokens][None]

    def tapped(self, tokens):
        states = _layer_inputs(self.target, tokens)
        return [states[layer] for layer in self.taps]

    def project(self, states):
        return (getattr(self, "lm_head", None) or self.target.lm_head)(states)

    def spread(self, logits):
        return torch.full((len(logits), self.tokens), -math.inf).index_copy(1, self.ids, logits)

    def write(self, folder, config, rename=lambda name: name):
        tensors = {rename(name): each.contiguous() for name, each in self.state_dict().items()}
        if self.outputs < self.tokens:
            tensors["d2t"] = self.ids - torch.arange(self.outputs)
            tensors["t2d"] = torch.isin(torch.arange(self.tokens), self.ids)
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": self.outputs}))
        return str(folder)

    def speculators_config(self, kind):
        verifier = {"name_or_path": None, "architectures": []}
        methods = [{"proposal_type": "greedy", "speculative_tokens": 3}]
        return {
            "speculators_model_type": kind,
            "speculators_config": {"algorithm": kind, "verifier": verifier}
            | {"proposal_methods": methods, "default_proposal_method": "greedy"},
            "transformer_layer_config": self.config.to_diff_dict(),
        }


class Eagle3(_SeparateHead):
    def __init__(self, target, taps=(0, 1, 2), outputs=0, own_input=False, layers=None, **options):
        super().__init__(target, taps, outputs, {"num_hidden_layers": 1} | (layers or {}))
        config, self.options = self.config, options
        is_qwen = config.model_type == "qwen3"
        kind = qwen3.Qwen3DecoderLayer if is_qwen else llama.LlamaDecoderLayer
        self.layers = nn.ModuleList(kind(config, at) for at in range(config.num_hidden_layers))
        self.layers[0].hidden_norm = self.new_norm()
        attention = self.layers[0].self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(attention, name).out_features
            setattr(attention, name, nn.Linear(2 * self.size, outputs, config.attention_bias))
        if own_input:
            self.embed_tokens = nn.Embedding(self.tokens, self.size)
        if options.get("norm_before_fc"):
            self.input_norm = self.new_norm(len(taps))
        if options.get("fc_norm"):
            self.fc_norm = nn.ModuleList(self.new_norm() for _ in taps)
        _randomise(self)

    def save(self, folder, style="speculators"):
        if style == "speculators":
            config = self.speculators_config("eagle3")
            taps = {"eagle_aux_hidden_state_layer_ids": self.taps}
            return self.write(folder, config | taps | self.options)
        config = self.config.to_diff_dict() | {"architectures": ["LlamaForCausalLMEagle3"]}
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [n - 1 for n in self.taps]}
        return self.write(folder, config, lambda name: name.replace("layers.0.", "midlayer."))

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """The logits of the first draft after `tokens`, and of the next one after each draft."""
        tapped = self.tapped(tokens[:-1])
        if hasattr(self, "fc_norm"):
            tapped = [norm(each) for norm, each in zip(self.fc_norm, tapped, strict=True)]
        features = self.fc(getattr(self, "input_norm", nn.Identity())(torch.cat(tapped, -1)))
        rows = []
        for depth in range(len(drafts) + 1):
            output = self._run(self.embed(tokens[1:] + drafts[:depth]), features)[:, -1:]
            rows.append(self.project(self.norm(output))[0])
            fed_back = self.norm(output) if self.options.get("norm_output") else output
            features = torch.cat([features, fed_back], 1)
        return self.spread(torch.cat(rows))

    def _run(self, embedded, features):
        first, *others = self.layers
        length = features.shape[1]
        angles = llama.LlamaRotaryEmbedding(self.config)(features, torch.arange(length)[None])
        inputs = {"position_embeddings": angles, "attention_mask": _mask(length)}
        normed = first.hidden_norm(features)
        pair = torch.cat([first.input_layernorm(embedded), normed], -1)
        x = normed if self.options.get("norm_before_residual") else features
        x = x + first.self_attn(pair, **inputs)[0]
        x = x + first.mlp(first.post_attention_layernorm(x))
        for layer in others:
            x = layer(x, **inputs)
        return x


class DFlash(_SeparateHead):
    """With a `markov_rank`, it is DSpark."""

    MASK = 1

    def __init__(self, target, taps=(1, 2), outputs=0, block_size=4, layers=None, **options):
        super().__init__(target, taps, outputs, {"model_type": "qwen3"} | (layers or {}))
        config, self.options, self.block_size = self.config, options, block_size
        count, rank = config.num_hidden_layers, options.get("markov_rank", 0)
        self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(config, at) for at in range(count))
        self.hidden_norm = self.new_norm()
        self.kind = "dspark" if rank else "dflash"
        if rank:
            self.markov_head = nn.Module()
            self.markov_head.markov_w1 = nn.Embedding(self.tokens, rank)
            self.markov_head.markov_w2 = nn.Linear(rank, self.outputs, bias=False)
            if options.get("markov_head_type") == "gated":
                self.markov_head.gate_proj = nn.Linear(self.size + rank, rank)
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(self.size + rank, 1)})
            options.setdefault("sample_from_anchor", True)
            options |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
        _randomise(self)

    def save(self, folder, style="speculators"):
        fields = {"block_size": self.block_size} | self.options
        if style == "speculators":
            fields |= {"aux_hidden_state_layer_ids": self.taps, "mask_token_id": self.MASK}
            return self.write(folder, self.speculators_config(self.kind) | fields)
        name = "DSparkDraftModel" if self.kind == "dspark" else "DFlashDraftModel"
        nested = {"target_layer_ids": [n - 1 for n in self.taps], "mask_token_id": self.MASK}
        fields |= {"architectures": [name], "dflash_config": nested}
        return self.write(folder, self.config.to_diff_dict() | fields)

    @torch.no_grad()
    def logits(self, tokens, drafts):
        first = 0 if self.options.get("sample_from_anchor") else 1
        states = self._run(tokens)[first : first + len(drafts) + 1]
        logits = self.project(states)
        if self.kind == "dspark":
            markov = self.markov_head
            embedded = markov.markov_w1.weight[[tokens[-1], *drafts]]
            both = torch.cat([states, embedded], 1)
            self.confidences = self.confidence_head.proj(both)[:, 0].sigmoid()
            if hasattr(markov, "gate_proj"):
                embedded = embedded * markov.gate_proj(both).sigmoid()
            logits = logits + markov.markov_w2(embedded)
        return self.spread(logits)

    def _run(self, tokens):
        """Context features take the place of the normed inputs before the block, in every layer."""
        context = self.hidden_norm(self.fc(torch.cat(self.tapped(tokens[:-1]), -1)))
        x = self.embed([tokens[-1]] + [self.MASK] * (self.block_size - 1))
        start = context.shape[1]
        length = start + self.block_size
        angles = qwen3.Qwen3RotaryEmbedding(self.config)(x, torch.arange(length)[None])
        for layer, kind in zip(self.layers, self.config.layer_types, strict=True):
            slides = kind == "sliding_attention"
            mask = _mask(length, self.config.sliding_window if slides else None)
            if not slides or self.options.get("sliding_window_non_causal"):
                mask[..., start:, start:] = 0
            inputs = torch.cat([context, layer.input_layernorm(x)], 1)
            x = x + layer.self_attn(inputs, angles, mask)[0][:, start:]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x)[0]


class Mtp(nn.Module):
    """Transformers' MTP layer around the decoder layer of the target's family."""

    def __init__(self, target):
        super().__init__()
        self.__dict__["target"] = target.eval()
        decoder, config = target.get_decoder(), deepcopy(target.config.get_text_config())
        config._attn_implementation = "eager"
        self.family, self.index = config.model_type, len(decoder.layers)
        layer_kind = type(decoder.layers[-1])
        norm = getattr(decoder, "norm", None) or decoder.norm_f
        if self.family == "nemotron_h":
            config.layers_block_type = ["full_attention", "moe"]
            config.rms_norm_eps = config.layer_norm_epsilon
            self.layer = MtpLayer(config, layer_kind, type(norm), 0)
            self.experts = layer_kind(config, 1)
        else:  # The last layer has full attention, and experts if any layer does.
            self.layer = MtpLayer(config, layer_kind, type(norm), self.index - 1)
        _randomise(self)

    def add_to(self, folder):
        """Store the head in its target's checkpoint, under the names that the family publishes."""
        if self.family.startswith("qwen"):
            names = {"layer.mtp_block": "mtp.layers.0", "layer.eh_proj": "mtp.fc"}
            names |= {"layer.enorm": "mtp.pre_fc_norm_embedding", "layer.post_norm": "mtp.norm"}
            names["layer.hnorm"] = "mtp.pre_fc_norm_hidden"
        elif self.family == "nemotron_h":
            names = {"layer.mtp_block": "mtp.layers.0", "experts": "mtp.layers.1"}
            names |= {"layer.post_norm": "mtp.layers.1.final_layernorm", "layer": "mtp.layers.0"}
        else:
            last = f"model.layers.{self.index}"
            names = {"layer.mtp_block": last, "layer.post_norm": f"{last}.shared_head.norm"}
            names["layer"] = last
        file = Path(folder) / "model.safetensors"
        tensors = load_file(file)
        dtype = next(each.dtype for name, each in tensors.items() if "embed" in name)
        for name, tensor in self.state_dict().items():
            old = next(prefix for prefix in names if name.startswith(f"{prefix}."))
            tensors |= _by_expert(names[old] + name.removeprefix(old), tensor.to(dtype))
        save_file({k: v.clone() for k, v in tensors.items()}, file, {"format": "pt"})
        return folder

    @torch.no_grad()
    def logits(self, tokens, drafts):
        decoder = self.target.get_decoder()
        features = decoder(torch.tensor([tokens[:-1]])).last_hidden_state
        for depth in range(len(drafts) + 1):
            embedded = self.target.get_input_embeddings()(
                torch.tensor([tokens[1:] + drafts[:depth]])
            )
            features = torch.cat([features, self._run(embedded, features)[:, -1:]], 1)
        return self.target.lm_head(features[0, len(tokens) - 1 :])

    def _run(self, embedded, features):
        layer, length = self.layer, features.shape[1]
        positions = 1 + torch.arange(length)[None]
        if self.family == "nemotron_h":
            x = layer.eh_proj(torch.cat([layer.enorm(embedded), layer.hnorm(features)], -1))
            return layer.post_norm(self.experts(layer.mtp_block(x, attention_mask=_mask(length))))
        if self.family.startswith("qwen3_5"):
            positions = positions.expand(3, 1, -1)
        angles = self.target.get_decoder().rotary_emb(features, positions)
        return layer(embedded, features, angles, _mask(length), None, None)


def _by_expert(name, tensor):
    """Published heads have a tensor for each expert, where transformers stacks them."""
    if tensor.ndim < 3:
        return {name: tensor}
    experts, _, stack = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    return {
        f"{experts}.{index}.{part}.weight": weight
        for index, weights in enumerate(tensor)
        for part, weight in zip(parts, weights.chunk(len(parts)), strict=True)
    }


class Assistant:
    """Transformers' assistant, driven as its candidate generator drives it."""

    def __init__(self, target, **fields):
        self.target = target.eval()
        text = target.config.to_dict() | {"hidden_size": 32, "intermediate_size": 48}
        text |= {"num_hidden_layers": 2, "num_kv_shared_layers": 2, "use_double_wide_mlp": False}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text["layer_types"] = ["sliding_attention", "full_attention"]
        *_, full = text["per_layer_config"].values()
        text["per_layer_config"] = {1: full}
        config = transformers.Gemma4AssistantConfig(
            text_config=text, backbone_hidden_size=target.config.hidden_size, **fields
        )
        self.model = random_model(config, seed=1).eval()
        if config.use_ordered_embeddings:
            generator = torch.Generator().manual_seed(0)
            ordering = torch.randperm(text["vocab_size"], generator=generator)
            self.model.masked_embedding.token_ordering.copy_(ordering)

    def save(self, folder):
        self.model.save_pretrained(folder)
        return str(folder)

    @torch.no_grad()
    def logits(self, tokens, drafts):
        seen = self.target.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
        kept = self.target.config.sliding_window - 1  # as the target's own cache keeps them
        shared = dict(seen.shared_kv_states)
        shared["sliding_attention"] = [x[:, :, -kept:] for x in shared["sliding_attention"]]
        features, rows = seen.last_hidden_state[:, -1:], []
        for token in [tokens[-1], *drafts]:
            embedded = self.target.get_input_embeddings()(torch.tensor([[token]]))
            output = self.model(
                inputs_embeds=torch.cat([embedded, features], -1),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=shared,
            )
            features = output.last_hidden_state
            rows.append(output.logits[0])
        logits = torch.cat(rows)
        if self.model.masked_embedding:  # It fills the tokens of the other clusters with one value.
            logits[logits == logits.min(1, keepdim=True).values] = -math.inf
        return logits


def save_head(oracle, model, folder):
    """Return the head's own folder, or None for an MTP head, which goes into the model's."""
    if isinstance(oracle, Mtp):
        oracle.add_to(model)
        return None
    return oracle.save(folder)
