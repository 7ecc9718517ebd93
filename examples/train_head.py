"""Trains an EAGLE-3 head on a model's own answers, on a CPU, and saves it as speculators does.

    python examples/train_head.py HuggingFaceTB/SmolLM2-135M-Instruct my-head

The model writes the questions too, so no data set is needed. Each stage is saved in the folder's
`work`, and a second run continues where the first one stopped.
"""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefixserve import LLM, SamplingParams

OPENINGS = (
    "Write a", "Write a short", "Write an", "Compose a", "Draft a", "Describe", "Imagine",
    "Explain", "What is", "What are", "What", "Who", "Who was", "When did", "Where", "Why", "How",
    "How many", "How can I", "Which", "Can you", "If", "Suppose", "A", "There are", "You are",
    "I have", "Write a Python function", "Write a program", "Implement a", "Create a function",
    "Given",
)  # fmt: skip
DRAFT_VOCABULARY = 8192
HEAD_SIZE = 64
ROPE_THETA = 10000.0
EPS = 1e-5
TEMPERATURE = 0.7  # of the answers, and of both distributions in the loss
BATCH = 8  # conversations of about the same length
BATCHES_PER_STEP = 2


def write_conversations(name, tokenizer, seeds):
    """Return (prompt, answer) pairs of token ids, both written by the model."""
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False)
    user_turn = chat.partition("\0")[0]
    openings = [OPENINGS[seed % len(OPENINGS)] for seed in seeds]
    settings = {"threads": torch.get_num_threads(), "speculation": {"drafter": "none"}}
    with LLM(name, max_model_len=512, max_num_seqs=96, **settings) as llm:
        asking = [
            SamplingParams(temperature=1, seed=seed, max_tokens=40, stop=["?", ".", "\n"],
                           include_stop_str_in_output=True)
            for seed in seeds
        ]  # fmt: skip
        endings = llm.generate(
            [user_turn + opening for opening in openings], asking, use_tqdm=False
        )
        questions = {a + b.outputs[0].text for a, b in zip(openings, endings, strict=True)}
        chats = [[{"role": "user", "content": text.strip()}] for text in sorted(questions)]
        answering = SamplingParams(temperature=TEMPERATURE, max_tokens=144)
        answers = llm.chat(chats, answering, use_tqdm=False)
    return [(list(each.prompt_token_ids), list(each.outputs[0].token_ids)) for each in answers]


