"""The encoder worker against sentence-transformers and against padded batches, on the CPU.

    python tests/bench/embeddings.py QUESTIONS.jsonl

The file is in Spec-Bench's format. Every contender goes from text to vectors in this process, with
the same threads and float32 weights. They take turns, and the median round counts.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from prefixserve.configs.encoder import EncoderSettings
from prefixserve.workers.embedding.worker import EncoderWorker
from prefixserve.workers.protocol.encoding import EmbedRequest

BATCH = 32
CUT = 256


def contenders(worker, peer):
    def packed(texts):
        return asyncio.run(worker.encode(EmbedRequest(texts, CUT))).rows

    def one_request_each(texts):
        async def gather():
            return await asyncio.gather(*(worker.encode(EmbedRequest([t], CUT)) for t in texts))

        return np.concatenate([result.rows for result in asyncio.run(gather())])

    @torch.inference_mode()
    def padded(texts):
        batches = (peer.preprocess(texts[at : at + BATCH]) for at in range(0, len(texts), BATCH))
        return torch.cat([peer(batch)["sentence_embedding"] for batch in batches]).numpy()

    return {
        "prefixserve, one request": packed,
        "prefixserve, a request per text": one_request_each,
        "sentence-transformers encode": lambda texts: peer.encode(texts, batch_size=BATCH),
        "padded batches, shuffled": padded,
    }


def compare(title, texts, tokens, runners, rounds):
    print(f"\n{title}: {len(texts)} texts, {tokens} tokens")
    durations, vectors = {name: [] for name in runners}, {}
    for run in runners.values():
        run(texts[:BATCH])
    for _ in range(rounds):
        for name, run in runners.items():
            began = time.perf_counter()
            vectors[name] = torch.from_numpy(run(texts))
            durations[name].append(time.perf_counter() - began)
    ours = next(iter(runners))
    print(f"{'':34}{'tokens/s':>9}{'time ratio':>12}{'least cosine':>14}  seconds")
    for name, seconds in durations.items():
        median = statistics.median(seconds)
        ratio = median / statistics.median(durations[ours])
        cosine = torch.cosine_similarity(vectors[ours], vectors[name]).min()
        each = " ".join(f"{s:.2f}" for s in seconds)
        print(f"{name:34}{tokens / median:9.0f}{ratio:12.2f}{cosine:14.7f}  {each}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    texts = [json.loads(line)["turns"][0] for line in options.questions.read_text().splitlines()]
    random.Random(0).shuffle(texts)
    settings = EncoderSettings(model=options.model, device="cpu", dtype="float32")
    worker = EncoderWorker(settings, options.threads)
    peer = SentenceTransformer(options.model, device="cpu").float().eval()
    peer.max_seq_length = CUT
    torch.set_num_threads(options.threads)
    print(f"{options.model}, {options.threads} threads, back end {worker.backend}")

    runners = contenders(worker, peer)
    lengths = peer.preprocess(texts)["attention_mask"].sum(1).tolist()
    long = [text for text, length in zip(texts, lengths, strict=True) if length == CUT]
    compare("Mixed lengths", texts, sum(lengths), runners, options.rounds)
    compare("Uniformly long", long, len(long) * CUT, runners, options.rounds)


if __name__ == "__main__":
    main()
