"""Gemma 2: Gemma 3 without the heads' norms, and with soft caps on attention and on the logits."""

from copy import copy
from dataclasses import replace

from ..layers.mixers.attention import Attention
from ..spec import ModelSpec
from . import gemma3
from .config import ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    uncapped = copy(config.text)
    uncapped.attn_logit_softcapping = uncapped.final_logit_softcapping = None
    model = gemma3.describe(replace(config, text=uncapped))
    model.embeddings.logit_cap = config.get("final_logit_softcapping")
    for module in model.modules():
        if isinstance(module, Attention):
            module.head_norms = ()
            module.soft_cap = config.get("attn_logit_softcapping")
    return model