@torch.no_grad()
def read_states(model, conversations, layers):
    """Return batches of tokens, answer masks, the residuals that enter `layers`, and outputs."""
    conversations = sorted(conversations, key=lambda pair: len(pair[0]) + len(pair[1]))
    batches = []
    for start in range(0, len(conversations), BATCH):
        pairs = conversations[start : start + BATCH]
        tokens = pad_sequence([torch.tensor(a + b) for a, b in pairs], batch_first=True)
        masks = [torch.tensor([False] * len(a) + [True] * len(b)) for a, b in pairs]
        states = model.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        features = torch.cat([states[layer] for layer in layers], -1)
        batches.append((tokens, pad_sequence(masks, batch_first=True), features, states[-1]))
    return batches


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rotate(x, first_position):
    frequencies = ROPE_THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = (first_position + torch.arange(x.shape[2]))[:, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class Head(nn.Module):
    """One EAGLE-3 layer. Its parameters have the names that the saved file needs."""

    def __init__(self, size, mlp_size, num_features):
        super().__init__()
        self.fc_norm = nn.ModuleList(nn.RMSNorm(size, EPS) for _ in range(num_features))
        self.fc = linear(num_features * size, size)
        attention = {f"{name}_proj": linear(2 * size, size) for name in "qkv"}
        mlp = {name: linear(size, mlp_size) for name in ("gate_proj", "up_proj")}
        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        layer = {name: nn.RMSNorm(size, EPS) for name in norms}
        layer["self_attn"] = nn.ModuleDict(attention | {"o_proj": linear(size, size)})
        layer["mlp"] = nn.ModuleDict(mlp | {"down_proj": linear(mlp_size, size)})
        self.layers = nn.ModuleList([nn.ModuleDict(layer)])
        self.norm = nn.RMSNorm(size, EPS)

    @torch.no_grad()
    def start_well(self, features, final_norm):
        """Choose starting weights that save much of a short training."""
        for norm, part in zip(self.fc_norm, features.chunk(len(self.fc_norm), -1), strict=True):
            # A few dimensions of a residual are far larger than the rest.
            norm.weight.copy_(1 / norm(part.float()).square().mean(0).sqrt())
        self.norm.weight.copy_(0.3 * final_norm)  # an untrained head should be unsure
        # The newest token reaches the output only through attention, so most heads begin by
        # attending to their own position, and by passing its embedding on.
        attention = self.layers[0].self_attn
        size = len(final_norm)
        own = size * 2 // 3
        attention.q_proj.weight[:own] *= 2
        attention.k_proj.weight[:own] = attention.q_proj.weight[:own]
        attention.v_proj.weight[:own, size:] = 0
        attention.v_proj.weight[:own, :size] *= 2.5

    def merge(self, features):
        parts = features.float().chunk(len(self.fc_norm), -1)
        return self.fc(torch.cat([n(x) for n, x in zip(self.fc_norm, parts, strict=True)], -1))

    def forward(self, embeddings, hidden, keys, values):
        """Draft one token deeper at every position. `keys` and `values` gain this depth's."""
        layer, length, depth = self.layers[0], hidden.shape[1], len(keys)
        hidden = layer.hidden_norm(hidden.float())
        x = torch.cat([layer.input_layernorm(embeddings.float()), hidden], -1).bfloat16()
        q, k, v = (
            layer.self_attn[f"{name}_proj"](x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for name in "qkv"
        )
        keys.append(rotate(k, depth))
        values.append(v)
        # A draft sees the text up to where drafting began, and the drafts made from there.
        own = torch.eye(length, dtype=torch.bool)
        visible = torch.cat([torch.ones_like(own).tril(), *[own] * depth], 1)
        attended = F.scaled_dot_product_attention(
            rotate(q, depth), torch.cat(keys, 2), torch.cat(values, 2), visible
        )
        hidden = hidden + layer.self_attn.o_proj(attended.transpose(1, 2).flatten(2))
        x, mlp = layer.post_attention_layernorm(hidden), layer.mlp
        return hidden + mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def loss_of(head, batch, embed, output_layer, depths):
    """Return the cross-entropy with the model's distribution, and each depth's agreement."""
    tokens, is_answer, features, outputs = batch
    wanted = (outputs[is_answer] @ output_layer.T).softmax(-1)
    row_of = is_answer.flatten().cumsum(0).view_as(is_answer) - 1
    hidden, keys, values = head.merge(features), [], []
    loss, agreement = 0, []
    for depth in range(1, depths + 1):
        ahead = F.pad(is_answer[:, depth:], (0, depth))
        hidden = head(embed(tokens.roll(-depth, 1)), hidden, keys, values)
        logits = head.norm(hidden[ahead]) @ output_layer.T
        targets = wanted[row_of.roll(-depth, 1)[ahead]]
        loss += 0.6 ** (depth - 1) * F.cross_entropy(logits, targets)
        agreement.append((logits[::8].argmax(1) == targets[::8].argmax(1)).float().mean().item())
    return loss, agreement


def save_whole(value, path):
    """Save so that an interruption leaves the old file or the new one."""
    torch.save(value, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)


def train(head, batches, embed, output_layer, seconds, checkpoint):
    """Train for `seconds` of CPU time in all, counting those of an earlier run."""
    matrices = [each for each in head.parameters() if each.ndim == 2]
    vectors = [each for each in head.parameters() if each.ndim == 1]
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(vectors, weight_decay=0),
    ]
    parts, spent, step = [head, *optimizers], 0.0, 0
    if checkpoint.exists():
        states, spent, step = torch.load(checkpoint)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    while spent < seconds:
        started, progress = time.process_time(), spent / seconds
        depths = 1 if progress < 0.75 else 2
        for seen in range(BATCHES_PER_STEP * step, BATCHES_PER_STEP * (step + 1)):
            epoch, index = divmod(seen, len(batches))
            batch = random.Random(epoch).sample(batches, len(batches))[index]
            with torch.autocast("cpu", torch.bfloat16):
                loss, agreement = loss_of(head, batch, embed, output_layer, depths)
            loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 10, 1, 1.5 * (1 - progress))
            optimizer.step()
            optimizer.zero_grad()
        step += 1
        spent += time.process_time() - started
        if step % 10 == 0 or spent >= seconds:
            print(f"step {step}, {spent:.0f} s: loss {loss.item():.3f}, agreement {agreement}")
            save_whole(([part.state_dict() for part in parts], spent, step), checkpoint)


