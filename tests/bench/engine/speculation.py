"""Drafts on against drafts off, on one engine, by the time from first token to last.

Each round starts cold, under a fresh salt. Both sides must give the same tokens.
"""

import argparse
import os
import sys
import time
import uuid
from collections import defaultdict
from pathlib import Path

from prefixserve.workers.common.gc_tuning import calm_collector
from prefixserve.workers.models.checkpoint import Checkpoint

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, print_table, spec_bench
from support.engines import REAL_MODEL, make_engine, make_request, merge, run

CODE = '''def summarise(orders):
    """Return the total and the mean price for each customer."""
    totals = {}
    counts = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        name = order["customer"].strip().lower()
        totals[name] = totals.get(name, 0) + order["price"] * order["quantity"]
        counts[name] = counts.get(name, 0) + order["quantity"]
    report = []
    for name in sorted(totals):
        report.append((name, totals[name], totals[name] / counts[name]))
    return report
'''
PROSE = (
    "The harbour at Marlow opens at six, when the first boats come back with the night's catch. "
    "Buyers from the inland towns wait on the quay with their carts, and the sale begins as soon "
    "as the crates are weighed. By nine the stones have been washed down and the gulls have left. "
    "In the afternoon the same quay serves the ferry, which crosses to the islands twice a day in "
    "summer and once a week in winter, carrying post, flour, lamp oil and the occasional visitor."
)
COPYING = [
    f"Repeat this text exactly.\n\n{PROSE}",
    f"Fix the spelling mistakes in this text.\n\n{PROSE.replace('weighed', 'wieghed')}",
    f"Rename the function to `report_sales`, and show the whole code.\n\n```python\n{CODE}```",
    f"Add type hints to this function.\n\n```python\n{CODE}```",
]
ARMS = (True, False)


class Bench:
    def __init__(self, model, **speculation):
        threads = len(os.sched_getaffinity(0))
        self.engine = make_engine(model, threads=threads, kv_cache_gb=4, speculation=speculation)
        self.tokenizer = Checkpoint.open(model).tokenizer
        calm_collector()

    def requests(self, texts, salt, tokens, **fields):
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        fields |= {"salt": salt, "token_ids": {self.tokenizer.eos_token_id}}
        return [make_request(p, tokens, seed=seed, **fields) for seed, p in enumerate(prompts)]

    def decode(self, requests):
        """Seconds, tokens and steps after the first step, and the answers."""
        engine, outputs = self.engine, {}
        for request in requests:
            engine.add(engine.prepare(request))
        while not outputs:
            merge(outputs, engine.step())
        first = sum(len(output.deltas[0].token_ids) for output in outputs.values())
        started, steps = time.perf_counter(), engine.stats.steps
        while not engine.idle:
            merge(outputs, engine.step())
        taken = time.perf_counter() - started
        answers = [outputs[request.id].deltas[0].token_ids for request in requests]
        return taken, sum(map(len, answers)) - first, engine.stats.steps - steps, answers

    def compare(self, texts, salt, turn, tokens=128, **fields):
        """Seconds with and without drafts, then the tokens and steps with them."""
        run(self.engine, *self.requests(texts, salt, 0))  # both sides find the prompts cached
        results = {
            on: self.decode(self.requests(texts, salt, tokens, speculative=on, **fields))
            for on in (ARMS if turn % 2 else reversed(ARMS))
        }
        assert results[True][3] == results[False][3], "drafts changed an answer"
        return results[True][0], results[False][0], *results[True][1:3]


def one_stream(bench, questions, rounds, **fields):
    totals = defaultdict(lambda: [[0.0] * 4 for _ in range(rounds)])
    for turn in range(rounds):
        salt = uuid.uuid4().hex
        for at, (category, text) in enumerate(questions):
            measured = bench.compare([text], salt, turn + at, **fields)
            for name in (category, "all"):
                totals[name][turn] = list(map(sum, zip(totals[name][turn], measured, strict=True)))
    rows = []
    for name in sorted(totals, key=lambda name: name == "all"):
        on, off, tokens, steps = map(Figure, zip(*totals[name], strict=True))
        rows.append((name, tokens / off, tokens / on, (tokens / steps).median, off / on))
    rows = [(*row[:3], f"{row[3]:.2f}", *row[4:]) for row in rows]
    print_table(["Category", "Off, tokens/s", "On, tokens/s", "Tokens a step", "Ratio"], rows)


class Streams:
    """Clients of one engine. Each sends its next request when its last one has ended."""

    def __init__(self, engine, requests, streams):
        self.engine, self.unsent, self.streams = engine, requests[::-1], streams
        self.seconds = self.tokens = self.running = 0

    @property
    def done(self):
        return not self.unsent and not self.running

    def advance(self, seconds):
        started = time.perf_counter()
        while not self.done and time.perf_counter() - started < seconds:
            while self.unsent and self.running < self.streams:
                self.engine.add(self.engine.prepare(self.unsent.pop()))
                self.running += 1
            for output in self.engine.step():
                self.tokens += len(output.deltas[0].token_ids)
                self.running -= output.finished
        self.seconds += time.perf_counter() - started


def many_streams(benches, questions, rounds):
    """The shortest prompts, which give drafts the least to copy, and answers of up to 48 tokens.

    A difference of 3% is below a shared machine's drift, so two engines take turns of 50 ms, and
    change sides each round. Short runs get more rounds.
    """
    texts = sorted((text for _, text in questions), key=len)[: len(questions) // 2]
    rows = []
    for name, temperature in {"greedy": 0.0, "temperature 1": 1.0}.items():
        for streams, repeats in {1: 2, 4: 4, 16: 4, 64: 2}.items():
            ratios, count = [], max(8, streams)
            for turn in range(repeats * rounds):
                chosen = [
                    texts[(turn + i * len(texts) // count) % len(texts)] for i in range(count)
                ]
                salt, sides = uuid.uuid4().hex, {}
                for on, bench in zip(ARMS, benches[:: -1 if turn % 2 else 1], strict=True):
                    run(bench.engine, *bench.requests(chosen, salt, 0))
                    fields = {"speculative": on, "temperature": temperature}
                    requests = bench.requests(chosen, salt, 48, **fields)
                    sides[on] = Streams(bench.engine, requests, streams)
                while busy := [side for side in sides.values() if not side.done]:
                    min(busy, key=lambda side: side.tokens).advance(0.05)
                assert sides[True].tokens == sides[False].tokens
                ratios.append(sides[False].seconds / sides[True].seconds)
            ratio = Figure(tuple(ratios))
            rows.append((name, streams, ratio))
    print_table(["Sampling", "Streams", "Ratio"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="a Spec-Bench file")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--draft-model", help="draft with this model, on Spec-Bench only")
    parser.add_argument("--count", type=int, default=24, help="evenly spaced questions")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["questions", "copying", "streams"])
    args = parser.parse_args()

    def load(count):
        return [(q["category"], q["turns"][0]) for q in spec_bench(args.questions, count)]

    if args.draft_model:
        bench = Bench(args.model, drafter="model", draft_model=args.draft_model)
        one_stream(bench, load(args.count), args.rounds)
        return
    bench = Bench(args.model)
    if "questions" in args.only:
        one_stream(bench, load(args.count), args.rounds)
    if "copying" in args.only:
        tasks = zip(("repeat", "spelling", "rename", "type hints"), COPYING, strict=True)
        one_stream(bench, list(tasks), args.rounds)
    if "streams" in args.only:
        many_streams([bench, Bench(args.model)], load(None), args.rounds)


if __name__ == "__main__":
    main()
