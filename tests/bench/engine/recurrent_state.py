"""A recurrent hybrid over HTTP: a long chat's next turn against cold, and a predicted answer.

Usage: recurrent_state.py MODEL
"""

import os
import random
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, interleave, print_table
from support.local import local_server

ROUNDS, CHAT_TOKENS, ANSWER_TOKENS = 3, 4000, 192
WORDS = (Path(__file__).parents[3] / "README.md").read_text().split()


def said(role, content):
    return {"role": role, "content": content}


def ask(server, messages, salt, max_tokens, **fields):
    """Seconds to the first token and from there to the last, the text, and the usage."""
    started, arrivals, text = time.perf_counter(), [], ""
    for chunk in server.client.chat.completions.create(
        model="hybrid",
        messages=messages,
        max_tokens=max_tokens,
        temperature=1.0,
        seed=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": salt, "ignore_eos": True, **fields},
    ):
        for choice in chunk.choices:
            piece = choice.delta.content or getattr(choice.delta, "reasoning_content", None)
            if piece:
                arrivals.append(time.perf_counter())
                text += piece
    return arrivals[0] - started, arrivals[-1] - arrivals[0], text, chunk.usage


def long_chat(server, rng):
    messages = [said("user", "Hello.")]
    while True:
        body = {"model": "hybrid", "messages": messages}
        if server.http.post("/tokenize", json=body).json()["count"] >= CHAT_TOKENS:
            return messages
        messages += [
            said(role, " ".join(rng.choices(WORDS, k=20))) for role in ("assistant", "user")
        ]


def two_turns(server, rng):
    """The cold turn is the shorter of the two."""
    messages, salt = long_chat(server, rng), os.urandom(8).hex()
    cold_s, _, answer, _ = ask(server, messages, salt, 32)
    messages += [said("assistant", answer), said("user", " ".join(rng.choices(WORDS, k=12)))]
    next_s, _, _, usage = ask(server, messages, salt, 4)
    return cold_s, next_s, usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens


def predicted(server):
    """Each request has a salt of its own, so no draft comes from an earlier answer."""
    messages = [said("user", " ".join(WORDS[:30]))]
    answer = ask(server, messages, "sample", ANSWER_TOKENS, speculative=False)[2]
    words = answer.split(" ")
    words[19::20] = ["changed"] * len(words[19::20])

    def rate(**fields):
        _, rest_s, text, _ = ask(server, messages, os.urandom(8).hex(), ANSWER_TOKENS, **fields)
        assert text == answer
        return (ANSWER_TOKENS - 1) / rest_s

    prediction = {"type": "content", "content": " ".join(words)}
    arms = {"plain": lambda: rate(speculative=False), "drafts": lambda: rate(prediction=prediction)}
    return interleave(arms, ROUNDS).values()


def main(model):
    settings = {"threads": None, "kv_cache_gb": None, "speculation": {"drafter": "ngram"}}
    with local_server(model, "hybrid", **settings) as server:
        plain, drafts = predicted(server)
        turns = [two_turns(server, random.Random(seed)) for seed in range(ROUNDS)]
    cold, warm, fed = map(Figure, zip(*turns, strict=True))
    sooner, faster = cold / warm, drafts / plain
    print_table(
        ["Work", "Without", "With", "Ratio"],
        [
            [f"First token, s; {fed:.0f} tokens fed", cold, warm, sooner],
            ["Predicted answer, tokens/s", plain, drafts, faster],
        ],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