def save(head, model, name, layers, draft_ids, folder):
    config = model.config
    in_draft = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, draft_ids, True)
    tensors = {key: value.bfloat16() for key, value in head.state_dict().items()}
    tensors["lm_head.weight"] = model.lm_head.weight[draft_ids]
    tensors |= {"d2t": draft_ids - torch.arange(len(draft_ids)), "t2d": in_draft}
    save_file(tensors, folder / "model.safetensors")
    layer = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_attention_heads": config.hidden_size // HEAD_SIZE,
        "num_key_value_heads": config.hidden_size // HEAD_SIZE,
        "head_dim": HEAD_SIZE,
        "rms_norm_eps": EPS,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
        "max_position_embeddings": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
    }
    described = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": name, "architectures": config.architectures},
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": len(draft_ids),
        "eagle_aux_hidden_state_layer_ids": layers,
        "fc_norm": True,
        "norm_before_residual": True,
    }
    (folder / "config.json").write_text(json.dumps(described, indent=2))


def saved_stage(path, compute):
    """Return what `compute` gives, from `path` if an earlier run left it there."""
    if not path.exists():
        started = time.process_time()
        save_whole(compute(), path)
        print(f"{path.stem} took {time.process_time() - started:.0f} s of CPU time")
    return torch.load(path, mmap=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=4, help="of 512 conversations each")
    parser.add_argument("--minutes", type=float, default=13, help="of CPU time, for training")
    args = parser.parse_args()
    work = args.folder / "work"
    work.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    config = model.requires_grad_(False).config
    depth = config.num_hidden_layers
    layers = [depth // 3, 2 * depth // 3, depth - 2]

    batches = []
    for index in range(args.rounds):
        seeds = range(512 * index, 512 * (index + 1))
        texts = saved_stage(
            work / f"texts-{index}.pt", partial(write_conversations, args.model, tokenizer, seeds)
        )
        batches += saved_stage(
            work / f"states-{index}.pt", partial(read_states, model, texts, layers)
        )
    answers = torch.cat([tokens[is_answer] for tokens, is_answer, _, _ in batches])
    print(f"{len(answers)} tokens of answers")
    # Among tokens that are equally rare here, a tokenizer's earlier ones are the more common.
    ranks = answers.bincount(minlength=config.vocab_size) - torch.linspace(0, 4, config.vocab_size)
    draft_ids = ranks.topk(DRAFT_VOCABULARY).indices.sort().values

    head = Head(config.hidden_size, config.intermediate_size, len(layers))
    _, is_answer, features, _ = batches[-1]
    head.start_well(features[is_answer], model.model.norm.weight)
    if args.minutes:
        embed, output_layer = model.model.embed_tokens, model.lm_head.weight[draft_ids]
        train(head, batches, embed, output_layer / TEMPERATURE, 60 * args.minutes, work / "head.pt")
    save(head, model, args.model, layers, draft_ids, args.folder)


if __name__ == "__main__":
    main()
