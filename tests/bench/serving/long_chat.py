"""The router's CPU time for the last turn of a long chat: after the turn before, and cold.

The model is a tiny one with a short window and a real tokenizer, so that its worker costs little.
"""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from prefixserve.workers.models.checkpoint import Checkpoint

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table, spec_bench
from support.checkpoints import save_tiny_model
from support.cluster import Server
from support.engines import REAL_MODEL

REPEATS = 4  # the kernel counts CPU time in hundredths of a second
SETTLE_S = 0.2


def conversation(tokenizer, questions, turns, tokens):
    text = " ".join(turn for each in spec_bench(questions) for turn in each["turns"])
    ids = tokenizer.encode(text)
    ids *= -(-tokens // len(ids))
    size = tokens // (2 * turns - 1)
    texts = [tokenizer.decode(ids[at * size : (at + 1) * size]) for at in range(2 * turns - 1)]
    return [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="A Spec-Bench file, for its text.")
    parser.add_argument("--turns", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    tokenizer = Checkpoint.open(REAL_MODEL).tokenizer
    chat = conversation(tokenizer, arguments.questions, arguments.turns, arguments.tokens)
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    def send(messages, salt, **fields):
        body = {"messages": messages, "max_tokens": 1, "cache_salt": salt} | fields
        reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        time.sleep(SETTLE_S)
        return reply

    def cpu_ms(warm):
        spent_s = 0.0
        for salt in (uuid4().hex for _ in range(REPEATS)):
            if warm:
                send(chat[:-2], salt)
            before_s = sum(router.cpu_times()[:2])
            send(chat, salt)
            spent_s += sum(router.cpu_times()[:2]) - before_s
        assert send(chat, salt, return_token_ids=True)["prompt_token_ids"] == expected
        return 1000 * spent_s / REPEATS

    with TemporaryDirectory() as folder:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
        sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 2 * arguments.tokens}
        save_tiny_model(folder, "mistral", sliding_window=32, **sizes)
        tokenizer.save_pretrained(folder)
        with Server({"models": [{"model": folder, "max_step_tokens": 8192}]}) as server:
            [router] = server.routers()
            arms = {"cold": lambda: cpu_ms(False), "warm": lambda: cpu_ms(True)}
            times = interleave(arms, arguments.rounds)
    row = [len(expected), times["cold"], times["warm"], times["warm"] / times["cold"]]
    print_table(["Tokens", "Cold, ms", "After the turn before, ms", "Ratio"], [row])


if __name__ == "__main__":
    main()
