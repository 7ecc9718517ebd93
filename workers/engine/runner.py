"""The interface between the engine and the model runner that computes its steps."""

from typing import Protocol

from ..common.protocol.requests import Request
from .step import Constraints, DecodeRows, HeadDrafts, ImageRows, Step, StepResult


class ImageFeatures(Protocol):
    """The vision encoder's outputs for one request, which replace its image tokens' embeddings."""

    def ready(self, cached_tokens: int) -> bool:
        """Return whether every image that the first `cached_tokens` do not cover is encoded."""

    def encode(self) -> bool:
        """Do one short piece of encoding, and return whether more remains.

        The images are those that the last call of `ready` found missing. The engine runs steps
        between the pieces. Raises `InvalidRequest` if an image is bad.
        """

    def rows(self, start: int, end: int) -> tuple[ImageRows, ...]:
        """Return the feature rows for tokens `start:end`.

        The request lets go of the features of every image that ends before `start`.
        """


class Resources(Protocol):
    """While this object lives, the runner keeps the request's adapter and image features."""

    @property
    def images(self) -> ImageFeatures | None: ...


class PendingStep(Protocol):
    """A submitted step, which the device may still be computing."""

    def result(self) -> StepResult:
        """Wait for this step, but for no later one. Call it on the thread that submitted."""


class PendingDrafts(Protocol):
    """A submitted step that has `head_rows`, and still lacks its constraints."""

    def drafts(self) -> list[list[int]]:
        """Wait until the head has drafted, and return its drafts for each of those rows."""


class HeadRunner(Protocol):
    """A `Runner` whose model has a drafting head."""

    def draft(self, rows: DecodeRows | None) -> HeadDrafts:
        """Make the first draft for each of `rows`, or else the next for the rows last given.

        A row has a placeholder for each draft that it may get. The head writes KV to the slots of
        the row's token and of all its drafts but the last. No step may be in flight.
        """


class Runner(Protocol):
    """Computes steps, on one device or on a group of ranks."""

    asynchronous: bool  # whether `submit` returns before the step is computed

    def prepare(self, request: Request) -> Resources:
        """Load the request's adapter and images, or raise `InvalidRequest`. Runs on any thread."""

    def submit(self, step: Step) -> PendingStep:
        """Queue a step. Steps run in order, and the one before need not have ended."""

    def constrain(self, constraints: Constraints) -> None:
        """Give the newest step its token masks and penalty histories, and start its sampling.

        These depend on the tokens of the step before. Call this only for a step that was submitted
        before those were known, so that its `decodes.constraints` is None.
        """

    def resident_adapters(self) -> frozenset[bytes]:
        """Return the digests of the LoRA adapters that are on the device."""

    def forget_images(self) -> None:
        """Drop the cached features of every image that no request holds."""
