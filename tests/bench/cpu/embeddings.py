"""The encoder worker against sentence-transformers and against padded batches, on the CPU.

    python tests/bench/cpu/embeddings.py QUESTIONS.jsonl

The file is in Spec-Bench's format. Every contender goes from text to vectors in this process, with
the same threads and float32 weights. They take turns, and the median round counts.
"""

import argparse
import asyncio
import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from prefixserve.configs.encoder import EncoderSettings
from prefixserve.workers.common.protocol.encoding import EmbedRequest
from prefixserve.workers.embedding.worker import EncoderWorker

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table, seconds, spec_bench

BATCH = 32
CUT = 256
OURS = "prefixserve, one request"
SORTED = "sentence-transformers `encode`"
PADDED = "padded batches of 32, shuffled"


def contenders(worker, peer):
    """Return {name: a function from texts to vectors}."""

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
        OURS: packed,
        "prefixserve, a request per text": one_request_each,
        SORTED: lambda texts: peer.encode(texts, batch_size=BATCH),
        PADDED: padded,
    }


def compare(title, texts, tokens, runners, rounds):
    print(f"\n{title}: {len(texts)} texts, {tokens:,} tokens\n")
    vectors = {}

    def speed(name):
        return tokens / seconds(lambda: vectors.update({name: runners[name](texts)}))

    for run in runners.values():
        run(texts[:BATCH])
    speeds = interleave({name: partial(speed, name) for name in runners}, rounds)
    rows = []
    for name, figure in speeds.items():
        ratio = speeds[OURS] / figure
        cosine = torch.cosine_similarity(*(torch.from_numpy(vectors[n]) for n in (OURS, name)))
        rows.append([name, figure, ratio, f"{cosine.min():.6f}"])
    print_table([title, "Tokens/s", "First row over this", "Least cosine"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    texts = [question["turns"][0] for question in spec_bench(options.questions)]
    random.Random(0).shuffle(texts)
    worker = EncoderWorker(
        EncoderSettings(model=options.model, device="cpu", dtype="float32", threads=options.threads)
    )
    peer = SentenceTransformer(options.model, device="cpu").float().eval()
    peer.max_seq_length = CUT
    torch.set_num_threads(options.threads)  # the worker leaves torch with one
    print(f"{options.model}, {torch.get_num_threads()} threads, back end {worker.backend}")

    runners = contenders(worker, peer)
    lengths = peer.preprocess(texts)["attention_mask"].sum(1).tolist()
    long = [text for text, length in zip(texts, lengths, strict=True) if length == CUT]
    compare("Mixed lengths", texts, sum(lengths), runners, options.rounds)
    compare("Uniformly long", long, len(long) * CUT, runners, options.rounds)


if __name__ == "__main__":
    main()
