"""How many blocks of KV a worker gets, and so how long a context it can serve."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ..configs.engine import EngineSettings
from .models.checkpoint import ModelError
from .models.decoder import Decoder
from .protocol.card import Capacity

logger = logging.getLogger(__name__)

_CPU_CACHE_GB = 2.0


def size_cache(
    settings: EngineSettings, decoders: Sequence[Decoder], step_tokens: int, gpu_share: float
) -> list[Capacity]:
    """A capacity for the model and for any draft model, each holding about as many tokens."""
    size = settings.block_size
    cache_bytes = int((settings.kv_cache_gb or _CPU_CACHE_GB) * 2**30)
    row_bytes = sum(d.block_bytes(size) * len(d.layout.windows) for d in decoders)
    capacities = [
        Capacity(
            context_tokens=decoder.model.context_tokens,
            sequences=settings.max_running_sequences,
            step_tokens=step_tokens,
            blocks=cache_bytes * len(decoder.layout.windows) // row_bytes,
            block_size=size,
            windows=decoder.layout.windows,
        )
        for decoder in decoders
    ]
    wanted, fitting = capacities[0].context_tokens, 1 + capacities[0].most_new_tokens(1, 1)
    if fitting < (settings.max_context_tokens or min(size, wanted)):
        raise ModelError(
            f"{cache_bytes / 2**30:.3g} GiB of KV cache holds {fitting} tokens of "
            f"{settings.model!r}, and its context is {wanted}; raise kv_cache_gb or lower "
            "max_context_tokens"
        )
    if fitting < wanted:
        logger.warning("The KV cache limits the context to %d of %d tokens", fitting, wanted)
    return [replace(c, context_tokens=min(c.context_tokens, fitting)) for c in capacities]
