"""The encoder worker against OpenVINO at the same precision, from text to vectors, in texts/s."""

import argparse
import asyncio
import sys
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from prefixserve.configs.encoder import EncoderSettings
from prefixserve.workers.common.protocol.encoding import EmbedRequest
from prefixserve.workers.embedding.worker import EncoderWorker

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.limits import Limits
from bench.common.measure import interleave, seconds, spec_bench
from bench.common.peer_results import add_arguments, report
from bench.common.peers import driven

CUT = 256
PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}


def encode(worker, requests):
    """Send the requests one after another. Return the lengths of all their texts."""

    async def in_turn():
        return [await worker.encode(EmbedRequest(texts, CUT)) for texts in requests]

    return [len(ids) for result in asyncio.run(in_turn()) for ids in result.token_ids]


def our_rate(worker, requests):
    return sum(map(len, requests)) / seconds(partial(encode, worker, requests))


def flops_per_text(worker, lengths):
    layers = worker.model.encoder._layers
    first = layers[0]
    weights = sum(m.outputs * m.inputs for m in (first.qkv, first.attention_output, first.up))
    weights += first.down.outputs * first.down.inputs
    each = [2 * len(layers) * n * (weights + 2 * n * first.qkv.inputs) for n in lengths]
    return sum(each) / len(each)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="a Spec-Bench file")
    parser.add_argument("openvino_python", help="the interpreter of OpenVINO's environment")
    parser.add_argument("onnx", help="the model's ONNX file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add_arguments(parser)
    args = parser.parse_args()

    dialogues = [question["turns"] for question in spec_bench(args.questions)]
    works = {  # the requests, and the sizes of batch that the peer tries
        "In bulk": ([[turn for turns in dialogues for turn in turns]], (4, 16)),
        "One text": ([[turn] for turns in dialogues if len(turns) > 1 for turn in turns], (1,)),
    }
    tokenizer, limits = hf_hub_download(args.model, "tokenizer.json"), Limits.measure(args.threads)
    for dtype, precision in PRECISIONS.items():
        types = {"dtype": dtype, "cpu_products": dtype}
        worker = EncoderWorker(
            EncoderSettings(model=args.model, device="cpu", threads=args.threads, **types)
        )
        settings = {"model": args.onnx, "tokenizer": tokenizer, "cut": CUT}
        settings |= {"threads": args.threads, "precision": precision}
        with driven(args.openvino_python, "openvino_encoder", settings) as ask:
            for work, (requests, batches) in works.items():
                peer = partial(ask, requests=requests)
                peer(batch=batches[0])  # It prepares kernels for each shape that it meets.
                batch = max(batches, key=lambda size, peer=peer: peer(batch=size))
                flops = flops_per_text(worker, encode(worker, requests))
                arms = {"prefixserve": partial(our_rate, worker, requests)}
                figures = interleave(arms | {"OpenVINO": partial(peer, batch=batch)}, args.rounds)
                share = flops * figures["prefixserve"].median / limits.flops_in(dtype)
                used = {"OpenVINO": f"batches of {batch}"}
                report(args, f"{work}, {dtype}", figures, used, f"{share:.0%} of arithmetic")


if __name__ == "__main__":
    main()
