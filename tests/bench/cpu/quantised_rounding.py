"""Shows what rounding a matmul's inputs costs in perplexity, on a Llama's GGUF file of K types.

The reference is plain float32 torch on the weights that the `gguf` package decodes. It runs once as
it is, and once with each matmul's inputs rounded as llama.cpp rounds them for K types. The text and
the scored tokens are those of `quantised_quality.py`.
"""

import argparse
import json
import multiprocessing
import sys
from pathlib import Path

import gguf
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table, save_json, spec_bench
from bench.cpu.quantised_quality import CONTEXT_TOKENS, ours
from prefixserve.workers.models.checkpoint import Checkpoint

K_BLOCK = 256  # llama.cpp rounds this many inputs to int8 with one scale


def rounded(x):
    blocks = x.unflatten(-1, (-1, K_BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / scales).round() * scales).flatten(-2)


def reference(path, config, chunks):
    """Return the perplexity without rounding and with it. One matrix is decoded at a time."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    tokens = torch.tensor(chunks)
    size = config.hidden_size // config.num_attention_heads
    frequencies = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
    turns = torch.polar(torch.ones(()), torch.arange(CONTEXT_TOKENS)[:, None] * frequencies)

    def weight(name):
        stored = tensors[f"{name}.weight"]
        return torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))

    def linear(x, name):  # x is [exact or rounded, chunks, tokens, inputs]
        return F.linear(torch.stack([x[0], rounded(x[1])]), weight(name))

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weight(name), config.rms_norm_eps)

    def heads(x):
        return x.flatten(0, 1).unflatten(-1, (-1, size)).transpose(1, 2)

    def rotated(x):  # the file keeps each rotary pair side by side
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2)

    states = weight("token_embd")[tokens].expand(2, -1, -1, -1)
    for layer in (f"blk.{index}" for index in range(config.num_hidden_layers)):
        x = norm(states, f"{layer}.attn_norm")
        q, k, v = (heads(linear(x, f"{layer}.attn_{part}")) for part in "qkv")
        x = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        states = states + linear(x.transpose(1, 2).reshape(states.shape), f"{layer}.attn_output")
        x = norm(states, f"{layer}.ffn_norm")
        x = F.silu(linear(x, f"{layer}.ffn_gate")) * linear(x, f"{layer}.ffn_up")
        states = states + linear(x, f"{layer}.ffn_down")
    half = CONTEXT_TOKENS // 2
    table = "output" if "output.weight" in tensors else "token_embd"
    logits = linear(norm(states[:, :, half:-1], "output_norm"), table)
    targets = tokens[:, half + 1 :].flatten()
    return [F.cross_entropy(each.flatten(0, 1), targets).exp().item() for each in logits]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="a Spec-Bench file, whose news articles are the text")
    parser.add_argument("gguf", nargs="+", help="of models that start with no special token")
    parser.add_argument("--chunks", type=int, default=2, help=f"of {CONTEXT_TOKENS} tokens each")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--json", type=Path, help="where to save them, beside those of other files")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    articles = [q for q in spec_bench(args.questions) if q["category"] == "summarization"]
    text = "\n".join(article["turns"][0] for article in articles)
    for path in args.gguf:
        checkpoint = Checkpoint.open(path)
        tokens = checkpoint.tokenizer.encode(text, add_special_tokens=False)
        chunks = [tokens[at * CONTEXT_TOKENS :][:CONTEXT_TOKENS] for at in range(args.chunks)]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            perplexity, peak = pool.apply(ours, (path, args.threads, chunks))
        exact, as_llama_cpp = reference(path, checkpoint.config, chunks)
        results[Path(path).stem] = {
            "float32": exact,
            "prefixserve": perplexity,
            "float32, inputs rounded by 256": as_llama_cpp,
            "peak memory over file size": peak / Path(path).stat().st_size,
        }
        save_json(args.json, results)
    rows = [[name, *(f"{each:.3f}" for each in row.values())] for name, row in results.items()]
    print_table(["Model", *next(iter(results.values()))], rows)


if __name__ == "__main__":
    main()
