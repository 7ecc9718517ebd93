"""Writes each hub model's commit into the settings, so that every replica opens the same one."""

import logging
from typing import TypeVar

from ..configs.base import CheckpointSettings
from ..configs.settings import ModelSettings, Settings
from ..workers.models.checkpoint import Checkpoint, ModelError

logger = logging.getLogger(__name__)

Pinned = TypeVar("Pinned", bound=CheckpointSettings)


def pin(settings: Settings) -> Settings:
    """Return the settings with each revision resolved to a commit.

    No weights are downloaded. A model that is listed twice gets one commit.
    """
    commits: dict[tuple[str, str | None], str | None] = {}

    def commit(model: str, revision: str | None) -> str | None:
        if (model, revision) not in commits:
            commits[model, revision] = _resolve(model, revision)
        return commits[model, revision]

    def pinned(each: Pinned) -> Pinned:
        return each.model_copy(update={"revision": commit(each.model, each.revision)})

    def with_draft(model: ModelSettings) -> ModelSettings:
        """Return the model's settings with its draft model pinned, if it has one."""
        speculation = model.speculation
        if not speculation.draft_model:
            return model
        revision = commit(speculation.draft_model, speculation.draft_revision)
        speculation = speculation.model_copy(update={"draft_revision": revision})
        return model.model_copy(update={"speculation": speculation})

    models = tuple(with_draft(pinned(model)) for model in settings.models)
    # An on-demand encoder with one worker is not looked up here. It may never start, and its worker
    # has no other worker to agree with.
    encoders = tuple(
        each if each.on_demand and each.workers == 1 else pinned(each) for each in settings.encoders
    )
    return settings.model_copy(update={"models": models, "encoders": encoders})


def _resolve(model: str, revision: str | None) -> str | None:
    """Return the hub's commit, or None for a local model.

    If this node cannot open the model, log the reason and return `revision` as it is.
    """
    try:
        return Checkpoint.open(model, revision, weights=False).commit
    except ModelError as error:  # the folder, the cache or the token may be on other nodes only
        logger.warning("Each replica will look for %s itself, as here %s", model, error)
        return revision
