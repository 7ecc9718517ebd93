"""Why a mixture's logprobs differ from those of transformers in float32. Needs 8 GB.

With float32 KV they should not. With 16-bit KV, transformers itself runs twice more: free to choose
its experts, and held to its first choices. That parts the rounding from the near ties that it tips.
"""

import argparse
import gc
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table
from support.engines import make_request, run
from support.gguf_files import quick_engine

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years. Below him "
    "the harbour emptied, and the last ferry turned towards the mainland. He trimmed the wick, "
    "wrote the wind and the tide in his log, and wondered who would read it once the lamp ran by "
    "itself.\n\ndef mean(values):\n    return sum(values) / len(values)\n"
)


class RoundingCache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        rounded = (each.bfloat16().float() for each in (keys, values))
        return super().update(*rounded, *arguments, **options)


def ours(tokens, **settings):
    engine = quick_engine(MODEL, kv_cache_gb=0.1, max_context_tokens=256, **settings)
    [output] = run(engine, make_request(tokens, 0, logprobs=0, prompt_logprobs=True))
    return torch.tensor([entry.logprob for entry in output.prefill.logprobs])


@torch.no_grad()
def theirs(model, tokens, cache=None, held_to=None):
    """Also each router's choices, as `[layers, tokens, chosen]`."""
    choices = []

    def record(router, _, output):
        logits, _, chosen = output
        chosen = chosen if held_to is None else held_to[len(choices)]
        choices.append(chosen.sort().values)
        return logits, logits.gather(1, chosen).softmax(1), chosen

    routers = [layer.block_sparse_moe.router for layer in model.model.layers]
    hooks = [router.register_forward_hook(record) for router in routers]
    logits = model(torch.tensor([tokens[:-1]]), past_key_values=cache).logits[0]
    for hook in hooks:
        hook.remove()
    return logits.log_softmax(1)[range(len(logits)), tokens[1:]], torch.stack(choices)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    tokens, found = AutoTokenizer.from_pretrained(MODEL).encode(TEXT), {}
    for name, dtype in (("float32", "float32"), ("bfloat16", "auto")):
        found[f"prefixserve, {name} KV"] = ours(tokens, dtype=dtype)
        gc.collect()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    exact, first = theirs(model, tokens)
    found["transformers, bfloat16 KV"], second = theirs(model, tokens, RoundingCache())
    found["The same, held to its experts"], _ = theirs(model, tokens, RoundingCache(), first)
    errors = {name: (logprobs - exact).abs() for name, logprobs in found.items()}
    rows = [(name, f"{each.mean():.5f}", f"{each.max():.5f}") for name, each in errors.items()]
    print_table(["", "Mean error", "Largest"], rows)
    changed = (first != second).any(-1)
    print(f"16-bit KV changed {changed.sum()} of transformers' {changed.numel():,} choices.")


if __name__ == "__main__":
    main()
