"""Commands that a worker has its engine carry out between two steps.

A new operation on a running engine is one class with a `run` method, which its caller passes to
`EngineLoop.execute`. If the other ranks of a tensor-parallel worker must act too, the class is
also a `RankCommand` (see `parallel/commands.py`), and `run` sends it to them.
"""

from concurrent.futures import Future
from dataclasses import dataclass

from ..engine.engine import Engine
from ..engine.loop import EngineCommand


class Barrier(EngineCommand[None]):
    """Does nothing. Its completion shows that the engine is alive and its events are collected."""

    def run(self, engine: Engine) -> None:
        pass


@dataclass(frozen=True)
class ResetCache(EngineCommand[Future[None]]):
    """Forgets what is cached for one tenant, or for all tenants if `tenant` is None.

    The result is a future that completes when the disk tier has been cleared too.
    """

    tenant: str | None

    def run(self, engine: Engine) -> Future[None]:
        engine.speculator.reset(self.tenant)
        # Image features are cached by salt and not by tenant, so those of every tenant go.
        engine.runner.forget_images()
        return engine.tiers.reset(self.tenant)
