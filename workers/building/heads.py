"""Loads a model's drafting head, and has the engine's speculator use it."""

import logging
from dataclasses import replace
from typing import cast

from ..engine.drafting.head_costs import HeadRecord, time_head
from ..engine.runner import HeadRunner, Runner
from ..models.checkpoint import Checkpoint, ModelError
from ..models.decoder import Decoder
from ..models.heads.weights import following_update, open_head_source
from ..models.stages import StageDecoder
from ..parallel.group import RankGroup
from ..runner.head import head_limits
from ..runner.runner import ModelRunner

logger = logging.getLogger(__name__)


def load_head(decoder: Decoder, quantization: str | None) -> None:
    """Attach the head that the decoder's model has, if it has one.

    A head that `auto` chose and that fails to load is left out, as the model serves without it.
    """
    spec = decoder.model.head
    if spec is None:
        return
    try:
        _ = spec.identity  # This hashes the head's files before they are read.
        decoder.attach_head(open_head_source(spec, decoder.kernels, quantization))
        spec.checkpoint.check_unchanged()
    except ModelError as error:
        if decoder.head or not spec.optional:
            raise
        logger.warning("Drafting without the model's own head: %s", error)
        decoder.model = replace(decoder.model, head=None)
    else:
        logger.info("Drafting with the %s head of %s.", spec.head.kind, spec.checkpoint.name)


def load_head_together(decoder: Decoder, quantization: str | None, group: RankGroup) -> None:
    """Do `load_head` on every rank. Earlier stages go without a head if the last stage does."""
    if not isinstance(decoder, StageDecoder):
        load_head(decoder, quantization)
        return
    if decoder.stage.is_last:
        load_head(decoder, quantization)
    if not all(group.all_gather(decoder.model.head is not None, bool)):
        decoder.model = replace(decoder.model, head=None)
    if not decoder.stage.is_last:
        load_head(decoder, quantization)


def reload_head(
    decoder: Decoder, had_head: bool, update: Checkpoint, quantization: str | None
) -> None:
    """Give a decoder of new weights a head if the old one had it, since blocks keep their size."""
    spec = decoder.model.head if had_head else None
    head = spec and replace(following_update(spec, update), optional=False)
    decoder.model = replace(decoder.model, head=head)
    load_head(decoder, quantization)


def measure_head(runner: Runner, local: ModelRunner) -> HeadRecord | None:
    """Time the model's head, if it has one that can draft. The cache must hold nothing yet."""
    spec, capacity = local.decoder.model.head, local.capacity
    if spec is None:
        return None
    limits = head_limits(spec.head, capacity)
    if not limits.max_rows or capacity.context_tokens < limits.pass_tokens + 4:
        logger.warning("The head will not draft, since a step or the context is too short for it.")
        return None
    return HeadRecord(limits, time_head(cast(HeadRunner, runner), limits, capacity))
