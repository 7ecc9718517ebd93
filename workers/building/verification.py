"""Verifies a decoder that runs through transformers against transformers' plain forward pass."""

import logging
from array import array

import torch
from torch import Tensor

from ...kernels.interface import Kernels
from ..common.protocol.worker_info import Capacity
from ..engine.step import QueryChunk
from ..models.checkpoint import ModelError
from ..models.generic.decoder import GenericDecoder
from ..runner.inputs import Inputs, Shape

logger = logging.getLogger(__name__)

_BLOCK_SIZE = 32  # holds a whole sequence of the sample
_CHUNK_TOKENS = 4  # few enough that the later steps are replays
# The error allowed, as a fraction of the logits' spread, by the coarsest type in use.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.15, torch.int8: 0.25}
_QUANTILE = 0.75  # a rounding error can send a few tokens to other experts


def verify(decoder: GenericDecoder, name: str) -> None:
    """Raise `ModelError` unless paged, chunked and batched steps give transformers' logits."""
    tokens, expected = decoder.sample
    del decoder.sample
    size = min(expected.shape[2], decoder.model.vocabulary)
    ours = _paged_logits(decoder, tokens)[..., :size]
    expected = expected[..., :size]
    error = float(((ours - expected).std(2) / expected.std(2)).quantile(_QUANTILE))
    tolerance = _tolerance(decoder.kernels)
    if not error <= tolerance:
        raise ModelError(
            f"model {name!r} cannot run through transformers' {decoder.model.class_name}: on paged "
            f"attention its logits differ from the plain forward pass's by {error:.2g} of their "
            f"spread, and rounding explains at most {tolerance:g}"
        )
    logger.info("%s matches transformers' forward pass to %.1e of its logits' spread.", name, error)


def _tolerance(kernels: Kernels) -> float:
    return max(_TOLERANCES[dtype] for dtype in (kernels.matmul_dtype, kernels.cache_dtype))


def _paged_logits(decoder: GenericDecoder, tokens: Tensor) -> Tensor:
    """Feed `[sequences, tokens]` a few tokens at a time, with all the sequences in each step."""
    kernels = decoder.kernels
    sequences, length = tokens.shape
    groups = len(decoder.layout.windows)
    step_tokens = len(decoder.hidden)
    together = min(sequences, step_tokens)
    chunk_tokens = min(_CHUNK_TOKENS, step_tokens // together)
    blocks = sequences * groups
    capacity = Capacity(length, together, step_tokens, blocks, _BLOCK_SIZE, decoder.layout.windows)
    inputs = Inputs(capacity, kernels.device)
    cache = decoder.allocate_cache(blocks, _BLOCK_SIZE)
    tables = [array("i", [block]).tobytes() for block in range(blocks)]

    passes = {}
    logits = torch.empty(sequences, length, decoder.model.vocabulary)
    for first in range(0, sequences, together):
        for start in range(0, length, chunk_tokens):
            fed = tokens[first : first + together, start : start + chunk_tokens]
            chunks = [
                QueryChunk(row, start, tuple(tables[index::sequences]))
                for index, row in enumerate(fed.tolist(), first)
            ]
            shape = Shape(fed.numel(), len(chunks))
            inputs.fill(chunks, shape, None)
            inputs.staging.upload()
            if shape not in passes:
                passes[shape] = decoder.forward_pass(inputs.batch(shape), cache)
            passes[shape]()
            out = torch.empty(shape.tokens, logits.shape[2], device=kernels.device)
            decoder.logits(decoder.hidden[: shape.tokens], out)
            logits[first : first + together, start : start + chunk_tokens] = out.view(
                *fed.shape, -1
            )
    return logits
