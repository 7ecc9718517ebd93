"""What the engine asks of whatever runs its steps."""

from typing import Protocol

from ..common.protocol.requests import Request
from .step import Constraints, ImageRows, Step, StepResult


class ImageFeatures(Protocol):
    """What stands for a request's images in the decoder's input."""

    def ready(self, cached_tokens: int) -> bool:
        """Whether all are at hand that a cache hit of so many tokens leaves to feed."""

    def encode(self) -> bool:
        """Compute a little of what `ready` missed, and say if there is more.

        Raises `InvalidRequest`.
        """

    def rows(self, start: int, end: int) -> tuple[ImageRows, ...]:
        """Name those of the tokens `start:end`. Those of earlier tokens are let go."""


class Resources(Protocol):
    """While this lives, the runner keeps the adapter and images that a request's spans name."""

    @property
    def images(self) -> ImageFeatures | None: ...


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Wait for this step, but for no later one. For the thread that submitted."""


class Runner(Protocol):
    asynchronous: bool  # whether `submit` returns before the step is computed

    def prepare(self, request: Request) -> Resources:
        """Load what the request's spans need, or raise `InvalidRequest`. Runs on any thread."""

    def submit(self, step: Step) -> PendingStep:
        """Steps run in the order of their submission. The one before need not have ended."""

    def constrain(self, constraints: Constraints) -> None:
        """Let the last step sample, if it came without the constraints of its decodes."""

    def resident_adapters(self) -> frozenset[bytes]: ...

    def forget_images(self) -> None:
        """Drop the cached features of every image that no request holds."""
