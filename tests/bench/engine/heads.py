"""What a drafting head gains and costs on the CPU. Both sides must give the same tokens.

`trained` compares a head with the lookups alone, on Spec-Bench. `perfect` compares a head that is
right by construction with no drafts, and `random` compares one that is never right.
"""

import argparse
import sys
import tempfile
import uuid
from collections import defaultdict
from itertools import product
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, print_table, spec_bench
from bench.engine.speculation import Bench, Streams
from support.checkpoints import random_model, save_model, tiny_config
from support.engines import REAL_MODEL, make_request, run
from support.heads import Eagle3, Mtp

CATEGORIES = ("writing", "qa", "coding", "reasoning")
DEEP_HYBRID = {
    "model_type": "qwen3_5_text",
    "vocab_size": 16384,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


def decode_on_both(benches, turn, requests):
    """Return each engine's seconds, tokens and steps. They take turns at going first."""
    order = list(zip(benches, requests, strict=True))[:: -1 if turn % 2 else 1]
    results = {bench: bench.decode(own) for bench, own in order}
    first, second = (results[bench] for bench in benches)
    assert first[3] == second[3], "the head changed an answer"
    return [*first[:3], *second[:3]]


def trained(args):
    benches = [Bench(REAL_MODEL, drafter="suffix"), Bench(REAL_MODEL, draft_model=args.head)]
    by_category = defaultdict(list)
    for question in spec_bench(args.questions, None):
        by_category[question["category"]].append(question["turns"][0])
    rows = []
    for name, temperature in {"greedy": 0.0, "temperature 0.7": 0.7}.items():
        totals = defaultdict(lambda: torch.zeros(6, args.rounds))
        salts = [uuid.uuid4().hex for _ in range(args.rounds)]
        for turn, index, category in product(range(args.rounds), range(args.count), CATEGORIES):
            texts, salt = [by_category[category][index]], salts[turn]
            requests = [b.requests(texts, salt, 128, temperature=temperature) for b in benches]
            measured = torch.tensor(decode_on_both(benches, turn + index, requests))
            totals[category][:, turn] += measured
            totals["all"][:, turn] += measured
        for category in (*CATEGORIES, "all"):
            figures = [Figure(tuple(each)) for each in totals[category].tolist()]
            lookup_s, tokens, lookup_steps, head_s, _, head_steps = figures
            lengths = (f"{(tokens / each).median:.2f}" for each in (lookup_steps, head_steps))
            rows.append((name, category, *lengths, lookup_s / head_s))
    steps = ["Lookups, tokens a step", "With the head, tokens a step"]
    print_table(["Sampling", "Category", *steps, "Ratio of speeds"], rows)


@torch.no_grad()
def save_with_perfect_head(folder):
    """No layer adds to the residual, so a head that passes a token's embedding on is the model."""
    oracle = Mtp(random_model(tiny_config(**DEEP_HYBRID)))
    for module in (oracle.target, oracle):
        for name, parameter in module.named_parameters():
            if name.endswith(
                ("o_proj.weight", "out_proj.weight", "down_proj.weight", "norm.weight")
            ):
                parameter.zero_()  # This family stores a norm's weight less one.
    oracle.layer.eh_proj.weight.copy_(torch.eye(*oracle.layer.eh_proj.weight.shape))
    return oracle.add_to(save_model(folder, oracle.target.bfloat16()))


def perfect(args):
    with tempfile.TemporaryDirectory() as folder:
        model = save_with_perfect_head(folder)
        benches = [Bench(model, drafter="none"), Bench(model)]
    measured = [
        decode_on_both(benches, turn, 2 * [[make_request([5, turn], 256, 1.0, seed=turn)]])
        for turn in range(args.rounds)
    ]
    plain_s, tokens, _, head_s, _, steps = map(Figure, zip(*measured, strict=True))
    rows = [(tokens / plain_s, tokens / head_s, tokens / steps, plain_s / head_s)]
    print_table(["No drafts, tokens/s", "With the head, tokens/s", "Tokens a step", "Ratio"], rows)


def random_head(args):
    """One engine has its lookups taken out, as their gains would hide the head's cost."""
    target = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL)
    sizes = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    layers = {name: getattr(target.config, name) for name in sizes}
    with tempfile.TemporaryDirectory() as folder:
        head = Eagle3(target, (2, 15, 27), 8192, layers=layers).save(Path(folder))
        benches = [Bench(REAL_MODEL, drafter="none")]
        benches += [Bench(REAL_MODEL, draft_model=head) for _ in range(2)]
    benches[2].engine.speculator._drafters.clear()
    texts = sorted((each["turns"][0] for each in spec_bench(args.questions, None)), key=len)
    rows = []
    for streams in (1, 16, 64):
        ratios, chosen = [], texts[: max(4, streams)]
        for _ in range(args.rounds):
            salt = uuid.uuid4().hex  # so that no answer is looked up in the last round's
            for bench in benches:
                run(bench.engine, *bench.requests(chosen, salt, 0))
            sides = [Streams(b.engine, b.requests(chosen, salt, 48), streams) for b in benches]
            while busy := [side for side in sides if not side.done]:
                min(busy, key=lambda side: side.tokens).advance(0.05)
            assert len({side.tokens for side in sides}) == 1
            ratios.append([sides[0].seconds / side.seconds for side in sides[1:]])
        rows.append((streams, *map(Figure, zip(*ratios, strict=True))))
    print_table(["Streams", "With lookups", "The head alone"], rows)


def main():
    parts = {"trained": trained, "perfect": perfect, "random": random_head}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("questions", nargs="?", help="a Spec-Bench file")
    parser.add_argument("--head", help="the folder that examples/train_head.py wrote")
    parser.add_argument("--count", type=int, default=5, help="questions in each category")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
