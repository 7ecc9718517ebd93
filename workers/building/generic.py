"""Checks the settings of a model that runs through transformers, and loads it."""

import logging

from ...configs.engine import EngineSettings
from ...kernels.interface import Kernels
from ..models.checkpoint import Checkpoint
from ..models.decoder import Decoder
from ..models.generic.spec import GenericSpec, how_it_runs
from ..models.spec import ModelSpec
from ..models.tensor_shapes import check_tensor_shapes

logger = logging.getLogger(__name__)


def check_generic_settings(
    checkpoint: Checkpoint, model: ModelSpec, settings: EngineSettings
) -> None:
    """Refuse the settings that only a native model can honour, and misshapen tensors."""
    if isinstance(model, GenericSpec):
        model.refuse(checkpoint.name, "quantization", settings.quantization)
        model.refuse(checkpoint.name, "lora", settings.lora.enabled)
        model.refuse(checkpoint.name, "batch_invariant", settings.batch_invariant)
        check_tensor_shapes(checkpoint, model)


def load_generic_decoder(
    checkpoint: Checkpoint, model: GenericSpec, kernels: Kernels, step_tokens: int
) -> Decoder:
    """Load the model, and raise `ModelError` unless it matches transformers' own forward pass."""
    # Transformers' modelling code takes seconds to import, which native models are spared.
    from ..models.generic.decoder import GenericDecoder
    from .verification import verify

    logger.info("%s runs %s.", checkpoint.name, how_it_runs(model))
    decoder = GenericDecoder(checkpoint, model, kernels, step_tokens)
    verify(decoder, checkpoint.name)
    return decoder
