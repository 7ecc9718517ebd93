"""How far each kind of CPU matmul moves log-probabilities from transformers' in float32."""

import argparse
import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table, spec_bench
from support.engines import REAL_MODEL, answer, make_engine, make_request, run

ANSWER_TOKENS = 64


def our_scores(engine, texts):
    """Return each answer token's log-probability, and the model's first choice there."""
    requests = [make_request(text, 0, logprobs=1, prompt_logprobs=True) for text in texts]
    entries = [
        entry
        for output in run(engine, *requests)
        for entry in output.prefill.logprobs[-ANSWER_TOKENS:]
    ]
    return torch.tensor([e.logprob for e in entries]), torch.tensor([e.top[0][0] for e in entries])


@torch.no_grad()
def their_scores(model, dtype, texts):
    """Return the same as `our_scores`, from transformers in `dtype`."""
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    logits = [oracle(torch.tensor([t[:-1]]), logits_to_keep=ANSWER_TOKENS).logits[0] for t in texts]
    logprobs = torch.cat(logits).float().log_softmax(1)
    tokens = torch.tensor([token for text in texts for token in text[-ANSWER_TOKENS:]])
    return logprobs.gather(1, tokens[:, None])[:, 0], logprobs.argmax(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="a Spec-Bench file")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--count", type=int, default=24, help="evenly spaced questions")
    args = parser.parse_args()

    settings = {"threads": len(os.sched_getaffinity(0)), "kv_cache_gb": None}
    engines = {
        matmuls: make_engine(args.model, cpu_products=matmuls, **settings)
        for matmuls in ("float32", "bfloat16")
    }
    prompts = AutoTokenizer.from_pretrained(args.model).apply_chat_template(
        [
            [{"role": "user", "content": q["turns"][0]}]
            for q in spec_bench(args.questions, args.count)
        ],
        add_generation_prompt=True,
        return_dict=False,
    )
    texts = [
        p + answer(engines["float32"], p, ANSWER_TOKENS, temperature=1.0).token_ids for p in prompts
    ]

    exact, choices = their_scores(args.model, torch.float32, texts)
    scores = {f"`cpu_products: {name}`": our_scores(each, texts) for name, each in engines.items()}
    scores["transformers in bfloat16"] = their_scores(args.model, torch.bfloat16, texts)
    rows = []
    for name, (logprobs, firsts) in scores.items():
        errors, other = (logprobs - exact).abs(), int((firsts != choices).sum())
        rows.append(
            (name, f"{errors.mean():.4f}", f"{errors.max():.3f}", f"{other} of {len(exact):,}")
        )
    print_table(["", "Mean error", "Largest", "Other first choices"], rows)


if __name__ == "__main__":
    main()
