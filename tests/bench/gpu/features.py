"""What each feature costs on a GPU, for a model in the shape of Llama 3.1 8B with random weights.

`steps` times whole steps, mixed ones and one long context among short ones included: plain, with
`batch_invariant`, with 4-bit and FP8 weights, with int8 KV and with adapters. It needs about 60 GB.
`copies` times the host tier's copies in both directions.
`heads` times decoding steps with a drafting head: idle, and with three drafts for each row.
`attention` times that kernel beside FlashInfer and FlashAttention, where they are installed.
"""

import sys
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.gpu.attention import report_attention
from bench.gpu.common import TINY_SIZES, Sizes, parse_arguments, shrunk
from bench.gpu.copies import report_copies
from bench.gpu.heads import report_heads
from bench.gpu.variants import report_steps
from gpu_kit.plan import MODELS

PARTS = {
    "steps": report_steps,
    "copies": report_copies,
    "heads": report_heads,
    "attention": report_attention,
}

if __name__ == "__main__":
    parts, cuda, emulated = parse_arguments(__doc__, "--parts", PARTS)
    case = (shrunk(MODELS["8b"]), TINY_SIZES) if emulated else (MODELS["8b"], Sizes())
    for part in parts:
        print(f"\n## {part}\n")
        with torch.no_grad():
            PARTS[part](partial(type(cuda), cuda.dtype, cuda.gpu), *case)
