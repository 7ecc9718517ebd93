"""Finds the head that a worker's settings ask for, and checks that it fits the model."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ....configs.engine import EngineSettings
from ....kernels.exchange import Rank
from ..architectures.config import ModelConfig
from ..checkpoint import Checkpoint, GgufCheckpoint, ModelError
from ..generic.spec import GenericSpec
from ..loading.safetensors import tensor_names
from ..spec import ModelSpec
from ..tensor_names import NEVER_NEEDED, refuse_mismatch
from . import assistant, dflash, eagle3, gguf, mtp
from .base import HeadSpec
from .formats import HeadConfig, variant_of
from .parts import INPUT_TABLE
from .weights import canonical_name, own_head_prefix

logger = logging.getLogger(__name__)

# For each kind of checkpoint: the `speculation.drafter` that runs it, and its description.
_VARIANTS = {
    "eagle3": ("eagle3", eagle3.describe),
    "dflash": ("dflash", dflash.describe),
    "dspark": ("dflash", dflash.describe),
    "assistant": ("mtp", assistant.describe),
}
_HEAD_DRAFTERS = ("mtp", "eagle3", "dflash")
# Training leaves these in a checkpoint, and drafting does not need them.
_UNUSED = ("t2d", "d2t", "verifier_lm_head", "verifier_norm", INPUT_TABLE)


def with_head(
    target: Checkpoint, model: ModelSpec, settings: EngineSettings, draft: Checkpoint | None
) -> ModelSpec:
    """Return the model with the head that drafts for it, if any does.

    `draft` is the `draft_model`. Raises `ModelError` for a head that was asked for and cannot run.
    """
    drafter = settings.speculation.drafter
    if drafter == "model" and draft and (variant := variant_of(draft)):
        raise ModelError(
            f"draft_model {draft.name!r} is a head of the kind {variant!r}, and not a model; leave "
            "speculation.drafter out"
        )
    asked = drafter in _HEAD_DRAFTERS or (drafter == "auto" and draft and variant_of(draft))
    if not asked and (drafter != "auto" or draft):
        return model
    try:
        head = _separate_head(draft, target, model, drafter) if draft else _own_head(target, model)
        if head is None and asked:
            raise ModelError(
                f"speculation.drafter is 'mtp', but model {target.name!r} has no MTP layer that "
                f"can run; the families are {', '.join(mtp.FAMILIES)}, and Gemma 4 takes its "
                "assistant as draft_model"
            )
        if head:
            _check_placement(head, settings)
    except ModelError as error:
        if asked:
            raise
        logger.info("Drafting without the model's own head: %s", error)
        return model
    return replace(model, head=head and replace(head, optional=not asked))


def _own_head(target: Checkpoint, model: ModelSpec) -> HeadSpec | None:
    text = target.config.get_text_config()
    if isinstance(model, GenericSpec) or text.model_type not in mtp.FAMILIES:
        return None
    is_gguf = isinstance(target, GgufCheckpoint)
    head = mtp.describe(ModelConfig(target.name, text, tied=False), model, is_gguf)
    prefix = own_head_prefix(head, target)
    return None if prefix is None else HeadSpec(head, target, prefix)


def _separate_head(
    draft: Checkpoint, target: Checkpoint, model: ModelSpec, drafter: str
) -> HeadSpec:
    if isinstance(model, GenericSpec):
        raise ModelError(
            f"model {target.name!r} runs through transformers, so it cannot use the head "
            f"{draft.name!r}"
        )
    variant = variant_of(draft)
    if variant not in _VARIANTS:
        found = f"a head of the kind {variant!r}" if variant else "no head"
        raise ModelError(
            f"draft_model {draft.name!r} is {found}; supported: {', '.join(_VARIANTS)}"
        )
    its_drafter, describe = _VARIANTS[variant]
    if drafter not in ("auto", its_drafter):
        raise ModelError(
            f"speculation.drafter is {drafter!r}, but draft_model {draft.name!r} needs "
            f"{its_drafter!r}"
        )
    if (draft.folder / "mask_embedding.pt").exists():
        raise ModelError(f"the head {draft.name!r} has mask_embedding.pt, which is not supported")
    stored_name: Callable[[str], str] = str
    if isinstance(draft, GgufCheckpoint):
        stored, stored_name = (
            gguf.stored_modules(draft.file),
            partial(gguf.module_in_file, draft.file),
        )
    else:
        names = (name for name in tensor_names(draft) if not NEVER_NEEDED.search(name))
        stored = {_module_of(canonical_name(name)) for name in names}
    config = HeadConfig(
        draft, variant, lambda name: stored_name(name) in stored, model, target.name
    )
    head = describe(config)
    needed = {stored_name(_module_of(name)) for name in head.weight_shapes()}
    refuse_mismatch(draft, needed - stored, ())
    if unread := sorted(stored - needed - set(_UNUSED)):
        raise ModelError(
            f"the head {draft.name!r} has the tensor {unread[0]}, which no supported {head.kind} "
            "head uses"
        )
    is_gguf = isinstance(draft, GgufCheckpoint)
    return HeadSpec(head, draft, layer_config=config.layers.text if is_gguf else None)


def _module_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def _check_placement(spec: HeadSpec, settings: EngineSettings) -> None:
    name, head = spec.checkpoint.name, spec.head
    if not head.can_split(Rank(0, settings.tensor_parallel_size)):
        raise ModelError(
            f"tensor_parallel_size is {settings.tensor_parallel_size}, but the attention of the "
            f"head {name!r} cannot be shared evenly among so many ranks"
        )
