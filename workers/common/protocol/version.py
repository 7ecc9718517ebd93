"""A model's version: what its files held when they were read."""

from dataclasses import dataclass
from hashlib import sha256


@dataclass(frozen=True, slots=True)
class FrontendVersion:
    """The part of a version that needs no weights, so that a router can compute it too."""

    config: str  # a digest of the config with its overrides, and of the processors' configs
    tokenizer: str  # a digest of the tokenizer and the chat template

    def __str__(self) -> str:
        return f"config {self.config[:8]} and tokenizer {self.tokenizer[:8]}"


@dataclass(frozen=True, slots=True)
class ModelVersion:
    """Identifies a model's contents.

    It covers no path, time or code, so it is the same on every machine and after an upgrade.
    """

    frontend: FrontendVersion
    weights: str  # a digest of every byte
    long_rope: bool = False  # whether the served context selects LongRoPE's long table

    @property
    def id(self) -> str:
        """The version as one string. Output files store it, so its formula must never change."""
        parts = [self.frontend.config, self.frontend.tokenizer, self.weights]
        if self.long_rope:
            parts.append("long rope")
        return sha256(" ".join(parts).encode()).hexdigest()[:32]
