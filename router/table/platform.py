"""What the model table needs from the code that knows how to deploy workers."""

from collections.abc import Sequence
from typing import Protocol

from ...configs.encoder import EncoderSettings
from ...configs.keys import parse
from ...configs.settings import ModelSettings
from .entries import Entry, Resources

Served = ModelSettings | EncoderSettings


class Platform(Protocol):
    """One deploy of a config. `deploy/platform.py` implements it. Every method may block."""

    build: str  # is new for each deploy
    configured: Sequence[Entry]  # the config's models

    def capacity(self) -> Resources:
        """Return what all models together may take. A resource that is left out has no limit."""

    def config_digest(self, settings: Served) -> str:
        """Return the digest by which a change to a config's entry is noticed."""

    def prepare(self, settings: Served, others: Sequence[Entry]) -> Entry:
        """Check a model's files, and return its entry, placed beside the `others`."""

    def deploy(self, entry: Entry, index: int, application: str) -> None:
        """Create one of an entry's deployments, as the Serve application of this name."""


def settings_of(entry: Entry) -> Served:
    if entry.is_encoder:
        return parse(EncoderSettings, entry.settings)
    return parse(ModelSettings, entry.settings)
